"""The sections that overlay variants' curves, on the page of a sweep or a comparison."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from magellax.experiments.pages.parts import PALETTE, Chart, Fold, Legend, Row, Section, Series, Table, words
from magellax.experiments.pages.sections import optimization_metrics
from magellax.experiments.statistics import Measure, band, iqm, mean_success, reachable, summary_of, t_interval
from magellax.experiments.storage.metrics import Line, names_under
from magellax.experiments.sweep.variants import VariantRuns

_MEANS = "Means over seeds, with 95% intervals."


def success(variants: Sequence[VariantRuns], names: Line, total: int) -> Section:
    def fold(split: str) -> Fold:
        mean, chart = partial(mean_success, split=split), partial(_chart, variants, y_title="success", statistic=iqm)
        charts = [chart("Mean of the categories", mean)]
        charts += [chart(name, f"success/{split}/{name}") for name in reachable([names], split)]
        if f"reward/{split}" in names:
            charts.append(chart("Reward", f"reward/{split}", y_title="reward", y=None))
        if split == "train" and "seconds" in names:
            charts.append(chart("Mean against wall time", mean, timed=True))
        return Fold(words(split), [Row(charts)], open=split == "train")

    about = (
        "The interquartile mean over seeds, with its 95% interval wherever they differ. A variant's finished runs "
        "count, or those under way until one has finished. Wall time leaves out compiling, and depends on what else "
        "the machine was doing."
    )
    if len(variants) < total:
        about += f" The curves on this page are of the baseline and the best variants, {len(variants)} in all."
    return Section("Success", about, [_legend(variants), *map(fold, names_under(names, "success/"))])


def causes(variants: Sequence[VariantRuns], names: Line) -> Iterator[Section]:
    """The sections that show why one variant trails another."""
    chart, legend = partial(_chart, variants), _legend(variants)
    drawn = [name for name in names_under(names, "share/") if f"success/train/{name}" in names]
    if len(drawn) > 1:
        charts = [chart(name, f"share/{name}", "share of episodes") for name in drawn]
        about = f"Each category's share of the training episodes between evaluations. {_MEANS}"
        yield Section("Where the draws went", about, [legend, Row(charts)])
    if splits := names_under(names, "calibration_error/"):
        charts = [chart(words(split), f"calibration_error/{split}", "calibration error", y=None) for split in splits]
        about = f"The gap between the curriculum's predictions and the outcomes of evaluations. {_MEANS}"
        yield Section("Calibration", about, [legend, Row(charts)])
    if logged := optimization_metrics(names):
        charts = [chart(title, name, unit, y=None, rate=False) for name, (title, unit) in logged.items()]
        yield Section("Training", f"{_MEANS} Different learners' losses are not comparable.", [legend, Row(charts)])
    if splits := names_under(names, "true_error/"):  # only simulated learners have it
        measures = {words(split): partial(_mean_error, split=split) for split in splits}
        charts = [chart(title, measure, "true error", statistic=iqm) for title, measure in measures.items()]
        rows = [[one.variant.label, *(summary_of(one.average(each)) for each in measures.values())] for one in variants]
        about = "The curriculum's estimate against the truth, as the mean gap over groups. The table is over training."
        yield Section("True error", about, [legend, Row(charts), Table(["variant", *map(str.lower, measures)], rows)])


def _legend(variants: Sequence[VariantRuns]) -> Legend:
    return Legend([Series(one.variant.label, color, []) for one, color in zip(variants, PALETTE, strict=False)])


def _chart(
    variants: Sequence[VariantRuns],
    title: str,
    measure: Measure,
    y_title: str,
    *,
    statistic: Any = np.mean,
    rate: bool = True,
    timed: bool = False,
    y: tuple[float, float] | None = (0, 1),
) -> Chart:
    """Each variant's statistic over seeds within its band. A `rate` lies between 0 and 1."""
    series = []
    for one, color in zip(variants, PALETTE, strict=False):
        x, values = one.known(measure, "seconds" if timed else None)
        if len(x):
            center, *ends = (band if rate else t_interval)(values, statistic)
            bounds = list(zip(*(side.tolist() for side in ends), strict=True)) * (len(values) > 1)
            points = list(zip(x.tolist(), center.tolist(), strict=True))
            series.append(Series(one.variant.label, color, points, bounds=bounds))
    if timed:
        return Chart(title, series, y_title, "seconds", y=y)
    return Chart(title, series, y_title, x=(0, max(one.variant.value("episodes") for one in variants)), y=y)


def _mean_error(line: Line, split: str) -> float:
    errors = [value for name, value in line.items() if name.startswith(f"true_error/{split}/")]
    return sum(errors) / len(errors) if errors else math.nan
