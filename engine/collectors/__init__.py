"""Collectors: how experience is gathered and evaluated."""

from collections.abc import Callable

from magellax.engine.collectors.base import Actor, Collector, CustomSetup, Experience, GoalSource, Spec
from magellax.engine.collectors.episodic import Episodic
from magellax.engine.collectors.town.collector import TownCollector
from magellax.engine.collectors.writing import HostScored, Writing
from magellax.engine.estimator import Attempt
from magellax.envs import Environment
from magellax.envs.town import Town
from magellax.envs.written import JudgesAnswers, VerifiesAnswers

__all__ = [
    "Actor",
    "Attempt",
    "Collector",
    "CustomSetup",
    "Episodic",
    "Experience",
    "GoalSource",
    "HostScored",
    "Spec",
    "TownCollector",
    "Writing",
]

_USUAL: dict[type, Callable[[], Collector]] = {Town: TownCollector, VerifiesAnswers: Writing, JudgesAnswers: HostScored}


def default_collector(env: Environment) -> Collector:
    """An environment may bring its own, as its attribute `collector`."""
    own, methods = getattr(env, "collector", None), ("spec", "init", "collect", "evaluate")
    missing = [name for name in methods if not hasattr(own, name)]
    if len(missing) == len(methods):  # an attribute of that name may mean something else
        return next((make for kind, make in _USUAL.items() if isinstance(env, kind)), Episodic)()
    if isinstance(own, type) or not isinstance(own, Collector):
        fault = f"lacks {', '.join(missing)}" if missing else "is a class"
        raise ValueError(f"{type(env).__name__}.collector {fault}; make it an instance with {', '.join(methods)}")
    return own
