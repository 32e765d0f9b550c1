"""A table of fixed size for goals that have been solved."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from magellax.engine.curricula.base import Episodes


class Solved(NamedTuple):
    """A hash table of goals solved at least once. Goal i maps to slot i % slots."""

    index: jax.Array  # type: ignore[assignment]  # int32[slots]
    doubt: jax.Array  # float32[slots]: 1 - competence, and 0 in an empty slot

    @classmethod
    def empty(cls, slots: int) -> "Solved":
        return cls(jnp.zeros(slots, jnp.int32), jnp.zeros(slots))

    def insert(self, index: jax.Array, doubt: jax.Array) -> "Solved":
        """Insert goals. A slot keeps the highest `doubt`; ties go to the higher index, so order is irrelevant."""
        slot = index % len(self.index)
        max_doubt = self.doubt.at[slot].max(doubt)
        wins = (doubt == max_doubt[slot]) & (doubt > self.doubt[slot])
        winner = jnp.full_like(self.index, -1).at[slot].max(jnp.where(wins, index, -1))
        return Solved(jnp.where(winner < 0, self.index, winner), max_doubt)

    def admit(self, index: jax.Array, doubt: jax.Array) -> "Solved":
        """Insert new goals. A stored goal keeps its score, as a refresh may have renewed it since the episode began."""
        slot = index % len(self.index)
        stored = (self.index[slot] == index) & (self.doubt[slot] > 0)
        return self.insert(index, jnp.where(stored, 0, doubt))


def surprise_of(episodes: Episodes) -> jax.Array:
    """For each success, the chance of failure that was predicted for it. Other entries are 0."""
    return jnp.where(episodes.ended & episodes.success, 1 - episodes.expected, 0)
