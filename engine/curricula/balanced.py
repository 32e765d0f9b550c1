"""A curriculum tuned on Little-Zoo, which shares the draws among kinds of goal that it finds without labels."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from magellax.engine.curricula.base import Context, Distribution, Episodes, Exploring, normalized, with_uniform_rest
from magellax.engine.curricula.solved import Solved, surprise_of
from magellax.engine.settings import static, traced
from magellax.envs import GoalSpace
from magellax.models import PAD
from magellax.models.device import dot

BUCKETS = 256  # of hashed tokens
SURPRISES = 256  # the most successes that one refresh reads
SMALLEST = 1e-4  # chances nearer than this to 0 or 1 are not told apart
MAX_RESEMBLANCE = 3.0  # in standard deviations; beyond it, resemblance adds no weight
PRIOR_SURPRISE = 3.0  # a refresh with less surprise than this moves the profile only part of the way


class BalancedState(NamedTuple):
    index: jax.Array  # type: ignore[assignment]  # int32[entries]: a fresh sample, then the kept goals, then surprises
    weight: jax.Array  # float32[entries]: sums to 1, or is 0 before the first refresh
    competence: jax.Array  # float32[entries]
    surprises: Solved  # the goals solved since the last refresh
    profile: jax.Array  # float32[BUCKETS]: how much commoner each token has been in surprises than in all goals


class Balanced(Exploring):
    """Places each goal by its value, its competence and its words, and weights it against the crowd at that place."""

    epsilon_end: float = traced(0.05, high=1)
    """The final share of uniform draws."""
    epsilon_decay: float = traced(60.0, low=1e-6)
    """The decay's time constant, in updates."""
    pool_size: int = static(2048, high=32_768)
    """Goals sampled and scored at each refresh."""
    kept_size: int = static(512, low=0, high=32_768)
    """The heaviest goals of a pool, which join the next one. A fresh sample alone would often lack a rare kind."""
    balance: float = traced(1.0, high=4)
    """A goal's weight is divided by its crowd, the number of pooled goals like it, to this power."""
    smallest_crowd: float = traced(16.0)
    """This is added to each crowd, so that a handful of goals cannot take the share of a whole kind."""
    promise: float = traced(0.5, high=4)
    """A goal's weight is multiplied by its value to this power, which starves the hopeless."""
    enough_value: float = traced(0.1, low=SMALLEST, high=1)
    """A higher value counts as this, as it would only favour short episodes."""
    review: float = traced(0.08, low=1e-6)
    """A goal's weight is multiplied by (1 - competence) cubed, plus this, so mastered kinds keep some draws."""
    resemblance: float = traced(1.0, high=10)
    """How much it counts that a goal shares words with recent surprising successes. 0 ignores the words."""
    profile_rate: float = traced(0.5, high=1)
    """How far the profile of those words moves at a refresh."""
    use_critic: bool = static(True)
    """Take a goal's value from the critic, where there is one. Otherwise it is the competence."""

    @property
    def entries(self) -> int:
        """The size of the pool, with its kept goals and surprises."""
        return self.pool_size + self.kept_size + SURPRISES

    def init(self, context: Context, key: jax.Array) -> BalancedState:
        zeros = jnp.zeros(self.entries)
        return BalancedState(zeros.astype(jnp.int32), zeros, zeros, Solved.empty(SURPRISES), jnp.zeros(BUCKETS))

    def observe(self, state: BalancedState, context: Context, episodes: Episodes) -> BalancedState:
        return state._replace(surprises=state.surprises.insert(episodes.index, surprise_of(episodes)))

    def refresh(self, state: BalancedState, context: Context, key: jax.Array) -> BalancedState:
        def rescored() -> BalancedState:
            return self.rescored(state, context, jax.random.randint(key, (self.pool_size,), 0, context.goals.size))

        return jax.lax.cond(context.refresh_due, rescored, lambda: state)

    def distribution(self, state: BalancedState, context: Context) -> Distribution:
        epsilon = self.epsilon(context.updates)
        # Once the pool is scored, uniform draws come from its fresh part, so that every episode has a prediction.
        fresh = (jnp.arange(len(state.index)) < self.pool_size) * state.weight.any() / self.pool_size
        return with_uniform_rest(state.index, (1 - epsilon) * state.weight + epsilon * fresh, state.competence)

    def goals_changed(self, state: BalancedState, context: Context, kept: jax.Array, key: jax.Array) -> BalancedState:
        return self.init(context, key)._replace(profile=state.profile * (kept > 0))

    def goals_scored(self, goals: GoalSpace) -> int:
        return (1 + self.use_critic) * self.entries

    def rescored(self, state: BalancedState, context: Context, fresh: jax.Array) -> BalancedState:
        """Weight a new pool: the sample `fresh` [pool_size], the kept goals and the surprises."""
        heaviest, entry = jax.lax.top_k(state.weight, self.kept_size)
        index = jnp.concatenate([fresh, state.index[entry], state.surprises.index])
        real = jnp.concatenate([jnp.ones(self.pool_size, bool), heaviest > 0, state.surprises.doubt > 0])
        counted, rows = first_occurrences(index, real), context.goals.at(index)

        competence = context.predict(rows, False)
        value = context.value(rows) if context.value and self.use_critic else competence
        profile, likeness = self._likeness(state, context, rows)
        need = (1 - competence) ** 3  # steep, as the estimator lags behind a policy that is learning
        likeness *= need  # it is a clue to what can be learned, and says nothing of what has been
        # Goals within about one unit of each other count as one kind. The critic tells kinds apart best.
        place = [2 * log_odds(value), log_odds(competence), 1.4 * self.resemblance * likeness]
        weight = (
            jnp.clip(value, SMALLEST, self.enough_value) ** self.promise
            * (need + self.review)
            * jnp.exp(self.resemblance * jnp.clip(likeness, 0, MAX_RESEMBLANCE))
            / (crowds(place, counted) + self.smallest_crowd) ** self.balance
        )
        weight = normalized(jnp.where(counted, weight, 0))
        return BalancedState(index, weight, competence, Solved.empty(SURPRISES), profile)

    def _likeness(self, state: BalancedState, context: Context, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Update the profile, and give each goal's likeness to it in standard deviations of the fresh sample."""
        if context.tokens is None:
            return state.profile, jnp.zeros(len(rows))
        bags = token_bags(context.tokens(rows))
        bags -= bags[: self.pool_size].mean(axis=0)
        surprise = state.surprises.doubt**4
        pull = dot(surprise, bags[-SURPRISES:] - state.profile) / (surprise.sum() + PRIOR_SURPRISE)
        profile = state.profile + self.profile_rate * pull
        likeness = dot(bags, profile)
        # A fresh sample with no spread says nothing of the scale, and must not send the other entries to infinity.
        return profile, jnp.clip(likeness / (likeness[: self.pool_size].std() + 1e-6), -8, 8)


def log_odds(chance: jax.Array) -> jax.Array:
    return jax.scipy.special.logit(jnp.clip(chance, SMALLEST, 1 - SMALLEST))


def crowds(place: list[jax.Array], counted: jax.Array) -> jax.Array:
    """float32[n]: how many `counted` goals are near each, by a Gaussian of unit width. Each axis is float32[n]."""
    return jnp.sum(counted * jnp.exp(-sum((axis[:, None] - axis) ** 2 for axis in place) / 2), axis=1)


def first_occurrences(index: jax.Array, real: jax.Array) -> jax.Array:
    """bool[n]: the real entries, less any that repeat an earlier one."""
    entry = jnp.arange(len(index))
    return real & ~((index[:, None] == index) & real & (entry < entry[:, None])).any(axis=1)


def token_bags(tokens: jax.Array) -> jax.Array:
    """float32[goals, BUCKETS]: 1 in the bucket of each token [goals, length]."""
    bucket = jnp.where(tokens == PAD, BUCKETS, tokens % BUCKETS)
    return jnp.zeros((len(tokens), BUCKETS)).at[jnp.arange(len(tokens))[:, None], bucket].set(1, mode="drop")
