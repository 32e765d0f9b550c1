"""Greedy generation in one compiled loop. Each new token reads the keys and values of the earlier ones from a cache."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from magellax.models.backbone import Weights
from magellax.models.lexicon import PAD
from magellax.models.pretrained.architecture import Architecture
from magellax.models.pretrained.layers import Frozen, Layer, product
from magellax.models.pretrained.model import Pretrained
from magellax.models.pretrained.packing import HIDDEN
from magellax.models.pretrained.positions import rotate


class _Cache(NamedTuple):
    keys: jax.Array  # [layers, batch, slots, key heads * head_width]
    values: jax.Array
    filled: jax.Array  # bool[batch, slots]


def generate(
    backbone: Pretrained, frozen: Weights, adapters: Weights, prompt: jax.Array, tokens: int, stops: Sequence[int] = ()
) -> jax.Array:
    """int32[batch, tokens]: the likeliest next token each time, after prompt[batch, slots].

    A row ends before the first of `stops`, and PAD fills the rest. It never starts with one, as under transformers'
    `min_new_tokens=1`: a model often puts its reply on a new line. The loop ends when every row has.
    """
    arch, adapters, batch = backbone.architecture, backbone._scaled(adapters), len(prompt)
    stem, encoded = prompt, None
    if frozen.encoder is not None:
        stem, encoded = jnp.full((batch, 1), arch.start_token), _encoded(backbone, frozen, adapters, prompt)
    width, lengths = stem.shape[1], (stem != PAD).sum(axis=1)
    room = jnp.zeros((arch.decoder_layers, batch, width + tokens, arch.key_heads * arch.head_width), backbone.dtype)

    def read(cache: _Cache, new: jax.Array, slot: Any, positions: jax.Array) -> tuple[_Cache, jax.Array]:
        return _extend(arch, frozen, adapters["decoder"], cache, encoded, new, slot, positions)

    head = frozen.embedding if frozen.head is None else frozen.head
    is_stop = jnp.zeros(len(head), bool).at[np.array(stops, np.int32)].set(True)

    def likeliest(states: jax.Array, barred: jax.Array | bool = False) -> jax.Array:
        token = jnp.where(barred, -jnp.inf, product("bw,vw->bv", states, head, jnp.float32)).argmax(axis=-1)
        return jnp.where(is_stop[token], PAD, token)

    def unfinished(carry: tuple[_Cache, jax.Array, jax.Array]) -> jax.Array:
        _, written, last = carry
        return (last < tokens - 1) & (written[:, last] != PAD).any()

    def write(carry: tuple[_Cache, jax.Array, jax.Array]) -> tuple[_Cache, jax.Array, jax.Array]:
        cache, written, last = carry
        # A new token's slot is after the padding, and its position after the prompt.
        cache, states = read(cache, written[:, last, None], width + last, lengths[:, None] + last)
        token = jnp.where(written[:, last] == PAD, PAD, likeliest(states[:, 0]))
        return cache, written.at[:, last + 1].set(token), last + 1

    empty = _Cache(room, room, jnp.zeros((batch, width + tokens), bool))
    cache, states = read(empty, stem, 0, jnp.broadcast_to(jnp.arange(width), stem.shape))
    first = jnp.where(prompt[:, 0] == PAD, PAD, likeliest(states[jnp.arange(batch), lengths - 1], barred=is_stop))
    written = jnp.full((batch, tokens), PAD, jnp.int32).at[:, 0].set(first)
    return jax.lax.while_loop(unfinished, write, (cache, written, jnp.int32(0)))[1]


def _encoded(backbone: Pretrained, frozen: Frozen, adapters: Weights, prompt: jax.Array) -> _Cache:
    """The keys and values through which each layer of T5's decoder reads the prompt."""
    memory = backbone._encode(frozen, adapters, prompt)
    rows = memory.packing.to_slots(memory.rows).reshape(prompt.size, -1)

    def project(weights: tuple[Any, Any]) -> tuple[jax.Array, jax.Array]:
        block, lora = weights
        return block.key(rows).reshape(*prompt.shape, -1), block.value(rows, lora).reshape(*prompt.shape, -1)

    weights = frozen.decoder.layers.cross_attention, adapters["decoder"]["cross"]["value"]
    keys, values = jax.lax.map(project, weights)
    return _Cache(keys, values, prompt != PAD)


def _extend(
    arch: Architecture,
    frozen: Frozen,
    adapters: Weights,
    cache: _Cache,
    encoded: _Cache | None,
    new: jax.Array,
    slot: Any,
    positions: jax.Array,
) -> tuple[_Cache, jax.Array]:
    """Read new[batch, count] into the cache from `slot` on, and give their final states [batch, count, width]."""
    stack, slots = frozen.decoder, np.arange(cache.filled.shape[1])
    filled = jax.lax.dynamic_update_slice_in_dim(cache.filled, new != PAD, slot, axis=1)
    own_slots = slot + jnp.arange(new.shape[1])
    bias = jnp.where(filled[:, None, None] & (slots <= own_slots[:, None]), 0.0, HIDDEN)  # [batch, 1, count, slots]
    if arch.buckets is not None and stack.position_bias is not None:
        bias += stack.position_bias.T[:, jnp.asarray(arch.buckets.classify(slots, causal=True))[own_slots]]
    turns = None if arch.rotary is None else arch.rotary.turns(positions.ravel())

    def store(kept: jax.Array, number: jax.Array, rows: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice(kept, rows.reshape(1, *new.shape, -1), (number, 0, slot, 0))

    def run_layer(carry: tuple[jax.Array, ...], weights: tuple[Layer, Any, jax.Array]) -> tuple[Any, None]:
        (x, keys, values), (layer, lora, number) = carry, weights
        block = layer.attention
        normed = block.norm(x)
        q, k = block.query(normed, lora["attention"]["query"]), block.key(normed)
        if turns is not None:
            q, k = rotate(q, *turns), rotate(k, *turns)
        keys, values = store(keys, number, k), store(values, number, block.value(normed, lora["attention"]["value"]))
        x += block.output(_attend(arch, q, keys[number], values[number], bias))
        if encoded is not None and layer.cross_attention is not None:
            block = layer.cross_attention
            q = block.query(block.norm(x), lora["cross"]["query"])
            padding = jnp.where(encoded.filled[:, None, None], 0.0, HIDDEN)
            x += block.output(_attend(arch, q, encoded.keys[number], encoded.values[number], padding))
        return (layer.feed_forward.contract(x, *layer.feed_forward.expand(x)), keys, values), None

    x = frozen.embedding[new.ravel()].astype(jnp.float32)
    layers = stack.layers, adapters, jnp.arange(arch.decoder_layers)
    (x, keys, values), _ = jax.lax.scan(run_layer, (x, cache.keys, cache.values), layers)
    return _Cache(keys, values, filled), stack.norm(x).reshape(*new.shape, -1)


def _attend(arch: Architecture, query: jax.Array, keys: jax.Array, values: jax.Array, bias: jax.Array) -> jax.Array:
    """Query rows [batch * count, heads * head_width] on [batch, slots, ...]. `bias` is [batch, heads, count, slots]."""
    batch, slots, _ = keys.shape
    q = query.reshape(batch, -1, arch.key_heads, arch.heads // arch.key_heads, arch.head_width)
    k, v = (x.reshape(batch, slots, arch.key_heads, arch.head_width) for x in (keys, values))
    logits = product("bqhgd,bkhd->bhgqk", q, k, jnp.float32) * arch.attention_scale
    weights = jax.nn.softmax(logits.reshape(batch, arch.heads, -1, slots) + bias).reshape(logits.shape)
    return product("bhgqk,bkhd->bqhgd", weights, v).reshape(query.shape)
