"""Runs the decoder's layers on the branches of a prompt whose keys and values are cached.

A branch attends to the prompt and to itself, so a group of completions costs one prompt and no attention between them.
Reading the prompt, training on whole branches and sampling one more token of each differ only in what is cached.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from magellax.models.attention import MASKED
from magellax.models.lexicon import PAD
from magellax.models.pretrained.layers import matmul
from magellax.models.pretrained.packing import Packing, dense
from magellax.models.pretrained.transformer import LAYERS, Layer, Transformer

_MAX_KEPT = 32  # slots of a branch. Above it, the gradient recomputes the attention weights instead of holding them


class KV(NamedTuple):
    """Each is [layers, prompts, key heads, branches, slots, head_width], or one layer of that."""

    keys: jax.Array
    values: jax.Array


class Stem(NamedTuple):
    """What a group's completions continue: the prompt or, for T5, the start token and the encoder's output."""

    cached: KV | None  # with one branch. None before anything has been read
    lengths: jax.Array  # int32[prompts]
    encoded: tuple[jax.Array, Packing] | None


def read_branches(model: Transformer, stem: Stem, tokens: jax.Array, packing: Packing) -> tuple[jax.Array, KV]:
    """Reads tokens[prompts, branches, slots]. Returns their final states [..., width], and their cache."""
    states, _, cached = _run(
        model, stem, tokens, packing, 0, tokens.shape[-1], lambda _, __, new: (new, None, new), None
    )
    return states, cached


def read_next(model: Transformer, stem: Stem, cache: KV, tokens: jax.Array, slot: jax.Array) -> tuple[jax.Array, KV]:
    """Adds tokens[prompts, branches] to the `cache` of the branches, at `slot`. Also returns their final states."""

    # The cache is the scan's carry, which is updated in place. As a scanned variable it would be copied for each token.
    def store(cache: KV, layer: jax.Array, new: KV) -> tuple[KV, KV, None]:
        start = layer, 0, 0, 0, slot, 0
        cache = jax.tree.map(lambda whole, part: jax.lax.dynamic_update_slice(whole, part[None], start), cache, new)
        return jax.tree.map(lambda whole: whole[layer], cache), cache, None

    slots = cache.keys.shape[-2]
    states, cache, _ = _run(model, stem, tokens[..., None], dense(tokens != PAD), slot, slots, store, cache)
    return states[:, :, 0], cache


def empty_cache(stem: Stem, branches: int) -> KV:
    return jax.tree.map(lambda x: jnp.zeros((*x.shape[:3], branches, 0, x.shape[-1]), x.dtype), stem.cached)


def with_slots(cache: KV, slots: int) -> KV:
    return jax.tree.map(lambda x: jnp.pad(x, [(0, 0)] * 4 + [(0, slots - x.shape[-2]), (0, 0)]), cache)


def _run(
    model: Transformer,
    stem: Stem,
    tokens: jax.Array,
    packing: Packing,
    first: jax.Array | int,
    slots: int,
    store: Callable[[Any, jax.Array, KV], tuple[KV, Any, Any]],
    cache: KV | None,
) -> tuple[jax.Array, Any, Any]:
    """Reads tokens[prompts, branches, new] at the slots from `first` on, in branches of `slots`.

    `store(cache, layer, new)` returns the branches' keys and values, the cache, and an output to stack over the layers.
    """
    config, arch, stack = model.config, model.config.arch, model.decoder
    prompts, branches, count = tokens.shape
    before = 0 if stem.cached is None else stem.cached.keys.shape[-2]
    new, key_slots, lengths = first + jnp.arange(count), np.arange(before + slots), stem.lengths[:, None]
    # A branch continues from the prompt's last token, not from its padding.
    distance = (lengths + new)[..., None] - (key_slots + (key_slots >= before) * (lengths - before))[:, None]
    visible = (distance >= 0) & ((key_slots < lengths) | (key_slots >= before))[:, None]  # [prompts, new, keys]
    bias = jnp.where(visible, 0.0, MASKED)[:, None]
    if arch.buckets is not None:
        bias += stack.position_bias.T[:, jnp.asarray(arch.buckets.classify(key_slots, causal=True))[before + new]]
    positions = packing.to_rows(jnp.tile(lengths + new, (1, branches)))
    view = stack.views(positions, bias, lambda bias, _, size: jnp.where(distance[:, None] < size, bias, MASKED))
    memory = stack.memory(stem.encoded, packing, absorbed=count == 1)
    attend: Callable[..., jax.Array] = partial(_attend, scale=arch.attention_scale)
    attend = jax.checkpoint(attend, prevent_cse=False) if count > _MAX_KEPT else attend

    def by_head(rows: jax.Array) -> jax.Array:
        return jnp.moveaxis(packing.to_slots(rows).reshape(*tokens.shape, -1, arch.head_width), 3, 1)

    def step(layer: Layer, carry: tuple[jax.Array, Any], index: jax.Array, local: Any, past: KV | None) -> Any:
        (x, cache), (angles, bias) = carry, view(local)

        def pattern(q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, Any]:
            own, *kept = store(cache, index, KV(by_head(k), by_head(v)))
            attended = jnp.moveaxis(attend(by_head(q), past, own, bias), 1, 3)
            return packing.to_rows(attended.reshape(prompts, branches * count, -1)), kept

        x, (cache, output) = layer(x, packing, angles, pattern, memory)
        return (x, cache), output

    x = model.embed(packing.to_rows(tokens.reshape(prompts, -1)))
    with jax.named_scope(LAYERS):
        scanned = nn.remat(step, prevent_cse=False) if config.remat else step
        (x, cache), outputs = stack.scan(scanned, (x, cache), jnp.arange(stack.depth), stack.local, stem.cached)
    return packing.to_slots(stack.norm(x)).reshape(*tokens.shape, -1), cache, outputs


def _attend(q: jax.Array, past: KV | None, own: KV, bias: jax.Array, *, scale: float) -> jax.Array:
    """Attention of q[prompts, heads, branches, new, head_width], under bias[prompts, heads or 1, new, keys]."""
    (prompts, heads, branches, count, _), key_heads = q.shape, own.keys.shape[1]
    shared = q.reshape(prompts, key_heads, heads // key_heads, branches, count, -1)  # heads that share a key head
    logits = matmul("bhrgqd,bhgkd->bhrgqk", shared, own.keys, jnp.float32)
    if past is not None:
        logits = jnp.concatenate([matmul("bhrgqd,bhkd->bhrgqk", shared, past.keys[:, :, 0], jnp.float32), logits], -1)
    weights = jax.nn.softmax(logits.reshape(*q.shape[:-1], -1) * scale + bias[:, :, None]).reshape(logits.shape)
    before = weights.shape[-1] - own.keys.shape[-2]
    attended = matmul("bhrgqk,bhgkd->bhrgqd", weights[..., before:], own.values)
    if past is not None:
        attended += matmul("bhrgqk,bhkd->bhrgqd", weights[..., :before], past.values[:, :, 0])
    return attended.reshape(q.shape)
