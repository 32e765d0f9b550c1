"""A report as plain data. `document` turns it into HTML, and `publish` into files for a paper."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

Point = tuple[float, float]

INK, GREY = "ink", "grey"
PALETTE = [f"series-{number}" for number in range(8)]
"""Colours are names, which the page's theme and the published figures each give a value."""


class Series(NamedTuple):
    name: str
    color: str
    points: Sequence[Point]
    dashed: bool = False
    bounds: Sequence[Point] = ()  # the interval of each point's y or, in a chart with rows, of its x. NaN for none
    radii: Sequence[float] = ()  # of dots
    tips: Sequence[str] = ()  # what each dot stands for


@dataclass(frozen=True)
class Chart:
    title: str
    series: Sequence[Series]
    y_title: str
    x_title: str = "episodes"
    note: str = ""
    kind: Literal["lines", "stack", "dots"] = "lines"  # a stacked value spans from the previous point to its own
    x: Point | None = None  # None fits the data
    y: Point | None = None
    log_x: bool = False
    log_y: bool = False
    rows: Sequence[str] = ()  # names for y = 0, 1 and so on, from the top down
    rules: Sequence[tuple[Point, Point]] = ()
    ticks: bool = True
    square: bool = False
    legend: bool = False  # the page gives it one of its own

    @cached_property
    def x_range(self) -> Point:
        return self.x or self._fitted(0, log=self.log_x, with_bounds=bool(self.rows))

    @cached_property
    def y_range(self) -> Point:
        if self.rows:
            return len(self.rows) - 0.5, -0.5
        return self.y or self._fitted(1, log=self.log_y, with_bounds=self.kind == "dots")

    def _fitted(self, axis: int, *, log: bool, with_bounds: bool) -> Point:
        """A line's band may be cut off, as that of two seeds would flatten every curve."""
        values = [point[axis] for one in self.series for point in one.points]
        values += [end for one in self.series for ends in one.bounds for end in ends if with_bounds]
        values = [
            math.log(value) if log else value for value in values if math.isfinite(value) and (value > 0 or not log)
        ]
        low, high = min(values, default=0), max(values, default=1)
        if not log and low >= 0 and self.kind == "lines":
            return 0, 1.06 * high or 1
        margin = 0.06 * (high - low) or 0.06 * abs(high) or 1
        return (math.exp(low - margin), math.exp(high + margin)) if log else (low - margin, high + margin)


class Link(NamedTuple):
    text: str
    path: str  # relative to the page


Cell: TypeAlias = str | Sequence[Link]


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]


@dataclass(frozen=True)
class Row:
    charts: Sequence[Chart]


@dataclass(frozen=True)
class Drawing:
    """Charts that the page shows as one picture."""

    svg: str
    charts: Sequence[Chart]


@dataclass(frozen=True)
class Legend:
    """One that the charts below it share."""

    series: Sequence[Series]


@dataclass(frozen=True)
class Fold:
    title: str
    parts: Sequence["Part"]
    open: bool = False


@dataclass(frozen=True)
class Section:
    title: str
    about: str
    parts: Sequence["Part"] = ()


Part: TypeAlias = Section | Fold | Row | Drawing | Legend | Table | str
"""A string is HTML, which its maker has escaped."""


class Page(NamedTuple):
    title: str
    parts: Sequence[Part]


def contents(parts: Sequence[Part], titles: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Chart | Table]]:
    """Every chart and table, with the titles above it."""
    for part in parts:
        if isinstance(part, Section | Fold):
            yield from contents(part.parts, (*titles, part.title))
        elif isinstance(part, Row | Drawing):
            yield from ((titles, chart) for chart in part.charts)
        elif isinstance(part, Table):
            yield titles, part


def plain_cell(cell: Cell) -> str:
    return cell if isinstance(cell, str) else " ".join(link.text for link in cell)


def words(name: str) -> str:
    return name.replace("_", " ").capitalize()
