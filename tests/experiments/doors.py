"""Runs on the toy environment, with a table for a model, and ways for them to go wrong."""

import json
import os
import signal
import sys
import time
from pathlib import Path

from magellax.experiments import load_run, make_config
from magellax.experiments.run import assembly
from tests.engine.lab import Lab  # noqa: F401  # a run finds it here, so that it gets the table below
from tests.engine.toy import BACKBONE, FROZEN, Doors
from tests.experiments.tiny import untimed

ROOT = Path(__file__).parents[2]
MAGELLAX = [sys.executable, "-m", "magellax.experiments"]

DOORS = {
    "env": "tests.experiments.doors:Dawdling",
    "curriculum": "uniform",
    "learner": "rehearsal",
    "episodes": 600,
    "devices": 1,
    "rollout.envs": 8,
    "rollout.steps": 2,
    "learner.batch_size": 8,
    "learner.replay_size": 128,
    "learner.rehearsal_size": 16,
    "estimator.batch_size": 4,
    "estimator.memory": 64,
    "evaluation.every": 100,
    "evaluation.train": 4,
    "evaluation.held_out": 2,
}


def load_builtin(size, settings, phrases, *more, real=assembly.load_builtin):
    return (BACKBONE, FROZEN) if phrases is Doors.phrases else real(size, settings, phrases, *more)


# A transformer would take most of a minute to compile in each process. Every process that runs on Doors imports this.
assembly.load_builtin = load_builtin


class Dawdling(Doors):
    """Each evaluation writes a few goals out. With DAWDLE set, that takes a while, except in a requeued job."""

    def format_goal(self, goal):
        time.sleep(0 if "SLURM_RESTART_COUNT" in os.environ else float(os.environ.get("DAWDLE", 0)))
        return super().format_goal(goal)


class Fatal(Doors):
    """It takes its process down, as running out of memory would."""

    def evaluation_goals(self, goals, counts, seed=0):
        print("about to die")
        os.kill(os.getpid(), signal.SIGKILL)


def doors_config(**changes):
    return make_config("default", DOORS | changes)


def sweep_file(path, rest, **changes):
    base = "".join(f'"{name}" = {json.dumps(value)}\n' for name, value in (DOORS | changes).items())
    path.write_text(f"{rest}\n[base]\n{base}")
    return str(path)


def environment(**variables):
    return os.environ | {"PYTHONPATH": str(ROOT)} | variables


def record(folder):
    """All of a run that does not depend on the clock."""
    run = load_run(folder)
    return untimed([*run.metrics(), run.summary()])


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"still waiting after {seconds} s")
        time.sleep(0.05)
