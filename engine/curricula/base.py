"""The curriculum interface, and the one rule by which every curriculum's probabilities become draws."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from magellax.engine.buffers import weighted_draw
from magellax.engine.settings import Settings
from magellax.envs import GoalSpace, Outcome


class Labels(NamedTuple):
    """Expert knowledge: the true category of a goal."""

    names: tuple[str, ...]
    of: Callable[[jax.Array], jax.Array]  # goal rows [n, width] to indices into `names`, int32[n]


class World(NamedTuple):
    """What a curriculum that `regulates` may also ask. All of it follows from the goals' text, and none from labels."""

    describe: Callable[[jax.Array, jax.Array | bool], tuple[jax.Array, jax.Array]]
    """As `Context.predict`, and with it the embeddings [n, width] that the competence head reads."""
    matches: Callable[[jax.Array, Sequence[str]], jax.Array]
    """(goal rows [n, width], a person's descriptions) to whether each goal fits any, bool[n]."""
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
    world: World | None = None  # only for one that `regulates`


class Draws(NamedTuple):
    """Goals to practise."""

    index: jax.Array  # type: ignore[assignment]  # int32, into the goal space
    competence: jax.Array  # what the curriculum expected of each; 0 if it was drawn blind
    source: jax.Array | None = None  # int32: a note of the curriculum's own, which comes back with the episode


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

    A subclass overrides what it needs. This class itself draws uniformly.
    """

    expert_knowledge: ClassVar[bool] = False
    """Whether it is given the category labels."""
    reads_advantage: ClassVar[bool] = False
    """Whether it is given `Episodes.advantage`, for which the critic has to judge every step that is played."""
    regulates: ClassVar[bool] = False
    """Whether it is given `Context.world`. It can then only drive a run, and never watch one."""

    def check(self, goals: GoalSpace) -> None:
        """Raise a ValueError that says why, if it cannot serve this goal space. Runs on the host."""

    def init(self, context: Context, key: jax.Array) -> Any:
        return ()

    def distribution(self, state: Any, context: Context) -> Distribution:
        return Distribution(jnp.zeros(1, jnp.int32), jnp.zeros(1), jnp.zeros(1), jnp.ones(()))

    def draw(self, state: Any, context: Context, key: jax.Array, count: int) -> Draws:
        distribution = self.distribution(state, context)
        blind_key, index_key, entry_key = jax.random.split(key, 3)
        blind = jax.random.uniform(blind_key, (count,)) < distribution.uniform
        entry = weighted_draw(entry_key, distribution.probability, count)
        anywhere = jax.random.randint(index_key, (count,), 0, context.goals.size)
        return Draws(
            jnp.where(blind, anywhere, distribution.index[entry]), jnp.where(blind, 0, distribution.competence[entry])
        )

    def observe(self, state: Any, context: Context, episodes: Episodes) -> Any:
        """Take note of the episodes that ended in this step."""
        return state

    def refresh(self, state: Any, context: Context, key: jax.Array) -> Any:
        """Called at the end of every step. Costly work belongs under a `lax.cond`, such as on `refresh_due`."""
        return state

    def competence(self, state: Any, context: Context, rows: jax.Array, index: jax.Array) -> jax.Array:
        """float32[n]: its estimate for goal rows [n, width]. `index` is each one's place in the goal space, or -1."""
        return context.predict(rows, False)

    def uncertainty(self, state: Any, context: Context, rows: jax.Array) -> jax.Array | None:
        """float32[n]: the standard error of `competence`, if it has one."""
        return None

    def steer(self, state: Any, learner: Any, outcome: Outcome) -> tuple[Any, Outcome]:
        """The learner, with its traced settings as they should be for this update, and the outcomes to learn from."""
        return learner, outcome

    def grown(self, state: Any, goals: GoalSpace) -> GoalSpace:
        """The goals after `refresh`. It may append to a `GoalList` that has room."""
        return goals

    def goal_room(self) -> int:
        """The spare capacity that a run's goal list should have for `grown`."""
        return 0

    def goals_changed(self, state: Any, context: Context, kept: jax.Array, key: jax.Array) -> Any:
        """The state for new `context.goals`, of which the first `kept` are as they were."""
        return self.init(context, key)

    def evaluation_episodes(self, state: Any) -> jax.Array | int:
        """Its cost: how many episodes it has played through `Context.play`. Runs on the host."""
        return jnp.int32(0)

    def evaluation_rate(self, goals: int, categories: int) -> float:
        """About how many of those it plays for each training episode, for estimating a run's time."""
        return 0.0

    def goals_scored(self, goals: GoalSpace) -> int:
        """How many goals a refresh sends through the estimator, for counting FLOPs."""
        return 0


class Uniform(Curriculum):
    """Every goal is as likely as any other."""


def normalized(scores: jax.Array) -> jax.Array:
    """Scores that sum to 1, or zeros if they are all 0."""
    total = scores.sum()
    return scores / jnp.where(total > 0, total, 1)


def with_uniform_rest(index: jax.Array, probability: jax.Array, competence: jax.Array) -> Distribution:
    """Whatever probability the entries leave goes to the whole goal space."""
    return Distribution(index, probability, competence, jnp.maximum(1 - probability.sum(), 0))
