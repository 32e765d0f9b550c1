"""Timing helpers, and the result type of a benchmark."""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

Turn = Callable[[], None]
"""A callback that a benchmark calls after compiling. It returns once the device is free for timing."""


def at_once() -> None:
    """Return immediately: the `Turn` of a benchmark that runs alone."""


class Result(NamedTuple):
    name: str
    value: float
    unit: str
    peer: float | None = None  # in the same unit, measured in the same run

    @property
    def ratio(self) -> float | None:
        return None if self.peer is None else self.value / self.peer


def on_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def note(message: str) -> None:
    """Print to standard error, as standard output is reserved for the results."""
    print(message, file=sys.stderr, flush=True)


def peer_or_none(measure: Callable[[], float | None]) -> float | None:
    """Measure a peer. If it fails, report that and return None, so that our own figure is not lost."""
    try:
        return measure()
    except Exception as error:  # a peer can fail in any way
        note(f"the peer FAILED: {type(error).__name__}: {error}")
        return None


def compiled(function: Any, *arguments: Any) -> tuple[Any, float]:
    """Compile a jitted function for these arguments. Return the executable and the compile time in seconds."""
    started = time.perf_counter()
    return function.lower(*arguments).compile(), time.perf_counter() - started


def seconds(call: Callable[[], Any]) -> float:
    started = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - started


def median_seconds(call: Callable[[], Any], repeats: int = 5) -> float:
    """Return the median time of `repeats` calls, after one warm-up call."""
    return statistics.median([seconds(call) for _ in range(repeats + 1)][1:])
