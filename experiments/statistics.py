"""Statistics over seeds, for sweeps and studies. The first axis of every array is the seeds. Intervals are at 95%."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy  # scipy.stats is slow to import, and this loads it on first use
from numpy.typing import ArrayLike

from magellax.experiments.storage.budget import EPISODES
from magellax.experiments.storage.metrics import IMPOSSIBLE, REWARD, Line, names_under

BySeed = Mapping[int, float]
Statistic = Callable[..., Any]  # takes the values and `axis`
Measure = str | Callable[[Line], float]  # a metric's name, or a function of a metrics line

RATE_GAPS, _UNBOUNDED = (-1.0, 1.0), (-math.inf, math.inf)  # limits of an interval
_TAIL = 0.025
_RESAMPLES = 2000
_MAX_TRIALS = 1e12  # for seeds that agree exactly


class Interval(NamedTuple):
    """An estimate and its bounds: floats, or arrays for a curve. With one seed, the bounds are NaN."""

    value: Any
    low: Any
    high: Any


class Estimate(NamedTuple):
    """A mean over seeds with its interval. Whatever there are too few seeds for is NaN."""

    mean: float = math.nan
    low: float = math.nan
    high: float = math.nan
    seeds: int = 0
    style: str = ".3f"  # the format in which a report shows it


class Median(NamedTuple):
    """The median of episodes to mastery with its interval, and how many runs got there."""

    median: float  # inf unless more than half got there
    low: float
    high: float
    mastered: int
    of: int


def iqm(values: ArrayLike, axis: int = 0) -> Any:
    """The interquartile mean (Agarwal et al., arXiv 2108.13264). With under four values it is their mean."""
    return scipy.stats.trim_mean(np.asarray(values, float), 0.25, axis=axis)


def t_interval(values: ArrayLike, statistic: Statistic = np.mean, limits: tuple[float, float] = _UNBOUNDED) -> Interval:
    """A statistic with Student's t interval, clipped to `limits`. It suits differences, and all else but rates."""
    values = np.asarray(values, float)
    value = statistic(values, axis=0)
    if len(values) < 2:
        return Interval(value, value * math.nan, value * math.nan)
    margin = scipy.special.stdtrit(len(values) - 1, 1 - _TAIL) * _standard_error(values, statistic)
    return Interval(value, np.clip(value - margin, *limits), np.clip(value + margin, *limits))


def interval(values: ArrayLike, statistic: Statistic = iqm) -> Interval:
    """A statistic of rates, with an interval inside [0, 1]. Values outside [0, 1] get `t_interval` instead.

    This is Korn and Graubard's (1998) interval: Clopper and Pearson's, for the number of Bernoulli trials that would
    be as precise as the t interval. Far from 0 and 1 the two nearly agree. Seeds that all score exactly 0, or all 1,
    show no spread, so each counts as one trial. Coverage falls short if a rare kind of seed is missing from the sample.
    """
    values = np.asarray(values, float)
    value, _, high = student = t_interval(values, statistic)
    if len(values) < 2 or any(np.any((x < 0) | (x > 1)) for x in (values, value)):
        return student
    # An IQM can be 0 or 1 although the seeds differ, so a trial's variance is taken halfway to their mean.
    center, error = (value + values.mean(axis=0)) / 2, (high - value) / scipy.special.ndtri(1 - _TAIL)
    variance = center * (1 - center)
    trials = np.where(variance == 0, len(values), np.minimum(variance / (error**2 + 1e-300), _MAX_TRIALS))
    successes, failures = value * trials, (1 - value) * trials
    low = np.where(value == 0, 0, scipy.special.betaincinv(successes, failures + 1, _TAIL))
    high = np.where(value == 1, 1, scipy.special.betaincinv(successes + 1, failures, 1 - _TAIL))
    return Interval(value, low[()], high[()])


def band(curves: ArrayLike, statistic: Statistic = iqm) -> Interval:
    """`interval` for plotting float[seeds, points]. It has no width where all seeds agree, or it would spike there."""
    value, low, high = interval(curves, statistic)
    agreed = np.ptp(np.asarray(curves, float), axis=0) == 0
    return Interval(value, np.where(agreed, value, low), np.where(agreed, value, high))


def _standard_error(values: np.ndarray, statistic: Statistic) -> Any:
    """Exact for a mean. Any other statistic is bootstrapped with a fixed seed, and gets Bessel's correction too."""
    count = len(values)
    if statistic is np.mean or (statistic is iqm and count < 4):
        return values.std(axis=0, ddof=1) / math.sqrt(count)
    resampled = scipy.stats.bootstrap(
        (np.sort(values, axis=0),),  # so that the seeds' order does not matter
        statistic,
        n_resamples=_RESAMPLES,
        batch=max(1, 2**22 // values.size),
        vectorized=True,
        method="percentile",
        rng=np.random.default_rng(0),
    )
    return resampled.standard_error * math.sqrt(count / (count - 1))


def estimate(by_seed: BySeed, style: str = ".3f", limits: tuple[float, float] = _UNBOUNDED) -> Estimate:
    """The mean of the seeds that have a finite value, with Student's t interval."""
    return _summary(by_seed, partial(t_interval, limits=limits), style)


def rate(by_seed: BySeed, style: str = ".3f", statistic: Statistic = np.mean) -> Estimate:
    """`estimate` for a quantity in [0, 1], such as success, an error or an AUC."""
    return _summary(by_seed, partial(interval, statistic=statistic), style)


def gap(ours: BySeed, theirs: BySeed, style: str = "+.3f") -> Estimate:
    """Ours minus theirs, paired by seed. If all values lie in [0, 1], the interval stays in [-1, 1]."""
    are_rates = all(0 <= value <= 1 for value in (*ours.values(), *theirs.values()))
    return estimate(differences(ours, theirs), style, RATE_GAPS if are_rates else _UNBOUNDED)


def _summary(by_seed: BySeed, method: Callable[[list[float]], Interval], style: str) -> Estimate:
    values = list(filter(math.isfinite, by_seed.values()))
    if not values:
        return Estimate()
    mean, low, high = map(float, method(values))
    return Estimate(mean, low, high, len(values), style)


def differences(ours: BySeed, theirs: BySeed) -> dict[int, float]:
    """Ours minus theirs, for each seed that both have."""
    return {seed: ours[seed] - theirs[seed] for seed in sorted(ours.keys() & theirs.keys())}


def sign_flip_p(gaps: Sequence[float]) -> float:
    """The p of the two-sided sign-flip test. With 5 pairs it cannot be under 0.0625."""
    if len(gaps) < 2:
        return 1.0 if gaps else math.nan
    rng = np.random.default_rng(0)
    return scipy.stats.permutation_test((gaps,), np.mean, permutation_type="samples", vectorized=True, rng=rng).pvalue


def median_episodes(episodes: Sequence[int | None]) -> Median:
    """The median of episodes to mastery, with the sign test's interval. A run without mastery (None) counts as inf.

    The bounds are order statistics, so they hold under censoring. They are NaN with under six seeds, whose whole range
    covers the median less than 95% of the time.
    """
    ordered = sorted(math.inf if count is None else count for count in episodes)
    rank = int(scipy.stats.binom.ppf(_TAIL, len(ordered), 0.5))
    low, high = (ordered[rank - 1], ordered[-rank]) if rank else (math.nan, math.nan)
    return Median(float(np.median(ordered)), low, high, sum(map(math.isfinite, ordered)), len(ordered))


def curve(lines: Sequence[Line], measure: Measure, counts: ArrayLike, clock: str = EPISODES) -> np.ndarray:
    """A metric at the first evaluation from each of `counts` on, and NaN where there is none.

    This aligns runs, which pass a multiple of `evaluation.every` at slightly different counts.
    """
    values = [measure(line) if callable(measure) else line.get(measure, math.nan) for line in lines]
    return np.array([*values, math.nan])[np.searchsorted([line[clock] for line in lines], counts)]


def reachable(lines: Sequence[Line], split: str = "train") -> list[str]:
    """The categories that these lines evaluate on a split, apart from the impossible one."""
    names = {name: None for line in lines for name in line}
    return [name for name in names_under(names, f"success/{split}/") if name != IMPOSSIBLE]


def mean_success(line: Line, split: str = "train") -> float:
    """The unweighted mean of the reachable categories' success."""
    values = [line[f"success/{split}/{name}"] for name in reachable([line], split)]
    return sum(values) / len(values) if values else math.nan


def objective(line: Line) -> float:
    """What a run maximises, on the train split: its reward if it logs one, which may be graded, or else success."""
    return line[REWARD] if REWARD in line else mean_success(line)
