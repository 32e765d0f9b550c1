"""Packing for accelerators: the tokens of a few states lie end to end in each bin, and all bins have one length.

Shapes are fixed and no layer loops. Attention runs within a bin, under a mask that keeps its states apart. A bin is
sized for typical text, so a state may overflow: it then gets no rows, and the caller must pass it again.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from magellax.models.attention import MASKED, Mask
from magellax.models.pretrained.layers import matmul
from magellax.models.pretrained.packing import Packing

MIN_BINNED = 64  # states. Fewer vary too much in length to share bins, and cost too little to repay it

_ALIGNMENT = 8  # rows; fused attention needs it
_STATES_IN_A_BIN = (2, 4, 6, 8)  # even, so that `deal` pairs long states with short ones
_ATTENTION_DOUBLES_AT = 4096  # the bin length at which a token's attention costs as much as its matmuls
_HEADROOM = 1.04  # over the fullest bin in the trials, as text drifts while a policy learns
_TRIALS, _TRIAL_BATCH = 64, 256


class Bins(NamedTuple):
    """How many states share a bin, and its rows in each stack of layers: T5's encoder, then the decoder."""

    states: int
    rows: tuple[int, ...]


class Binned(Packing):
    """A packing whose rows are split into `bins` equal bins. All the rows of a state are in one bin."""

    bins: int = struct.field(pytree_node=False, default=1)

    def to_groups(self, rows: jax.Array) -> jax.Array:
        return rows.reshape(self.bins, -1, *rows.shape[1:])

    def from_groups(self, groups: jax.Array) -> jax.Array:
        return groups.reshape(-1, *groups.shape[2:])

    def mask(self, keys: Packing, bias: jax.Array | None, sees: np.ndarray | None, dtype: Any) -> Mask:
        """A TPU gathers single values slowly, so this gathers whole rows, and picks their columns by a product."""
        state, slot = jnp.divmod(self.to_groups(self.slot), self.row.shape[1])  # [bins, queries]
        key_state, key_slot = jnp.divmod(keys.to_groups(keys.slot), keys.row.shape[1])  # [bins, keys]
        columns = jax.nn.one_hot(key_slot, keys.row.shape[1], dtype=dtype)
        visible = state[:, :, None] == key_state[:, None]
        if sees is not None:  # the row of a shared prefix may belong to another branch's slot, so compare rows
            same_row = (keys.row[:, :, None] == keys.row[:, None]).astype(dtype)
            seen = matmul("qs,nsk->nqk", jnp.asarray(sees == np.arange(len(sees))), same_row)  # [states, slots, slots]
            visible &= matmul("bqs,bks->bqk", seen[state, slot], columns) > 0
        # An unused row attends to every key, as a fully masked softmax gives NaN in a fused kernel's gradient.
        visible |= (state == len(self.row))[..., None]
        if bias is None:
            return Mask(jnp.where(visible[:, None], 0, MASKED).astype(dtype))
        rows = bias.astype(dtype)[jnp.arange(len(bias))[:, None], slot[:, None]]  # [bins, heads, queries, key slots]
        return Mask(jnp.where(visible[:, None], matmul("bhqs,bks->bhqk", rows, columns), MASKED))


def padded_bins(slots: Sequence[int]) -> Bins:
    """Returns bins of one state each, with a row for every slot."""
    return Bins(1, tuple(_aligned(count) if count > 1 else 1 for count in slots))


def fit_bins(sizes: np.ndarray, slots: Sequence[int]) -> Bins:
    """Finds the cheapest bins that hold random batches of a sample, whose states need sizes[states, stacks] rows."""
    trials = np.random.default_rng(0).choice(sizes, (_TRIALS, _TRIAL_BATCH))

    def fitted(states: int) -> Bins:
        fullest = np.max(
            [_with_empty_state(batch, np)[deal(batch, states, np)].sum(1).max(0) for batch in trials], axis=0
        )
        rows = (min(_HEADROOM * rows, states * limit) for rows, limit in zip(fullest, slots, strict=True))
        return Bins(
            states, tuple(_aligned(size) if limit > 1 else states for size, limit in zip(rows, slots, strict=True))
        )

    def cost(bins: Bins) -> float:
        return sum(rows * (1 + rows / _ATTENTION_DOUBLES_AT) for rows in bins.rows) / bins.states

    return min([padded_bins(slots), *map(fitted, _STATES_IN_A_BIN)], key=cost)


def deal(sizes: Any, states: int, xp: Any = jnp) -> Any:
    """Assigns states to int[bins, states] in snake order, longest first. The index `len(sizes)` is padding."""
    bins = -(-len(sizes) // states)
    order = xp.argsort(-sizes[:, 0], stable=True) if states > 1 else xp.arange(len(sizes))
    rounds = xp.pad(order, (0, bins * states - len(sizes)), constant_values=len(sizes)).reshape(states, bins)
    return xp.where(xp.arange(states)[:, None] % 2, rounds[:, ::-1], rounds).T


def place(sizes: jax.Array, bins: Bins) -> tuple[jax.Array, jax.Array]:
    """Places states of sizes[batch, stacks]. Returns their first rows, or -1, and bool[batch] for those that fit."""
    members, capacity = deal(sizes, bins.states), np.array(bins.rows)
    own = _with_empty_state(sizes, jnp)[members]  # [bins, states, stacks]
    end = jnp.cumsum(own, axis=1)
    first = np.arange(len(members))[:, None, None] * capacity + end - own
    first = jnp.where((end <= capacity).all(-1, keepdims=True), first, -1)
    first = jnp.zeros_like(sizes).at[members].set(first, mode="drop", unique_indices=True)
    return first, (first[:, 0] >= 0) | (sizes[:, 0] == 0)


def owned(filled: jax.Array, owner: jax.Array) -> jax.Array:
    """Returns bool[batch, slots]: the slots that need a row of their own. `owner` is a slot of the same state."""
    return filled & (owner == jnp.arange(filled.shape[1]))


def pack_bins(filled: jax.Array, owner: jax.Array, first: jax.Array, bins: int, capacity: int) -> Binned:
    """Gives each state consecutive rows from its first[batch] on, or none where that is -1."""
    size, filled = bins * capacity, filled & (first[:, None] >= 0)
    owns = owned(filled, owner)
    own_row = first[:, None] + jnp.cumsum(owns, axis=1) - 1
    slots = jnp.arange(filled.size).reshape(filled.shape)
    return Binned(
        row=jnp.where(filled, jnp.take_along_axis(own_row, owner, axis=1, mode="clip"), size),
        slot=jnp.full(size, filled.size).at[jnp.where(owns, own_row, size)].set(slots, mode="drop"),
        count=jnp.int32(size),
        block=size,
        bins=bins,
    )


def _with_empty_state(sizes: Any, xp: Any) -> Any:
    return xp.pad(sizes, ((0, 1), (0, 0)))


def _aligned(rows: float) -> int:
    return int(-(-rows // _ALIGNMENT) * _ALIGNMENT)
