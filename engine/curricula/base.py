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
    """Extra functions for a curriculum that `regulates`. They use no category labels."""

    describe: Callable[[jax.Array, jax.Array | bool], tuple[jax.Array, jax.Array]]
    """Like `Context.predict`, but also returns the goal embeddings [n, width]."""
    matches: Callable[[jax.Array, Sequence[str]], jax.Array]
    """(goal rows [n, width], descriptions) -> bool[n]: whether each goal matches any."""
    mutate: Callable[[jax.Array, jax.Array], jax.Array] | None
    """(goal row, key) -> a similar goal. None if the environment has no `mutate`."""


class Context(NamedTuple):
    """A curriculum's view of the run, rebuilt at each step."""

    goals: GoalSpace
    updates: jax.Array  # policy updates so far
    refresh_due: jax.Array  # the estimator has just saved its weights
    queue_length: int
    predict: Callable[[jax.Array, jax.Array | bool], jax.Array]
    """(goal rows [n, width], old) -> competence [n], under the current or, if `old`, the oldest saved weights."""
    play: Callable[[jax.Array, jax.Array], jax.Array]
    """(goal rows [n, width], key) -> success, bool[n], in extra episodes. Report them in `evaluation_episodes`."""
    labels: Labels | None  # only for a curriculum with `expert_knowledge`
    tools: GoalTools | None = None  # only for one that `regulates`
    value: Callable[[jax.Array], jax.Array] | None = None
    """goal rows [n, width] -> the critic's best Q at the start of each, float32[n]. None if there is no critic."""
    tokens: Callable[[jax.Array], jax.Array] | None = None
    """goal rows [n, width] -> their prompts in the model's tokens, int32[n, length], filled with `PAD`."""


class Draws(NamedTuple):
    """Goals to practise."""

    index: jax.Array  # type: ignore[assignment]  # int32, into the goal space
    competence: jax.Array  # the predicted success; 0 for a draw from `Distribution.uniform`
    source: jax.Array | None = None  # int32: the curriculum's own tag, returned in `Episodes.source`


class Episodes(NamedTuple):
    """One entry per rollout step, in time order. Except for `reward`, an entry is valid only where `ended`."""

    ended: jax.Array
    index: jax.Array  # type: ignore[assignment]  # the episode's goal
    expected: jax.Array  # `Draws.competence`, from before the episode
    success: jax.Array
    advantage: jax.Array | None  # the mean positive advantage of its steps, for a curriculum that `reads_advantage`
    reward: jax.Array | None = None  # of this step, whether or not it ended an episode
    source: jax.Array | None = None  # `Draws.source`


class Distribution(NamedTuple):
    """A sparse distribution: goal g has probability `uniform` / size + sum(probability[index == g])."""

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
    """Build a distribution whose leftover probability is uniform over all goals."""
    return Distribution(index, probability, competence, jnp.maximum(1 - probability.sum(), 0))
