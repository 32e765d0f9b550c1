"""The sections of a run's report. Each function returns HTML."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from html import escape
from itertools import cycle, pairwise
from typing import Any

from magellax.experiments.pages import charts
from magellax.experiments.pages.charts import Frame, Point, Series
from magellax.experiments.storage.metrics import IMPOSSIBLE, MASTERY_SUCCESS, Line, names_under

_INK, _GREY = "var(--ink)", "var(--grey)"
PALETTE = [f"var(--series-{number})" for number in range(8)]
_SPLITS = {
    "train": "goals of the training set",
    "unseen_scenes": "known objects, other goals",
    "unseen_objects": "objects that training never shows",
}


@dataclass(frozen=True)
class History:
    """A run's metrics lines, of which there is at least one."""

    lines: Sequence[Line]
    start: int  # the episode count at its first step, above 0 for a branch
    changes: Sequence[int]  # the episode counts at which its goals changed

    @cached_property
    def names(self) -> Line:
        return {name: None for line in self.lines for name in line}

    @cached_property
    def colors(self) -> dict[str, str]:
        """The colour of each evaluated category."""
        reachable = [name for name in names_under(self.names, "share/") if name != IMPOSSIBLE]
        colors = {name: PALETTE[number % len(PALETTE)] for number, name in enumerate(reachable)} | {IMPOSSIBLE: _GREY}
        return {name: color for name, color in colors.items() if f"success/train/{name}" in self.names}

    def points(self, name: str) -> list[Point]:
        return [(line["episodes"], line[name]) for line in self.lines if name in line]

    def by_category(self, prefix: str) -> list[Series]:
        return [Series(name, color, self.points(prefix + name)) for name, color in self.colors.items()]

    def frame(self, top: float = 1) -> Frame:
        return Frame((self.start, self.lines[-1]["episodes"]), (0, top))

    def chart(self, title: str, series: Sequence[Series], note: str = "", top: float = 1, level: float = 0) -> str:
        frame = self.frame(top)
        rules: list[tuple[Point, Point]] = [((x, 0.0), (x, top)) for x in self.changes if frame.x[0] < x < frame.x[1]]
        rules += [((frame.x[0], level), (frame.x[1], level))] if level else []
        marks = "".join(charts.rule(frame, *ends) for ends in rules) + charts.lines(frame, series)
        return charts.figure(title, frame, marks, note)

    def metrics_chart(self, title: str, names: Mapping[str, str], note: str = "") -> str:
        """A chart with its own legend, of the metrics that `names` has under their labels."""
        series = [Series(label, color, self.points(names[label])) for label, color in zip(names, cycle(PALETTE))]
        top = max([1, *(1.05 * y for one in series for _, y in one.points if y > 1)])
        return f"<div>{self.chart(title, series, note, top)}{charts.legend(series)}</div>"


def section(title: str, about: str, *parts: str) -> str:
    return f"<section><h2>{escape(title)}</h2><p>{escape(about)}</p>{''.join(parts)}</section>"


def success(history: History) -> str:
    def reachable(prefix: str) -> list[Series]:
        return [curve for curve in history.by_category(prefix) if curve.name != IMPOSSIBLE]

    figures = (
        history.chart(words(split), reachable(f"success/{split}/"), _SPLITS.get(split, ""), level=MASTERY_SUCCESS)
        for split in names_under(history.names, "success/")
    )
    about = f"The sampled policy on fixed goals. The dashed line at {MASTERY_SUCCESS} is the bar for mastery"
    about += ", and vertical lines mark changes of goals." if history.changes else "."
    return section("Success", about, charts.legend(reachable("")), row(figures))


def competence(history: History) -> str:
    watchers, simulated = names_under(history.names, "watch/"), bool(names_under(history.names, "true_competence/"))

    def series(group: str) -> list[Series]:
        predictors = {"predicted": "competence"} | {
            f"{name} (watching)": f"watch/{name}/competence" for name in watchers
        }
        truth = ("true", "true_competence") if simulated else ("observed", "success")
        return [Series(truth[0], _INK, history.points(f"{truth[1]}/{group}"))] + [
            Series(name, PALETTE[-1 - number % len(PALETTE)], history.points(f"{prefix}/{group}"), dashed=True)
            for number, (name, prefix) in enumerate(predictors.items())
        ]

    def split_row(split: str) -> str:
        groups = {name: f"{split}/{name}" for name in history.colors if f"success/{split}/{name}" in history.names}
        figures = row(history.chart(name, series(group)) for name, group in groups.items())
        return f"<details{' open' * (split == 'train')}><summary>{escape(words(split))}</summary>{figures}</details>"

    about = "What the sampler expected of the evaluation goals, beside how often the agent reached them."
    rows = map(split_row, names_under(history.names, "success/"))
    return section("Predicted and observed competence", about, charts.legend(series("")), *rows)


def mastered_share(lines: Sequence[Line], *, branch: bool = False) -> list[Point]:
    """Return each interval's share of episodes in categories that were above the mastery threshold at both its ends.

    A branch starts trained and has no evaluation before its first interval, so only that interval's end is checked.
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


def curriculum(history: History) -> str:
    shares, alp = history.by_category("share/"), history.by_category("alp/train/")
    spent = [Series("mastered", _INK, mastered_share(history.lines, branch=history.start > 0))]
    spent += [Series(IMPOSSIBLE, _GREY, history.points(f"share/{IMPOSSIBLE}"))] * (IMPOSSIBLE in history.colors)
    ends = [history.start, *(line["episodes"] for line in history.lines)]
    weights = [(end - begin) / (ends[-1] - ends[0]) for begin, end in pairwise(ends)]

    def overall(series: Sequence[Series]) -> str:
        totals = {curve.name: sum(w * y for w, (_, y) in zip(weights, curve.points, strict=True)) for curve in series}
        return "in all, " + ", ".join(f"{total:.1%} {name}" for name, total in totals.items())

    highest = max(y for curve in alp for _, y in curve.points)
    figures = [
        charts.figure(
            "Draws by category", history.frame(), charts.stack(history.frame(), shares, history.start), overall(shares)
        ),
        history.chart("Draws with little to teach", spent, overall(spent)),
        history.chart("ALP by category", alp, "the estimator's, with no floor", top=max(1.05 * highest, 0.01)),
    ]
    about = (
        "Shares of the training episodes between evaluations. A draw counts as mastered if its category was above "
        f"{MASTERY_SUCCESS} at the evaluations before and after it."
    )
    if cost := history.lines[-1].get("evaluation_episodes"):
        about += f" The sampler also played {cost:,} episodes only to measure competence."
    return section("Where the draws went", about, charts.legend([*shares, spent[0]]), row(figures))


def reliability(evaluation: Mapping[str, Any]) -> str:
    frame = Frame((0, 1), (0, 1), "predicted competence", "observed success", height=300)

    def diagram(split: str, scores: Mapping[str, Any]) -> str:
        bins = scores["bins"]
        marks = charts.rule(frame, (0, 0), (1, 1))
        for predicted, observed, count in bins:
            radius = 2.5 + 7 * math.sqrt(count / sum(b[2] for b in bins))
            marks += charts.dot(frame, (predicted, observed), PALETTE[0], radius, f"{count:,} episodes")
        note = f"Brier score {scores['brier']:.3f}, calibration error {scores['error']:.3f}"
        return charts.figure(words(split), frame, marks, note)

    about = (
        f"The evaluation at {evaluation['episodes']:,} episodes, in ten bins of prediction; a larger dot holds more "
        "episodes. Evaluation goals are balanced by category, so the scores do not reflect the training set's mix."
    )
    return section("Reliability", about, row(diagram(*entry) for entry in evaluation["calibration"].items()))


def embeddings(history: History, first: Mapping[str, Any], evaluation: Mapping[str, Any]) -> str:
    def scatter(title: str, projection: Mapping[str, Any]) -> str:
        goals = [(name, point) for name, points in projection["points"].items() for point in points]
        x, y = ((min(values) - 0.05, max(values) + 0.05) for values in zip(*(point for _, point in goals), strict=True))
        frame = Frame(x, y, "first component", "second component", height=300, ticks=False)
        marks = "".join(charts.dot(frame, point, history.colors.get(name, _GREY), 2.8, name) for name, point in goals)
        return charts.figure(title, frame, marks, f"{projection['variance']:.0%} of the variance")

    figures = [
        scatter(f"At the branch, {history.start:,} episodes" if history.start else "Before training", first),
        scatter(f"After {evaluation['episodes']:,} episodes", evaluation["embeddings"]),
    ]
    about = (
        "The vectors that the competence head reads, for the same goals, each time on their own principal components."
    )
    return section("Goal embeddings", about, charts.legend(history.by_category("")), row(figures))


def transcripts(evaluation: Mapping[str, Any]) -> str:
    def step(step: Mapping[str, Any]) -> str:
        offered = escape(" · ".join(step["candidates"]))
        return f"<li><pre>{escape(step['prompt'])} <b>{escape(step['action'])}</b></pre><small>{offered}</small></li>"

    def episode(episode: Mapping[str, Any]) -> str:
        badge = '<span class="badge good">reached</span>' if episode["success"] else '<span class="badge">failed</span>'
        count = len(episode["steps"])
        aside = f"{escape(episode['category'])}, {count} step{'s' * (count > 1)}"
        steps = "".join(map(step, episode["steps"]))
        heading = f"<summary>{badge}{escape(episode['goal'])}<small>{aside}</small></summary>"
        return f'<details class="episode">{heading}<ol>{steps}</ol></details>'

    about = "The first success and the first failure of each category, in the latest evaluation on training goals."
    return section("Sample episodes", about, *map(episode, evaluation["transcripts"]))


def table(header: Iterable[str], body: Iterable[Iterable[str]]) -> str:
    head = "".join(f"<th>{escape(name)}</th>" for name in header)
    lines = ("".join(f"<td>{escape(cell)}</td>" for cell in cells) for cells in body)
    return f'<div class="results"><table><tr>{head}</tr>{"".join(f"<tr>{line}</tr>" for line in lines)}</table></div>'


def row(figures: Iterable[str]) -> str:
    return f'<div class="figures">{"".join(figures)}</div>'


def words(name: str) -> str:
    return name.replace("_", " ").capitalize()
