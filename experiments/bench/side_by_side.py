"""Benchmarks that compile at the same time, and are then timed one at a time on a device that is otherwise idle."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from magellax.experiments.bench.measure import Result, Turn, note

Benchmark = Callable[[Turn], list[Result]]
"""It compiles, calls its argument, which returns when its turn has come, and then measures."""


def side_by_side(benchmarks: Mapping[str, Benchmark]) -> list[Result]:
    """Their results, in order. One that fails is reported and left out, and an OSError is raised only if all do."""
    compiled, turn = threading.Barrier(len(benchmarks)), threading.Lock()

    def run(name: str) -> list[Result]:
        waited = False
        with ExitStack() as held:

            def await_turn() -> None:
                nonlocal waited
                if not waited:
                    waited = True
                    compiled.wait()
                    held.enter_context(turn)

            try:
                return benchmarks[name](await_turn)
            except Exception as error:  # time on a GPU is dear, so the other figures are still taken
                note(f"{name} FAILED: {type(error).__name__}: {error}")
                return []
            finally:
                await_turn()

    with ThreadPoolExecutor(len(benchmarks)) as threads:
        results = [result for found in threads.map(run, benchmarks) for result in found]
    if not results:
        raise OSError("every benchmark failed; the lines above say why")
    return results
