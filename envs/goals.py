"""Goal spaces. A goal is a row of integers looked up by index, so a space can be sampled without being listed."""

from typing import Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct


@runtime_checkable
class GoalSpace(Protocol):
    """A pytree that maps the indices 0 to `size` - 1 to distinct goals."""

    @property
    def size(self) -> jax.Array:
        """The number of goals, as an int32 array. It is traced, so it can change with no recompile."""

    @property
    def capacity(self) -> int:
        """A static bound on `size`: the length of a table with one record for each goal."""

    def at(self, index: jax.Array) -> jax.Array:
        """Look up the goals at int[...] indices, as int32[..., goal width]."""


class GoalList(struct.PyTreeNode):
    """An explicit list of goals, one per row, optionally padded to leave room for more."""

    rows: jax.Array  # int32[capacity, goal width]; rows past `size` repeat the first
    size: jax.Array

    @classmethod
    def of(cls, rows: np.ndarray | jax.Array, capacity: int | None = None) -> "GoalList":
        rows = np.asarray(rows, np.int32)
        if rows.ndim != 2 or len(rows) == 0:
            raise ValueError(f"a goal list needs at least one row of integers, but got shape {rows.shape}")
        capacity = len(rows) if capacity is None else capacity
        if capacity < len(rows):
            raise ValueError(f"{len(rows):,} goals do not fit in a goal capacity of {capacity:,}")
        padding = np.broadcast_to(rows[0], (capacity - len(rows), rows.shape[1]))
        return cls(jnp.asarray(np.concatenate([rows, padding])), jnp.asarray(np.int32(len(rows))))

    @property
    def capacity(self) -> int:
        return self.rows.shape[-2]

    def at(self, index: jax.Array) -> jax.Array:
        return self.rows[index]


class GoalProduct(struct.PyTreeNode):
    """The Cartesian product of `range(radices[i])` over the columns i, never listed. The last column varies fastest."""

    radices: tuple[int, ...] = struct.field(pytree_node=False)

    def __post_init__(self) -> None:
        if not 0 < self.capacity < 2**31:
            raise ValueError(f"a goal space holds 1 to 2**31 - 1 goals, but {self.radices} gives {self.capacity:,}")

    @property
    def size(self) -> jax.Array:
        return jnp.int32(self.capacity)

    @property
    def capacity(self) -> int:
        return int(np.prod(self.radices, dtype=object))

    def at(self, index: jax.Array) -> jax.Array:
        return jnp.stack(jnp.unravel_index(index, self.radices), axis=-1).astype(jnp.int32)


def rows_of(goals: GoalSpace) -> np.ndarray:
    """List all the goals of a space on the host."""
    size = int(goals.size)
    return np.asarray(goals.rows)[:size] if isinstance(goals, GoalList) else np.asarray(goals.at(jnp.arange(size)))
