"""Two baselines that select the top goals by predicted competence alone, without learning progress."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from magellax.engine.curricula.base import Context, Curriculum, Distribution, normalized, with_uniform_rest
from magellax.engine.curricula.pool import empty_pool, require_records, rescore
from magellax.engine.settings import static, traced
from magellax.envs import GoalSpace


class Shortlist(NamedTuple):
    """Each is [entries], best first."""

    index: jax.Array  # type: ignore[assignment]
    competence: jax.Array
    real: jax.Array


class Shortlisting(Curriculum):
    """Draws a `top_share` of goals from the pool's top scorers, and the rest uniformly."""

    pool_size: int | None = static(4096)
    """Goals sampled and scored at each refresh. None scores every goal."""
    top_size: int = static(128)
    """The top scorers kept until the next refresh."""
    top_share: float = traced(0.5, high=1)
    """The share of draws that go to the top scorers. The rest are uniform."""

    def score(self, competence: jax.Array) -> jax.Array:
        """Higher is better, and a goal that scores 0 is never shortlisted."""
        raise NotImplementedError

    def check(self, goals: GoalSpace) -> None:
        if self.pool_size is None:
            require_records(goals, f"{type(self).__name__} with no pool", "set curriculum.pool_size, such as to 4096")
        elif self.top_size > self.pool_size:
            raise ValueError(
                f"curriculum.top_size must be at most curriculum.pool_size, {self.pool_size:,}, "
                f"but got {self.top_size:,}"
            )

    def init(self, context: Context, key: jax.Array) -> Shortlist:
        return Shortlist(jnp.zeros(self.top_size, jnp.int32), jnp.zeros(self.top_size), jnp.zeros(self.top_size, bool))

    def refresh(self, state: Shortlist, context: Context, key: jax.Array) -> Shortlist:
        def shortlisted() -> Shortlist:
            pool = rescore(empty_pool(context, self.pool_size), context, key, compare=False)
            scores = pool.real * self.score(pool.competence)
            # A listed space may have fewer goals than the shortlist has room for.
            best, entry = jax.lax.top_k(jnp.pad(scores, (0, max(self.top_size - len(scores), 0))), self.top_size)
            return Shortlist(pool.index[entry], pool.competence[entry], best > 0)

        return jax.lax.cond(context.refresh_due, shortlisted, lambda: state)

    def distribution(self, state: Shortlist, context: Context) -> Distribution:
        return with_uniform_rest(state.index, self.top_share * normalized(state.real), state.competence)

    def goals_changed(self, state: Shortlist, context: Context, kept: jax.Array, key: jax.Array) -> Shortlist:
        return jax.tree.map(lambda x: jnp.where(state.index < kept, x, jnp.zeros_like(x)), state)

    def goals_scored(self, goals: GoalSpace) -> int:
        return goals.capacity if self.pool_size is None else self.pool_size


class Learnability(Shortlisting):
    """Sampling for learnability (arXiv 2408.15099): the score is c(1 - c), the variance of a goal's outcome."""

    def score(self, competence: jax.Array) -> jax.Array:
        return competence * (1 - competence)


class TargetDifficulty(Shortlisting):
    """Prompt curriculum learning (arXiv 2510.01135): the goals whose competence is nearest a target."""

    top_share: float = traced(1.0, high=1)
    """The share of draws that go to the nearest goals. The rest are uniform."""
    target: float = traced(0.5, high=1)
    """The competence to aim for."""

    def score(self, competence: jax.Array) -> jax.Array:
        return 1 - jnp.abs(competence - self.target)
