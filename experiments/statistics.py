"""Summaries over seeds. The first axis of every array is the runs, and every interval is a 95% one."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from magellax.experiments.storage.metrics import IMPOSSIBLE, Line, names_under

RESAMPLES = 2000


class Interval(NamedTuple):
    """Floats, or arrays for a curve. One run has no spread to resample, so its bounds are NaN."""

    value: Any
    low: Any
    high: Any


class Comparison(NamedTuple):
    difference: Interval  # the mean, over seeds that both sides have
    wins: int
    pairs: int
    p: float  # two-sided, from flipping the differences' signs. With 5 pairs it cannot be under 0.0625.


def iqm(values: ArrayLike, axis: int = 0) -> Any:
    """The interquartile mean (Agarwal et al., arXiv 2108.13264). With under four values it is their mean."""
    return stats.trim_mean(np.asarray(values, float), 0.25, axis=axis)


def interval(values: ArrayLike, statistic: Callable[..., Any] = iqm) -> Interval:
    """`statistic(values, axis)` with its percentile bootstrap over runs. The same values give the same bounds."""
    values = np.asarray(values, float)
    value = statistic(values, axis=0)
    if len(values) < 2:
        return Interval(value, value * math.nan, value * math.nan)
    bounds = stats.bootstrap(
        (values,),
        statistic,
        n_resamples=RESAMPLES,
        batch=max(1, 2**22 // values.size),
        vectorized=True,
        method="percentile",
        rng=np.random.default_rng(0),
    ).confidence_interval
    return Interval(value, bounds.low, bounds.high)


def paired(ours: Mapping[int, float], theirs: Mapping[int, float]) -> Comparison | None:
    """Ours minus theirs, seed by seed, or None if they share no seed."""
    gaps = np.array([ours[seed] - theirs[seed] for seed in sorted(ours.keys() & theirs.keys())])
    if not len(gaps):
        return None
    p = 1.0
    if len(gaps) > 1:
        rng = np.random.default_rng(0)
        p = float(stats.permutation_test((gaps,), np.mean, permutation_type="samples", vectorized=True, rng=rng).pvalue)
    return Comparison(interval(gaps, np.mean), int((gaps > 0).sum()), len(gaps), p)


def median_episodes(episodes: Sequence[int | None]) -> float | None:
    """A run that never got there (None) counts as the slowest. The median is None unless more than half did."""
    median = float(np.median([math.inf if count is None else count for count in episodes]))
    return median if math.isfinite(median) else None


def curve(lines: Sequence[Line], measure: str | Callable[[Line], float], episodes: ArrayLike) -> np.ndarray:
    """A metric at the first evaluation from each count of `episodes` on, and NaN where there is none.

    Runs pass a multiple of `evaluation.every` at slightly different counts. This is what lines them up.
    """
    values = [measure(line) if callable(measure) else line.get(measure, math.nan) for line in lines]
    return np.array([*values, math.nan])[np.searchsorted([line["episodes"] for line in lines], episodes)]


def mean_success(line: Line, split: str = "train") -> float:
    """Over the categories that can be reached, each counting alike."""
    prefix = f"success/{split}/"
    values = [line[prefix + name] for name in names_under(line, prefix) if name != IMPOSSIBLE]
    return sum(values) / len(values) if values else math.nan
