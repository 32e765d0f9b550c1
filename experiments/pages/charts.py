"""Small charts as inline SVG. Colours are CSS variables, so the page's theme reaches them."""

import math
from collections.abc import Iterable, Sequence
from html import escape
from typing import NamedTuple

Point = tuple[float, float]

_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM = 360, 42, 16, 10, 38


class Series(NamedTuple):
    name: str
    color: str
    points: Sequence[Point]
    dashed: bool = False


class Frame(NamedTuple):
    """A chart's axes."""

    x: Point
    y: Point
    x_title: str = "episodes"
    y_title: str = ""
    height: int = 230
    ticks: bool = True

    def at(self, x: float, y: float) -> Point:
        across = (x - self.x[0]) / (self.x[1] - self.x[0] or 1)
        up = (y - self.y[0]) / (self.y[1] - self.y[0] or 1)
        return round(_LEFT + across * (_WIDTH - _LEFT - _RIGHT), 1), round(
            _TOP + (1 - up) * (self.height - _TOP - _BOTTOM), 1
        )

    def path(self, points: Iterable[Point]) -> str:
        return " ".join("{},{}".format(*self.at(*point)) for point in points)


def lines(frame: Frame, series: Iterable[Series]) -> str:
    marks = []
    for name, color, points, dashed in series:
        style = "line dashed" if dashed else "line"
        marks.append(
            f'<polyline class="{style}" stroke="{color}" points="{frame.path(points)}">{_tip(name)}</polyline>'
        )
        if points and not dashed:  # the end marker also makes a one-point series visible
            marks.append(dot(frame, points[-1], color, 2.5, f"{name}: {points[-1][1]:.3f}"))
    return "".join(marks)


def stack(frame: Frame, series: Sequence[Series], start: float) -> str:
    """Draw a stacked step chart. Each value spans from the previous point, or from `start`."""
    marks, floor = [], [0.0] * len(series[0].points)
    for name, color, points, _ in series:
        ends = [x for x, _ in points]
        spans = list(zip([start, *ends], ends, strict=False))
        roof = [below + y for below, (_, y) in zip(floor, points, strict=True)]
        upper, lower = ([(x, y) for span, y in zip(spans, side, strict=True) for x in span] for side in (roof, floor))
        marks.append(
            f'<polygon class="area" fill="{color}" points="{frame.path(upper + lower[::-1])}">{_tip(name)}</polygon>'
        )
        floor = roof
    return "".join(marks)


def band(frame: Frame, x: Iterable[float], low: Iterable[float], high: Iterable[float], color: str) -> str:
    upper, lower = (list(zip(x, side, strict=True)) for side in (high, low))
    return f'<polygon class="band" fill="{color}" points="{frame.path(upper + lower[::-1])}"/>'


def dot(frame: Frame, point: Point, color: str, radius: float, tip: str) -> str:
    x, y = frame.at(*point)
    return f'<circle class="dot" cx="{x}" cy="{y}" r="{radius:.1f}" fill="{color}">{_tip(tip)}</circle>'


def rule(frame: Frame, start: Point, end: Point) -> str:
    return f'<polyline class="rule" points="{frame.path([start, end])}"/>'


def figure(title: str, frame: Frame, marks: str, note: str = "") -> str:
    """Wrap the marks in an SVG figure with axes and a title."""
    (left, bottom), (right, top) = frame.at(frame.x[0], frame.y[0]), frame.at(frame.x[1], frame.y[1])
    parts = []
    for value in ticks(*frame.y) if frame.ticks else ():
        y = frame.at(0, value)[1]
        parts.append(f'<path class="grid" d="M{left} {y}H{right}"/>')
        parts.append(f'<text x="{left - 6}" y="{y + 3.5:.1f}" text-anchor="end">{short(value)}</text>')
    for value in ticks(*frame.x) if frame.ticks else ():
        parts.append(f'<text x="{frame.at(value, 0)[0]}" y="{bottom + 15}" text-anchor="middle">{short(value)}</text>')
    parts.append(f'<path class="axis" d="M{left} {top}V{bottom}H{right}"/>')
    parts.append(
        f'<text x="{(left + right) / 2}" y="{bottom + 32}" text-anchor="middle">{escape(frame.x_title)}</text>'
    )
    rotation = f"translate(10 {(top + bottom) / 2}) rotate(-90)"
    parts.append(f'<text transform="{rotation}" text-anchor="middle">{escape(frame.y_title)}</text>')
    return (
        f"<figure><figcaption>{escape(title)}<small>{escape(note)}</small></figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {frame.height}" role="img" aria-label="{escape(title)}">'
        f"{''.join(parts)}{marks}</svg></figure>"
    )


def legend(series: Iterable[Series]) -> str:
    entries = {(line.name, line.color, line.dashed): None for line in series}
    items = (
        f'<li><i style="border-top:3px {"dotted" if dashed else "solid"} {color}"></i>{escape(name)}</li>'
        for name, color, dashed in entries
    )
    return f'<ul class="legend">{"".join(items)}</ul>'


def ticks(low: float, high: float) -> list[float]:
    """Choose at most six round tick values within the range."""
    if high <= low:
        return [low]
    unit = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(unit * factor for factor in (1, 2, 2.5, 5, 10) if (high - low) / (unit * factor) < 5.5)
    return [step * count for count in range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)]


def short(value: float) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:.4g}{suffix}"
    return f"{value:.4g}"


def _tip(text: str) -> str:
    return f"<title>{escape(text)}</title>"
