"""The curriculum interface."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from magellax.engine.buffers import weighted_draw
from magellax.engine.settings import Settings, traced
from magellax.envs import Environment, GoalSpace, Outcome


class Labels(NamedTuple):
    """Expert knowledge: the true category of a goal."""

    names: tuple[str, ...]
    of: Callable[[jax.Array], jax.Array]  # goal rows [n, width] to indices into `names`, int32[n]
    ladders: tuple[tuple[str, ...], ...] = ()  # the categories worth practising, each building on those before it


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
    """One entry per rollout step, in time order. Except for `reward` and `news`, it is valid only where `ended`."""

    ended: jax.Array
    index: jax.Array  # type: ignore[assignment]  # the episode's goal
    expected: jax.Array  # `Draws.competence`, from before the episode
    success: jax.Array
    advantage: jax.Array | None  # the mean positive advantage of its steps, for a curriculum that `reads_advantage`
    reward: jax.Array | None = None  # of this step, whether or not it ended an episode
    source: jax.Array | None = None  # `Draws.source`
    news: jax.Array | None = None  # int32[entries, length]: the tokens that this step changed in the prompt, then `PAD`


class Distribution(NamedTuple):
    """A sparse distribution: goal g has probability `uniform` / size + sum(probability[index == g])."""

    index: jax.Array  # type: ignore[assignment]  # int32[entries]
    probability: jax.Array  # float32[entries]
    competence: jax.Array  # float32[entries]
    uniform: jax.Array  # the rest of the probability, spread over the whole goal space


class Curriculum(Settings):
    """Chooses the goals to practise. Its fields are its settings; its state is a pytree of arrays of fixed size.

    This class draws uniformly. A subclass overrides what it needs, and most need only the first five methods.
    """

    expert_knowledge: ClassVar[bool] = False  # it is given `Context.labels`, as only baselines should be
    reads_advantage: ClassVar[bool] = False  # it is given `Episodes.advantage`, which costs a critic pass on each step
    regulates: ClassVar[bool] = False  # it is given `Context.tools`, and cannot be a watcher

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

    def check(self, goals: GoalSpace) -> None:
        """Raise a ValueError that says why, if it cannot serve this goal space. Runs on the host."""

    def check_filters(self, env: Environment, goals: GoalSpace) -> None:
        """Raise a ValueError if a filter on the goals' text is malformed or leaves no goal. Runs on the host."""

    def excludes_goals(self) -> bool:
        """Whether `goals_changed` must be called when a shift of the environment changes the goals' text."""
        return False

    def goals_changed(self, state: Any, context: Context, kept: jax.Array, key: jax.Array) -> Any:
        """Return the state for new `context.goals`, whose first `kept` are unchanged."""
        return self.init(context, key)

    def competence(self, state: Any, context: Context, rows: jax.Array, index: jax.Array) -> jax.Array:
        """Estimate float32[n] for goal rows [n, width]. `index` is their index in the goal space, or -1."""
        return context.predict(rows, False)

    def uncertainty(self, state: Any, context: Context, rows: jax.Array) -> jax.Array | None:
        """float32[n]: how far its competence may be off."""
        return None

    def steer(self, state: Any, learner: Any, outcome: Outcome) -> tuple[Any, Outcome]:
        """Return the learner and outcomes for this update. Only traced settings may change."""
        return learner, outcome

    def grown(self, state: Any, goals: GoalSpace) -> GoalSpace:
        """The goals after `refresh`. It may append to a `GoalList` that has spare capacity."""
        return goals

    def goal_room(self) -> int:
        """The spare capacity that a run's goal list should have."""
        return 0

    def evaluation_episodes(self, state: Any) -> jax.Array | int:
        """Count the extra episodes that it has played through `Context.play`, which a budget of steps pays for.

        Runs on the host. The count must never fall.
        """
        return 0

    def evaluation_rate(self, goals: int, categories: int) -> float:
        """Estimate the extra episodes per training episode, to predict a run's time."""
        return 0.0

    def goals_scored(self, goals: GoalSpace) -> int:
        """How many goals a refresh sends through the estimator, for estimating FLOPs and memory."""
        return 0

    def resumable_settings(self) -> tuple[str, ...]:
        """The fields that may change when a run resumes. The shapes of the state must not depend on them."""
        return ()

    @property
    def plays_episodes(self) -> bool:
        """Whether it plays episodes of its own to measure competence, as Eval-ALP does."""
        return type(self).evaluation_episodes is not Curriculum.evaluation_episodes


class Uniform(Curriculum):
    """Every goal is as likely as any other."""


class Exploring(Curriculum):
    """A curriculum whose share of uniform draws, epsilon, decays exponentially, as MAGELLAN's does."""

    epsilon_start: float = traced(1.0, high=1)
    """The initial probability of a uniform draw."""
    epsilon_end: float = traced(0.2, high=1)
    """The value that epsilon decays to."""
    epsilon_decay: float = traced(320.0, low=1e-6)
    """The decay's time constant, in updates."""

    def epsilon(self, updates: jax.Array) -> jax.Array:
        return self.epsilon_end + (self.epsilon_start - self.epsilon_end) * jnp.exp(-updates / self.epsilon_decay)


def normalized(scores: jax.Array) -> jax.Array:
    """Scores that sum to 1, or zeros if they are all 0."""
    total = scores.sum()
    return scores / jnp.where(total > 0, total, 1)


def with_uniform_rest(index: jax.Array, probability: jax.Array, competence: jax.Array) -> Distribution:
    """Build a distribution whose leftover probability is uniform over all goals."""
    return Distribution(index, probability, competence, jnp.maximum(1 - probability.sum(), 0))
