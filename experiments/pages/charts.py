"""A chart as inline SVG. Colours are CSS variables, so the page's theme reaches them.

Every run writes its report. Its 15 charts take 0.01 s this way, and seconds in Matplotlib.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from html import escape
from typing import NamedTuple

from magellax.experiments.pages.parts import Chart, Point, Range, Series

_WIDTH, _RIGHT, _TOP, _BOTTOM = 360, 18, 10, 38
_ROW_HEIGHT, _ROW_LETTERS, _TITLE_LETTERS = 16, 22, 48


class _Frame(NamedTuple):
    chart: Chart
    left: int
    height: int

    def at(self, x: float, y: float) -> tuple[float, float]:
        """A point's place in the picture, or on its edge if it lies outside."""
        across, up = _share(x, self.chart.x_range, self.chart.log_x), _share(y, self.chart.y_range, self.chart.log_y)
        width, height = _WIDTH - self.left - _RIGHT, self.height - _TOP - _BOTTOM
        return round(self.left + across * width, 1), round(_TOP + (1 - up) * height, 1)

    def path(self, points: Iterable[Point]) -> str:
        return " ".join("{},{}".format(*self.at(x, y)) for x, y, *_ in points if not math.isnan(x + y))


def as_svg(chart: Chart, colors: Mapping[str, str]) -> str:
    if chart.rows:
        frame = _Frame(chart, 150, _TOP + _BOTTOM + _ROW_HEIGHT * max(len(chart.rows), 4))
    else:
        frame = _Frame(chart, 54, 300 if chart.square else 230)
    marks = [*_axes(frame), *(f'<polyline class="rule" points="{frame.path(ends)}"/>' for ends in chart.rules)]
    draw = {"lines": _line, "stack": _area, "dots": _dots}[chart.kind]
    for one in stacked(chart) if chart.kind == "stack" else chart.series:
        marks.append(f'<g style="color:var(--{colors[one.name]})">{"".join(draw(frame, one))}</g>')
    box = f"0 0 {_WIDTH} {frame.height}"
    return f'<svg viewBox="{box}" role="img" aria-label="{escape(chart.title)}">{"".join(marks)}</svg>'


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
    if 0 < abs(value) < 0.999e-4 or abs(value) >= 1e9:
        digits, power = f"{value:.2e}".split("e")
        return f"{float(digits):g}e{int(power)}"
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:.4g}{suffix}"
    return f"{value:.4g}"


def stacked(chart: Chart) -> Iterator[Series]:
    """Each series of a stack as steps, with its floor as `low` and its roof as `high`."""
    floor: dict[float, float] = {}
    for one in chart.series:
        steps, begin = [], chart.x_range[0]
        for end, value, *_ in one.points:
            low = floor.get(end, 0)
            steps += [Point(x, value, low, low + value) for x in (begin, end)]
            begin, floor[end] = end, low + value
        yield one._replace(points=steps)


def _axes(frame: _Frame) -> Iterator[str]:
    chart, (left, right), (top, bottom) = frame.chart, (frame.left, _WIDTH - _RIGHT), (_TOP, frame.height - _BOTTOM)
    rows = enumerate(chart.rows) if chart.rows else ((y, short(y)) for y in ticks(*chart.y_range, log=chart.log_y))
    for value, name in rows:
        y = frame.at(chart.x_range[0], value)[1]
        yield f'<path class="grid" d="M{left} {y}H{right}"/>'
        yield f'<text x="{left - 6}" y="{y + 3.5:.1f}" text-anchor="end">{_cut(name, _ROW_LETTERS)}</text>'
    for value in ticks(*chart.x_range, log=chart.log_x):
        x = frame.at(value, chart.y_range[0])[0]
        yield f'<text x="{x}" y="{bottom + 15}" text-anchor="middle">{short(value)}</text>'
    yield f'<path class="axis" d="M{left} {top}V{bottom}H{right}"/>'
    below = f'x="{(left + right) / 2}" y="{bottom + 32}"'
    yield f'<text {below} text-anchor="middle">{_cut(chart.x_title, _TITLE_LETTERS)}</text>'
    if not chart.rows:
        beside = f'transform="translate(10 {(top + bottom) / 2}) rotate(-90)"'
        yield f'<text {beside} text-anchor="middle">{_cut(chart.y_title, 32)}</text>'


def _area(frame: _Frame, series: Series, style: str = "area") -> Iterator[str]:
    roof, floor = [Point(p.x, p.high) for p in series.points], [Point(p.x, p.low) for p in series.points]
    if outline := frame.path(roof + floor[::-1]):
        yield f'<polygon class="{style}" points="{outline}">{_tip(series.name)}</polygon>'


def _line(frame: _Frame, series: Series) -> Iterator[str]:
    name, points, _, dashed = series
    yield from _area(frame, series, "band")
    yield f'<polyline class="line{" dashed" * dashed}" points="{frame.path(points)}">{_tip(name)}</polyline>'
    if points and (not dashed or len(points) == 1):  # the end marker also makes a one-point series visible
        yield _dot(frame, points[-1], f"{name}: {points[-1].y:.3g}")


def _dots(frame: _Frame, series: Series) -> Iterator[str]:
    for point in series.points:
        ends = (Point(end, point.y) if frame.chart.rows else Point(point.x, end) for end in (point.low, point.high))
        if bar := frame.path(ends):
            yield f'<polyline class="bar" points="{bar}"/>'
        yield _dot(frame, point, point.about or series.name)


def _dot(frame: _Frame, point: Point, tip: str) -> str:
    x, y = frame.at(point.x, point.y)
    circle = f'<circle class="dot" cx="{x}" cy="{y}" r="{point.radius:.1f}">{_tip(tip)}</circle>'
    return "" if math.isnan(x + y) else circle


def _share(value: float, ends: Range, log: bool) -> float:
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
