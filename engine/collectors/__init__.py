"""Collectors: how experience is gathered and evaluated."""

from magellax.engine.collectors.base import Actor, Collector, CustomSetup, Experience, GoalSource, Spec
from magellax.engine.collectors.episodic import Episodic
from magellax.engine.collectors.town.collector import TownCollector
from magellax.engine.estimator import Attempt
from magellax.envs import Environment
from magellax.envs.town import Town

__all__ = [
    "Actor",
    "Attempt",
    "Collector",
    "CustomSetup",
    "Episodic",
    "Experience",
    "GoalSource",
    "Spec",
    "TownCollector",
]


def default_collector(env: Environment) -> Collector:
    """An environment may bring its own, as its attribute `collector`."""
    if isinstance(own := getattr(env, "collector", None), Collector):
        return own
    return TownCollector() if isinstance(env, Town) else Episodic()
