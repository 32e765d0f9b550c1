"""Tokens sit in a padded grid of *slots* for attention, and in a dense list of *rows* for everything else.

Padding gets no row, and slots with equal activations (a prefix common to several texts) share one.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from magellax.models.attention import MASKED, Mask
from magellax.models.lexicon import PAD


class Packing(struct.PyTreeNode):
    """Maps between slots and rows. An index past the end is padding: it reads zeros, and its gradient is dropped."""

    row: jax.Array  # int32[batch, slots]: each slot's row
    slot: jax.Array  # int32[rows]: each row's first slot, in the flattened grid
    count: jax.Array  # int32: the rows in use, which come first
    block: int = struct.field(pytree_node=False)  # the rows that go through a matmul together

    @property
    def filled(self) -> jax.Array:
        """The slots that hold a token: bool[batch, slots]."""
        return self.row < len(self.slot)

    def to_rows(self, slots: jax.Array) -> jax.Array:
        """Gathers [rows, ...] from [batch, slots, ...]."""
        return take(slots.reshape(self.row.size, *slots.shape[2:]), self.slot)

    def to_slots(self, rows: jax.Array) -> jax.Array:
        """Gathers [batch, slots, ...] from [rows, ...]."""
        return take(rows, self.row)

    def to_groups(self, rows: jax.Array) -> jax.Array:
        """Gathers [groups, tokens, ...] from [rows, ...]. Attention runs within a group, here one state's slots."""
        return self.to_slots(rows)

    def from_groups(self, groups: jax.Array) -> jax.Array:
        return self.to_rows(groups)

    def mask(self, keys: "Packing", bias: jax.Array | None, sees: np.ndarray | None, dtype: Any) -> Mask:
        """Builds the mask from these queries to `keys`, given a state's bias[heads, query slots, key slots].

        `sees` is as in `Inputs`. A mask that is too large to keep in float32 takes `dtype`.
        """
        if sees is not None:
            bias = jnp.where((sees == np.arange(len(sees)))[None], 0.0 if bias is None else bias, MASKED)
        return Mask(None if bias is None else bias[None], keys.filled)


class Dense(Packing):
    """A packing with a row for every slot, padding included. It needs no gather and no loop."""

    def to_rows(self, slots: jax.Array) -> jax.Array:
        return slots.reshape(self.row.size, *slots.shape[2:])

    def to_slots(self, rows: jax.Array) -> jax.Array:
        return rows.reshape(*self.row.shape, *rows.shape[1:])


def dense(filled: jax.Array) -> Dense:
    slots = jnp.arange(filled.size)
    return Dense(
        jnp.where(filled, slots.reshape(filled.shape), filled.size), slots, jnp.int32(filled.size), filled.size
    )


def take(table: jax.Array, index: jax.Array) -> jax.Array:
    return jnp.take(table, index, axis=0, mode="fill", fill_value=0)


def pack(filled: jax.Array, block_overhead: int, owner: jax.Array | None = None) -> Packing:
    """Gives rows to the slots in filled[batch, slots]. A slot uses the row of its `owner`, a flat index, if given.

    There is room for every slot, in whole blocks, so nothing is ever cut.
    """
    slots = jnp.arange(filled.size)
    block = block_size(filled.size, block_overhead)
    size = -(-filled.size // block) * block
    owner = slots if owner is None else owner.ravel()
    owns = filled.ravel() & (owner == slots)
    rank = jnp.cumsum(owns) - 1
    return Packing(
        row=jnp.where(filled, rank[owner].reshape(filled.shape), size),
        slot=jnp.full(size, filled.size).at[jnp.where(owns, rank, size)].set(slots, mode="drop"),
        count=owns.sum(),
        block=block,
    )


def block_size(slots: int, overhead: int) -> int:
    """Chooses the rows of a block. Each costs `overhead` rows to start, and half of the last is wasted. With half the
    slots in use, the square root below minimises the sum. A small grid is one block, and a larger one is cut evenly."""
    block = 64 * max(round(math.sqrt(slots * overhead) / 64), 1)
    return slots if slots <= 2 * block else 16 * -(-slots // (16 * round(slots / block)))


def prefix_owners(texts: jax.Array) -> jax.Array:
    """Finds, for each token of texts[texts, tokens], its flat index in the first text that has the same prefix."""
    length = texts.shape[1]
    position = jnp.arange(length)

    def owners(text: jax.Array) -> jax.Array:
        common = jnp.where((texts == text) & (text != PAD), length, position).min(-1)  # [texts]
        return (common[:, None] > position).argmax(0) * length + position

    # Every pair of texts is compared; batches keep the memory for that linear.
    return jax.vmap(owners)(texts) if len(texts) <= 512 else jax.lax.map(owners, texts, batch_size=512)
