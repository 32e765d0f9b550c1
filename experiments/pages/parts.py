"""A report as plain data, with numbers as numbers. `document` turns it into HTML, and `publish` into files."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from magellax.experiments.statistics import Estimate, Median

Range = tuple[float, float]

INK, GREY = "ink", "grey"
PALETTE = [f"series-{number}" for number in range(8)]
"""Colours are names, which the page's theme and the published figures each give a value."""


class Point(NamedTuple):
    x: float
    y: float
    low: float = math.nan  # the interval of y or, in a chart with rows, of x
    high: float = math.nan
    about: str = ""
    radius: float = 2.8


class Series(NamedTuple):
    name: str
    points: Sequence[Point]
    color: str = ""  # by default the row chooses
    dashed: bool = False


@dataclass(frozen=True)
class Chart:
    title: str
    series: Sequence[Series]
    y_title: str
    x_title: str = "episodes"
    note: str = ""
    kind: Literal["lines", "stack", "dots"] = "lines"  # a stacked value spans from the previous point to its own
    x: Range | None = None  # None fits the data
    y: Range | None = None
    log_x: bool = False
    log_y: bool = False
    rows: Sequence[str] = ()  # names for y = 0, 1 and so on, from the top down
    rules: Sequence[tuple[Point, Point]] = ()  # dashed guides, which end at the chart's edge
    square: bool = False

    @cached_property
    def x_range(self) -> Range:
        return self.x or self._fitted(("x", "low", "high") if self.rows else ("x",), log=self.log_x)

    @cached_property
    def y_range(self) -> Range:
        """A line's band may be cut off, as that of two seeds would flatten every curve."""
        if self.rows:
            return len(self.rows) - 0.5, -0.5
        return self.y or self._fitted(("y", "low", "high") if self.kind == "dots" else ("y",), log=self.log_y)

    @property
    def legend(self) -> list[Series]:
        """The series to name. One that is named as the chart is needs no entry."""
        return [one for one in self.series if one.points and (len(self.series) > 1 or one.name != self.title)]

    def _fitted(self, fields: Sequence[str], *, log: bool) -> Range:
        found = (getattr(point, field) for one in self.series for point in one.points for field in fields)
        values = [math.log(x) if log else x for x in found if math.isfinite(x) and (x > 0 or not log)]
        low, high = min(values, default=0), max(values, default=1)
        if log:
            margin = max(0.06 * (high - low), 0.8 - (high - low) / 2)  # fivefold at least, so a flat trend looks flat
            return math.exp(low - margin), math.exp(high + margin)
        if low >= 0 and self.kind == "lines":
            return 0, 1.06 * high or 1
        margin = 0.06 * (high - low) or 0.06 * abs(high) or 1
        return low - margin, high + margin


@dataclass(frozen=True)
class Row:
    """Charts side by side, in which a series' name has one colour."""

    charts: Sequence[Chart]

    @cached_property
    def colors(self) -> dict[str, str]:
        """Colours go in order of appearance, so a series with no points keeps the next ones as in other rows."""
        series = [one for chart in self.charts for one in chart.series]
        plain = dict.fromkeys(one.name for one in series if not one.color)
        return dict(zip(plain, cycle(PALETTE))) | {one.name: one.color for one in series if one.color}


class Tally(NamedTuple):
    number: int
    of: int


class Link(NamedTuple):
    text: str
    path: str  # relative to the page


Cell: TypeAlias = str | int | Estimate | Median | Tally | list[Link]


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]


class Transcript(NamedTuple):
    steps: Mapping[int, Mapping[str, Any]]  # by number, each with its prompt, action and candidates


class Replay(NamedTuple):
    world: Mapping[str, Any]  # as `Run.follow` gives it


class Fold(NamedTuple):
    title: str
    parts: Sequence["Part"]
    open: bool = False
    badge: str = ""  # an outcome or a verdict
    note: str = ""


class Section(NamedTuple):
    title: str
    about: str
    parts: Sequence["Part"] = ()


Part: TypeAlias = Section | Fold | Row | Table | Transcript | Replay


class Page(NamedTuple):
    kind: str  # run, sweep, comparison or study
    title: str
    about: str
    parts: Sequence[Part]


def points(*columns: ArrayLike) -> list[Point]:
    """Points from columns of x and y, and optionally of low and high."""
    return [Point(*row) for row in np.array(columns, float).T.tolist()]


def section(title: str, about: str, rows: Iterable[Mapping[str, Cell]] = (), charts: Iterable[Chart] = ()) -> Section:
    """Charts over a table, whose rows name their columns. Either is left out if it has no data."""
    rows, charts = list(rows), [chart for chart in charts if any(one.points for one in chart.series)]
    header = list(dict.fromkeys(name for row in rows for name in row))
    table = Table(header, [[row.get(name, "") for name in header] for row in rows])
    return Section(title, about, [*[Row(charts)] * bool(charts), *[table] * bool(rows)])


def contents(parts: Sequence[Part], titles: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Row | Table]]:
    """Every row of charts and every table, with the titles above it."""
    for part in parts:
        if isinstance(part, Section | Fold):
            yield from contents(part.parts, (*titles, part.title))
        elif isinstance(part, Row | Table):
            yield titles, part


def cell_text(cell: Cell) -> str:
    """A cell as a reader sees it, such as "0.870 [0.838, 0.893]" or "60,000 (4 of 5)"."""
    match cell:
        case Estimate(mean, low, high, _, style):
            bounds = "" if math.isnan(low) else f" [{low:{style}}, {high:{style}}]"
            return f"{mean:{style}}{bounds}" if math.isfinite(mean) else "-"
        case Median(median, low, high, mastered, of):
            return f"{cell_text(Estimate(median, low, high, style=',.0f'))} ({mastered} of {of})"
        case Tally(number, of):
            return f"{number:,} of {of:,}"
        case list(links):
            return " ".join(link.text for link in links)
    return cell if isinstance(cell, str) else f"{cell:,}"


def cell_numbers(cell: Estimate | Median | Tally) -> dict[str, float | None]:
    """A cell's numbers by name, as a program reads them. One that is not finite is None."""
    return {name: x if math.isfinite(x) else None for name, x in cell._asdict().items() if name != "style"}


def words(name: str) -> str:
    return name.replace("_", " ").capitalize()
