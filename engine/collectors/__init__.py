"""Collectors: how experience is gathered and evaluated."""

from typing import Any

from magellax.engine.collectors.base import REQUIRED, Actor, Collector, Experience, GoalSource, Spec
from magellax.engine.collectors.episodic import Episodic
from magellax.engine.collectors.games import HostPlayed
from magellax.engine.collectors.town.collector import TownCollector
from magellax.engine.collectors.writing import HostScored, Writing
from magellax.engine.estimator import Attempt
from magellax.engine.learners import GRPO
from magellax.envs import Environment
from magellax.envs.gym_games import GymGames
from magellax.envs.town import Town
from magellax.envs.written import JudgesAnswers, VerifiesAnswers

__all__ = [
    "Actor",
    "Attempt",
    "Collector",
    "Episodic",
    "Experience",
    "GoalSource",
    "HostPlayed",
    "HostScored",
    "Spec",
    "TownCollector",
    "Writing",
]

_USUAL: dict[type, type[Collector]] = {
    Town: TownCollector,
    VerifiesAnswers: Writing,
    JudgesAnswers: HostScored,
    GymGames: HostPlayed,
}


def default_collector(env: Environment, learner: object = None) -> Collector:
    """An environment may bring its own, as its attribute `collector`."""
    own: Any = getattr(env, "collector", None)
    missing = tuple(name for name in REQUIRED if not hasattr(own, name))
    if missing == REQUIRED:  # an attribute of that name may mean something else
        usual = Writing if isinstance(learner, GRPO) else Episodic
        return next((make for kind, make in _USUAL.items() if isinstance(env, kind)), usual)()
    if missing or isinstance(own, type):
        fault = f"lacks {', '.join(missing)}" if missing else "is a class"
        raise ValueError(f"{type(env).__name__}.collector {fault}; make it an instance with {', '.join(REQUIRED)}")
    return own
