"""A ring buffer with masked appends, weighted sampling, and small operations on rows of arrays."""

from functools import partial
from typing import Generic, TypeVar

import chex
import jax
import jax.numpy as jnp
from flax import struct

Rows = TypeVar("Rows")


class Ring(struct.PyTreeNode, Generic[Rows]):
    """The latest `size` rows of a pytree of arrays."""

    rows: Rows  # [capacity, ...]
    cursor: jax.Array  # the next slot to write
    size: jax.Array

    @classmethod
    def empty(cls, example: Rows, capacity: int) -> "Ring[Rows]":
        rows = jax.tree.map(lambda x: jnp.zeros((capacity, *x.shape), x.dtype), example)
        return cls(rows, jnp.int32(0), jnp.int32(0))

    @property
    def capacity(self) -> int:
        return len(jax.tree.leaves(self.rows)[0])

    def add(self, rows: Rows, keep: jax.Array) -> "Ring[Rows]":
        """Append the rows where `keep` holds, in order."""
        chex.assert_rank(keep, 1)
        chex.assert_tree_shape_prefix(rows, keep.shape)
        rank = jnp.cumsum(keep)
        added = rank[-1]
        # Rows that this same call would overwrite are skipped, so that no slot is written twice.
        slots = jnp.where(
            keep & (added - rank < self.capacity), (self.cursor + rank - 1) % self.capacity, self.capacity
        )
        written = jax.tree.map(lambda old, new: old.at[slots].set(new, mode="drop"), self.rows, rows)
        return Ring(written, (self.cursor + added) % self.capacity, jnp.minimum(self.size + added, self.capacity))

    def at(self, slots: jax.Array) -> Rows:
        return jax.tree.map(lambda x: x[slots], self.rows)

    def sample(self, key: jax.Array, count: int) -> Rows:
        """Sample uniformly, with replacement. An empty ring gives zeros."""
        return self.at(jax.random.randint(key, (count,), 0, jnp.maximum(self.size, 1)))

    def sample_within(self, key: jax.Array, newest: jax.Array) -> Rows:
        """Sample row i uniformly from the `newest[i]` newest rows."""
        age = jax.random.randint(key, newest.shape, 0, jnp.maximum(jnp.minimum(newest, self.size), 1))
        return self.at((self.cursor - 1 - age) % self.capacity)

    def sample_recent(self, key: jax.Array, count: int) -> Rows:
        """Sample with linear recency weights: 1 for the oldest row, `size` for the newest."""
        # The larger of two distinct uniform numbers from 0 to size has just that distribution.
        first_key, second_key = jax.random.split(key)
        first = jax.random.randint(first_key, (count,), 0, self.size + 1)
        second = (first + 1 + jax.random.randint(second_key, (count,), 0, jnp.maximum(self.size, 1))) % (self.size + 1)
        return self.at((self.cursor - self.size + jnp.maximum(first, second) - 1) % self.capacity)


def weighted_draw(key: jax.Array, weights: jax.Array, count: int) -> jax.Array:
    """int32[count]: indices in proportion to `weights`, with replacement. If all are 0, the index is 0."""
    # A parallel cumsum has rounding error. The mask and cummax keep it from selecting a weight of 0.
    bounds = jax.lax.cummax(jnp.where(weights > 0, jnp.cumsum(weights), 0))
    # Unrolled, the binary search fuses into one kernel. On a CPU, the loop compiles faster.
    search = {method: partial(jnp.searchsorted, method=method) for method in ("scan", "scan_unrolled")}
    drawn = bounds[-1] * (1 - jax.random.uniform(key, (count,)))
    found = jax.lax.platform_dependent(bounds, drawn, cpu=search["scan"], default=search["scan_unrolled"])
    return found.astype(jnp.int32)


def true_first(mask: jax.Array) -> jax.Array:
    """`argsort(~mask, stable=True)` for bool[n], without the sort, which is slow on a CPU."""
    entry, before = jnp.arange(len(mask)), jnp.cumsum(mask) - mask
    place = jnp.where(mask, before, mask.sum() + entry - before)
    return jnp.zeros_like(entry).at[place].set(entry, unique_indices=True, mode="promise_in_bounds")


def where_rows(mask: jax.Array, chosen: Rows, other: Rows) -> Rows:
    """Take each row of a tree from `chosen` where `mask` [rows] holds, and otherwise from `other`."""
    return jax.tree.map(partial(jax.vmap(jnp.where), mask), chosen, other)


def wide_add(total: jax.Array, count: jax.Array) -> jax.Array:
    """Add to a 64-bit count that is held as uint32[2], its low and its high word."""
    low = total[0] + count.astype(jnp.uint32)
    return jnp.stack([low, total[1] + (low < total[0])])


def flattened(tree: Rows) -> Rows:
    """Merge the first two axes of every array."""
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), tree)
