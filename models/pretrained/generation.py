"""Greedy generation in one compiled loop, with a key-value cache."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from magellax.models.attention import MASKED, Mask, attend
from magellax.models.backbone import Weights, check_tokens
from magellax.models.lexicon import PAD
from magellax.models.pretrained.layers import matmul
from magellax.models.pretrained.model import Pretrained
from magellax.models.pretrained.positions import rotate
from magellax.models.pretrained.transformer import Layer, Transformer


class _Cache(NamedTuple):
    keys: jax.Array  # [layers, batch, slots, key heads * head_width]
    values: jax.Array
    valid: jax.Array  # bool[batch, slots]


def generate(
    backbone: Pretrained, frozen: Weights, adapters: Weights, prompt: jax.Array, tokens: int, stops: Sequence[int] = ()
) -> jax.Array:
    """Greedily decodes int32[batch, tokens] after prompt[batch, slots].

    A row ends before the first of `stops`, and PAD fills the rest. It never starts with one, as under transformers'
    `min_new_tokens=1`: a model often puts its reply on a new line. The loop ends when every row has ended.
    """
    check_tokens(prompt)
    model, arch, batch = backbone.bind(frozen, adapters), backbone.architecture, len(prompt)
    # Fusing pays for many rows, and a decoding step has one for each prompt.
    decoder = Transformer(replace(model.config, fused=False))
    prefill, encoded = prompt, None
    if arch.encoder_layers:
        prefill, memory = jnp.full((batch, 1), arch.start_token), backbone.encode(model, prompt)
        keys, values = nn.apply(_cross_keys_and_values, decoder)(model.variables, memory)
        encoded = _Cache(keys, values, prompt != PAD)
    width, lengths = prefill.shape[1], (prefill != PAD).sum(axis=1)
    extend = partial(nn.apply(_extend, decoder), model.variables, encoded)
    is_stop = jnp.zeros(arch.vocabulary, bool).at[np.array(stops, np.int32)].set(True)

    def greedy(states: jax.Array, banned: jax.Array | bool = False) -> jax.Array:
        token = jnp.where(banned, -jnp.inf, matmul("bw,vw->bv", states, model.head, jnp.float32)).argmax(axis=-1)
        return jnp.where(is_stop[token], PAD, token)

    def unfinished(carry: tuple[_Cache, jax.Array, jax.Array]) -> jax.Array:
        _, output, last = carry
        return (last < tokens - 1) & (output[:, last] != PAD).any()

    def step(carry: tuple[_Cache, jax.Array, jax.Array]) -> tuple[_Cache, jax.Array, jax.Array]:
        cache, output, last = carry
        # A new token's slot is after the padding, and its position after the prompt.
        cache, states = extend(cache, output[:, last, None], width + last, lengths[:, None] + last)
        token = jnp.where(output[:, last] == PAD, PAD, greedy(states[:, 0]))
        return cache, output.at[:, last + 1].set(token), last + 1

    zeros = jnp.zeros((arch.decoder_layers, batch, width + tokens, arch.key_heads * arch.head_width), backbone.dtype)
    empty = _Cache(zeros, zeros, jnp.zeros((batch, width + tokens), bool))
    cache, states = extend(empty, prefill, 0, jnp.broadcast_to(jnp.arange(width), prefill.shape))
    first = jnp.where(prompt[:, 0] == PAD, PAD, greedy(states[jnp.arange(batch), lengths - 1], banned=is_stop))
    output = jnp.full((batch, tokens), PAD, jnp.int32).at[:, 0].set(first)
    return jax.lax.while_loop(unfinished, step, (cache, output, jnp.int32(0)))[1]


def _cross_keys_and_values(model: Transformer, memory: jax.Array) -> list[jax.Array]:
    """Projects the encoder's memory[batch, slots, width] for each layer of T5's decoder."""
    rows = memory.reshape(-1, memory.shape[-1])

    def step(layer: Layer, _: None) -> tuple[None, list[jax.Array]]:
        return None, [x.reshape(*memory.shape[:2], -1) for x in layer.cross_attention.project(rows)]

    return model.decoder.scan(step, None)[1]


def _extend(
    model: Transformer, encoded: _Cache | None, cache: _Cache, new: jax.Array, slot: Any, positions: jax.Array
) -> tuple[_Cache, jax.Array]:
    """Adds new[batch, count] to the cache from `slot` on. Also returns their final states [batch, count, width]."""
    arch, stack, slots = model.config.arch, model.decoder, np.arange(cache.valid.shape[1])
    valid = jax.lax.dynamic_update_slice_in_dim(cache.valid, new != PAD, slot, axis=1)
    new_slots = slot + jnp.arange(new.shape[1])
    bias = jnp.where(valid[:, None, None] & (slots <= new_slots[:, None]), 0.0, MASKED)  # [batch, 1, count, slots]
    if arch.buckets is not None:
        bias += stack.position_bias.T[:, jnp.asarray(arch.buckets.classify(slots, causal=True))[new_slots]]
    angles = None if arch.rotary is None else arch.rotary.angles(positions.ravel())

    def store(cached: jax.Array, index: jax.Array, rows: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice(cached, rows.reshape(1, *new.shape, -1), (index, 0, slot, 0))

    def read(q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask) -> jax.Array:
        queries, k, v = (x.reshape(*x.shape[:2], -1, arch.head_width) for x in (q.reshape(*new.shape, -1), k, v))
        return attend(queries, k, v, mask, scale=arch.attention_scale).reshape(q.shape)

    # The cache is the scan's carry, which is updated in place. As a scanned variable it would be copied for each token.
    def step(layer: Layer, carry: tuple[jax.Array, ...], index: jax.Array) -> tuple[Any, None]:
        x, keys, values = carry
        q, k, v = layer.attention.project(x)
        keys, values = store(keys, index, rotate(k, angles)), store(values, index, v)
        x = layer.attention.add_output(x, read(rotate(q, angles), keys[index], values[index], Mask(bias)))
        if encoded is not None:
            x, q = layer.cross_query(x)
            attended = read(q, encoded.keys[index], encoded.values[index], Mask(None, encoded.valid))
            x = layer.cross_attention.add_output(x, attended)
        return (layer.feed_forward(x), keys, values), None

    carry = model.embed(new.ravel()), cache.keys, cache.values
    (x, keys, values), _ = stack.scan(step, carry, jnp.arange(arch.decoder_layers))
    return _Cache(keys, values, valid), stack.norm(x).reshape(*new.shape, -1)
