"""Configuring, running and reading experiments.

config = make_config("smoke", {"curriculum": "magellan", "curriculum.epsilon_end": 0.1})
summary = train(config, "runs/first")
load_run("runs/first").predict(["Grasp door: door, water, cow, carrot"])
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from magellax.experiments.config import RunConfig, branch_config, make_config
    from magellax.experiments.goal_sampler import GoalSampler
    from magellax.experiments.run.hooks import RunHook
    from magellax.experiments.run.hosts import join_hosts
    from magellax.experiments.run.signals import Alarm, Interrupted
    from magellax.experiments.run.stored import Run, load_run
    from magellax.experiments.run.training import train
    from magellax.experiments.scoring.score import score
    from magellax.experiments.studies.launch import run_study
    from magellax.experiments.sweep.description import Sweep, make_sweep, read_sweep
    from magellax.experiments.sweep.launch import run_sweep
    from magellax.experiments.sweep.results import load_results
    from magellax.experiments.sweep.status import SweepRun, sweep_runs

__all__ = [
    "Alarm",
    "GoalSampler",
    "Interrupted",
    "Run",
    "RunConfig",
    "RunHook",
    "Sweep",
    "SweepRun",
    "branch_config",
    "join_hosts",
    "load_results",
    "load_run",
    "make_config",
    "make_sweep",
    "read_sweep",
    "run_study",
    "run_sweep",
    "score",
    "sweep_runs",
    "train",
]

_HOMES = {
    "Alarm": "run.signals",
    "GoalSampler": "goal_sampler",
    "Interrupted": "run.signals",
    "Run": "run.stored",
    "RunConfig": "config",
    "RunHook": "run.hooks",
    "Sweep": "sweep.description",
    "SweepRun": "sweep.status",
    "branch_config": "config",
    "join_hosts": "run.hosts",
    "load_results": "sweep.results",
    "load_run": "run.stored",
    "make_config": "config",
    "make_sweep": "sweep.description",
    "read_sweep": "sweep.description",
    "run_study": "studies.launch",
    "run_sweep": "sweep.launch",
    "score": "scoring.score",
    "sweep_runs": "sweep.status",
    "train": "run.training",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the command line can answer before JAX has loaded.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
