"""A chart as a figure for a paper, drawn by Matplotlib."""

import io
import textwrap
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from magellax.experiments.formatting import printable
from magellax.experiments.pages.charts import short, steps, ticks
from magellax.experiments.pages.parts import GREY, INK, PALETTE, Chart, Series

COLUMN_INCHES = 3.25
# Paul Tol's muted scheme, which stays distinct under each kind of colour blindness.
SAFE_COLORS = ("#332288", "#44aa99", "#cc6677", "#999933", "#88ccee", "#882255", "#ddcc77", "#117733", "#aa4499")
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "magellax",  # the same figure is then the same file
    "pdf.fonttype": 42,  # conferences refuse Type 3 fonts
    "text.parse_math": False,  # a label may hold a user's text
    "text.usetex": False,
    "savefig.bbox": None,  # whatever the user's own defaults, the width is exact
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#a3abb8",
    "grid.color": "#e2e5eb",
}
NO_METADATA = {"svg": dict.fromkeys(("Creator", "Date", "Format", "Type")), "pdf": {"CreationDate": None}}

_COLORS = dict(zip(PALETTE, SAFE_COLORS, strict=False)) | {INK: "#000000", GREY: "#bbbbbb"}
_MARKERS = "osD^vPX*"  # so that the figure also reads in grey
_SIZES: dict[Any, Any] = {"font.size": 7.5, "axes.titlesize": 8, "legend.fontsize": 7}
_LINE_INCHES = 0.125
_LETTERS = 44  # in a line across the figure


def draw(chart: Chart) -> dict[str, bytes]:
    """The figure's file in each format, by its suffix. It grows downward to hold its legend and long labels."""
    title, x_title = _wrapped(chart.title, _LETTERS - 8), _wrapped(chart.x_title, _LETTERS - 8 - 14 * bool(chart.rows))
    series = [one for one in chart.series if one.points]
    labels = [_wrapped(one.name, _LETTERS) for one in series if len(series) > 1 or one.name != chart.title]
    columns = max(1, min(len(labels), 3, (_LETTERS + 6) // (max(map(len, labels), default=0) + 6)))
    rows = [_wrapped(name, 20) for name in chart.rows]
    text_lines = _lines(title, x_title) + -(-_lines(*labels) // columns)
    plot = len(rows) * (max(map(_lines, rows)) + 0.4) * _LINE_INCHES + 0.5 if rows else 2.6 if chart.square else 1.9

    with mpl.rc_context(STYLE | _SIZES):
        canvas = Figure((COLUMN_INCHES, plot + 1.15 * _LINE_INCHES * text_lines), layout="constrained")
        axes = canvas.add_subplot(title=title, xlabel=x_title, ylabel="" if rows else _wrapped(chart.y_title, 28))
        _scale(axes, chart, rows)
        if chart.kind == "stack":
            handles: list[Artist] = [
                axes.fill_between(x, floor, roof, color=_COLORS[one.color], linewidth=0)
                for one, x, floor, roof in steps(chart)
                if one.points
            ]
        else:
            handles = [_plot(axes, chart, one, _MARKERS[number % len(_MARKERS)]) for number, one in enumerate(series)]
        if labels:
            # Matplotlib hides an entry that starts with an underscore, so the text is set afterwards.
            blank = [""] * len(labels)
            legend = canvas.legend(handles, blank, loc="outside lower center", ncols=columns, frameon=False)
            for text, label in zip(legend.get_texts(), labels, strict=True):
                text.set_text(label)
        files = {suffix: io.BytesIO() for suffix in NO_METADATA}
        for suffix, file in files.items():
            canvas.savefig(file, format=suffix, metadata=NO_METADATA[suffix])
    return {suffix: file.getvalue() for suffix, file in files.items()}


def _scale(axes: Axes, chart: Chart, rows: list[str]) -> None:
    axes.set(xscale="log" if chart.log_x else "linear", yscale="log" if chart.log_y else "linear")
    for axis, ends, log in ((axes.xaxis, chart.x_range, chart.log_x), (axes.yaxis, chart.y_range, chart.log_y)):
        places = ticks(*ends, log=log) if chart.ticks else []
        axis.set_ticks(places, list(map(short, places)))
        axis.set_minor_locator(NullLocator())
    if rows:
        axes.set_yticks(range(len(rows)), rows)
    for set_limits, (low, high) in ((axes.set_xlim, chart.x_range), (axes.set_ylim, chart.y_range)):
        set_limits(low, high if high != low else low + 1)
    axes.set_axisbelow(True)
    axes.grid(axis="y", linewidth=0.5)
    for ends_of_rule in chart.rules:
        axes.plot(*zip(*ends_of_rule, strict=True), "--", color=_COLORS[GREY], linewidth=0.7)


def _plot(axes: Axes, chart: Chart, series: Series, marker: str) -> Artist:
    (x, y), color, bounds = np.transpose(series.points), _COLORS[series.color], np.transpose(series.bounds)
    if chart.kind == "dots":
        if series.bounds:
            bars = axes.hlines if chart.rows else axes.vlines
            bars(y if chart.rows else x, bounds[0], bounds[1], color=color, linewidth=0.6, alpha=0.5)
        sizes = np.square(series.radii or 2.8) * 1.3
        return axes.scatter(x, y, sizes, color, marker=marker, linewidths=0, alpha=0.85, clip_on=False)
    if series.bounds:
        axes.fill_between(x, *bounds, color=color, alpha=0.15, linewidth=0)
    style, every = ("--" if series.dashed else "-") + marker, max(1, len(x) // 6)
    return axes.plot(x, y, style, color=color, linewidth=1.1, markersize=2.5, markevery=every, clip_on=False)[0]


def _wrapped(text: str, letters: int) -> str:
    return textwrap.fill(printable(text), letters, max_lines=6, placeholder=" …")


def _lines(*texts: str) -> int:
    return sum(text.count("\n") + 1 for text in texts)
