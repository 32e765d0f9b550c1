"""The sections that compare methods over several tasks."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from magellax.experiments.aggregates import ByTask, interquartile_mean, performance_profile, probability_of_improvement
from magellax.experiments.pages.parts import INK, PALETTE, Cell, Chart, Point, Section, Series, Table, points, section
from magellax.experiments.statistics import Estimate, Interval, estimate

Scores = Mapping[str, ByTask]  # by method

_THRESHOLDS = 101
_INTERVALS = (
    "Tasks count equally. The 95% intervals resample each task's seeds (Agarwal et al., 2021); they need two seeds of "
    "every task, and are too narrow with only a few."
)


def aggregate_sections(scores: Scores, measure: str, reference: str) -> list[Section]:
    """Aggregate `{method: {task: {seed: score}}}`, where higher is better and `measure` names the score.

    `reference` is compared with each other method. Scores that are not finite are left out. A method that then lacks
    any task, as a reference that `scores` does not name lacks all, is in no aggregate, and the sections say so.
    """
    tasks = list(dict.fromkeys(task for own in scores.values() for task in own))
    known = {method: _finite(scores.get(method, {})) for method in dict.fromkeys([*scores, reference])}
    if not any(known.values()):
        return []
    lacking = {method: [task for task in tasks if task not in own] for method, own in known.items()}
    means = {method: interquartile_mean(known[method]) for method in sorted(known) if not lacking[method]}
    ranked = {method: known[method] for method in sorted(means, key=lambda method: -means[method].value)}

    cells: dict[str, Cell] = {method: _estimate(means[method]) for method in ranked}
    cells |= {method: f"not aggregated: lacks {'; '.join(own)}" for method, own in lacking.items() if own}
    rows: list[dict[str, Cell]] = [
        {"method": method, "runs": sum(map(len, known[method].values())), "interquartile mean": cell}
        for method, cell in cells.items()
    ]
    about = f"The {measure}, as the mean of the middle half of all tasks' runs. {_INTERVALS}"
    about += f" Nothing is compared with {reference}, as it lacks a task." * bool(lacking[reference])
    chart = _dots("Interquartile mean", {method: means[method] for method in ranked}, measure)
    sections = [
        section("Over all tasks", about, rows, [chart]),
        *([_improvement(ranked, reference)] if reference in ranked else []),
        *([_profile(ranked, measure, reference)] if ranked else []),
        _each_task({method: known[method] for method in cells}, tasks, measure),
    ]
    return [one for one in sections if one.parts]


def _finite(scores: ByTask) -> ByTask:
    kept = {task: {seed: x for seed, x in own.items() if math.isfinite(x)} for task, own in scores.items()}
    return {task: own for task, own in kept.items() if own}


def _estimate(found: Interval) -> Estimate:
    return Estimate(float(found.value), float(found.low), float(found.high))


def _dots(title: str, found: Mapping[str, Interval], x_title: str) -> Chart:
    dots = [Point(x, row, low, high, method, 3.6) for row, (method, (x, low, high)) in enumerate(found.items())]
    return Chart(title, [Series(title, dots)], "method", x_title, kind="dots", rows=list(found))


def _improvement(scores: Scores, reference: str) -> Section:
    chances = {one: probability_of_improvement(scores[reference], scores[one]) for one in scores if one != reference}
    name, even = f"probability that {reference} is better", (Point(0.5, -1), Point(0.5, len(chances)))
    chart = replace(_dots(f"{reference} against each", chances, name), x=(0, 1), rules=[even])
    about = f"The chance that a run of {reference} beats one of the other method on a random task. A tie counts half."
    rows: list[dict[str, Cell]] = [{"against": one, name: _estimate(found)} for one, found in chances.items()]
    return section("Probability of improvement", f"{about} {_INTERVALS}", rows, [chart])


def _profile(scores: Scores, measure: str, reference: str) -> Section:
    """`scores` has the best method first. The reference is drawn in ink, and as many others as there are colours."""
    shown = [reference] * (reference in scores) + [one for one in scores if one != reference][: len(PALETTE)]
    values = [x for one in shown for own in scores[one].values() for x in own.values()]
    margin = 0.02 * np.ptp(values) or 0.5  # so that every curve falls from 1 to 0
    x = np.linspace(min(values) - margin, max(values) + margin, _THRESHOLDS)
    series = [Series(one, points(x, *performance_profile(scores[one], x)), INK * (one == reference)) for one in shown]
    about = f"The share of runs that score above each threshold. {_INTERVALS}"
    about += f" Of the methods beside {reference}, these are the best {len(PALETTE)}." * (len(shown) < len(scores))
    chart = Chart("Runs above a threshold", series, "share of runs", measure, x=(x[0], x[-1]), y=(0, 1))
    return section("Performance profile", about, charts=[chart])


def _each_task(scores: Scores, tasks: Sequence[str], measure: str) -> Section:
    rows: list[list[Cell]] = [[one, *(estimate(own.get(task, {})) for task in tasks)] for one, own in scores.items()]
    about = f"The {measure}: the mean over seeds, with its 95% t interval. A dash marks a task with no result."
    return Section("On each task", about, [Table(["method", *tasks], rows)])
