"""A sweep's report.html and results.csv."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from html import escape
from pathlib import Path
from typing import Any

from magellax.experiments.pages import charts
from magellax.experiments.pages.charts import Frame, Series
from magellax.experiments.pages.document import document
from magellax.experiments.pages.sections import PALETTE, row, section, table, words
from magellax.experiments.statistics import (
    Measure,
    format_interval,
    format_median,
    interval,
    iqm,
    mean_success,
    paired,
    reachable,
)
from magellax.experiments.storage.folder import REPORT, RunFolder
from magellax.experiments.storage.metrics import MASTERY_EPISODES, Line, names_under
from magellax.experiments.suggestions import suggest
from magellax.experiments.sweep.folder import RESULTS, SweepFolder
from magellax.experiments.sweep.status import SweepRun, count_states, read_states
from magellax.experiments.sweep.table import as_csv, check_metrics, rows
from magellax.experiments.sweep.variants import VariantRuns, by_variant

MAX_ROWS = 200


def write_sweep_report(folder: SweepFolder, baseline: str | None = None) -> Path:
    """Write both files. `baseline` is the label of the variant to compare the others with, by default the first."""
    plan, store = folder.read_plan()
    labels = [variant.label for variant in plan.variants]
    if baseline is not None and baseline not in labels:
        raise ValueError(f"the sweep has no variant {baseline!r}; {suggest(baseline, labels[:MAX_ROWS])}")
    runs = list(map(check_metrics, read_states(folder, plan, store)))
    folder.write(RESULTS, as_csv(rows(plan.axes, runs)))

    variants = by_variant(runs)
    reference = variants[labels.index(baseline) if baseline else 0]
    listed, plotted = _best(variants, MAX_ROWS, reference), _best(variants, len(PALETTE), reference)
    names: Line = {name: None for one in listed for lines in one.lines.values() for line in lines for name in line}
    title = folder.path.resolve().name
    about = f"{len(variants):,} variants and {len(plan.seeds):,} seeds: {count_states(runs)}."
    about += f" {RESULTS} has every evaluation."
    if len(listed) < len(variants):
        about += f" The tables show the baseline and the best variants, {len(listed)} in all."
    parts = [header("sweep", title, about), _mixed(listed)]
    if names:
        parts += [_curves(plotted, names, len(variants)), _scores(listed, names), _mastery(listed, names)]
        parts += [_true_errors(plotted, names)]
        parts += [_comparisons(listed, reference)] * (len(variants) > 1)
    folder.write(REPORT, document(title, [*parts, _unfinished(runs), _settings(listed, plan.axes)]))
    return folder.path / REPORT


def header(kind: str, title: str, about: str) -> str:
    return f'<header><p class="brand">magellax {kind}</p><h1>{escape(title)}</h1><p>{escape(about)}</p></header>'


def common_settings(each: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The settings on which all agree, apart from the seed."""
    return {
        name: value for name, value in each[0].items() if name != "seed" and all(own.get(name) == value for own in each)
    }


def _band_chart(title: str, variants: Sequence[VariantRuns], measure: Measure) -> str:
    """Each variant's interquartile mean within its band, for a measure between 0 and 1."""
    frame = Frame((0, max(one.variant.value("episodes") for one in variants)), (0, 1))
    bands, series = [], []
    for one, color in zip(variants, PALETTE, strict=False):
        if found := one.band(measure):
            episodes, (center, low, high) = found
            bands += [charts.band(frame, episodes, low, high, color)] * (len(one.plotted) > 1)
            series.append(Series(one.variant.label, color, list(zip(episodes, center, strict=True))))
    return charts.figure(title, frame, "".join(bands) + charts.lines(frame, series))


def _best(variants: list[VariantRuns], count: int, reference: VariantRuns) -> list[VariantRuns]:
    """The reference and the variants with the best success over training, `count` in all, in the sweep's order."""
    if len(variants) <= count:
        return variants

    def score(one: VariantRuns) -> float:
        averages = list(VariantRuns(one.variant, one.runs).average().values())  # a copy, so that its lines are not kept
        return math.inf if one is reference else iqm(averages) if averages else -1

    chosen = {id(one) for one in sorted(variants, key=score, reverse=True)[:count]}
    return [one for one in variants if id(one) in chosen]


def _curves(variants: Sequence[VariantRuns], names: Line, total: int) -> str:
    def split_row(split: str) -> str:
        figures = [_band_chart("Mean of the categories", variants, partial(mean_success, split=split))]
        figures += [_band_chart(name, variants, f"success/{split}/{name}") for name in reachable([names], split)]
        return (
            f"<details{' open' * (split == 'train')}><summary>{escape(words(split))}</summary>{row(figures)}</details>"
        )

    about = (
        "The interquartile mean over seeds, with its 95% interval wherever they differ. A variant's finished runs "
        "count, or those under way until one has finished."
    )
    if len(variants) < total:
        about += (
            f" Shown are the baseline and the variants with the best success over training, {len(variants)} in all."
        )
    legend = charts.legend(Series(one.variant.label, color, []) for one, color in zip(variants, PALETTE, strict=False))
    return section("Success", about, legend, *map(split_row, names_under(names, "success/")))


def _true_errors(variants: Sequence[VariantRuns], names: Line) -> str:
    """The section on the estimates' true error, which only simulated learners have."""

    def mean_error(line: Line, split: str) -> float:
        errors = [value for name, value in line.items() if name.startswith(f"true_error/{split}/")]
        return sum(errors) / len(errors) if errors else math.nan

    measures = {words(split): partial(mean_error, split=split) for split in names_under(names, "true_error/")}
    if not measures:
        return ""
    figures = row(_band_chart(title, variants, measure) for title, measure in measures.items())
    body = ([one.variant.label, *(_summary(one.average(each)) for each in measures.values())] for one in variants)
    about = "The curriculum's estimate against the truth, as the mean gap over groups. The table is over training."
    return section("True error", about, figures, table(["variant", *map(str.lower, measures)], body))


def _summary(by_seed: Mapping[int, float]) -> str:
    return format_interval(interval(list(by_seed.values()))) if by_seed else "-"


def _scores(variants: Sequence[VariantRuns], names: Line) -> str:
    splits = names_under(names, "success/")

    def cells(one: VariantRuns) -> list[str]:
        failed = sum(run.state == "failed" for run in one.runs)
        finals = [_summary(one.final(partial(mean_success, split=split))) for split in splits]
        count = f"{len(one.done)} of {len(one.runs)}" + f", {failed} failed" * (failed > 0)
        return [one.variant.label, count, _summary(one.average()), *finals]

    columns = ["variant", "finished", "train, over training"]
    columns += [f"{words(split).lower()}, at the end" for split in splits]
    about = "Success, as the mean of the categories that can be reached: over finished seeds, with 95% intervals."
    return section("Interquartile means", about, table(columns, map(cells, variants)))


def _mastery(variants: Sequence[VariantRuns], names: Line) -> str:
    categories = reachable([names])

    def cell(one: VariantRuns, category: str) -> str:
        if one.variant.value("evaluation.train") < MASTERY_EPISODES:
            return f"not judged: evaluation.train is under {MASTERY_EPISODES}"
        by_seed = one.mastered().values()
        if not by_seed or (any(by_seed) and not any(category in mastered for mastered in by_seed)):
            return "-"
        episodes = [mastered.get(category) for mastered in by_seed]
        reached = [count for count in episodes if count is not None]
        median = format_median(episodes, f"not within {one.variant.value('episodes'):,}")
        spread = f", {min(reached):,} to {max(reached):,}" if len(reached) > 1 else ""
        failed = sum(run.state == "failed" for run in one.runs)
        return f"{median} ({len(reached)} of {len(episodes)}{spread}{f'; {failed} failed' * (failed > 0)})"

    about = (
        "The median over seeds, with its 95% interval from six seeds on, then how many got there and their range. A "
        "run that ended or failed without mastery counts as inf, so there is a median only if more than half got there."
    )
    body = ([one.variant.label, *(cell(one, name) for name in categories)] for one in variants)
    return section("Episodes to mastery", about, table(["variant", *categories], body))


def _comparisons(variants: Sequence[VariantRuns], reference: VariantRuns) -> str:
    def cells(one: VariantRuns) -> list[str]:
        found = [paired(one.average(), reference.average()), paired(one.final(), reference.final())]
        each = [
            ["-"] * 3 if c is None else [format_interval(c.difference, "+.3f"), f"{c.wins} of {c.pairs}", f"{c.p:.3f}"]
            for c in found
        ]
        return [one.variant.label, *each[0], *each[1]]

    about = (
        f"Success on the train split, minus that of {reference.variant.label} under the same seed: the mean, with its "
        "95% t interval. p is the two-sided sign-flip test, uncorrected; it takes six seeds to fall under 0.05."
    )
    columns = ["variant", "over training", "seeds ahead", "p", "at the end", "seeds ahead", "p"]
    return section("Paired by seed", about, table(columns, (cells(one) for one in variants if one is not reference)))


def _mixed(variants: Sequence[VariantRuns]) -> str:
    """A warning if a variant's seeds had different weights, goal text or environment versions."""

    def inputs(run: SweepRun) -> tuple[str, int] | None:
        try:
            record = RunFolder(run.folder).read_record()
            return record["frozen_weights"], record["environment_version"]
        except (ValueError, KeyError):
            return None

    mixed = [one.variant.label for one in variants if len(set(map(inputs, one.runs)) - {None}) > 1]
    about = f"The seeds of {', '.join(mixed)} differ in their model's files, their text or their environment's version."
    return section("Warning: runs that are not alike", about) if mixed else ""


def _settings(variants: Sequence[VariantRuns], axes: Sequence[str]) -> str:
    common = common_settings([one.variant.settings for one in variants])
    varied = (
        [one.variant.label, one.variant.name, *(str(one.variant.value(name)) for name in axes)] for one in variants
    )
    shared = table(["setting", "value"], ([name, str(value)] for name, value in common.items()))
    about = "A run's folder is its variant's name and its seed. It has the run's own report, versions and hardware."
    parts = table(["variant", "name", *axes], varied), f"<details><summary>In common</summary>{shared}</details>"
    return section("Settings", about, *parts)


def _unfinished(runs: Sequence[SweepRun]) -> str:
    left = sorted((run for run in runs if run.state != "done"), key=lambda run: run.state != "failed")
    body = ([run.name, run.variant.label, run.state, f"{run.episodes:,}", run.cause] for run in left[:MAX_ROWS])
    about = f"{len(left):,} runs" + f", of which these are the first {MAX_ROWS}" * (len(left) > MAX_ROWS) + "."
    return section("Not finished", about, table(["run", "variant", "state", "episodes", "cause"], body)) if left else ""
