"""After a change of world, each solved goal must be solved again, as it may have become impossible.

Follow-up and review favour low competence, so such goals would otherwise take most of their draws for good.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from magellax.engine.curricula.base import Episodes
from magellax.engine.curricula.frontier import Solved

TRIES = 16  # at a chance of 0.2, 97% of goals pass


class Retrial(NamedTuple):
    """For each slot of `Solved`, the goal that has yet to be solved again. Each array is int32[slots]."""

    goal: jax.Array  # or -1
    failures: jax.Array

    @classmethod
    def none(cls, slots: int) -> "Retrial":
        return cls(jnp.full(slots, -1, jnp.int32), jnp.zeros(slots, jnp.int32))

    def opened(self, solved: Solved, changed: jax.Array) -> "Retrial":
        """If the world has changed, put every solved goal on trial. One that already is keeps its count."""
        goal = jnp.where(changed & (solved.doubt > 0), solved.index, self.goal)
        return Retrial(goal, self.failures * (goal == self.goal))

    def observed(self, episodes: Episodes) -> "Retrial":
        slot = episodes.index % len(self.goal)
        tried = episodes.ended & (self.goal[slot] == episodes.index)
        passed = jnp.zeros(len(self.goal), bool).at[slot].max(tried & episodes.success)
        return Retrial(jnp.where(passed, -1, self.goal), self.failures.at[slot].add(tried & ~episodes.success))

    def failed(self, solved: Solved) -> jax.Array:
        """bool[slots]: the goals to give up. A later success admits one again."""
        return (self.goal == solved.index) & (self.failures >= TRIES)
