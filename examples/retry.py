"""A curriculum that retries solved goals, and most of all those that the agent still expects to fail.

PYTHONPATH=examples magellax study suite --curriculum retry:Retry
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from magellax.engine.curricula import Context, Curriculum, Distribution, Episodes
from magellax.engine.settings import static, traced


class Kept(NamedTuple):
    goal: jax.Array  # int32[size], into the goal space
    doubt: jax.Array  # float32[size]; 0 in an empty slot
    competence: jax.Array  # float32[size], as of the last refresh


class Retry(Curriculum):
    size: int = static(256)
    """The solved goals to keep."""
    share: float = traced(0.5, high=1)
    """The share of draws that retry one."""

    def init(self, context: Context, key: jax.Array) -> Kept:
        return Kept(jnp.zeros(self.size, jnp.int32), jnp.zeros(self.size), jnp.zeros(self.size))

    def observe(self, state: Kept, context: Context, episodes: Episodes) -> Kept:
        new = ((episodes.index[:, None] != state.goal) | (state.doubt == 0)).all(axis=1)
        found = Kept(episodes.index, (episodes.ended & episodes.success & new) * 1.0, episodes.expected)
        both = jax.tree.map(lambda *parts: jnp.concatenate(parts), found, state)
        return jax.tree.map(lambda x: x[jnp.argsort(-both.doubt)[: self.size]], both)

    def refresh(self, state: Kept, context: Context, key: jax.Array) -> Kept:
        def rescored() -> Kept:
            competence = context.predict(context.goals.at(state.goal), False)
            return Kept(state.goal, (state.doubt > 0) * (1 - competence), competence)

        return jax.lax.cond(context.refresh_due, rescored, lambda: state)

    def distribution(self, state: Kept, context: Context) -> Distribution:
        probability = self.share * state.doubt / jnp.maximum(state.doubt.sum(), 1)
        return Distribution(state.goal, probability, state.competence, uniform=1 - probability.sum())
