"""A study's figures as SVG for its report, and panel by panel for a paper."""

import io
import math
from itertools import cycle
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import FuncFormatter, NullLocator
from numpy.typing import ArrayLike

from magellax.experiments.pages.charts import short
from magellax.experiments.pages.parts import PALETTE, Chart, Series
from magellax.experiments.pages.plotting import NO_METADATA, SAFE_COLORS, STYLE
from magellax.experiments.statistics import band, t_interval
from magellax.experiments.studies.findings import Figure, Panel

_COLUMNS = 4
_MIN_RATIO = 5  # between the ends of a logarithmic axis, so that it has labels and a flat trend looks flat


def as_charts(figure: Figure) -> list[Chart]:
    """Each panel alone. A label has the same colour in all of them."""
    colors = dict(zip(_labels(figure), cycle(PALETTE)))

    def series(label: str, x: ArrayLike, y: ArrayLike, kind: str) -> Series:
        center, *ends = (np.asarray(y, float)[0],) if kind == "points" else _mean_and_bounds(y, kind)
        points, bounds = np.column_stack([x, center]).tolist(), np.transpose(ends).tolist()
        return Series(label, colors[label], list(map(tuple, points)), bounds=list(map(tuple, bounds)))

    def chart(panel: Panel) -> Chart:
        own: dict[str, Any] = {
            "shares": {"y": (0, 1)},
            "lines": {},
            "log-log": {"log_x": True, "log_y": True},
            "points": {"kind": "dots", "ticks": False, "square": True},
        }
        drawn = [series(*one, panel.kind) for one in panel.series]
        return Chart(panel.title, drawn, panel.y_label or figure.title.lower(), panel.x_label, **own[panel.kind])

    return list(map(chart, figure.panels))


def as_svg(figure: Figure) -> str:
    """Draw the panels side by side, over one legend. A label has the same colour in all of them."""
    colors = dict(zip(_labels(figure), cycle(SAFE_COLORS)))
    count = len(figure.panels)
    columns = count if count <= _COLUMNS else 3 if count % _COLUMNS else _COLUMNS
    rows = math.ceil(count / columns)
    with mpl.rc_context(STYLE | {"font.size": 9}):
        canvas = Canvas((max(2.9 * columns, 5.8), 2.5 * rows + 0.5), layout="constrained")
        handles: dict[str, Artist] = {}
        for number, panel in enumerate(figure.panels, 1):
            axes = canvas.add_subplot(rows, columns, number)
            _draw(axes, panel, colors)
            handles |= {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
        if len(handles) > 1:
            shown = list(handles.values()), list(handles)
            canvas.legend(*shown, loc="outside lower center", ncols=columns + 1, frameon=False)
        text = io.StringIO()
        canvas.savefig(text, format="svg", metadata=NO_METADATA["svg"])
    return text.getvalue()[text.getvalue().index("<svg") :]


def _draw(axes: Axes, panel: Panel, colors: dict[str, str]) -> None:
    logarithmic = panel.kind == "log-log"
    for label, x, y in panel.series:
        values, color = np.asarray(y, float), colors[label]
        if panel.kind == "points":
            axes.plot(x, values[0], ".", color=color, label=label, markersize=4, alpha=0.8)
            continue
        mean, low, high = _mean_and_bounds(y, panel.kind)
        axes.fill_between(x, low, high, color=color, alpha=0.13, linewidth=0)
        axes.plot(x, mean, "o-" if len(mean) < 12 else "-", color=color, label=label, linewidth=1.5, markersize=3.5)
    axes.set(title=panel.title, xlabel=panel.x_label, ylabel=panel.y_label)
    if panel.kind == "points":
        axes.set(xticks=[], yticks=[])
        return
    if panel.kind == "shares":
        axes.set_ylim(-0.02, 1.02)
    if logarithmic:
        axes.set(xscale="log", yscale="log", xticks=np.asarray(panel.series[0].x))
        bottom, top = axes.get_ylim()
        margin = math.sqrt(max(1, _MIN_RATIO * bottom / top))
        axes.set_ylim(bottom / margin, top * margin)
        axes.xaxis.set_minor_locator(NullLocator())
        axes.yaxis.set_minor_formatter(FuncFormatter(_some_minor_ticks))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: short(float(f"{value:.3g}"))))
    axes.grid(axis="y")


def _some_minor_ticks(value: float, _: int) -> str:
    return short(value) if f"{value:e}"[0] in "235" else ""


def _labels(figure: Figure) -> list[str]:
    return list(dict.fromkeys(series.label for panel in figure.panels for series in panel.series))


def _mean_and_bounds(y: ArrayLike, kind: str) -> Any:
    values = np.asarray(y, float)
    return np.exp(t_interval(np.log(values))) if kind == "log-log" else band(values, np.mean)
