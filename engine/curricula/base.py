"""The core of the curriculum interface."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from magellax.engine.buffers import weighted_draw
from magellax.engine.settings import Settings
from magellax.envs import GoalSpace


class Labels(NamedTuple):
    """Expert knowledge: the true category of a goal."""

    names: tuple[str, ...]
    of: Callable[[jax.Array], jax.Array]  # goal rows [n, width] to indices into `names`, int32[n]


class GoalTools(NamedTuple):
    """Further functions of goals, for a curriculum that `regulates`. They read the goals' text, and never labels."""

    describe: Callable[[jax.Array, jax.Array | bool], tuple[jax.Array, jax.Array]]
    """As `Context.predict`, and with it the embeddings [n, width] that the competence head reads."""
    matches: Callable[[jax.Array, Sequence[str]], jax.Array]
    """(goal rows [n, width], a user's descriptions) to whether each goal fits any, bool[n]."""
    mutate: Callable[[jax.Array, jax.Array], jax.Array] | None
    """(goal row, key) to a goal like it, if the environment has that hook."""


class Context(NamedTuple):
    """All that a curriculum may see of a run. It is made anew inside each step."""

    goals: GoalSpace
    updates: jax.Array  # policy updates so far
    refresh_due: jax.Array  # the estimator's weights have just joined its queue
    queue_length: int
    predict: Callable[[jax.Array, jax.Array | bool], jax.Array]
    """(goal rows [n, width], old) to the estimator's competence [n]: now, or under the queue's oldest weights."""
    play: Callable[[jax.Array, jax.Array], jax.Array]
    """(goal rows [n, width], key) to success, bool[n], in episodes that train nothing. Count them as cost."""
    labels: Labels | None  # only for a curriculum with `expert_knowledge`
    tools: GoalTools | None = None  # only for one that `regulates`


class Draws(NamedTuple):
    """Goals to practise."""

    index: jax.Array  # type: ignore[assignment]  # int32, into the goal space
    competence: jax.Array  # what the curriculum expected of each; 0 if it was drawn uniformly
    source: jax.Array | None = None  # int32: a tag of the curriculum's choice, which comes back with the episode


class Episodes(NamedTuple):
    """One entry for each step of a rollout, in time order. Only those where `ended` holds mean anything."""

    ended: jax.Array
    index: jax.Array  # type: ignore[assignment]  # the episode's goal
    expected: jax.Array  # `Draws.competence`, from before the episode
    success: jax.Array
    advantage: jax.Array | None  # the mean positive advantage of its steps, for a curriculum that `reads_advantage`
    reward: jax.Array | None = None  # of this step, whether or not it ended an episode
    source: jax.Array | None = None  # `Draws.source`


class Distribution(NamedTuple):
    """A goal's probability is `uniform` / size, plus `probability` summed over the entries that name it."""

    index: jax.Array  # type: ignore[assignment]  # int32[entries]
    probability: jax.Array  # float32[entries]
    competence: jax.Array  # float32[entries]
    uniform: jax.Array  # the rest of the probability, spread over the whole goal space


class Curriculum(Settings):
    """Chooses the goals to practise. Its fields are its settings; its state is a pytree of arrays of fixed size.

    This class draws uniformly. A subclass overrides what it needs, and may implement the protocols in `optional.py`.
    """

    def init(self, context: Context, key: jax.Array) -> Any:
        """The first state."""
        return ()

    def distribution(self, state: Any, context: Context) -> Distribution:
        """The probability of drawing each goal."""
        return Distribution(jnp.zeros(1, jnp.int32), jnp.zeros(1), jnp.zeros(1), jnp.ones(()))

    def draw(self, state: Any, context: Context, key: jax.Array, count: int) -> Draws:
        """Sample `count` goals from `distribution`."""
        distribution = self.distribution(state, context)
        uniform_key, index_key, entry_key = jax.random.split(key, 3)
        uniform = jax.random.uniform(uniform_key, (count,)) < distribution.uniform
        entry = weighted_draw(entry_key, distribution.probability, count)
        anywhere = jax.random.randint(index_key, (count,), 0, context.goals.size)
        return Draws(
            jnp.where(uniform, anywhere, distribution.index[entry]),
            jnp.where(uniform, 0, distribution.competence[entry]),
        )

    def observe(self, state: Any, context: Context, episodes: Episodes) -> Any:
        """Record the episodes that ended in this step."""
        return state

    def refresh(self, state: Any, context: Context, key: jax.Array) -> Any:
        """Called at the end of every step. Costly work belongs under a `lax.cond`, such as on `refresh_due`."""
        return state


class Uniform(Curriculum):
    """Every goal is as likely as any other."""


def normalized(scores: jax.Array) -> jax.Array:
    """Scores that sum to 1, or zeros if they are all 0."""
    total = scores.sum()
    return scores / jnp.where(total > 0, total, 1)


def with_uniform_rest(index: jax.Array, probability: jax.Array, competence: jax.Array) -> Distribution:
    """Whatever probability the entries leave goes to the whole goal space."""
    return Distribution(index, probability, competence, jnp.maximum(1 - probability.sum(), 0))
