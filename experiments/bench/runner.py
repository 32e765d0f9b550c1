"""The registry of benchmarks, and the printing of their results."""

import json
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import jax
from rich.console import Console
from rich.table import Column, Table

from magellax.experiments.bench import accelerator, environment, grpo, pretrained, sweeps, training, turns
from magellax.experiments.bench.measure import Result, note, on_accelerator
from magellax.experiments.config import RunConfig, make_config
from magellax.experiments.runtime import describe_devices, usable_cores
from magellax.experiments.suggestions import suggest

_T5, _SMOLLM2 = "google/flan-t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"
_SUITE = ("crafting", "programs", "frozen-lake", "sokoban", "chain", "flashcards")

Benchmarks = dict[str, Callable[[str], Iterable[Result]]]  # each is given its own name


def _paper(critic: str) -> RunConfig:
    return make_config("paper", {"model": str(accelerator.OFFLINE_MODEL), "agent.critic": critic})


_ENVIRONMENTS: Benchmarks = {
    "env.little-zoo": partial(environment.env_speed, spec="little-zoo"),
    "env.babyai-text": partial(environment.env_speed, spec="babyai-text,history=1"),
    "env.zombies": partial(environment.town_speed, spec="zombies"),
    **{f"env.{name}": partial(environment.env_speed, spec=name) for name in _SUITE},
}
_ON_ANY_DEVICE: Benchmarks = _ENVIRONMENTS | {
    "step.builtin": training.step_speed,
    "step.self-regulated": training.regulation_cost,
    "step.town": training.town_step_speed,
    "curriculum.scaling": training.curriculum_scaling,
    "score.flan-t5-small": partial(pretrained.score_speed, model=_T5),
    "cycle.flan-t5-small": partial(pretrained.cycle_speed, model=_T5),
    "score.smollm2-135m": partial(pretrained.score_speed, model=_SMOLLM2),
    "grpo.smollm2-135m": partial(grpo.grpo_speed, model=_SMOLLM2, sizes=grpo.Sizes(8, 8, 32)),
    "grpo.smollm2-135m.128": partial(grpo.grpo_speed, model=_SMOLLM2, sizes=grpo.Sizes(8, 8, 128)),
    "grpo.smollm2-135m.short": partial(grpo.short_speed, model=_SMOLLM2, sizes=grpo.Sizes(8, 8, 128)),
    "multi-turn": partial(turns.turns_speed, model=_SMOLLM2, goals=4, group=8),
    "sweep.throughput": sweeps.sweep_throughput,
}
_ON_AN_ACCELERATOR: Benchmarks = {
    "step.paper": lambda name: accelerator.update_time(name, _paper("pair"), peer=True),
    "step.paper.candidate-critic": lambda name: accelerator.update_time(name, _paper("candidate"), peer=True),
    "step.default": lambda name: accelerator.update_time(name, make_config("default")),
    "step.wide": lambda name: accelerator.update_time(name, make_config("wide")),
    "step.128-runs": lambda name: accelerator.batched_update_time(name, make_config("default"), 128),
    "grpo.qwen3-0.6b": partial(grpo.grpo_speed, model=grpo.QWEN3_06B, sizes=grpo.Sizes(32, 8, 256)),
    "error": lambda name: accelerator.model_error(name, _paper("candidate")),
}
BENCHMARKS = _ON_ANY_DEVICE | _ON_AN_ACCELERATOR


def run_benchmarks(name: str | None, as_json: bool) -> None:
    """Run one benchmark, the group `accelerator`, or all that can run here, and print the results."""
    names, results = _selected(name), []
    for benchmark in names:
        note(f"running {benchmark}")
        try:
            results += _in_own_process(_measure, benchmark)
        except Exception as error:  # the others still run, as their time may be expensive
            if len(names) == 1:
                raise
            note(f"{benchmark} FAILED: {type(error).__name__}: {error}")
    if not results:
        raise OSError("every benchmark failed; the lines above say why")
    rows = list(_rows(results))
    if as_json:
        print(json.dumps(rows, indent=2))
    else:
        Console().print(_table(rows))


def _selected(name: str | None) -> list[str]:
    if name is None:
        return list(BENCHMARKS if _in_own_process(on_accelerator) else _ON_ANY_DEVICE)
    if name not in (known := [*BENCHMARKS, "accelerator"]):
        raise ValueError(f"unknown benchmark {name!r}; {suggest(name, known)}")
    if name not in _ON_ANY_DEVICE and not _in_own_process(on_accelerator):
        raise ValueError(f"{name} needs a GPU or a TPU; `magellax compile` models a GPU's figures without one")
    return [*_ON_AN_ACCELERATOR, *_ENVIRONMENTS] if name == "accelerator" else [name]


def _in_own_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """A process for each benchmark gives it its own device count, and all of an accelerator's memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def _measure(name: str) -> list[Result]:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever a peer prints must stay out of the JSON
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the PyTorch peer shares the accelerator
    # Compile times are those of a first run, unless the user names a cache.
    jax.config.update("jax_enable_compilation_cache", "JAX_COMPILATION_CACHE_DIR" in os.environ)
    results = list(BENCHMARKS[name](name))
    note(f"measured with jax {jax.__version__} on {describe_devices(jax.devices())} and {usable_cores()} cores")
    return results


def _rows(results: Iterable[Result]) -> Iterator[dict[str, Any]]:
    for name, value, unit, peer, compile_seconds in results:
        yield {"name": name, "value": value, "unit": unit, "peer": peer, "ratio": peer and value / peer}
        if compile_seconds is not None:
            yield from _rows([Result(f"{name}.compile", compile_seconds, "s")])


def _table(rows: Iterable[dict[str, Any]]) -> Table:
    def number(value: float | None) -> str:
        return "" if value is None else f"{value:,.0f}" if 1e3 <= value < 1e9 else f"{value:.3g}"

    value, peer, ratio = (Column(title, justify="right") for title in ("value", "peer", "ratio"))
    table = Table(Column("name", no_wrap=True), value, "unit", peer, ratio, box=None)
    for row in rows:
        table.add_row(row["name"], number(row["value"]), row["unit"], number(row["peer"]), number(row["ratio"]))
    return table
