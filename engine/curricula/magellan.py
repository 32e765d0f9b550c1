"""MAGELLAN (Gaven et al., 2025): practise where predicted competence is changing."""

import jax

from magellax.engine.curricula.base import Context, Distribution, Exploring, normalized, with_uniform_rest
from magellax.engine.curricula.pool import Pool, absolute_learning_progress, empty_pool, require_records, rescore
from magellax.engine.settings import static, traced
from magellax.envs import GoalSpace


class Magellan(Exploring):
    """Draws in proportion to the estimator's absolute learning progress, or uniformly with probability epsilon."""

    pool_size: int | None = static(None)
    """Goals sampled and scored at each refresh. None scores every goal, which is the paper's rule."""
    alp_floor: float = traced(0.01, high=1)
    """ALP under this counts as 0."""

    def check(self, goals: GoalSpace) -> None:
        if self.pool_size is None:
            require_records(goals, "the exact ALP rule", "set curriculum.pool_size, for example to 4096")

    def init(self, context: Context, key: jax.Array) -> Pool:
        return empty_pool(context, self.pool_size)

    def refresh(self, state: Pool, context: Context, key: jax.Array) -> Pool:
        return jax.lax.cond(context.refresh_due, lambda: rescore(state, context, key), lambda: state)

    def distribution(self, state: Pool, context: Context) -> Distribution:
        alp = state.real * absolute_learning_progress(state.competence, state.earlier, self.alp_floor)
        return with_uniform_rest(state.index, (1 - self.epsilon(context.updates)) * normalized(alp), state.competence)

    def goals_scored(self, goals: GoalSpace) -> int:
        return goals.capacity if self.pool_size is None else 2 * self.pool_size
