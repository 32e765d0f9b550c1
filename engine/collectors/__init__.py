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
    own, methods = getattr(env, "collector", None), ("spec", "init", "collect", "evaluate")
    missing = [name for name in methods if not hasattr(own, name)]
    if len(missing) == len(methods):  # an attribute of that name may mean something else
        return TownCollector() if isinstance(env, Town) else Episodic()
    if isinstance(own, type) or not isinstance(own, Collector):
        fault = f"lacks {', '.join(missing)}" if missing else "is a class"
        raise ValueError(f"{type(env).__name__}.collector {fault}; make it an instance with {', '.join(methods)}")
    return own
