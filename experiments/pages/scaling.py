"""Success against FLOPs for models of several sizes: the compute-optimal frontier, and a fit of FLOPs to size."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from magellax.experiments.pages.parts import INK, Cell, Chart, Point, Section, Series, Tally, points, section
from magellax.experiments.statistics import Estimate, band, estimate, rate

LEVELS = [tenths / 10 for tenths in range(1, 10)]
_GRID = 60  # points of the frontier


class Curve(NamedTuple):
    """One run's evaluations, from the one before training on."""

    flops: Sequence[float]
    success: Sequence[float]

    def reaching(self, level: float) -> float:
        """The FLOPs at which it first reaches a level, between two evaluations. It is inf if it never does."""
        first = next((number for number, value in enumerate(self.success) if value >= level), None)
        if not first:
            return math.inf if first is None else self.flops[0]
        return float(np.interp(level, self.success[first - 1 : first + 1], self.flops[first - 1 : first + 1]))


class Size(NamedTuple):
    label: str
    parameters: int
    curves: Mapping[int, Curve]  # by seed


def scaling_sections(title: str, sizes: Sequence[Size], levels: Sequence[float] = ()) -> list[Section]:
    """A level that some run has before training is left out, as it costs nothing."""
    sizes = sorted(sizes, key=lambda size: size.parameters)
    curves = [curve for size in sizes for curve in size.curves.values()]
    start, best = max(curve.success[0] for curve in curves), max(max(curve.success) for curve in curves)
    levels = [level for level in sorted(levels or [x for x in LEVELS if x <= best]) if level > start]
    about = (
        "Success is the mean of the training goals' categories. The frontier is the best mean that any size has "
        "reached within so many FLOPs. Parameters are all the policy's, with its embeddings."
    )
    about += " FLOPs to a level are geometric means over seeds, with 95% intervals, or else how many seeds reached it."
    fit = (
        "The exponent b of FLOPs = a x parameters^b is fitted for each seed, over the sizes at which every seed "
        "reached the level. Under 0, a larger model is cheaper."
    )
    return [
        section(title, about, (_size_row(size, levels) for size in sizes), [_frontier(sizes)]),
        section(f"{title}: fit", fit, (_fit(sizes, level) for level in levels), [_cost_chart(sizes, levels)]),
    ]


def _logs(size: Size, level: float) -> dict[int, float]:
    """Each seed's log FLOPs to a level. With one that never got there, the mean of the rest would flatter the size."""
    found = {seed: math.log(max(curve.reaching(level), 1)) for seed, curve in size.curves.items()}
    return found if math.inf not in found.values() else {}


def _cost(size: Size, level: float) -> Estimate:
    mean, low, high, seeds, _ = estimate(_logs(size, level))
    return Estimate(math.exp(mean), math.exp(low), math.exp(high), seeds, ".2g")


def _size_row(size: Size, levels: Sequence[float]) -> dict[str, Cell]:
    def cell(level: float) -> Cell:
        reached = sum(curve.reaching(level) < math.inf for curve in size.curves.values())
        return _cost(size, level) if reached == len(size.curves) else Tally(reached, len(size.curves))

    final = rate({seed: curve.success[-1] for seed, curve in size.curves.items()})
    cells: dict[str, Cell] = {"model": size.label, "parameters": size.parameters, "final success": final}
    return cells | {f"FLOPs to {level:g}": cell(level) for level in levels}


def _fit(sizes: Sequence[Size], level: float) -> dict[str, Cell]:
    logs = [(size, own) for size in sizes if (own := _logs(size, level))]
    row: dict[str, Cell] = {"success": f"{level:g}", "sizes that reach it": Tally(len(logs), len(sizes))}
    if logs:
        cheapest = min((size for size, _ in logs), key=lambda size: _cost(size, level).mean)
        row |= {"cheapest": cheapest.label, "its FLOPs": _cost(cheapest, level)}
    if len({size.parameters for size, _ in logs}) > 1:
        x, seeds = np.log([size.parameters for size, _ in logs]), set.intersection(*(set(own) for _, own in logs))
        row["exponent"] = estimate(
            {seed: np.polyfit(x, [own[seed] for _, own in logs], 1)[0] for seed in seeds}, "+.2f"
        )
    return row


def _frontier(sizes: Sequence[Size]) -> Chart:
    def mean_curve(size: Size) -> Series:
        curves = list(size.curves.values())
        ends = max(next(x for x in one.flops if x > 0) for one in curves), min(one.flops[-1] for one in curves)
        x = np.geomspace(min(ends), max(ends), _GRID)
        return Series(size.label, points(x, *band([np.interp(x, *curve) for curve in curves], np.mean)))

    series = list(map(mean_curve, sizes))
    x, y = np.array(sorted(point[:2] for one in series for point in one.points)).T
    frontier = Series("frontier", points(x, np.maximum.accumulate(y)), INK, dashed=True)
    return Chart("The compute-optimal frontier", [*series, frontier], "success", "FLOPs", y=(0, 1), log_x=True)


def _cost_chart(sizes: Sequence[Size], levels: Sequence[float]) -> Chart:
    """Each level's sizes as dots, and its fit as a dashed line."""
    series, fits = [], []
    for level in levels:
        dots = [Point(size.parameters, *_cost(size, level)[:3]) for size in sizes if _logs(size, level)]
        series.append(Series(f"success {level:g}", dots))
        if len({dot.x for dot in dots}) > 1:
            x, y = np.log([dot[:2] for dot in dots]).T
            first, last = points(np.exp(ends := x[[0, -1]]), np.exp(np.polyval(np.polyfit(x, y, 1), ends)))
            fits.append((first, last))
    title = "FLOPs to reach a success"
    return Chart(title, series, "FLOPs", "parameters", kind="dots", log_x=True, log_y=True, rules=fits)
