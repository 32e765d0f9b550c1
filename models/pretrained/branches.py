"""Reads prompts together with their completions, in one pass through the decoder's layers.

A prompt is a *stem*, and each completion a *branch* that attends to the stem and to itself. So a group of completions
costs one prompt, and no attention between them. A prompt's slots are its stem's, then each branch's in turn.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from magellax.models.attention import MASKED, Mask, attend
from magellax.models.device import Kernel
from magellax.models.lexicon import PAD
from magellax.models.pretrained.architecture import Architecture
from magellax.models.pretrained.blocks import is_ragged, map_by_length
from magellax.models.pretrained.cost import AttentionWeights
from magellax.models.pretrained.layers import matmul
from magellax.models.pretrained.packing import Packing, take
from magellax.models.pretrained.transformer import LAYERS, Layer, Stack, Transformer

_MAX_KEPT = 32  # slots. Above it, the gradient recomputes the attention weights instead of holding them
_MAX_REPEATED = 4  # stem slots for each slot of a branch. A longer stem costs more to repeat for cuDNN than it saves
LONG_STEM = 512  # slots. Above it, the stem's own attention weights cost more than anything else


class KV(NamedTuple):
    """Keys and values, each [..., slots, head_width]."""

    keys: jax.Array
    values: jax.Array


def read_tree(
    model: Transformer, stem: jax.Array, branches: jax.Array, packing: Packing, encoded: Any
) -> tuple[jax.Array, KV]:
    """Reads stem[prompts, slots] and branches[prompts, group, slots], after T5's `encoded` prompts, if any.

    Returns the final states [rows, width], and the stems' keys and values [layers, key heads, prompts, slots, ...].
    """
    config, arch, stack = model.config, model.config.arch, model.decoder
    (prompts, group, count), before = branches.shape, stem.shape[1]
    lengths = (stem != PAD).sum(axis=-1, keepdims=True)
    # A branch continues from the stem's last token, not from its padding.
    own = jnp.broadcast_to(np.arange(before), stem.shape), jnp.tile(lengths + np.arange(count), (1, group))
    stem_mask = visibility(stack, np.zeros((1, 1), int), np.arange(before), 0, before)
    masks = stem_mask, visibility(stack, lengths, np.arange(count), before, count)
    view = stack.views(packing.to_rows(jnp.concatenate(own, axis=1)), lambda size: [mask(size) for mask in masks])
    memory = stack.memory(encoded, packing, absorbed=packing.row.shape[1] == 1)
    weights = attention_weights(arch, config.kernel, before, count)
    filled = (branches != PAD).sum(axis=-1) if is_ragged(packing, count) else None

    def step(layer: Layer, x: jax.Array, local: Any) -> tuple[jax.Array, KV]:
        angles, masks = view(local)

        def pattern(*rows: jax.Array) -> tuple[jax.Array, KV]:
            q, k, v = (packing.to_slots(x).reshape(*packing.row.shape, -1, arch.head_width) for x in rows)
            if weights == "unformed":
                attended = _attend_causal(q, k, v, lengths, branches.shape, arch.attention_scale)
            else:
                attended = _attend_plain(q, k, v, masks, branches.shape, arch.attention_scale, filled)
            cached = KV(*(jnp.moveaxis(x[:, :before], 2, 0) for x in (k, v)))
            return packing.to_rows(attended.reshape(*packing.row.shape, -1)), cached

        return layer(x, packing, angles, pattern, memory, recompute=weights != "kept")

    x = model.embed(packing.to_rows(jnp.concatenate([stem, branches.reshape(prompts, -1)], axis=1)))
    with jax.named_scope(LAYERS):
        x, cached = stack.scan(step, x, stack.local)
    return stack.norm(x), cached


def attention_weights(arch: Architecture, kernel: Kernel, before: int, count: int) -> AttentionWeights:
    """Chooses how to attend in a stem and branches of so many slots. cuDNN serves if a causal mask is all they need."""
    unbiased = arch.buckets is None and (arch.window is None or arch.window.size >= before + count)
    if kernel == "cudnn" and unbiased and not (count and _MAX_REPEATED * count < before <= LONG_STEM):
        return "unformed"
    return "kept" if max(before, count) <= _MAX_KEPT else "recomputed"


def visibility(stack: Stack, lengths: Any, new: Any, before: int, slots: int) -> Callable[[int | None], jax.Array]:
    """Masks the slots new[queries] of branches of `slots`, after stems of `before` that hold lengths[prompts, 1].

    Returns a function from a window's size to a bias [prompts, heads or 1, queries, the stem's keys and its own].
    """
    keys, buckets = np.arange(before + slots), stack.config.arch.buckets
    distance = jnp.asarray((lengths + new)[..., None] - (keys + (keys >= before) * (lengths - before))[:, None])
    visible = (distance >= 0) & ((keys < lengths) | (keys >= before))[:, None]
    bias = jnp.where(visible, 0.0, MASKED)[:, None]
    if buckets is not None:  # T5's stem is its start token, so it has no padding
        bias += stack.position_bias.T[:, jnp.asarray(buckets.classify(keys, causal=True))[before + new]]
    return lambda window: bias if window is None else jnp.where(distance[:, None] < window, bias, MASKED)


def _split(x: jax.Array, shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """Splits x[prompts, slots, ...] into stems [prompts, 1, slots, ...] and branches [*shape, ...]."""
    before = x.shape[1] - shape[1] * shape[2]
    return x[:, None, :before], x[:, before:].reshape(*shape, *x.shape[2:])


def _join(stems: jax.Array, branches: jax.Array) -> jax.Array:
    return jnp.concatenate([x.reshape(len(x), -1, *x.shape[3:]) for x in (stems, branches)], axis=1)


def _attend_plain(
    q: jax.Array, k: jax.Array, v: jax.Array, masks: Any, shape: Any, scale: float, filled: jax.Array | None
) -> jax.Array:
    """Attention of q[prompts, slots, heads, head_width], by matrix products.

    Given the tokens that are filled[prompts, group], it skips most of each branch's padding.
    """
    key_heads, head_width = k.shape[2:]

    def by_head(x: jax.Array) -> jax.Array:  # [prompts, key heads, branches, heads of each, slots, head_width]
        return x.reshape(*x.shape[:3], key_heads, -1, head_width).transpose(0, 3, 1, 4, 2, 5)

    def attend_part(q: jax.Array, k: jax.Array, v: jax.Array, bias: jax.Array, *past: jax.Array) -> jax.Array:
        result, past = q.shape, tuple(map(by_head, past))
        q, k, v = map(by_head, (q, k, v))
        logits = matmul("bhgrqd,bhgkd->bhgrqk", q, k[:, :, :, 0], jnp.float32)
        if past:
            logits = jnp.concatenate([matmul("bhgrqd,bhkd->bhgrqk", q, past[0][:, :, 0, 0], jnp.float32), logits], -1)
        bias = bias.reshape(len(bias), min(key_heads, bias.shape[1]), 1, -1, *bias.shape[2:])
        weights = jax.nn.softmax(logits * scale + bias)
        before = weights.shape[-1] - k.shape[-2]
        attended = matmul("bhgrqk,bhgkd->bhgrqd", weights[..., before:], v[:, :, :, 0])
        if past:
            attended += matmul("bhgrqk,bhkd->bhgrqd", weights[..., :before], past[1][:, :, 0, 0])
        return attended.transpose(0, 2, 4, 1, 3, 5).reshape(result)

    stems, branches = zip(*(_split(x, shape) for x in (q, k, v)), strict=True)
    attended = attend_part(*stems, masks[0])
    if not branches[0].size:
        return attended[:, 0]
    if filled is None:
        return _join(attended, attend_part(*branches, masks[1], *stems[1:]))
    (prompts, group, count), before = shape, attended.shape[2]

    def attend_one(size: int, branch: Any) -> jax.Array:
        prompt, own = branch
        bias, *past = (x[prompt][None] for x in (masks[1], *stems[1:]))
        q, k, v = (x[None, None, :size] for x in own)
        found = attend_part(q, k, v, bias[..., :size, : before + size], *past)[0, 0]
        return jnp.pad(found, ((0, count - size), (0, 0), (0, 0)))

    each = jnp.repeat(jnp.arange(prompts), group), [x.reshape(-1, *x.shape[2:]) for x in branches]
    return _join(attended, map_by_length(attend_one, count, filled.ravel(), each).reshape(branches[0].shape))


def _attend_causal(q: jax.Array, k: jax.Array, v: jax.Array, lengths: Any, shape: Any, scale: float) -> jax.Array:
    """The same by cuDNN, which forms no weights. Each branch directly follows a copy of its stem's tokens.

    All padding then comes last, where a causal mask hides it. Any other mask would be a bias, and cost its gradient.
    """
    causal: Callable[..., jax.Array] = partial(attend, mask=Mask(None), scale=scale, kernel="cudnn")
    (prompts, group, count), before = shape, q.shape[1] - shape[1] * shape[2]
    if not group * count:
        return causal(q, k, v)
    size = before + count + (before + count) % 2  # even, which every version of cuDNN takes
    branch, place = np.divmod(np.arange(group * size), size)
    stem, own = np.arange(before), np.arange(group * count)
    in_stem, absent = place < lengths, group * size + before

    # For each place in the sequences, the slot that it holds; and for each slot, its places.
    source = jnp.where(place - lengths < count, before + branch * count + place - lengths, absent)
    stem_places = jnp.where(stem < lengths, stem, absent)[..., None] + size * np.arange(group)
    own_places = (own // count * size + own % count + lengths)[..., None]
    # The stem's queries are needed only once.
    once = jnp.where(in_stem, jnp.where(branch == 0, place, absent), source)
    first_places = jnp.concatenate([stem_places[..., :1], own_places], axis=1)

    k, v = (_gathered(x, jnp.where(in_stem, place, source), (stem_places, own_places)) for x in (k, v))
    sequences = (x.reshape(-1, size, *x.shape[2:]) for x in (_gathered(q, once, (first_places,)), k, v))
    attended = causal(*sequences).reshape(prompts, -1, *q.shape[2:])
    return _gathered(attended, first_places[..., 0], (once[..., None],))


@jax.custom_vjp
def _gathered(x: jax.Array, index: jax.Array, readers: tuple[jax.Array, ...]) -> jax.Array:
    """Gathers each prompt's x[index].

    `readers` lists, for consecutive runs of x's rows, the places [prompts, rows, n] that read each row. With those the
    gradient is a gather too, which fuses with its neighbours. JAX's own rule would scatter.
    """
    return jax.vmap(take)(x, index)


def _gathered_back(readers: tuple[jax.Array, ...], cotangent: jax.Array) -> tuple[jax.Array, None, None]:
    parts = [jax.vmap(take)(cotangent, places).sum(axis=2) for places in readers]
    return jnp.concatenate(parts, axis=1), None, None


_gathered.defvjp(lambda x, index, readers: (_gathered(x, index, readers), readers), _gathered_back)
