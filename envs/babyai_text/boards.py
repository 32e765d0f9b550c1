"""Bitboards: sets of a room's 64 cells, so that object placement and flood fill take a few integer operations."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from magellax.envs.babyai_text.things import AHEAD


class Board(NamedTuple):
    """A set of cells, held in two uint32 words because JAX has no 64-bit integers by default."""

    north: Any  # cells 0 to 31
    south: Any

    @classmethod
    def of(cls, cells: jax.Array) -> "Board":
        """Make the set of one cell or of distinct cells. A number outside 0 to 63 is shifted out, and so ignored."""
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
        return _popcount(self.north) + _popcount(self.south)

    def moved(self, by: int) -> "Board":
        if by > 0:
            return Board(self.north << by, self.south << by | self.north >> (32 - by))
        return Board(self.north >> -by | self.south << (32 + by), self.south >> -by)

    def grown(self) -> "Board":
        """Add the 4-neighbours of each cell. The cells must be floor, so that no row wraps around."""
        east, south, west, north = map(self.moved, AHEAD.tolist())
        return self | east | south | west | north

    def flooded(self, free: "Board") -> "Board":
        """Flood-fill from these cells, and return the cells of `free` that are reached."""

        def widen(boards: tuple[Board, Board]) -> tuple[Board, Board]:
            return boards[0].grown() & free, boards[0]

        return jax.lax.while_loop(lambda boards: ~(boards[0] - boards[1]).is_empty, widen, widen((self, self)))[0]

    def cell(self, rank: jax.Array) -> jax.Array:
        """Find the set's cell number `rank`, counting from 0, by bisection."""
        in_south = rank >= _popcount(self.north)
        word, rank = jnp.where(in_south, self.south, self.north), rank - in_south * _popcount(self.north)
        found = jnp.uint32(0)
        for width in (16, 8, 4, 2, 1):
            found += jnp.uint32(width) * (_popcount(word & ((1 << (found + width)) - 1)) <= rank)
        return found.astype(jnp.int32) + 32 * in_south


FLOOR = Board(np.uint32(0x7E7E7E00), np.uint32(0x007E7E7E))


def _popcount(word: jax.Array) -> jax.Array:
    return jax.lax.population_count(word).astype(jnp.int32)
