"""Statistics over tasks (Agarwal et al., arXiv 2108.13264), with 95% intervals from a stratified bootstrap.

Every task has the same weight, however many seeds it has. With equal numbers of seeds, the values are rliable's.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import scipy  # scipy.stats is slow to import, and this loads it on first use
from numpy.typing import ArrayLike

from magellax.experiments.statistics import BySeed, Interval

ByTask = Mapping[str, BySeed]
_Runs = Sequence[np.ndarray]  # float[..., seeds] for each task

_RESAMPLES = 5000


def interquartile_mean(scores: ByTask) -> Interval:
    """The mean of the middle half of all tasks' runs."""
    return _bootstrap(_trimmed_mean, _runs(scores))


def probability_of_improvement(ours: ByTask, theirs: ByTask) -> Interval:
    """The chance that a run of ours beats one of theirs on a random task. A tie counts half."""
    if unshared := ours.keys() ^ theirs.keys():
        raise ValueError(f"only one of the methods has the task {min(unshared)!r}; give both the same tasks")

    def chance(runs: _Runs) -> Any:
        return np.mean(list(map(_share_ahead, runs[: len(ours)], runs[len(ours) :])), axis=0)

    return _bootstrap(chance, [*_runs(ours), *_runs(theirs)])


def performance_profile(scores: ByTask, thresholds: ArrayLike) -> Interval:
    """The share of runs that score above each threshold, with a pointwise band."""

    def shares(runs: _Runs) -> Any:
        return np.mean([np.less.outer(thresholds, task).mean(axis=-1) for task in runs], axis=0)

    return _bootstrap(shares, _runs(scores))


def _runs(scores: ByTask) -> _Runs:
    """Each task's scores, sorted so that the order of tasks and seeds changes no resample."""
    runs = [np.sort(np.array([*scores[task].values()], float)) for task in sorted(scores)]
    if not runs or not all(task.size and np.isfinite(task).all() for task in runs):
        raise ValueError("a task has no scores, or one that is not finite; give each task one finite score or more")
    return runs


def _bootstrap(statistic: Callable[[_Runs], Any], runs: _Runs) -> Interval:
    """Resample each task's seeds apart. A task with one seed hides its spread, so the bounds are then NaN."""
    value = statistic(runs)
    if min(map(len, runs)) < 2:
        return Interval(value, value * np.nan, value * np.nan)
    resampled = scipy.stats.bootstrap(
        runs,
        lambda *tasks, axis: statistic(tasks),  # scipy puts the seeds on the last axis
        n_resamples=_RESAMPLES,
        batch=500,
        method="percentile",
        rng=np.random.default_rng(0),
    )
    return Interval(value, *resampled.confidence_interval)


def _trimmed_mean(runs: _Runs) -> Any:
    scores = np.concatenate(runs, axis=-1)
    weights = np.concatenate([np.full(task.shape[-1], 1 / task.shape[-1] / len(runs)) for task in runs])
    cut = len(weights) // 4 / len(weights)  # a quarter, rounded down to whole runs as in `statistics.iqm`
    kept = np.diff(weights[scores.argsort()].cumsum(axis=-1).clip(cut, 1 - cut), prepend=cut)
    return np.average(np.sort(scores), axis=-1, weights=kept)


def _share_ahead(ours: np.ndarray, theirs: np.ndarray) -> Any:
    """Mann and Whitney's U, as a share of all pairs of runs."""
    return (np.sign(ours[..., :, None] - theirs[..., None, :]).mean(axis=(-2, -1)) + 1) / 2
