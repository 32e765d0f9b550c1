"""Syllabus's online learning-progress sampler, after Kanitscheider et al. (arXiv 2106.14876)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from magellax.engine.curricula.base import Context, Curriculum, Distribution, Episodes, normalized, with_uniform_rest
from magellax.engine.curricula.pool import MAX_RECORDS, kept_records
from magellax.engine.settings import traced
from magellax.envs import GoalSpace


class Averages(NamedTuple):
    """Each is float32[records]."""

    episodes: jax.Array  # since the last refresh
    successes: jax.Array
    fast: jax.Array  # a moving average of the success rate at each refresh
    slow: jax.Array  # one of `fast`
    probability: jax.Array


def stride(goals: GoalSpace) -> int:
    """Every so many goals have a record: each, unless there are too many."""
    return -(-goals.capacity // MAX_RECORDS)


class SyllabusLP(Curriculum):
    """Draws solved goals by the gap between a fast and a slow average of their success, magnified near 0."""

    rate: float = traced(0.1, high=1)
    """The weight of each refresh in the averages."""
    theta: float = traced(0.1, low=1e-6, high=0.5)
    """The success that is stretched to a half. 0.5 stretches nothing."""
    uniform_share: float = traced(0.25, high=1)
    """The share of draws that are uniform."""

    def init(self, context: Context, key: jax.Array) -> Averages:
        return Averages(*jnp.zeros((len(Averages._fields), -(-context.goals.capacity // stride(context.goals)))))

    def observe(self, state: Averages, context: Context, episodes: Episodes) -> Averages:
        record, between = jnp.divmod(episodes.index, stride(context.goals))
        counts = jnp.float32(episodes.ended & (between == 0))
        return state._replace(
            episodes=state.episodes.at[record].add(counts),
            successes=state.successes.at[record].add(counts * episodes.success),
        )

    def refresh(self, state: Averages, context: Context, key: jax.Array) -> Averages:
        return jax.lax.cond(context.refresh_due, self.averaged, lambda state: state, state)

    def averaged(self, state: Averages) -> Averages:
        def stretched(p: jax.Array) -> jax.Array:
            return p * (1 - self.theta) / (p + self.theta * (1 - 2 * p))

        # As in Syllabus, a goal that was not played counts as failed.
        fast = state.fast + self.rate * (state.successes / jnp.maximum(state.episodes, 1) - state.fast)
        slow = state.slow + self.rate * (fast - state.slow)
        progress, solved = jnp.abs(stretched(fast) - stretched(slow)), fast > 0
        z = (progress - progress.mean(where=solved)) / (progress.std(where=solved) + 1e-6)
        zeros = jnp.zeros_like(fast)
        return Averages(zeros, zeros, fast, slow, normalized(jnp.where(solved, jax.nn.sigmoid(z), 0)))

    def distribution(self, state: Averages, context: Context) -> Distribution:
        index = jnp.minimum(jnp.arange(len(state.fast)) * stride(context.goals), context.goals.size - 1)
        return with_uniform_rest(index, (1 - self.uniform_share) * state.probability, state.fast)

    def goals_changed(self, state: Averages, context: Context, kept: jax.Array, key: jax.Array) -> Averages:
        record = jnp.arange(len(self.init(context, key).fast))  # a branch may have another capacity
        return kept_records(state, record * stride(context.goals) < kept)
