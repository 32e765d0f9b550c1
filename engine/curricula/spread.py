"""A curriculum for groups of completions, which teach only as far as their rewards differ."""

import jax
import jax.numpy as jnp

from magellax.engine.curricula.base import Context, Distribution, Exploring, normalized, with_uniform_rest
from magellax.engine.curricula.pool import Pool, empty_pool, rescore
from magellax.engine.settings import static, traced
from magellax.envs import GoalSpace


class Spread(Exploring):
    """Draws each pooled goal in proportion to the predicted spread of its outcomes, and not only the best."""

    epsilon_end: float = traced(0.05, high=1)
    """The final share of uniform draws."""
    epsilon_decay: float = traced(20.0, low=1e-6)
    """The decay's time constant, in updates."""
    pool_size: int = static(1024)
    """Goals sampled and scored at each refresh."""
    power: float = traced(0.5, low=1e-3, high=8)
    """A goal's weight is c(1 - c) to this power, for its competence c. At 0.5 that is the size of GRPO's gradient."""

    def init(self, context: Context, key: jax.Array) -> Pool:
        return empty_pool(context, self.pool_size)

    def refresh(self, state: Pool, context: Context, key: jax.Array) -> Pool:
        return jax.lax.cond(context.refresh_due, lambda: rescore(state, context, key, compare=False), lambda: state)

    def distribution(self, state: Pool, context: Context) -> Distribution:
        weight = normalized(jnp.where(state.real, (state.competence * (1 - state.competence)) ** self.power, 0))
        return with_uniform_rest(state.index, (1 - self.epsilon(context.updates)) * weight, state.competence)

    def goals_scored(self, goals: GoalSpace) -> int:
        return self.pool_size
