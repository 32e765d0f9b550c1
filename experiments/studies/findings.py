"""A study's findings: estimates over seeds, verdicts on claims, tables and figures, all as plain data."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from magellax.experiments.statistics import RATE_GAPS, Interval, differences, format_interval, interval, t_interval

Verdict = Literal["reproduced", "not reproduced", "undecided"]
MIN_SEEDS = 3  # for a verdict


class Estimate(NamedTuple):
    """A mean over seeds and its 95% interval. Without enough seeds, either is NaN."""

    mean: float
    low: float
    high: float
    seeds: int
    style: str = ".3f"

    def __str__(self) -> str:
        return format_interval(Interval(self.mean, self.low, self.high), self.style) if self.seeds else "-"


Cell = str | int | Estimate


def estimate(
    by_seed: Mapping[int, float | None], style: str = ".3f", method: Callable[..., Interval] = t_interval
) -> Estimate:
    """The mean of the seeds that have a value, by default with Student's t interval."""
    values = [value for value in by_seed.values() if value is not None and math.isfinite(value)]
    mean, low, high = map(float, method(values, np.mean)) if values else [math.nan] * 3
    return Estimate(mean, low, high, len(values), style)


def rate(by_seed: Mapping[int, float | None], style: str = ".3f") -> Estimate:
    """The mean of a quantity in [0, 1], such as a success rate, an error or an AUC. Its interval stays in [0, 1]."""
    return estimate(by_seed, style, interval)


def change(by_seed: Mapping[int, float | None], style: str = "+.3f") -> Estimate:
    """The mean of a difference of two rates. Its interval stays in [-1, 1]."""
    return estimate(by_seed, style, partial(t_interval, limits=RATE_GAPS))


def gap(ours: Mapping[int, float], theirs: Mapping[int, float]) -> Estimate:
    """Our rate minus theirs, paired by seed."""
    return change(differences(ours, theirs))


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

    @property
    def wanted(self) -> str:
        bounds = {"over": self.above, "under": self.below}
        return " and ".join(f"{word} {bound:g}" for word, bound in bounds.items() if math.isfinite(bound))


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


class Table(NamedTuple):
    title: str
    about: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]


class Series(NamedTuple):
    label: str
    x: ArrayLike
    y: ArrayLike  # [seeds, points], drawn as their mean in its interval


class Panel(NamedTuple):
    title: str
    series: Sequence[Series]
    x_label: str = "episodes"
    y_label: str = ""
    kind: Literal["shares", "lines", "log-log", "points"] = "shares"  # "shares" fixes the y axis to [0, 1]


class Figure(NamedTuple):
    name: str  # of its file
    title: str
    about: str
    panels: Sequence[Panel]


class Findings(NamedTuple):
    claims: Sequence[Claim] = ()
    tables: Sequence[Table] = ()
    figures: Sequence[Figure] = ()

    def undecided(self) -> "Findings":
        """A copy with every verdict undecided, for the short runs of --quick."""
        claims = [c._replace(tests=[test._replace(min_seeds=math.inf) for test in c.tests]) for c in self.claims]
        return self._replace(claims=claims)
