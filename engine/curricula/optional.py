"""Optional protocols of a curriculum. To implement one, define its members; there is nothing to inherit.

Each member's body is the default for a curriculum that does not define it.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, ClassVar, Protocol, TypeVar, cast

import jax
import jax.numpy as jnp

from magellax.engine.curricula.base import Context, Curriculum
from magellax.envs import Environment, GoalSpace, Outcome

P = TypeVar("P")


class UsesLabels(Protocol):
    expert_knowledge: ClassVar[bool] = False
    """If True, it is given `Context.labels`. Only baselines should be."""


class UsesAdvantage(Protocol):
    reads_advantage: ClassVar[bool] = False
    """If True, it is given `Episodes.advantage`, which costs a critic pass on every step that is played."""


class Regulates(Protocol):
    regulates: ClassVar[bool] = False
    """If True, it is given `Context.tools`. It can then only drive a run, and cannot be a watcher."""


class ChecksGoals(Protocol):
    def check(self, goals: GoalSpace) -> None:
        """Raise a ValueError that says why, if it cannot serve this goal space. Runs on the host."""


class FiltersGoals(Protocol):
    """It selects goals by their text."""

    def check_filters(self, env: Environment, goals: GoalSpace) -> None:
        """Raise a ValueError if a filter is malformed or leaves no goal. Runs on the host."""

    def excludes_goals(self) -> bool:
        """Whether `goals_changed` must be called when a shift of the environment changes the goals' text."""
        return False


class FollowsGoalChanges(Protocol):
    def goals_changed(self: Any, state: Any, context: Context, kept: jax.Array, key: jax.Array) -> Any:
        """Return the state for new `context.goals`, whose first `kept` are unchanged."""
        return self.init(context, key)


class EstimatesCompetence(Protocol):
    def competence(self, state: Any, context: Context, rows: jax.Array, index: jax.Array) -> jax.Array:
        """Estimate float32[n] for goal rows [n, width]. `index` is their index in the goal space, or -1."""
        return context.predict(rows, False)


class EstimatesUncertainty(Protocol):
    def uncertainty(self, state: Any, context: Context, rows: jax.Array) -> jax.Array | None:
        """float32[n]: the standard error of its competence."""
        return None


class SteersLearner(Protocol):
    def steer(self, state: Any, learner: Any, outcome: Outcome) -> tuple[Any, Outcome]:
        """Return the learner and outcomes for this update. Only traced settings may change."""
        return learner, outcome


class ProposesGoals(Protocol):
    def grown(self, state: Any, goals: GoalSpace) -> GoalSpace:
        """The goals after `refresh`. It may append to a `GoalList` that has spare capacity."""
        return goals

    def goal_room(self) -> int:
        """The spare capacity that a run's goal list should have."""
        return 0


class PlaysEpisodes(Protocol):
    """It measures competence in extra episodes, through `Context.play`."""

    def evaluation_episodes(self, state: Any) -> jax.Array | int:
        """Count the extra episodes so far. Runs on the host."""
        return jnp.int32(0)

    def evaluation_rate(self, goals: int, categories: int) -> float:
        """Estimate the extra episodes per training episode, to predict a run's time."""
        return 0.0


class Resumable(Protocol):
    def resumable_settings(self) -> tuple[str, ...]:
        """The fields that may change when a run resumes. The shapes of the state must not depend on them."""
        return ()


class ScoresGoals(Protocol):
    def goals_scored(self, goals: GoalSpace) -> int:
        """How many goals a refresh sends through the estimator, for estimating FLOPs and memory."""
        return 0


PROTOCOLS = [one for one in Protocol.__subclasses__() if one.__module__ == __name__]


def members(protocol: Any) -> dict[str, Any]:
    """A protocol's members with their defaults."""
    return {name: default for name, default in vars(protocol).items() if not name.startswith("_")}


def implements(curriculum: Curriculum, protocol: Any) -> bool:
    """Whether the curriculum overrides any default of the protocol."""
    found = ((getattr(curriculum, name, default), default) for name, default in members(protocol).items())
    return any(getattr(member, "__func__", member) != default for member, default in found)


def as_protocol(curriculum: Curriculum, protocol: Callable[..., P]) -> P:
    """The protocol's methods, bound to the curriculum: its own where it has them, and otherwise the defaults."""
    methods = {
        name: getattr(curriculum, name, None) or default.__get__(curriculum)
        for name, default in members(protocol).items()
    }
    return cast(P, SimpleNamespace(**methods))
