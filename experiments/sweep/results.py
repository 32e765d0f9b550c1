"""A sweep's results as one tidy table: a row for each metric at each evaluation of each run."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from magellax.experiments.formatting import csv_lines
from magellax.experiments.storage.budget import CLOCKS, EPISODES
from magellax.experiments.storage.folder import warn
from magellax.experiments.storage.metrics import MASTERY_EPISODES, TESTED, Line, names_under
from magellax.experiments.sweep.folder import SweepFolder
from magellax.experiments.sweep.status import SweepRun, damage, read_states

Row = dict[str, Any]

# Metrics whose names end in /<split>/<category>, in /<split>, and in /<category>.
_BY_GROUP = ("success", "competence", "alp", "uncertainty", "true_competence", "true_error", "cut_off", *TESTED)
_BY_SPLIT = ("brier", "calibration_error", "reward")
_BY_CATEGORY = ("share", "practice_success", "mastered_at")


def load_results(sweep: str | os.PathLike[str]) -> list[Row]:
    """The rows of results.csv, read from the runs as they are now. `pandas.DataFrame` takes them as they are."""
    folder = SweepFolder(Path(sweep))
    plan, store = folder.read_plan()
    return list(rows(plan.axes, map(check_metrics, read_states(folder, plan, store))))


def rows(axes: Sequence[str], runs: Iterable[SweepRun]) -> Iterator[Row]:
    """The table's rows. A run with no evaluation has one too, and so does a category that was never mastered."""
    runs = list(runs)
    clocks = dict.fromkeys([EPISODES, *(run.variant.budget.clock for run in runs)])
    for run in runs:
        settings = {f"{name}_wanted" if name in CLOCKS else name: _plain(run.variant.value(name)) for name in axes}
        common = {"run": run.name, "variant": run.variant.label, **settings, "seed": run.seed, "state": run.state}
        lines = readable_metrics(run)
        facts = [(line, name, value) for line in lines for name, value in line.items() if name not in clocks]
        facts += [(lines[-1], f"mastered_at/{name}", at) for name, at in mastery(run, lines).items()]
        for line, name, value in facts or [({}, "", None)]:
            metric, split, category = _parts(name)
            yield {
                **common,
                **{clock: line.get(clock) for clock in clocks},
                "metric": metric,
                "split": split,
                "category": category,
                "value": value,
            }


def readable_metrics(run: SweepRun) -> list[Line]:
    """A run's metrics lines, or none if a log is damaged, so that the other runs still get their report."""
    try:
        return [] if run.is_damaged else run.metrics()
    except ValueError:
        return []


def check_metrics(run: SweepRun) -> SweepRun:
    """Warn if a run's log is damaged."""
    if run.state != "done" and (cause := damage(run.folder)):  # one that is done has been checked
        warn(f"the results leave out {run.name}, as {cause}")
    return run


def mastery(run: SweepRun, lines: Sequence[Line]) -> dict[str, int | None]:
    """The time to mastery for each category that was evaluated, or nothing if the evaluations are too small to tell."""
    if run.variant.value("evaluation.train") < MASTERY_EPISODES:
        return {}
    categories = names_under({name: None for line in lines for name in line}, "success/train/")
    return run.variant.mastered_at(lines, categories)


def as_csv(table: Iterable[Row]) -> Iterator[str]:
    for number, row in enumerate(table):
        yield from csv_lines([row.values()] if number else [row, row.values()])


def _plain(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, list | tuple) else value


def _parts(name: str) -> tuple[str | None, str | None, str | None]:
    """Split a name into metric, split and category. A watcher's metric keeps its prefix."""
    words = name.split("/")
    start = 2 if words[0] == "watch" and len(words) > 2 else 0
    metric, rest = "/".join(words[: start + 1]), words[start + 1 :]
    if words[start] in _BY_GROUP and len(rest) >= 2:
        return metric, rest[0], "/".join(rest[1:])
    if words[start] in _BY_SPLIT and rest:
        return metric, "/".join(rest), None
    if words[start] in _BY_CATEGORY and rest:
        return metric, None, "/".join(rest)
    return name or None, None, None
