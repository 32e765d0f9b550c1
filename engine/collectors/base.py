"""The collector interface: how experience is gathered and evaluated."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import chex
import jax
import numpy as np

from magellax.engine.agent import Agent, Network
from magellax.engine.completions import Groups
from magellax.engine.curricula import Curriculum, Draws, Episodes
from magellax.engine.estimator import Attempt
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


class Spec(NamedTuple):
    """The shapes and dtypes of an `Experience`, from which the learner and the estimator size their buffers."""

    rollout: Any
    prompt: jax.ShapeDtypeStruct  # of one attempt


@runtime_checkable
class Collector(Protocol):
    """Drawn goals in, experience out. A collector is a pytree of its settings; its state is a pytree of arrays."""

    def spec(self, env: Environment, agent: Agent, rollout: Any, goals: GoalSpace) -> Spec:
        """The shapes that `collect` yields. It should not trace the model."""

    def init(self, actor: Actor, source: GoalSource, key: jax.Array) -> Any:
        """The first state. It is also called when the goals are replaced."""

    def collect(self, state: Any, actor: Actor, source: GoalSource, key: jax.Array) -> tuple[Any, Experience]:
        """Gather the experience for one update."""

    def evaluate(self, actor: Actor, rows: jax.Array, key: jax.Array) -> Any:
        """Attempt goal rows [goals, width] without training. The result is a pytree with `success` [goals, ...]."""


@runtime_checkable
class CustomSetup(Protocol):
    """Optional, for a collector that writes its own prompts or works only with some other parts."""

    def defaults(self, env: Environment) -> dict[str, Any]:
        """The arguments of `Engine.build` that have other defaults under this collector."""

    def check(self, env: Environment, rollout: Any, curricula: Sequence[Curriculum]) -> None:
        """Raise a ValueError that says why, if it cannot work with these. The watchers follow the curriculum."""

    def lexicon(self, env: Environment, backbone: Backbone) -> Lexicon:
        """The tokens of the phrases, with room for its longest prompt."""


@runtime_checkable
class ValuesGoals(Protocol):
    """Optional, for a collector whose experience trains a critic."""

    def value(self, actor: Actor, rows: jax.Array) -> jax.Array:
        """float32[goals]: the return that the critic expects of goal rows [goals, width], at best."""


@runtime_checkable
class ScoresOnHost(Protocol):
    """Optional, for a collector whose rewards come from Python. `with_rewards` calls it between compiled phases."""

    def propose(self, actor: Actor, source: GoalSource, key: jax.Array) -> Any:
        """Do all of the next `collect` that comes before the rewards. Runs under `jit`."""

    def score(self, env: Environment, agent: Agent, proposal: Any) -> Any:
        """Return the state from which `collect` yields the proposal with its rewards."""

    def judge(self, env: Environment, agent: Agent, rows: np.ndarray, played: Any) -> tuple[Any, np.ndarray]:
        """Fill in the success of `evaluate`'s result. Also return bool[goals]: those that could be judged."""


def assert_experience(experience: Experience) -> None:
    """Check shapes and dtypes while tracing, so that a collector's mistake is named before it is broadcast."""
    rollout, episodes, attempts, valid = experience
    action_rank = 3 if isinstance(rollout, Groups) else 2  # a written action is a row of tokens
    chex.assert_rank([rollout.action, episodes.ended, valid], [action_rank, 1, {1, 2}])
    chex.assert_tree_shape_prefix(rollout, rollout.action.shape[:2])
    chex.assert_tree_shape_prefix(attempts, valid.shape)
    chex.assert_equal_shape(jax.tree.leaves(episodes))
    chex.assert_type([rollout.action, episodes.index, episodes.ended, episodes.success, valid], [int, int, *[bool] * 3])
