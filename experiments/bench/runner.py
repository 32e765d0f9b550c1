"""The registry of benchmarks, and the printing of their results."""

import json
import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import jax
from rich.console import Console
from rich.table import Column, Table

from magellax.experiments.bench.accelerator import accelerator_speed
from magellax.experiments.bench.environment import env_speed, town_speed
from magellax.experiments.bench.grpo import Sizes, grpo_speed, short_speed
from magellax.experiments.bench.measure import Result, note
from magellax.experiments.bench.pretrained import cycle_speed, paper_speed, score_speed
from magellax.experiments.bench.sweep_host import host_share
from magellax.experiments.bench.sweeps import sweep_throughput
from magellax.experiments.bench.training import curriculum_scaling, regulation_cost, step_speed, town_step_speed
from magellax.experiments.runtime import describe_devices, usable_cores
from magellax.experiments.suggestions import suggest

_SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

BENCHMARKS: dict[str, Callable[[], list[Result]]] = {
    "env.little-zoo": partial(env_speed, "little-zoo"),
    "env.babyai-text": partial(env_speed, "babyai-text,history=1"),
    "env.zombies": partial(town_speed, "zombies"),
    "step.builtin": step_speed,
    "step.self-regulated": regulation_cost,
    "step.town": town_step_speed,
    "curriculum.scaling": curriculum_scaling,
    "score.flan-t5-small": partial(score_speed, "score.flan-t5-small", "google/flan-t5-small"),
    "cycle.flan-t5-small": partial(cycle_speed, "cycle.flan-t5-small", "google/flan-t5-small"),
    "score.smollm2-135m": partial(score_speed, "score.smollm2-135m", _SMOLLM2),
    "grpo.smollm2-135m": partial(grpo_speed, "grpo.smollm2-135m", _SMOLLM2, Sizes(8, 8, 32)),
    "grpo.smollm2-135m.128": partial(grpo_speed, "grpo.smollm2-135m.128", _SMOLLM2, Sizes(8, 8, 128)),
    "grpo.smollm2-135m.short": partial(short_speed, "grpo.smollm2-135m.short", _SMOLLM2, Sizes(8, 8, 128)),
    "step.paper": paper_speed,
    "accelerator": accelerator_speed,
    "sweep.throughput": sweep_throughput,
    "sweep.host": host_share,
}


def run_benchmarks(name: str | None, as_json: bool) -> None:
    """Run one benchmark, or all that can run here, and print the results."""
    if name is not None and name not in BENCHMARKS:
        raise ValueError(f"unknown benchmark {name!r}; {suggest(name, BENCHMARKS)}")
    results = []
    for benchmark in BENCHMARKS if name is None else [name]:
        note(f"running {benchmark}")
        # A separate process gives each benchmark its own device count, and all of an accelerator's memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            try:
                results += process.submit(_measure, benchmark).result()
            except ValueError as error:
                if name is not None:
                    raise
                note(f"skipped {benchmark}: {error}")
    if as_json:
        print(json.dumps([result._asdict() | {"ratio": result.ratio} for result in results], indent=2))
    else:
        Console().print(_table(results))


def _measure(name: str) -> list[Result]:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever a peer prints must stay out of the JSON
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the PyTorch peer shares the accelerator
    # Compile times are those of a first run, unless the user names a cache.
    jax.config.update("jax_enable_compilation_cache", "JAX_COMPILATION_CACHE_DIR" in os.environ)
    results = BENCHMARKS[name]()
    note(f"measured with jax {jax.__version__} on {describe_devices(jax.devices())} and {usable_cores()} cores")
    return results


def _table(results: Sequence[Result]) -> Table:
    def number(value: float | None) -> str:
        return "" if value is None else f"{value:,.0f}" if 1e3 <= value < 1e9 else f"{value:.3g}"

    value, peer, ratio = (Column(title, justify="right") for title in ("value", "peer", "ratio"))
    table = Table(Column("name", no_wrap=True), value, "unit", peer, ratio, box=None)
    for result in results:
        table.add_row(result.name, number(result.value), result.unit, number(result.peer), number(result.ratio))
    return table
