"""MAGELLAN, plus replay of solved goals (follow-up) and hard goals (long shots)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from magellax.engine.curricula.base import Context, Distribution, Episodes, Exploring, normalized, with_uniform_rest
from magellax.engine.curricula.pool import Pool, absolute_learning_progress, empty_pool, rescore
from magellax.engine.curricula.solved import Solved, surprise_of
from magellax.engine.settings import static, traced
from magellax.envs import GoalSpace


class FrontierState(NamedTuple):
    pool: Pool
    solved: Solved


class Frontier(Exploring):
    """Samples by ALP, and also retries solved goals: one success shows that a goal is feasible before ALP does."""

    epsilon_end: float = traced(0.125, high=1)
    """The final share of uniform draws, among those that are not follow-up."""
    epsilon_decay: float = traced(150.0, low=1e-6)
    """The decay's time constant, in updates."""
    pool_size: int = static(2048)
    """Goals sampled and scored at each refresh."""
    solved_size: int = static(512)
    """Solved goals kept for follow-up, that is, for retrying."""
    alp_floor: float = traced(0.05, high=1)
    """ALP under this counts as 0."""
    follow_up_share: float = traced(0.4, high=1)
    """The largest share of draws that go to solved goals."""
    follow_up_power: float = traced(2.5, low=1e-3)
    """A solved goal's weight is (1 - competence) to this power."""
    goal_share: float = traced(0.04, high=1)
    """The maximum share of draws that retry any one solved goal."""
    long_shot_share: float = traced(0.6, high=1)
    """Of the remaining non-uniform draws, the share for long shots (goals of low competence). The rest use ALP."""
    long_shot_power: float = traced(0.45, low=1e-3)
    """A long shot's weight is competence to this power, times (1 - competence) to follow_up_power."""

    def init(self, context: Context, key: jax.Array) -> FrontierState:
        return FrontierState(empty_pool(context, self.pool_size), Solved.empty(self.solved_size))

    def observe(self, state: FrontierState, context: Context, episodes: Episodes) -> FrontierState:
        return state._replace(solved=state.solved.admit(episodes.index, surprise_of(episodes)))

    def refresh(self, state: FrontierState, context: Context, key: jax.Array) -> FrontierState:
        def rescored() -> FrontierState:
            index, doubt = state.solved
            doubt = jnp.where(doubt > 0, 1 - context.predict(context.goals.at(index), False), 0)
            return FrontierState(rescore(state.pool, context, key), Solved(index, doubt))

        return jax.lax.cond(context.refresh_due, rescored, lambda: state)

    def distribution(self, state: FrontierState, context: Context) -> Distribution:
        pool, solved = state
        weight = solved.doubt**self.follow_up_power
        follow_up = normalized(weight) * jnp.minimum(self.follow_up_share, self.goal_share * weight.sum())

        competence = pool.competence
        alp = pool.real * absolute_learning_progress(competence, pool.earlier, self.alp_floor)
        long_shot = pool.real * competence**self.long_shot_power * (1 - competence) ** self.follow_up_power
        chosen = (1 - self.long_shot_share) * normalized(alp) + self.long_shot_share * normalized(long_shot)
        chosen *= 1 - self.epsilon(context.updates)
        # Once the pool is scored, uniform draws come from it too, so that every episode has a prediction.
        from_pool = (1 - follow_up.sum()) * (chosen + (1 - chosen.sum()) * pool.real / self.pool_size)
        return with_uniform_rest(
            jnp.concatenate([pool.index, solved.index]),
            jnp.concatenate([from_pool, follow_up]),
            jnp.concatenate([competence, 1 - solved.doubt]),
        )

    def goals_changed(self, state: FrontierState, context: Context, kept: jax.Array, key: jax.Array) -> FrontierState:
        solved = jax.tree.map(lambda x: jnp.where(state.solved.index < kept, x, 0), state.solved)
        return FrontierState(empty_pool(context, self.pool_size), solved)

    def goals_scored(self, goals: GoalSpace) -> int:
        return 2 * self.pool_size + self.solved_size
