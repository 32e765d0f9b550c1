"""The runs of one variant, lined up for statistics over its seeds."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from magellax.experiments.statistics import Measure, curve, iqm, mean_success, objective
from magellax.experiments.storage.budget import STEPS
from magellax.experiments.storage.folder import FIRST_EVALUATION, RunFolder
from magellax.experiments.storage.metrics import REWARD, Line
from magellax.experiments.sweep.folder import ENVIRONMENT, RankBy, Variant
from magellax.experiments.sweep.results import mastery, readable_metrics
from magellax.experiments.sweep.status import SweepRun


@dataclass(frozen=True)
class VariantRuns:
    """One variant's runs, one for each seed."""

    variant: Variant
    runs: Sequence[SweepRun]

    @property
    def label(self) -> str:
        return self.variant.label

    @property
    def stopped_at(self) -> int | None:
        """The length at which halving stopped it, if it did."""
        return self.variant.budget.length if self.variant.stopped else None

    @cached_property
    def lines(self) -> dict[int, list[Line]]:
        """The metrics lines of each seed."""
        return {run.seed: readable_metrics(run) for run in self.runs}

    @cached_property
    def done(self) -> list[int]:
        return [run.seed for run in self.runs if run.state == "done" and self.lines[run.seed]]

    @cached_property
    def plotted(self) -> list[int]:
        """The seeds in a curve: those that are done or, until one is, those that are under way."""
        return self.done or [run.seed for run in self.runs if run.state != "failed" and self.lines[run.seed]]

    @cached_property
    def schedule(self) -> np.ndarray:
        """The scheduled evaluations that all plotted seeds have had, and the end, on their clock."""
        if not self.plotted:
            return np.zeros(0, int)
        every, (clock, wanted) = self.variant.value("evaluation.every"), self.variant.budget
        reached = min(self.lines[seed][-1][clock] for seed in self.plotted)
        scheduled = {line[clock] // every * every for line in self.lines[self.plotted[0]]} - {0}
        if clock == STEPS:  # also those that extra episodes jumped over, so that all variants' means weigh alike
            scheduled = set(range((self._start // every + 1) * every, wanted, every))
        return np.array(sorted(count for count in {*scheduled, wanted} if count <= min(reached, wanted)), int)

    def curves(self, measure: Measure) -> np.ndarray:
        """The measure as float[plotted seeds, evaluations]."""
        return np.array(
            [curve(self.lines[seed], measure, self.schedule, self.variant.budget.clock) for seed in self.plotted]
        )

    def known(self, measure: Measure, against: str | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The evaluations at which every plotted seed has the measure, from the one before training on.

        It gives their counts, or their mean of the metric `against`, and the measure as float[seeds, evaluations].
        """
        if not self.plotted:
            return np.zeros(0), np.zeros((0, 0))
        start, clock = self._start, self.variant.budget.clock
        first = [curve([{clock: start} | line], measure, start, clock) for line in self._first]
        x = np.append(start, self.schedule)
        if against is not None:  # a branch starts at its parent's time
            x = np.append(math.nan if start else 0, self.curves(against).mean(axis=0))
        values = np.column_stack([first, self.curves(measure)])
        known = np.isfinite(values).all(axis=0) & np.isfinite(x)
        return x[known], values[:, known]

    def result(self, rank_by: RankBy) -> dict[int, float]:
        return self.final(objective) if rank_by == "final" else self.average(objective)

    @property
    def maximises(self) -> str:
        """The name of its `objective`."""
        return "reward" if any(REWARD in line for lines in self.lines.values() for line in lines) else "success"

    def final(self, measure: Measure = mean_success) -> dict[int, float]:
        """The last value of each finished seed."""
        return self._by_seed(measure, lambda values: values[-1])

    def average(self, measure: Measure = mean_success, since: int = 0) -> dict[int, float]:
        """Each finished seed's mean over its evaluations from `since` on, which rewards learning early."""
        counted = self.schedule >= since
        return self._by_seed(measure, lambda values: values[counted].mean()) if counted.any() else {}

    @cached_property
    def mastered(self) -> dict[int, dict[str, int | None]]:
        """The time to mastery for each seed that is done or failed to train. One whose log was lost is left out."""
        failed = [run.seed for run in self.runs if run.state == "failed" and not run.is_damaged]
        return {run.seed: mastery(run, self.lines[run.seed]) for run in self.runs if run.seed in self.done + failed}

    @cached_property
    def _first(self) -> list[Line]:
        return [
            RunFolder(run.folder).read_json(FIRST_EVALUATION) or {} for run in self.runs if run.seed in self.plotted
        ]

    @property
    def _start(self) -> int:
        return self._first[0].get(self.variant.budget.clock, 0)

    def _by_seed(self, measure: Measure, reduce: Callable[[np.ndarray], float]) -> dict[int, float]:
        found = {seed: float(reduce(row)) for seed, row in zip(self.done, self.curves(measure), strict=False)}
        return {seed: value for seed, value in found.items() if math.isfinite(value)}


def by_variant(runs: Sequence[SweepRun]) -> list[VariantRuns]:
    members: dict[str, list[SweepRun]] = {}
    for run in runs:
        members.setdefault(run.variant.name, []).append(run)
    return [VariantRuns(own[0].variant, own) for own in members.values()]


class Ranked(NamedTuple):
    one: VariantRuns
    results: dict[int, float]  # of each finished seed

    @property
    def is_complete(self) -> bool:
        return len(self.results) == len(self.one.runs)

    @property
    def merit(self) -> tuple[float, bool, float]:
        """How far halving let it train, then whether every seed has a result, then their interquartile mean."""
        result = round(float(iqm(list(self.results.values()))), 9) if self.results else -math.inf
        return self.one.stopped_at or math.inf, self.is_complete, result


def rankings(variants: Sequence[VariantRuns], rank_by: RankBy) -> dict[str, list[Ranked]]:
    """The variants of each environment, best first, by a label that is empty if there is only one environment."""
    varied = [name for name in ENVIRONMENT if len({repr(one.variant.value(name)) for one in variants}) > 1]
    entries: dict[str, list[Ranked]] = {}
    for one in variants:
        label = ", ".join(f"{name}={one.variant.value(name)}" for name in varied)
        # Each is read through a copy, so that the lines of a large sweep are not all kept.
        entries.setdefault(label, []).append(Ranked(one, VariantRuns(one.variant, one.runs).result(rank_by)))
    return {label: sorted(own, key=lambda entry: entry.merit, reverse=True) for label, own in entries.items()}


def leaders(order: Sequence[Ranked], count: int = 1) -> list[Ranked]:
    """The first `count` of a ranking, and any that tie with the last of those."""
    cut = order[:count][-1].merit
    return [*order[:count], *(entry for entry in order[count:] if entry.results and entry.merit == cut)]


def within(text: str, environment: str) -> str:
    """A title or a message, for one of several environments."""
    return f"{text} ({environment})" if environment else text
