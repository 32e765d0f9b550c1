"""Reads on from stored keys and values: one more token of each completion, or many more of each stem."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from magellax.models.lexicon import PAD
from magellax.models.pretrained.blocks import is_ragged, map_by_length
from magellax.models.pretrained.branches import KV, visibility
from magellax.models.pretrained.layers import matmul
from magellax.models.pretrained.packing import Packing
from magellax.models.pretrained.transformer import LAYERS, Layer, Transformer


class Stem(NamedTuple):
    """What a group's completions continue: the prompt or, for T5, the start token and the encoder's output."""

    cached: KV  # [layers, key heads, prompts, slots, head_width]
    lengths: jax.Array  # int32[prompts]
    encoded: tuple[jax.Array, Packing] | None


class Cache(NamedTuple):
    """The completions that are being written. Each has a row."""

    packing: Packing  # of the grid [prompts, group]
    own: jax.Array  # [layers, 2, key heads, rows, slots, head_width]: keys, then values

    @classmethod
    def empty(cls, stem: Stem, packing: Packing, slots: int) -> "Cache":
        layers, heads, _, _, width = stem.cached.keys.shape
        return cls(packing, jnp.zeros((layers, 2, heads, len(packing.slot), slots, width), stem.cached.keys.dtype))

    def keep(self, rows: jax.Array) -> "Cache":
        """Drops all but these rows."""
        grid, slot = self.packing.row, self.packing.slot[rows]
        row = jnp.full(grid.size, len(rows)).at[slot].set(jnp.arange(len(rows))).reshape(grid.shape)
        packing = Packing(row, slot, jnp.int32(len(rows)), len(rows))
        return Cache(packing, jnp.take(self.own, rows, axis=3, mode="clip"))


def read_next(
    model: Transformer, joined: Any, stem: Stem, cache: Cache, tokens: jax.Array, slot: jax.Array, size: int
) -> tuple[jax.Array, Cache]:
    """Adds tokens[rows] to the cache at `slot`, and reads its first `size` slots. Also returns the final states."""
    arch, stack, packing = model.config.arch, model.decoder, cache.packing
    lengths = packing.to_rows(jnp.broadcast_to(stem.lengths[:, None], packing.row.shape))
    mask = visibility(stack, lengths[:, None], slot[None], stem.cached.keys.shape[-2], size)
    view = stack.views(lengths + slot, mask)
    memory = stack.memory(stem.encoded, packing, absorbed=True)

    def by_head(rows: jax.Array) -> jax.Array:  # [key heads, rows, heads of each, head_width]
        return rows.reshape(len(rows), arch.key_heads, -1, arch.head_width).swapaxes(0, 1)

    # The cache is the scan's carry, which is updated in place. As a scanned variable it would be copied for each token.
    def step(layer: Layer, carry: Any, index: jax.Array, local: Any, past: KV, joined: Any) -> Any:
        (x, own), (angles, mask) = carry, view(local)

        def pattern(q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, jax.Array]:
            new = jnp.where(np.arange(2).reshape(2, 1, 1, 1, 1) == 0, by_head(k), by_head(v))
            stored = jax.lax.dynamic_update_slice(own, new[None], (index, 0, 0, 0, slot, 0))
            part = 1, 1, *own.shape[2:4], size, arch.head_width
            read = KV(*(jax.lax.dynamic_slice(stored, (index, half, 0, 0, 0, 0), part)[0, 0] for half in range(2)))
            bias = mask.reshape(len(q), min(arch.key_heads, mask.shape[1]), -1, mask.shape[-1])
            attended = _attend(by_head(q), past, read, bias.swapaxes(0, 1), packing, arch.attention_scale)
            return attended.swapaxes(0, 1).reshape(q.shape), stored

        return layer(x, packing, angles, pattern, memory, joined=joined), None

    with jax.named_scope(LAYERS):
        layers = jnp.arange(stack.depth), stack.local, stem.cached, joined
        (x, own), _ = stack.scan(step, (model.embed(tokens), cache.own), *layers)
    return stack.norm(x), Cache(packing, own)


def read_more(model: Transformer, stem: Stem, tokens: jax.Array, packing: Packing) -> tuple[jax.Array, Stem]:
    """Appends tokens[stems, count] to the stems, which must have room. Also returns the final states [rows, width]."""
    arch, stack, (stems, count) = model.config.arch, model.decoder, tokens.shape
    lengths, before = stem.lengths[:, None], stem.cached.keys.shape[-2]
    mask = visibility(stack, lengths, np.arange(count), before, count)
    view = stack.views(packing.to_rows(lengths + np.arange(count)), mask)

    def by_head(rows: jax.Array) -> jax.Array:  # [key heads, stems, heads of each, count, head_width]
        slots = packing.to_slots(rows).reshape(stems, count, arch.key_heads, -1, arch.head_width)
        return slots.transpose(2, 0, 3, 1, 4)

    def attend(q: jax.Array, past: KV, new: KV, bias: jax.Array) -> jax.Array:
        held = past.keys.shape[-2]
        logits = [matmul("hbrqd,hbkd->hbrqk", q, part.keys, jnp.float32) for part in (past, new)]
        weights = jax.nn.softmax(jnp.concatenate(logits, axis=-1) * arch.attention_scale + bias)
        attended = matmul("hbrqk,hbkd->hbrqd", weights[..., :held], past.values, jnp.float32)
        return attended + matmul("hbrqk,hbkd->hbrqd", weights[..., held:], new.values, jnp.float32)

    def attend_each(q: jax.Array, past: KV, new: KV, bias: jax.Array) -> jax.Array:
        def one(size: int, index: jax.Array) -> jax.Array:
            own: Any = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, index, 1, axis=1), (q, past, new))
            seen = jnp.concatenate([bias[index][..., :size], bias[index][..., before:]], axis=-1)
            return attend(own[0], jax.tree.map(lambda x: x[:, :, :size], own[1]), own[2], seen)[:, 0]

        # A stem that has ended, or that repeats another, has no rows of its own.
        owns = jnp.zeros(stems, bool).at[packing.slot // count].set(True, mode="drop")
        return map_by_length(one, before, owns * jnp.maximum(stem.lengths, 1), jnp.arange(stems)).swapaxes(0, 1)

    def step(layer: Layer, x: jax.Array, local: Any, past: KV) -> tuple[jax.Array, KV]:
        angles, bias = view(local)

        def pattern(q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, KV]:
            new = KV(by_head(k)[:, :, 0], by_head(v)[:, :, 0])
            attended = (attend_each if is_ragged(packing, before) else attend)(by_head(q), past, new, bias)
            return packing.to_rows(attended.transpose(1, 3, 0, 2, 4).reshape(stems, count, -1).astype(q.dtype)), new

        return layer(x, packing, angles, pattern, None)

    with jax.named_scope(LAYERS):
        x, new = stack.scan(step, model.embed(packing.to_rows(tokens)), stack.local, stem.cached)

    def append(old: jax.Array, new: jax.Array) -> jax.Array:
        """One pass over the cache, in place. For a scatter, XLA would transpose it there and back."""
        place = (np.arange(before) - lengths)[None, None, ..., None]
        return jnp.where(place < 0, old, jnp.take_along_axis(new, place.clip(0, count - 1), axis=3, mode="clip"))

    cached = jax.tree.map(append, stem.cached, new)
    return stack.norm(x), Stem(cached, stem.lengths + (tokens != PAD).sum(axis=-1), None)


def _attend(q: jax.Array, past: KV, own: KV, bias: jax.Array, packing: Packing, scale: float) -> jax.Array:
    """Attention of q[key heads, rows, heads of each, head_width]. A prompt's keys are read once for its group."""

    def with_prompt(pattern: str, rows: jax.Array, table: jax.Array) -> jax.Array:
        grouped = jnp.moveaxis(packing.to_slots(rows.swapaxes(0, 1)), 2, 0)
        return packing.to_rows(jnp.moveaxis(matmul(pattern, grouped, table, jnp.float32), 0, 2)).swapaxes(0, 1)

    before = past.keys.shape[-2]
    logits = with_prompt("hbgrd,hbkd->hbgrk", q, past.keys), matmul("hnrd,hnkd->hnrk", q, own.keys, jnp.float32)
    weights = jax.nn.softmax(jnp.concatenate(logits, axis=-1) * scale + bias)
    attended = matmul("hnrk,hnkd->hnrd", weights[..., before:], own.values, jnp.float32)
    return (attended + with_prompt("hbgrk,hbkd->hbgrd", weights[..., :before], past.values)).astype(q.dtype)
