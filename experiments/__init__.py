"""Configuring, running and reading experiments.

config = make_config("smoke", {"sampler": "magellan", "curriculum.epsilon_end": 0.1})
summary = train(config, "runs/first")
load_run("runs/first").predict(["Grasp door: door, water, cow, carrot"])
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from magellax.experiments.config import RunConfig, branch_config, make_config
    from magellax.experiments.goal_sampler import GoalSampler
    from magellax.experiments.run.signals import Interrupted
    from magellax.experiments.run.stored import Run, load_run
    from magellax.experiments.run.training import train

__all__ = ["GoalSampler", "Interrupted", "Run", "RunConfig", "branch_config", "load_run", "make_config", "train"]

_HOMES = {
    "GoalSampler": "goal_sampler",
    "Interrupted": "run.signals",
    "Run": "run.stored",
    "RunConfig": "config",
    "branch_config": "config",
    "load_run": "run.stored",
    "make_config": "config",
    "train": "run.training",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the command line can answer before JAX has loaded.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
