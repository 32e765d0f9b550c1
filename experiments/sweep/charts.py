"""The sections that overlay variants' curves, on the page of a sweep or a comparison."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from magellax.experiments.pages.parts import Cell, Chart, Fold, Range, Row, Section, Series, points, section, words
from magellax.experiments.pages.sections import optimization_metrics
from magellax.experiments.statistics import Interval, Measure, band, iqm, mean_success, rate, reachable, t_interval
from magellax.experiments.storage.budget import AXES, axis_title
from magellax.experiments.storage.metrics import Line, names_under
from magellax.experiments.sweep.variants import VariantRuns

_MEANS = "Means over seeds, with 95% intervals."
_mean_band = partial(band, statistic=np.mean)


def success(variants: Sequence[VariantRuns], names: Line, total: int, against: str | None) -> Section:
    def fold(split: str) -> Fold:
        mean, chart = partial(mean_success, split=split), partial(_chart, variants, against=against)
        charts = [chart("Mean of the categories", mean, "success")]
        charts += [chart(name, f"success/{split}/{name}", "success") for name in reachable([names], split)]
        if f"reward/{split}" in names:
            charts.append(chart("Reward", f"reward/{split}", "reward", y=None))
        for axis, title in (("seconds", "wall time"), ("flops", "FLOPs")):
            if split == "train" and axis in names and axis != against:
                charts.append(chart(f"Mean against {title}", mean, "success", against=axis))
        return Fold(words(split), [Row(charts)], open=split == "train")

    about = (
        "The interquartile mean over seeds, with its 95% interval wherever they differ. A variant's finished runs "
        "count, or those under way until one has finished. Wall time leaves out compiling, and depends on what else "
        "the machine was doing."
    )
    if len(variants) < total:
        about += f" The curves on this page are of the baseline and the best variants, {len(variants)} in all."
    return Section("Success", about, list(map(fold, names_under(names, "success/"))))


def causes(variants: Sequence[VariantRuns], names: Line, against: str | None) -> Iterator[Section]:
    """The sections that show why one variant trails another."""
    chart = partial(_chart, variants, against=against)
    drawn = [name for name in names_under(names, "share/") if f"success/train/{name}" in names]
    if len(drawn) > 1:
        charts = [chart(name, f"share/{name}", "share of episodes", _mean_band) for name in drawn]
        about = f"Each category's share of the training episodes between evaluations. {_MEANS}"
        yield Section("Where the draws went", about, [Row(charts)])
    if splits := names_under(names, "calibration_error/"):
        charts = [
            chart(words(one), f"calibration_error/{one}", "calibration error", _mean_band, None) for one in splits
        ]
        about = f"The gap between the curriculum's predictions and the outcomes of evaluations. {_MEANS}"
        yield Section("Calibration", about, [Row(charts)])
    if logged := optimization_metrics(names):
        charts = [chart(title, name, unit, t_interval, None) for name, (title, unit) in logged.items()]
        yield Section("Training", f"{_MEANS} Different learners' losses are not comparable.", [Row(charts)])
    if splits := names_under(names, "true_error/"):
        errors = {split: partial(_mean_error, split=split) for split in splits}
        rows: list[dict[str, Cell]] = [
            {"variant": one.label, **{split: rate(one.average(errors[split]), statistic=iqm) for split in errors}}
            for one in variants
        ]
        about = "The curriculum's estimate against the truth, as the mean gap over groups. The table is over training."
        yield section("True error", about, rows, [chart(words(split), errors[split], "true error") for split in errors])


def _chart(
    variants: Sequence[VariantRuns],
    title: str,
    measure: Measure,
    y_title: str,
    summarise: Callable[[np.ndarray], Interval] = band,
    y: Range | None = (0, 1),
    against: str | None = None,
) -> Chart:
    """Each variant's statistic over seeds within its band, against its clock or another metric."""

    def series(one: VariantRuns) -> Series:
        x, values = one.known(measure, against)
        return Series(one.label, points(x, *summarise(values)) if len(x) else [])

    budgets = [one.variant.budget for one in variants]
    x = None if against else (0, max(budget.length for budget in budgets))
    return Chart(
        title, list(map(series, variants)), y_title, AXES[against] if against else axis_title(budgets), x=x, y=y
    )


def _mean_error(line: Line, split: str) -> float:
    errors = [value for name, value in line.items() if name.startswith(f"true_error/{split}/")]
    return sum(errors) / len(errors) if errors else math.nan
