"""Throughput, memory and episodes to mastery against the size of the model, of the batch and of the goal space."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from magellax.experiments.compile.stored import modelled_ms
from magellax.experiments.config.stored import stored_config
from magellax.experiments.config.width import TUNED_ENVS
from magellax.experiments.storage.folder import SUMMARY
from magellax.experiments.studies.curves import all_mastered, mastery_words
from magellax.experiments.studies.findings import Cell, Estimate, Figure, Findings, Panel, Series, Table, estimate
from magellax.experiments.studies.paper.estimation import GOALS
from magellax.experiments.studies.protocol import Arm, Options, Study
from magellax.experiments.studies.records import Finished, Record, Results
from magellax.models.builtin import SIZES

STRETCH = 25_000  # episodes between checks for mastery of all categories
BUDGET = 150_000  # episodes, up to 128 environments
_WIDE_BUDGETS = {
    512: {"episodes": 200_000, "evaluation.every": 10_000},
    4096: {"episodes": 800_000, "evaluation.every": 40_000},
}


def _parameters(size: str) -> int:
    """The number of weights in the matrices of the encoder's layers and the reader."""
    shape = SIZES[size]
    return (shape.layers + 1) * shape.width * (4 * shape.width + 2 * shape.feed_forward)


def _wide(envs: int) -> dict[str, int]:
    return {} if envs == TUNED_ENVS else {"rollout.envs": envs}


AXES: dict[str, dict[str, tuple[int, dict[str, Any]]]] = {
    "parameters": {f"model {size}": (_parameters(size), {"model": size}) for size in ("tiny", "small", "base")},
    "environments": {f"{envs} envs": (envs, _wide(envs)) for envs in (32, 128, 512, 4096)},
    "goals": {
        f"{name} goals": (GOALS[name], {} if name == "25k" else {"goals": name}) for name in ("25k", "100k", "full")
    },
}
"""For each axis and arm, its size and its settings."""

_MEASURES: dict[str, Callable[[Record], float]] = {
    "env steps/s": lambda record: record["steps_per_second"],
    "MB in the step": lambda record: record["step_bytes"] / 1e6,
    "episodes to mastery": lambda record: all_mastered(record) or record["trained"],
}


def arms(options: Options) -> list[Arm]:
    options.require_mastery()
    each = {label: own for axis in AXES.values() for label, (_, own) in axis.items()}
    if options.quick:
        each = {label: each[label] for label in ("25k goals", "100k goals")}
    return [
        arm._replace(
            settings={**_WIDE_BUDGETS.get(arm.settings.get("rollout.envs", 0), {"episodes": BUDGET}), **arm.settings}
        )
        for arm in options.arms(options.with_default_run(), each, stretch=STRETCH)
    ]


_modelled_ms = functools.cache(modelled_ms)


def _on_an_h100(run: Finished) -> Record:
    """The updates until mastery, and the modelled time of one. Seeds share a program, so it is compiled once."""
    last = all_mastered({"mastered": run.mastered()})
    if last is None or run.run.label not in AXES["environments"]:
        return {}
    config = dataclasses.replace(stored_config(run.folder.read_record()["settings"]), seed=0, episodes=1)
    return {"updates": run.values("updates")[run.episodes.index(last)], "modelled_ms": _modelled_ms(config.to_json())}


def record(run: Finished) -> Record:
    steps, seconds = (np.diff([0, *(line[name] for line in run.lines)]) for name in ("env_steps", "seconds"))
    summary = run.folder.read_json(SUMMARY) or {}  # it has none while another study takes it further
    return {
        # The 90th percentile between evaluations, which other load on the machine hardly affects.
        "steps_per_second": round(float(np.quantile(steps / seconds, 0.9))),
        "step_bytes": summary.get("step_bytes") or np.nan,
        "mastered": run.mastered(),
        "trained": run.episodes[-1],
    } | _on_an_h100(run)


def exponent(sizes: list[int], values: list[float]) -> float:
    """b of the least-squares fit of value = a * size^b, in logarithms."""
    return float(np.polyfit(np.log(sizes), np.log(values), 1)[0])


def _width_table(results: Results) -> list[Table]:
    def row(label: str) -> list[Cell]:
        records = {seed: record for seed, record in results.records[label].items() if "updates" in record}
        updates = {seed: record["updates"] for seed, record in records.items()}
        times = {seed: record["modelled_ms"] for seed, record in records.items() if record["modelled_ms"]}
        seconds = estimate({seed: updates[seed] * times[seed] / 1e3 for seed in times}, ".2f")
        return [label, len(updates), estimate(updates, ",.0f"), f"{max(times.values()):.2f}" if times else "-", seconds]

    rows = [row(label) for label in AXES["environments"] if label in results.labels]
    about = (
        "Of the seeds that mastered every category. Times are for training alone, and come from the cost model of "
        "`magellax compile`, not from measurement. They need the extra cuda, here or in MAGELLAX_CUDA_PYTHON."
    )
    header = ["arm", "seeds", "updates", "modelled ms an update", "modelled seconds"]
    return [Table("Time to mastery on an H100", about, header, rows)] if any(row[1] for row in rows) else []


def analyse(results: Results) -> Findings:
    def measured(label: str, measure: str) -> dict[int, float]:
        known = results.each(label, lambda record: record["step_bytes"] is not None or measure != "MB in the step")
        return {seed: _MEASURES[measure](results.records[label][seed]) for seed in known if known[seed]}

    def along(axis: str, measure: str) -> tuple[list[int], dict[int, list[float]]]:
        """The sizes that have run, and the values there of each seed that has them all."""
        columns = {size: measured(label, measure) for label, (size, _) in AXES[axis].items() if label in results.labels}
        seeds = set.intersection(*map(set, columns.values())) if len(columns) > 1 else set()
        return list(columns), {seed: [column[seed] for column in columns.values()] for seed in sorted(seeds)}

    def trend(axis: str, measure: str) -> Estimate:
        sizes, by_seed = along(axis, measure)
        return estimate({seed: exponent(sizes, values) for seed, values in by_seed.items()}, "+.2f")

    def panel(axis: str, measure: str) -> Panel:
        sizes, by_seed = along(axis, measure)
        lines = [Series("mean", sizes, list(by_seed.values()))] if by_seed else []
        return Panel(f"b = {trend(axis, measure)}", lines, axis, measure, "log-log")

    def row(label: str, size: int) -> list[Cell]:
        speed, memory = (estimate(measured(label, measure), ",.0f") for measure in list(_MEASURES)[:2])
        mastery = mastery_words(list(results.each(label, all_mastered).values()))
        return [label, size, speed, round(memory.mean) if memory.seeds else "-", mastery]

    rows = [row(label, size) for axis in AXES.values() for label, (size, _) in axis.items() if label in results.labels]
    trends: list[list[Cell]] = [[axis, *(trend(axis, measure) for measure in _MEASURES)] for axis in AXES]
    about = (
        "Throughput includes evaluations and saves. Memory is the compiled step's arguments and working space. "
        "Mastery is of all four categories: the median, and how many seeds got there."
    )
    fit = (
        "The exponent b of value = a x size^b, fitted for each seed. A run that never masters counts with its whole "
        "budget, which makes that trend flatter than the truth."
    )
    tables = [
        Table("Measurements", about, ["arm", "size", *_MEASURES], rows),
        Table("Trends", fit, ["against", *_MEASURES], trends),
    ]
    tables += _width_table(results)
    panels = [panel(axis, measure) for measure in _MEASURES for axis in AXES]
    return Findings(
        [], tables, [Figure("scaling", "Scaling", "Geometric means over seeds, and the fitted exponent b.", panels)]
    )


STUDY = Study(
    "How do speed, memory and learning scale with the model, the environments and the goals?",
    arms,
    record,
    analyse,
    timed=True,
)
