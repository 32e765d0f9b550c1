"""Charts as a figure for a paper, drawn by Matplotlib."""

import io
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from magellax.experiments.formatting import printable
from magellax.experiments.pages.charts import short, stacked, ticks
from magellax.experiments.pages.parts import GREY, INK, PALETTE, Chart, Series

# Paul Tol's muted scheme, which stays distinct under each kind of colour blindness.
_MUTED = ("#332288", "#44aa99", "#cc6677", "#999933", "#88ccee", "#882255", "#ddcc77", "#117733", "#000000", "#bbbbbb")
_LOOKS = dict(zip([*PALETTE, INK, GREY], zip(_MUTED, "osD^vPX*hp", strict=True), strict=True))
"""Each colour has a marker, so that the figure also reads in grey."""

_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "magellax",  # the same figure is then the same file
    "pdf.fonttype": 42,  # conferences refuse Type 3 fonts
    "text.parse_math": False,  # a label may hold a user's text
    "text.usetex": False,
    "savefig.bbox": None,  # whatever the user's own defaults, the width is exact
    "font.size": 7.5,
    "axes.titlesize": 8,
    "legend.fontsize": 7,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#a3abb8",
    "axes.axisbelow": True,
    "grid.color": "#e2e5eb",
}
_NO_METADATA = {"svg": dict.fromkeys(("Creator", "Date", "Format", "Type")), "pdf": {"CreationDate": None}}
_COLUMN_INCHES, _PANEL_INCHES, _LINE_INCHES = 3.25, 2.2, 0.125
_LETTERS = 44  # in a line across a column


def draw(charts: Sequence[Chart], colors: Mapping[str, str], suffixes: Sequence[str]) -> dict[str, bytes]:
    """One figure of the charts over one legend, as a file for each suffix. It grows downward to hold long labels."""
    columns = len(charts) if len(charts) <= 4 else 3
    rows, width = math.ceil(len(charts) / columns), max(_COLUMN_INCHES, columns * _PANEL_INCHES)
    labels = {one.name: _wrapped(one.name, _LETTERS) for chart in charts for one in chart.legend}
    longest = max(map(len, labels.values()), default=0)
    abreast = max(1, int((_LETTERS + 6) * width / _COLUMN_INCHES / (longest + 8)))
    height = rows * max(map(_height, charts)) + 1.15 * _LINE_INCHES * math.ceil(_lines(*labels.values()) / abreast)

    with mpl.rc_context(_STYLE):
        canvas, handles = Figure((width, height), layout="constrained"), {}
        for number, chart in enumerate(charts, 1):
            _frame(axes := canvas.add_subplot(rows, columns, number), chart)
            for one in stacked(chart) if chart.kind == "stack" else chart.series:
                if one.points:
                    handles[one.name] = _plot(axes, chart, one, *_LOOKS[colors[one.name]])
        if labels:
            # Matplotlib hides an entry that starts with an underscore, so the text is set afterwards.
            entries = [handles[name] for name in labels], [""] * len(labels)
            legend = canvas.legend(*entries, loc="outside lower center", ncols=abreast, frameon=False)
            for text, label in zip(legend.get_texts(), labels.values(), strict=True):
                text.set_text(label)
        files = {suffix: io.BytesIO() for suffix in suffixes}
        for suffix, file in files.items():
            canvas.savefig(file, format=suffix, metadata=_NO_METADATA[suffix])
    return {suffix: file.getvalue() for suffix, file in files.items()}


def _labels(chart: Chart) -> tuple[str, str, list[str]]:
    """The chart's title, that of its x axis, and the names of its rows."""
    rows = [_wrapped(name, 20) for name in chart.rows]
    return _wrapped(chart.title, _LETTERS - 8), _wrapped(chart.x_title, _LETTERS - 8 - 14 * bool(rows)), rows


def _height(chart: Chart) -> float:
    title, x_title, rows = _labels(chart)
    plot = len(rows) * (max(map(_lines, rows)) + 0.4) * _LINE_INCHES + 0.5 if rows else 2.6 if chart.square else 1.9
    return plot + 1.15 * _LINE_INCHES * _lines(title, x_title)


def _frame(axes: Axes, chart: Chart) -> None:
    title, x_title, rows = _labels(chart)
    axes.set(title=title, xlabel=x_title, ylabel="" if rows else _wrapped(chart.y_title, 28))
    axes.set(xscale="log" if chart.log_x else "linear", yscale="log" if chart.log_y else "linear")
    for axis, ends, log in ((axes.xaxis, chart.x_range, chart.log_x), (axes.yaxis, chart.y_range, chart.log_y)):
        places = ticks(*ends, log=log)
        axis.set_ticks(places, list(map(short, places)))
        axis.set_minor_locator(NullLocator())
    if rows:
        axes.set_yticks(range(len(rows)), rows)
    for set_limits, (low, high) in ((axes.set_xlim, chart.x_range), (axes.set_ylim, chart.y_range)):
        set_limits(low, high if high != low else low + 1)
    axes.grid(axis="y", linewidth=0.5)
    bottom, top = sorted(chart.y_range)  # rows count from the top down
    for start, end in chart.rules:
        x, y = np.clip([start.x, end.x], *chart.x_range), np.clip([start.y, end.y], bottom, top)
        axes.plot(x, y, "--", color=_LOOKS[GREY][0], linewidth=0.7)


def _plot(axes: Axes, chart: Chart, series: Series, color: str, marker: str) -> Artist:
    x, y, low, high, _, radius = zip(*series.points, strict=True)
    if chart.kind == "stack":
        return axes.fill_between(x, low, high, color=color, linewidth=0)
    if chart.kind == "dots":
        bars = axes.hlines if chart.rows else axes.vlines
        bars(y if chart.rows else x, low, high, color=color, linewidth=0.6, alpha=0.5)
        sizes = 1.3 * np.square(radius)
        return axes.scatter(x, y, sizes, color, marker=marker, linewidths=0, alpha=0.85, clip_on=False)
    axes.fill_between(x, low, high, color=color, alpha=0.15, linewidth=0)
    style, every = ("--" if series.dashed else "-") + marker, max(1, len(x) // 6)
    return axes.plot(x, y, style, color=color, linewidth=1.1, markersize=2.5, markevery=every, clip_on=False)[0]


def _wrapped(text: str, letters: int) -> str:
    return textwrap.fill(printable(text), letters, max_lines=6, placeholder=" …")


def _lines(*texts: str) -> int:
    return sum(text.count("\n") + 1 for text in texts)
