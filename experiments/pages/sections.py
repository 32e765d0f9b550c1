"""The sections of a run's report that chart its metrics and its latest evaluation."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import cycle, pairwise
from typing import Any

from magellax.experiments.pages.parts import GREY, INK, PALETTE, Chart, Fold, Legend, Point, Row, Section, Series, words
from magellax.experiments.storage.metrics import IMPOSSIBLE, MASTERY_SUCCESS, Line, names_under

_OPTIMIZATION = {"entropy": "nats", "gradient_norm": "norm, before clipping", "learning_rate": "rate"}


@dataclass(frozen=True)
class History:
    """A run's metrics lines, of which there is at least one."""

    lines: Sequence[Line]
    start: int  # the episode count at its first step, above 0 for a branch
    changes: Sequence[int]  # the episode counts at which its goals changed
    first: Line = field(default_factory=dict)  # the evaluation at `start`, if it has one

    @cached_property
    def names(self) -> Line:
        return {name: None for line in self.lines for name in line}

    @cached_property
    def colors(self) -> dict[str, str]:
        """The colour of each evaluated category."""
        reachable = [name for name in names_under(self.names, "share/") if name != IMPOSSIBLE]
        colors = dict(zip(reachable, cycle(PALETTE))) | {IMPOSSIBLE: GREY}
        return {name: color for name, color in colors.items() if f"success/train/{name}" in self.names}

    def points(self, name: str) -> list[Point]:
        return [(line["episodes"], line[name]) for line in (self.first, *self.lines) if name in line]

    def by_category(self, prefix: str) -> list[Series]:
        return [Series(name, color, self.points(prefix + name)) for name, color in self.colors.items()]

    def chart(self, title: str, series: Sequence[Series], y_title: str, *, level: float = 0, **more: Any) -> Chart:
        """A chart over the run's episodes, by default of values from 0 to 1. It marks `level` and the goal changes."""
        x = self.start, self.lines[-1]["episodes"]
        more.setdefault("y", (0, 1))
        low, high = Chart(title, series, y_title, **more).y_range
        rules: list[tuple[Point, Point]] = [((at, low), (at, high)) for at in self.changes if x[0] < at < x[1]]
        rules += [((x[0], level), (x[1], level))] if level else []
        return Chart(title, series, y_title, x=x, rules=rules, **more)

    def metrics_chart(self, title: str, names: Mapping[str, str], y_title: str = "value", note: str = "") -> Chart:
        """A chart with its own legend, of the metrics that `names` has under their labels."""
        series = [Series(label, color, self.points(names[label])) for label, color in zip(names, cycle(PALETTE))]
        return self.chart(title, series, y_title, note=note, y=None, legend=True)


def optimization_metrics(names: Line) -> dict[str, tuple[str, str]]:
    """The title and the unit of each loss and the like, among these names of metrics."""
    losses = {name: (f"{words(name.removeprefix('loss/'))} loss", "loss") for name in names if name.startswith("loss/")}
    return losses | {name: (words(name), unit) for name, unit in _OPTIMIZATION.items() if name in names}


def success(history: History, captions: Mapping[str, str]) -> Section:
    def reachable(prefix: str) -> list[Series]:
        return [curve for curve in history.by_category(prefix) if curve.name != IMPOSSIBLE]

    def chart(split: str) -> Chart:
        note = str(captions.get(split, "goals of the training set" if split == "train" else "held-out goals"))
        return history.chart(words(split), reachable(f"success/{split}/"), "success", note=note, level=MASTERY_SUCCESS)

    about = f"The sampled policy on fixed goals. The dashed line at {MASTERY_SUCCESS} is the bar"
    about += " for mastery, which takes three evaluations in a row."
    about += " Vertical lines mark changes of goals." * bool(history.changes)
    charts = Row([chart(split) for split in names_under(history.names, "success/")])
    return Section("Success", about, [Legend(reachable("")), charts])


def optimization(history: History) -> Section:
    def chart(title: str, points: Sequence[Point], unit: str) -> Chart:
        return history.chart(title, [Series(title, PALETTE[0], points)], unit, y=None)

    charts = [
        chart(title, history.points(name), unit) for name, (title, unit) in optimization_metrics(history.names).items()
    ]
    # A branch's first line also counts its parent's steps and seconds.
    lines = [*[{"env_steps": 0, "seconds": 0}] * (history.start == 0), *history.lines]
    pace = [
        (line["episodes"], (line["env_steps"] - before["env_steps"]) / (line["seconds"] - before["seconds"]))
        for before, line in pairwise(lines)
        if line["seconds"] > before["seconds"]
    ]
    about = "Means over the updates between evaluations. Throughput counts the time for evaluating and saving."
    return Section("Training", about, [Row([*charts, chart("Throughput", pace, "environment steps a second")])])


def competence(history: History) -> Section:
    watchers, simulated = names_under(history.names, "watch/"), bool(names_under(history.names, "true_competence/"))

    def series(group: str) -> list[Series]:
        predictors = {"predicted": "competence"} | {
            f"{name} (watching)": f"watch/{name}/competence" for name in watchers
        }
        truth = ("true", "true_competence") if simulated else ("observed", "success")
        return [Series(truth[0], INK, history.points(f"{truth[1]}/{group}"))] + [
            Series(name, PALETTE[-1 - number % len(PALETTE)], history.points(f"{prefix}/{group}"), dashed=True)
            for number, (name, prefix) in enumerate(predictors.items())
        ]

    def fold(split: str) -> Fold:
        groups = {name: f"{split}/{name}" for name in history.colors if f"success/{split}/{name}" in history.names}
        charts = [history.chart(name, series(group), "competence") for name, group in groups.items()]
        return Fold(words(split), [Row(charts)], open=split == "train")

    about = "What the curriculum expected of the evaluation goals, beside how often the agent reached them."
    folds = map(fold, names_under(history.names, "success/"))
    return Section("Predicted and observed competence", about, [Legend(series("")), *folds])


def mastered_share(lines: Sequence[Line], *, branch: bool = False) -> list[Point]:
    """Return each interval's share of episodes in categories that were above the mastery threshold at both its ends.

    A branch starts trained and has no line before its first interval, so only that interval's end is checked.
    """

    def above(line: Line, category: str) -> bool:
        return line.get(f"success/train/{category}", 0) > MASTERY_SUCCESS

    return [
        (
            line["episodes"],
            sum(line[f"share/{c}"] for c in names_under(line, "share/") if above(before, c) and above(line, c)),
        )
        for before, line in zip([lines[0] if branch else {}, *lines], lines, strict=False)
    ]


def curriculum(history: History) -> Section:
    shares, alp = history.by_category("share/"), history.by_category("alp/train/")
    spent = [Series("mastered", INK, mastered_share(history.lines, branch=history.start > 0))]
    spent += [Series(IMPOSSIBLE, GREY, history.points(f"share/{IMPOSSIBLE}"))] * (IMPOSSIBLE in history.colors)
    ends = [history.start, *(line["episodes"] for line in history.lines)]
    weights = [(end - begin) / (ends[-1] - ends[0]) for begin, end in pairwise(ends)]

    def overall(series: Sequence[Series]) -> str:
        totals = {curve.name: sum(w * y for w, (_, y) in zip(weights, curve.points, strict=True)) for curve in series}
        return "in all, " + ", ".join(f"{total:.1%} {name}" for name, total in totals.items())

    charts = [
        history.chart("Draws by category", shares, "share of episodes", note=overall(shares), kind="stack"),
        history.chart("Draws with little to teach", spent, "share of episodes", note=overall(spent)),
        history.chart("ALP by category", alp, "ALP", note="the estimator's, with no floor", y=None),
    ]
    about = (
        "Shares of the training episodes between evaluations. A draw counts as mastered if its category was above "
        f"{MASTERY_SUCCESS} at the evaluations before and after it."
    )
    if cost := history.lines[-1].get("evaluation_episodes"):
        about += f" The curriculum also played {cost:,} episodes only to measure competence."
    return Section("Where the draws went", about, [Legend([*shares, spent[0]]), Row(charts)])


def reliability(evaluation: Mapping[str, Any]) -> Section:
    def diagram(split: str, scores: Mapping[str, Any]) -> Chart:
        points = [(float(predicted), float(observed)) for predicted, observed, _ in scores["bins"]]
        counts = [count for *_, count in scores["bins"]]
        radii = [2.5 + 7 * math.sqrt(count / sum(counts)) for count in counts]
        dots = Series(words(split), PALETTE[0], points, radii=radii, tips=[f"{count:,} episodes" for count in counts])
        note = f"Brier score {scores['brier']:.3f}, calibration error {scores['error']:.3f}"
        axes: dict[str, Any] = {"x": (0, 1), "y": (0, 1), "rules": [((0, 0), (1, 1))], "square": True}
        return Chart(words(split), [dots], "observed success", "predicted competence", note, "dots", **axes)

    about = (
        f"The evaluation at {evaluation['episodes']:,} episodes, in ten bins of prediction; a larger dot holds more "
        "episodes. Evaluation goals are balanced by category, so the scores do not reflect the training set's mix."
    )
    return Section("Reliability", about, [Row([diagram(*entry) for entry in evaluation["calibration"].items()])])


def embeddings(history: History, first: Mapping[str, Any], evaluation: Mapping[str, Any]) -> Section:
    def scatter(title: str, projection: Mapping[str, Any]) -> Chart:
        series = [
            Series(name, history.colors.get(name, GREY), [(float(x), float(y)) for x, y in points])
            for name, points in projection["points"].items()
        ]
        note = f"{projection['variance']:.0%} of the variance"
        return Chart(title, series, "second component", "first component", note, "dots", ticks=False, square=True)

    charts = [
        scatter(f"At the branch, {history.start:,} episodes" if history.start else "Before training", first),
        scatter(f"After {evaluation['episodes']:,} episodes", evaluation["embeddings"]),
    ]
    about = (
        "The vectors that the competence head reads, for the same goals, each time on their own principal components."
    )
    return Section("Goal embeddings", about, [Legend(history.by_category("")), Row(charts)])
