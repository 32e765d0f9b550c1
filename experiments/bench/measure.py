"""The result of a benchmark, and the timing of our code and of the PyTorch peers."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax

_PEERS = Path(__file__).resolve().parents[2] / "peers"

PEER_LORA = {"backbone.lora_layers": ("query", "value")}  # as the peers adapt them


class Result(NamedTuple):
    name: str
    value: float
    unit: str
    peer: float | None = None  # in the same unit, measured in the same run
    compile_seconds: float | None = None


def on_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def note(message: str) -> None:
    """Print to standard error, as standard output is reserved for the results."""
    print(message, file=sys.stderr, flush=True)


def compiled(function: Any, *arguments: Any) -> tuple[Any, float]:
    """Compile a jitted function for these arguments. Return the executable and the compile time in seconds."""
    started = time.perf_counter()
    return function.lower(*arguments).compile(), time.perf_counter() - started


def seconds(function: Callable[..., Any], *arguments: Any) -> float:
    started = time.perf_counter()
    jax.block_until_ready(function(*arguments))
    return time.perf_counter() - started


def median_seconds(function: Callable[..., Any], *arguments: Any, repeats: int = 5) -> float:
    """Return the median time of `repeats` calls, after one warm-up call."""
    return statistics.median([seconds(function, *arguments) for _ in range(repeats + 1)][1:])


def run_peer(script: str, *arguments: str) -> float | None:
    """Return the value that a script in `peers` prints. Without it, our own figure still counts, so nothing raises."""
    python = os.environ.get("MAGELLAX_PEER_PYTHON", "")
    if not shutil.which(python) or not (_PEERS / script).exists():
        note("no peer: in a checkout, set MAGELLAX_PEER_PYTHON to a Python that has peers/requirements.txt")
        return None
    done = subprocess.run([python, _PEERS / script, *arguments], capture_output=True, text=True)
    if done.returncode:
        note(f"the peer FAILED under {python}:\n{done.stderr[-2000:]}")
        return None
    return float(json.loads(done.stdout)["value"])
