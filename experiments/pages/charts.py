"""A chart as inline SVG. Colours are CSS variables, so the page's theme reaches them."""

import math
from collections.abc import Iterable, Iterator
from html import escape
from typing import NamedTuple

from magellax.experiments.pages.parts import Chart, Point, Series

_WIDTH, _RIGHT, _TOP, _BOTTOM = 360, 18, 10, 38
_ROW_HEIGHT, _ROW_LETTERS, _TITLE_LETTERS = 16, 22, 48


class _Frame(NamedTuple):
    chart: Chart
    left: int
    height: int

    def at(self, x: float, y: float) -> Point:
        """A point's place in the picture, or on its edge if it lies outside."""
        across, up = _share(x, self.chart.x_range, self.chart.log_x), _share(y, self.chart.y_range, self.chart.log_y)
        width, height = _WIDTH - self.left - _RIGHT, self.height - _TOP - _BOTTOM
        return round(self.left + across * width, 1), round(_TOP + (1 - up) * height, 1)

    def path(self, points: Iterable[Point]) -> str:
        return " ".join("{},{}".format(*self.at(*point)) for point in points if not math.isnan(sum(point)))


def figure(chart: Chart) -> str:
    if chart.rows:
        frame = _Frame(chart, 150, _TOP + _BOTTOM + _ROW_HEIGHT * max(len(chart.rows), 4))
    else:
        frame = _Frame(chart, 54, 300 if chart.square else 230)
    rules = (f'<polyline class="rule" points="{frame.path(ends)}"/>' for ends in chart.rules)
    marks = {"lines": _lines, "stack": _stack, "dots": _dots}[chart.kind](frame)
    return (
        f"<figure><figcaption>{escape(chart.title)}<small>{escape(chart.note)}</small></figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {frame.height}" role="img" aria-label="{escape(chart.title)}">'
        f"{''.join([*_axes(frame), *rules, *marks])}</svg>{legend(chart.series) if chart.legend else ''}</figure>"
    )


def legend(series: Iterable[Series]) -> str:
    entries = {(line.name, line.color, line.dashed): None for line in series}
    items = (
        f'<li><i style="border-top:3px {"dotted" if dashed else "solid"} var(--{color})"></i>{escape(name)}</li>'
        for name, color, dashed in entries
    )
    return f'<ul class="legend">{"".join(items)}</ul>'


def ticks(low: float, high: float, *, log: bool = False) -> list[float]:
    """Choose at most six round tick values within the range."""
    if high <= low:
        return [low]
    if log:
        powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        for factors in ((1, 2, 5), (1, 3), (1,)):
            found = [value for power in powers for factor in factors if low <= (value := factor * 10.0**power) <= high]
            if len(found) <= 6:
                break
        if len(found) > 1:
            return found[:: math.ceil(len(found) / 6)]
    unit = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(unit * factor for factor in (1, 2, 2.5, 5, 10) if (high - low) / (unit * factor) < 5.5)
    return [step * count for count in range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)]


def short(value: float) -> str:
    if 0 < abs(value) < 0.999e-4 or abs(value) >= 1e10:
        digits, power = f"{value:.2e}".split("e")
        return f"{float(digits):g}e{int(power)}"
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:.4g}{suffix}"
    return f"{value:.4g}"


def steps(chart: Chart) -> Iterator[tuple[Series, list[float], list[float], list[float]]]:
    """Each series of a stack, with the x, floor and roof of its outline."""
    ends = [x for x, _ in chart.series[0].points] if chart.series else []
    x = [edge for span in zip([chart.x_range[0], *ends], ends, strict=False) for edge in span]
    floor = [0.0] * len(x)
    for series in chart.series:
        roof = [below + series.points[number // 2][1] for number, below in enumerate(floor)]
        yield series, x, floor, roof
        floor = roof


def _axes(frame: _Frame) -> Iterator[str]:
    chart, (left, right), (top, bottom) = frame.chart, (frame.left, _WIDTH - _RIGHT), (_TOP, frame.height - _BOTTOM)
    rows = enumerate(chart.rows) if chart.rows else ((y, short(y)) for y in ticks(*chart.y_range, log=chart.log_y))
    for value, name in rows if chart.ticks else ():
        y = frame.at(chart.x_range[0], value)[1]
        yield f'<path class="grid" d="M{left} {y}H{right}"/>'
        yield f'<text x="{left - 6}" y="{y + 3.5:.1f}" text-anchor="end">{_cut(name, _ROW_LETTERS)}</text>'
    for value in ticks(*chart.x_range, log=chart.log_x) if chart.ticks else ():
        x = frame.at(value, chart.y_range[0])[0]
        yield f'<text x="{x}" y="{bottom + 15}" text-anchor="middle">{short(value)}</text>'
    yield f'<path class="axis" d="M{left} {top}V{bottom}H{right}"/>'
    below = f'x="{(left + right) / 2}" y="{bottom + 32}"'
    yield f'<text {below} text-anchor="middle">{_cut(chart.x_title, _TITLE_LETTERS)}</text>'
    if not chart.rows:
        beside = f'transform="translate(10 {(top + bottom) / 2}) rotate(-90)"'
        yield f'<text {beside} text-anchor="middle">{_cut(chart.y_title, 32)}</text>'


def _lines(frame: _Frame) -> Iterator[str]:
    for one in (one for one in frame.chart.series if one.bounds):
        low, high = ([(x, ends[side]) for (x, _), ends in zip(one.points, one.bounds, strict=True)] for side in (0, 1))
        yield f'<polygon class="band" fill="var(--{one.color})" points="{frame.path(high + low[::-1])}"/>'
    for name, color, points, dashed, *_ in frame.chart.series:
        style = f'class="line{" dashed" * dashed}" stroke="var(--{color})"'
        yield f'<polyline {style} points="{frame.path(points)}">{_tip(name)}</polyline>'
        if points and (not dashed or len(points) == 1):  # the end marker also makes a one-point series visible
            yield _dot(frame, points[-1], color, 2.5, f"{name}: {points[-1][1]:.3g}")


def _stack(frame: _Frame) -> Iterator[str]:
    for series, x, floor, roof in steps(frame.chart):
        outline = frame.path([*zip(x, roof, strict=True), *zip(x[::-1], floor[::-1], strict=True)])
        yield f'<polygon class="area" fill="var(--{series.color})" points="{outline}">{_tip(series.name)}</polygon>'


def _dots(frame: _Frame) -> Iterator[str]:
    for name, color, points, _, bounds, radii, tips in frame.chart.series:
        for (x, y), ends in zip(points, bounds, strict=False):
            bar = frame.path((end, y) if frame.chart.rows else (x, end) for end in ends)
            yield f'<polyline class="bar" stroke="var(--{color})" points="{bar}"/>'
        for number, point in enumerate(points):
            yield _dot(frame, point, color, radii[number] if radii else 2.8, tips[number] if tips else name)


def _dot(frame: _Frame, point: Point, color: str, radius: float, tip: str) -> str:
    x, y = frame.at(*point)
    circle = f'<circle class="dot" cx="{x}" cy="{y}" r="{radius:.1f}" fill="var(--{color})">{_tip(tip)}</circle>'
    return "" if math.isnan(sum(point)) else circle


def _share(value: float, ends: Point, log: bool) -> float:
    value = min(max(value, min(ends)), max(ends))
    value, low, high = map(math.log, (value, *ends)) if log else (value, *ends)
    return (value - low) / (high - low or 1)


def _cut(text: str, letters: int) -> str:
    """Text that fits. Labels often differ only at their ends, so the middle goes, and a tooltip has it all."""
    if len(text) <= letters:
        return escape(text)
    return escape(f"{text[: letters // 2 - 1]}…{text[-letters // 2 :]}") + _tip(text)


def _tip(text: str) -> str:
    return f"<title>{escape(text)}</title>"
