"""Benchmarks of whole commands: a sweep against separate runs, a large dry run, and the default run."""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from magellax.experiments.bench.measure import Result, note, seconds
from magellax.experiments.config import make_config
from magellax.experiments.run.training import train

_RUNS, _TIMED = 16, 4  # only _TIMED of the peer's commands run, as all after the first do the same work


def sweep_throughput(name: str) -> Iterator[Result]:
    """The sweep and the separate commands both start with an empty cache, so only the first command compiles."""
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        sweep = partial(_command_seconds, scratch / "our-cache", "sweep", scratch / "sweep.toml")
        smoke = partial(_command_seconds, scratch / "peer-cache", "train", "smoke")

        (scratch / "sweep.toml").write_text(f'preset = "smoke"\nseeds = {_RUNS}\n')
        ours = sweep("--out", scratch / "smoke")
        first, *later = (smoke("--seed", seed, "--out", scratch / f"run-{seed}") for seed in range(_TIMED))
        note(f"the sweep took {ours:.0f} s, the first command {first:.0f} and the others {statistics.fmean(later):.0f}")
        peer = first + (_RUNS - 1) * statistics.fmean(later)
        yield Result(name, 3600 * _RUNS / ours, "runs/h", 3600 * _RUNS / peer)

        rates, discounts = [1e-4 * n for n in range(1, 26)], [0.7 + 0.01 * n for n in range(20)]
        grid = f'curriculum = ["magellan", "frontier"]\nlearner.learning_rate = {rates}\nlearner.gamma = {discounts}'
        (scratch / "sweep.toml").write_text(f"seeds = 10\n[grid]\n{grid}\n")
        yield Result(f"{name}.dry-run-10000", sweep("--out", scratch / "large", "--dry-run"), "s")

        # This comes last, as a process keeps an accelerator once it has trained.
        summary = train(make_config(), scratch / "default", quiet=True)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    note(", ".join(f"{key} {value:.2f}" for key, value in summary.items() if key.startswith("success/train/")))
    yield Result("train.default", summary["seconds"], "s", None, summary["compile_seconds"])
    yield Result("train.default.memory", peak / 1e9, "GB")


def _command_seconds(cache: Path, *arguments: Any) -> float:
    command = [sys.executable, "-m", "magellax.experiments", *map(str, arguments)]
    variables = os.environ | {"XDG_CACHE_HOME": str(cache)}
    variables.pop("JAX_COMPILATION_CACHE_DIR", None)
    return seconds(partial(subprocess.run, command, check=True, env=variables, stdout=subprocess.DEVNULL))
