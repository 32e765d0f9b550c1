"""What an analysis is written in: the results of the arms, and claims about them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from magellax.experiments import statistics
from magellax.experiments.pages.parts import Chart, Series, points
from magellax.experiments.statistics import Estimate
from magellax.experiments.storage.budget import Budget, axis_title
from magellax.experiments.studies.records import Reading, Record, episodes_of

Verdict = Literal["reproduced", "not reproduced", "undecided"]
MIN_SEEDS = 3  # for a verdict


class Test(NamedTuple):
    """One test of a claim: that a quantity lies strictly between `above` and `below`."""

    quantity: str
    found: Estimate
    above: float = -math.inf
    below: float = math.inf
    min_seeds: float = MIN_SEEDS

    @property
    def verdict(self) -> Verdict:
        _, low, high, seeds, _ = self.found
        if seeds < self.min_seeds:
            return "undecided"
        if self.above < low and high < self.below:
            return "reproduced"
        return "not reproduced" if high <= self.above or low >= self.below else "undecided"


class Claim(NamedTuple):
    text: str
    source: str  # its figure in the paper, or that it is a target of ours
    tests: Sequence[Test]

    @property
    def verdict(self) -> Verdict:
        """A claim is refuted if any test fails, and reproduced only if all pass."""
        verdicts = {test.verdict for test in self.tests}
        if "not reproduced" in verdicts:
            return "not reproduced"
        return "reproduced" if verdicts == {"reproduced"} else "undecided"


@dataclass(frozen=True)
class Results:
    """For each arm, its settings and the record of each seed that has finished.

    An arm that has not run, or that the study lacks, has no seeds. Tests of it stay undecided.
    """

    settings: Mapping[str, Mapping[str, Any]]
    records: Mapping[str, Mapping[int, Record]]

    @property
    def labels(self) -> list[str]:
        """The arms that have a finished run, in the study's order."""
        return [label for label in self.settings if self.records.get(label)]

    @property
    def unit(self) -> str:
        """What the arms' budgets count."""
        return axis_title(Budget.of(settings.get) for settings in self.settings.values())

    def within(self, group: str) -> "Results":
        """The arms that are labelled "GROUP: NAME", by their names."""
        names = {label.removeprefix(f"{group}: "): label for label in self.settings if label.startswith(f"{group}: ")}
        settings = {name: self.settings[label] for name, label in names.items()}
        return Results(settings, {name: self.records.get(label, {}) for name, label in names.items()})

    def first(self, label: str | None = None) -> Record:
        """The first record of an arm, or of the study. Use it for what all records share, such as the categories."""
        records = self.records[label or self.labels[0]]
        return records[min(records)]

    def each(self, label: str, read: Reading) -> dict[int, Any]:
        """What `read` finds in each seed's record, unless that is None."""
        found = {seed: read(record) for seed, record in sorted(self.records.get(label, {}).items())}
        return {seed: value for seed, value in found.items() if value is not None}

    def estimate(self, label: str, read: Reading, style: str = ".3f") -> Estimate:
        return statistics.estimate(self.each(label, read), style)

    def rate(self, label: str, read: Reading, style: str = ".3f") -> Estimate:
        return statistics.rate(self.each(label, read), style)

    def gap(self, label: str, other: str, read: Reading) -> Estimate:
        """One arm minus another, paired by seed. An arm has no gap to itself."""
        return Estimate() if label == other else statistics.gap(self.each(label, read), self.each(other, read))

    def ahead(self, label: str, other: str, read: Reading, quantity: str, by: float = 0) -> Test:
        return Test(f"{quantity}, {label} minus {other}", self.gap(label, other, read), above=by)

    def curve(self, label: str, read: Reading) -> Series:
        """An arm's mean curve, at the evaluations of its records."""
        by_seed = self.each(label, read)
        return mean_curve(label, episodes_of(self.records[label][min(by_seed)]) if by_seed else [], by_seed)

    def chart(self, title: str, read: Reading, y_title: str, labels: Iterable[str] = (), **more: Any) -> Chart:
        """The curves of these arms, or of all. By default they lie between 0 and 1."""
        more = {"y": (0, 1), "x_title": self.unit} | more
        return Chart(title, [self.curve(label, read) for label in labels or self.settings], y_title, **more)


def mean_curve(name: str, x: ArrayLike, by_seed: Mapping[int, ArrayLike]) -> Series:
    return Series(name, points(x, *statistics.band(np.array([*by_seed.values()]), np.mean)) if by_seed else [])
