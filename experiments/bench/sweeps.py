"""Benchmarks of a sweep's throughput against separate commands, and of its overhead."""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

from magellax.experiments.bench.measure import Result, note
from magellax.experiments.config import make_config
from magellax.experiments.run.log import MetricsLog
from magellax.experiments.run.trainer import Trainer
from magellax.experiments.run.training import train
from magellax.experiments.storage.folder import Folder
from magellax.experiments.sweep.description import read_sweep
from magellax.experiments.sweep.folder import RUNS, SweepFolder
from magellax.experiments.sweep.planning import plan_sweep
from magellax.experiments.sweep.status import read_states
from magellax.experiments.sweep.tasks import missing_tasks

_RUNS, _TIMED = 16, 4  # only _TIMED of the peer's commands run, as all after the first do the same work


def sweep_throughput() -> list[Result]:
    with tempfile.TemporaryDirectory() as scratch:
        # The commands come first, as this process keeps an accelerator once it has trained.
        return [_against_commands(Path(scratch)), *_planning(Path(scratch)), *_default_run(Path(scratch))]


def _against_commands(scratch: Path) -> Result:
    """Time a sweep against separate commands. Both start with an empty cache, so only the first command compiles."""
    (scratch / "smoke.toml").write_text(f'preset = "smoke"\nseeds = {_RUNS}\n')
    ours = _seconds(["sweep", scratch / "smoke.toml", "--out", scratch / "sweep"], scratch / "our-cache")
    note(f"the sweep took {ours:.0f} s; now {_TIMED} commands in a row")
    commands = (["train", "smoke", "--seed", seed, "--out", scratch / f"run-{seed}"] for seed in range(_TIMED))
    first, *later = (_seconds(command, scratch / "peer-cache") for command in commands)
    note(f"the first command took {first:.0f} s, and the others {statistics.fmean(later):.0f} s each")
    peer = first + (_RUNS - 1) * statistics.fmean(later)
    return Result("sweep.throughput", 3600 * _RUNS / ours, "runs/h", 3600 * _RUNS / peer)


def _planning(scratch: Path) -> list[Result]:
    """Time the planning of 10,000 runs from file to tasks, and a whole dry run including Python's start."""
    rates, discounts = [1e-4 * n for n in range(1, 26)], [0.7 + 0.01 * n for n in range(20)]
    grid = f'curriculum = ["magellan", "frontier"]\nlearner.learning_rate = {rates}\nlearner.gamma = {discounts}'
    (scratch / "large.toml").write_text(f"seeds = 10\n[grid]\n{grid}\n")
    command = ["sweep", scratch / "large.toml", "--out", scratch / "large", "--dry-run"]
    started = time.perf_counter()
    plan = plan_sweep(read_sweep(scratch / "large.toml"))
    missing_tasks(read_states(SweepFolder(scratch / "large"), plan, scratch / "large" / RUNS))
    return [
        Result("sweep.throughput.plan-10000", time.perf_counter() - started, "s"),
        Result("sweep.throughput.dry-run-10000", _seconds(command, scratch / "our-cache"), "s"),
    ]


def _default_run(scratch: Path) -> list[Result]:
    """Measure the default run's time and memory, and the share of time in checkpoints, metrics and diagnostics."""
    spent: list[float] = []

    def timed(function: Callable[..., None]) -> Callable[..., None]:
        def call(*arguments: Any, **kwargs: Any) -> None:
            started = time.perf_counter()
            function(*arguments, **kwargs)
            spent.append(time.perf_counter() - started)

        return call

    with ExitStack() as patches:
        for owner, name in ((Trainer, "save"), (MetricsLog, "add"), (Folder, "write_json")):
            patches.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        summary = train(make_config(), scratch / "default", quiet=True)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    note(", ".join(f"{name} {value:.2f}" for name, value in summary.items() if name.startswith("success/train/")))
    return [
        Result("sweep.throughput.overhead", 100 * sum(spent) / summary["seconds"], "%"),
        Result("train.default", summary["seconds"], "s"),
        Result("train.default.compile", summary["compile_seconds"], "s"),
        Result("train.default.memory", peak / 1e9, "GB"),
    ]


def _seconds(arguments: Sequence[Any], cache: Path) -> float:
    command = [sys.executable, "-m", "magellax.experiments", *map(str, arguments)]
    variables = os.environ | {"XDG_CACHE_HOME": str(cache)}
    variables.pop("JAX_COMPILATION_CACHE_DIR", None)
    started = time.perf_counter()
    subprocess.run(command, check=True, env=variables, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started
