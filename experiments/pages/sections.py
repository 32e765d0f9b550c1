"""The sections of a run's report that chart its metrics."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from magellax.experiments.pages.parts import GREY, INK, Cell, Chart, Fold, Point, Row, Section, Series, Table, words
from magellax.experiments.statistics import Estimate
from magellax.experiments.storage.budget import AXES, CLOCKS, Budget
from magellax.experiments.storage.metrics import (
    IMPOSSIBLE,
    MASTERY_EPISODES,
    MASTERY_SUCCESS,
    TESTED_TITLE,
    Line,
    categories_of,
    mastered_at,
    names_under,
    tested,
)

_OPTIMIZATION = {"entropy": "nats", "gradient_norm": "norm, before clipping", "learning_rate": "rate"}
_COLORS = {IMPOSSIBLE: GREY, "observed": INK}


@dataclass(frozen=True)
class History:
    """A run's metrics lines, of which there is at least one."""

    lines: Sequence[Line]
    start: int  # on its clock, above 0 for a branch
    changes: Sequence[int]  # when its goals changed
    first: Line  # the evaluation at `start`, or an empty line
    budget: Budget
    against: str | None = None  # the metric on the x axis, if not its clock

    @cached_property
    def names(self) -> Line:
        return {name: None for line in self.lines for name in line}

    @cached_property
    def categories(self) -> list[str]:
        """The categories that are drawn from and evaluated."""
        return [name for name in names_under(self.names, "share/") if f"success/train/{name}" in self.names]

    def place(self, count: int) -> float:
        """Where a count of its clock lies on the x axis. On another axis, a branch's start is not known."""
        if self.against is None:
            return count
        return float(np.interp(count, self._places[0], self._places[1], left=math.nan))

    @cached_property
    def _places(self) -> np.ndarray:
        known = [(line[self.budget.clock], line[self.against]) for line in self.lines if self.against in line]
        return np.array([(0, 0)] * (not self.start) + known, float).T

    def series(self, label: str, metric: str) -> Series:
        lines = (line for line in (self.first, *self.lines) if metric in line)
        points = (Point(self.place(line[self.budget.clock]), line[metric]) for line in lines)
        return Series(label, [point for point in points if not math.isnan(point.x)], _COLORS.get(label, ""))

    def chart(self, title: str, series: Sequence[Series], y_title: str, *, level: float = 0, **more: Any) -> Chart:
        """A chart over the run, by default of values from 0 to 1. It marks `level` and the goal changes."""
        x = 0 if self.against else self.start, self.place(self.lines[-1][self.budget.clock])
        rules = [
            (Point(at, -math.inf), Point(at, math.inf)) for at in map(self.place, self.changes) if x[0] < at < x[1]
        ]
        rules += [(Point(x[0], level), Point(x[1], level))] if level else []
        more.setdefault("y", (0, 1))
        return Chart(title, series, y_title, AXES[self.against or self.budget.clock], x=x, rules=rules, **more)


def optimization_metrics(names: Line) -> dict[str, tuple[str, str]]:
    """The title and the unit of each loss and the like, among these names of metrics."""
    losses = {name: (f"{words(name.removeprefix('loss/'))} loss", "loss") for name in names if name.startswith("loss/")}
    return losses | {name: (words(name), unit) for name, unit in _OPTIMIZATION.items() if name in names}


def success(history: History, captions: Mapping[str, str], settings: Mapping[str, Any]) -> Section:
    reachable, splits = (
        [name for name in dict.fromkeys([*history.categories, *categories_of(history.names)]) if name != IMPOSSIBLE],
        names_under(history.names, "success/"),
    )

    def chart(split: str) -> Chart:
        note = str(captions.get(split, "goals of the training set" if split == "train" else "held-out goals"))
        series = [history.series(name, f"success/{split}/{name}") for name in reachable]
        return history.chart(words(split), series, "success", note=note, level=MASTERY_SUCCESS)

    def row(category: str, mastered: int | None) -> list[Cell]:
        last, final = history.lines[-1], list[Cell]()
        for split in splits:
            found = Estimate(last.get(f"success/{split}/{category}", math.nan), style=".2f")
            final += [found, tested(last, split, [category])]
        unmastered = "not mastered" if episodes_each >= MASTERY_EPISODES else "evaluations too small to judge"
        return [category, *final, mastered or unmastered]

    episodes_each, clock = settings["evaluation.train"], history.budget.clock
    mastery = mastered_at(history.lines, reachable, episodes_each, settings["evaluation.every"], clock)
    titles = (f"{words(split).lower()}, {what}" for split in splits for what in ("at the end", TESTED_TITLE))
    header = ["category", *titles, f"{CLOCKS[clock]} to mastery"]
    about = f"The sampled policy on fixed goals. The dashed line at {MASTERY_SUCCESS} is the bar"
    about += " for mastery, which takes three evaluations in a row."
    about += " Vertical lines mark changes of goals." * bool(history.changes)
    return Section(
        "Success", about, [Row(list(map(chart, splits))), Table(header, list(map(row, mastery, mastery.values())))]
    )


def optimization(history: History) -> Section:
    charts = [
        history.chart(title, [history.series(title, name)], unit, y=None)
        for name, (title, unit) in optimization_metrics(history.names).items()
    ]
    # A branch's first line also counts its parent's steps and seconds.
    lines, clock = [*[{"env_steps": 0, "seconds": 0}] * (history.start == 0), *history.lines], history.budget.clock
    pace = [
        Point(
            history.place(line[clock]),
            (line["env_steps"] - before["env_steps"]) / (line["seconds"] - before["seconds"]),
        )
        for before, line in pairwise(lines)
        if line["seconds"] > before["seconds"]
    ]
    charts.append(history.chart("Throughput", [Series("Throughput", pace)], "environment steps a second", y=None))
    about = "Means over the updates between evaluations. Throughput counts the time for evaluating and saving."
    return Section("Training", about, [Row(charts)])


def competence(history: History) -> Section:
    facts = {"observed": "success", "true": "true_competence"}
    predictors = {"predicted": "competence"}
    predictors |= {f"{name} (watching)": f"watch/{name}/competence" for name in names_under(history.names, "watch/")}

    def chart(split: str, category: str) -> Chart:
        series = [
            history.series(label, f"{metric}/{split}/{category}")._replace(dashed=label in predictors)
            for label, metric in (predictors | facts).items()
        ]
        return history.chart(category, series, "competence")

    def fold(split: str) -> Fold:
        charts = [chart(split, name) for name in history.categories if f"success/{split}/{name}" in history.names]
        return Fold(words(split), [Row(charts)], open=split == "train")

    about = "What the curriculum expected of the evaluation goals, beside how often the agent reached them."
    return Section("Predicted and observed competence", about, list(map(fold, names_under(history.names, "success/"))))


def draws(history: History) -> Iterator[Section]:
    """Where the curriculum's draws went, if it had categories to choose from."""
    if len(history.categories) < 2:
        return
    shares, alp = ([history.series(c, prefix + c) for c in history.categories] for prefix in ("share/", "alp/train/"))
    charts = [
        history.chart("Draws by category", shares, "share of episodes", kind="stack"),
        history.chart("ALP by category", alp, "ALP", note="the estimator's, with no floor", y=None),
    ]
    about = "Shares of the training episodes between evaluations."
    if cost := history.lines[-1].get("evaluation_episodes"):
        about += f" The curriculum also played {cost:,} episodes only to measure competence."
    yield Section("Where the draws went", about, [Row(charts)])


def more_metrics(history: History, wanted: Mapping[str, Sequence[str]]) -> Section:
    """A chart for each title in `wanted`, of those of its metrics that the run has logged."""
    charts = [
        history.chart(title, [history.series(name, name) for name in names], "value", y=None)
        for title, names in wanted.items()
        if history.names.keys() & names
    ]
    return Section("More metrics", "Those that this run's parts add.", [Row(charts)])


def scatter(title: str, by_category: Mapping[str, Sequence[Sequence[float]]], note: str) -> Chart:
    """Goal embeddings on their first two principal components."""
    series = [Series(name, [Point(x, y) for x, y in own], _COLORS.get(name, "")) for name, own in by_category.items()]
    return Chart(title, series, "second component", "first component", note, "dots", square=True)
