"""Sets of a room's 64 cells as bits, so that scattering and flooding take a few integer operations."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from magellax.envs.babyai_text.things import AHEAD


class Board(NamedTuple):
    """Two uint32 words, as JAX has no 64-bit integers by default."""

    north: Any  # cells 0 to 31
    south: Any

    @classmethod
    def of(cls, cells: jax.Array) -> "Board":
        """One cell, or distinct cells. A number that is no cell is shifted out, and so counts as none."""
        words = (jnp.uint32(1) << (cells - first).astype(jnp.uint32) for first in (0, 32))
        return cls(*(word.sum() for word in words))

    def __or__(self, other: "Board") -> "Board":
        return Board(self.north | other.north, self.south | other.south)

    def __and__(self, other: "Board") -> "Board":
        return Board(self.north & other.north, self.south & other.south)

    def __sub__(self, other: "Board") -> "Board":
        return Board(self.north & ~other.north, self.south & ~other.south)

    @property
    def is_empty(self) -> jax.Array:
        return (self.north | self.south) == 0

    @property
    def size(self) -> jax.Array:
        return _ones(self.north) + _ones(self.south)

    def moved(self, by: int) -> "Board":
        if by > 0:
            return Board(self.north << by, self.south << by | self.north >> (32 - by))
        return Board(self.north >> -by | self.south << (32 + by), self.south >> -by)

    def grown(self) -> "Board":
        """With the 4-neighbours of its cells, which must be floor, so that no row wraps around."""
        east, south, west, north = map(self.moved, AHEAD.tolist())
        return self | east | south | west | north

    def flooded(self, free: "Board") -> "Board":
        """The cells of `free` that can be walked to."""

        def widen(boards: tuple[Board, Board]) -> tuple[Board, Board]:
            return boards[0].grown() & free, boards[0]

        return jax.lax.while_loop(lambda boards: ~(boards[0] - boards[1]).is_empty, widen, widen((self, self)))[0]

    def cell(self, rank: jax.Array) -> jax.Array:
        """The cell that has `rank` others before it, by bisection."""
        skips = rank >= _ones(self.north)
        word, rank = jnp.where(skips, self.south, self.north), rank - skips * _ones(self.north)
        found = jnp.uint32(0)
        for width in (16, 8, 4, 2, 1):
            found += jnp.uint32(width) * (_ones(word & ((1 << (found + width)) - 1)) <= rank)
        return found.astype(jnp.int32) + 32 * skips


FLOOR = Board(np.uint32(0x7E7E7E00), np.uint32(0x007E7E7E))


def _ones(word: jax.Array) -> jax.Array:
    return jax.lax.population_count(word).astype(jnp.int32)
