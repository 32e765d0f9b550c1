"""Benchmarks that compile concurrently, and are then timed one at a time on an otherwise idle device."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from magellax.experiments.bench.measure import Result, Turn, note

Benchmark = Callable[[Turn], list[Result]]
"""A function that compiles, calls its argument to wait for its turn, and then measures."""


def side_by_side(benchmarks: Mapping[str, Benchmark]) -> list[Result]:
    """Run the benchmarks and return their results in order. A failure is reported; OSError is raised if all fail."""
    all_compiled, turn = threading.Barrier(len(benchmarks)), threading.Lock()

    def run(name: str) -> list[Result]:
        waited = False
        with ExitStack() as held:

            def await_turn() -> None:
                nonlocal waited
                if not waited:
                    waited = True
                    all_compiled.wait()
                    held.enter_context(turn)

            try:
                return benchmarks[name](await_turn)
            except Exception as error:  # GPU time is expensive, so the other benchmarks still run
                note(f"{name} FAILED: {type(error).__name__}: {error}")
                return []
            finally:
                await_turn()

    with ThreadPoolExecutor(len(benchmarks)) as threads:
        results = [result for found in threads.map(run, benchmarks) for result in found]
    if not results:
        raise OSError("every benchmark failed; the lines above say why")
    return results
