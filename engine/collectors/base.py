"""The collector interface: how experience is gathered and evaluated."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import chex
import jax

from magellax.engine.agent import Agent, Network
from magellax.engine.curricula import Curriculum, Draws, Episodes
from magellax.engine.estimator import Attempt
from magellax.engine.rollout import Rollout, RolloutSettings
from magellax.engine.settings import Settings
from magellax.envs import Environment, GoalSpace
from magellax.models import Backbone, Lexicon


class Actor(NamedTuple):
    """The environment, and the model with its present weights."""

    env: Environment
    agent: Agent
    rollout: Any  # the collector's settings: a `RolloutSettings`, unless its `defaults` give another class
    policy: Network
    estimator: Network
    q_values: Callable[[jax.Array], jax.Array]  # from the critic head's raw output


class GoalSource(NamedTuple):
    """The curriculum, as a collector sees it."""

    goals: GoalSpace
    draw: Callable[[jax.Array, int], Draws]  # (key, count)
    needs_advantage: bool  # whether anything reads `Episodes.advantage`


class Experience(NamedTuple):
    """What one call of `collect` yields."""

    rollout: Any  # for the learner: a `Rollout`, or `Groups` of completions
    episodes: Episodes  # for the curriculum and the metrics
    attempts: Attempt  # for the estimator: [n] for one gradient step, or [steps, n] to be shuffled over several
    valid: jax.Array  # bool, shaped as `attempts.success`: which attempts to learn from
    episodes_to_read: Any = None  # goal rows and `Written` [episodes], of which the run keeps a sample


class Spec(NamedTuple):
    """The shapes and dtypes of an `Experience`, from which the learner and the estimator size their buffers."""

    rollout: Any
    prompt: jax.ShapeDtypeStruct  # of one attempt
    episodes_to_read: Any = None


class Collector(Settings):
    """Drawn goals in, experience out. Its fields are its settings; its state is a pytree of arrays.

    A user's collector needs only the first four methods, and may subclass `Settings` instead. One whose experience
    trains a critic may add `value(actor, rows)`: float32[goals], the best return that the critic expects of each goal.
    """

    renders_text: ClassVar[bool] = True  # the model reads `env.render`'s text, for which packed buffers can be sized

    def spec(self, env: Environment, agent: Agent, rollout: Any, goals: GoalSpace) -> Spec:
        """The shapes that `collect` yields. It should not trace the model."""
        raise NotImplementedError

    def init(self, actor: Actor, source: GoalSource, key: jax.Array) -> Any:
        """The first state. It is also called when the goals are replaced."""
        return ()

    def collect(self, state: Any, actor: Actor, source: GoalSource, key: jax.Array) -> tuple[Any, Experience]:
        """Gather the experience for one update."""
        raise NotImplementedError

    def evaluate(self, actor: Actor, rows: jax.Array, key: jax.Array) -> Any:
        """Attempt goal rows [goals, width] without training. The result is a pytree with `success` [goals, ...]."""
        raise NotImplementedError

    def defaults(self) -> dict[str, Any]:
        """The arguments of `Engine.build` that have other defaults under this collector."""
        return {}

    def check(self, env: Environment, rollout: Any, curricula: Sequence[Curriculum]) -> None:
        """Raise a ValueError that says why, if it cannot work with these. The watchers follow the curriculum."""
        if not isinstance(rollout, RolloutSettings):
            raise ValueError("this environment's collector chooses actions, and grpo writes; use another learner")

    def lexicon(self, env: Environment, backbone: Backbone) -> Lexicon:
        """The tokens of the phrases, with room for its longest prompt."""
        return Lexicon.build(backbone.tokenizer, env.phrases, env.longest_text)

    def prepare(self, agent: Agent, env: Environment, rollout: Any, goals: GoalSpace | None) -> Agent:
        """The agent with whatever it must know of how experience is gathered."""
        return agent


REQUIRED = ("spec", "init", "collect", "evaluate")


def assert_experience(experience: Experience) -> None:
    """Check shapes and dtypes while tracing, so that a collector's mistake is named before it is broadcast."""
    rollout, episodes, attempts, valid, _ = experience
    if isinstance(rollout, Rollout):
        numbers = rollout.log_probability, rollout.q, rollout.value
        chex.assert_rank([rollout.action, *numbers, *rollout.outcome], 2)
        chex.assert_type(numbers, float)
    chex.assert_rank([episodes.ended, valid], [1, {1, 2}])
    chex.assert_tree_shape_prefix(rollout, rollout.action.shape[:2])
    chex.assert_tree_shape_prefix(attempts, valid.shape)
    chex.assert_equal_shape(jax.tree.leaves(episodes._replace(news=None)))
    if episodes.news is not None:
        chex.assert_shape(episodes.news, (len(episodes.ended), None))
    chex.assert_type([rollout.action, episodes.index, episodes.ended, episodes.success, valid], [int, int, *[bool] * 3])
