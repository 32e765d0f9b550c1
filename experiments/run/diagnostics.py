"""What an evaluation says beyond its means: calibration, embeddings and sample episodes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from magellax.engine.episodes import Played
from magellax.engine.evaluation import Suite
from magellax.envs import Environment
from magellax.experiments.run.transcripts import Replay, transcripts

BINS = 10
EMBEDDED = 64  # goals of each category
_SHOWN_CATEGORIES = 16


class Calibration(NamedTuple):
    brier: float  # the mean squared gap between a prediction and its outcome
    error: float  # the gap between a bin's mean prediction and its success rate, averaged over episodes
    bins: list[tuple[float, float, int]]  # mean prediction, success rate and episodes, for each bin that has any


def calibration(predicted: np.ndarray, success: np.ndarray) -> Calibration:
    predicted = predicted.astype(float)
    place = np.minimum((predicted * BINS).astype(int), BINS - 1)
    counts, totals, successes = (np.bincount(place, weights).tolist() for weights in (None, predicted, success))
    bins = [
        (total / count, hits / count, count)
        for count, total, hits in zip(counts, totals, successes, strict=True)
        if count
    ]
    error = sum(count * abs(mean - rate) for mean, rate, count in bins) / len(predicted)
    return Calibration(float(np.mean((predicted - success) ** 2)), error, bins)


def embedded_episodes(groups: Mapping[str, np.ndarray]) -> np.ndarray:
    """The episodes whose goals are followed through the estimator's embeddings."""
    return np.concatenate([rows[:EMBEDDED] for rows in _training_groups(groups)])


def projection(vectors: np.ndarray, categories: np.ndarray) -> dict[str, Any]:
    """Goal embeddings on their first two principal components, and the share of variance that those hold."""
    centred = vectors.astype(float) - vectors.mean(axis=0)
    # The smaller Gram matrix gives what an SVD would, without the BLAS threads that crawl when the cores are busy.
    narrow = centred.shape[1] <= len(centred)
    variances, axes = np.linalg.eigh(np.einsum("ni,nj->ij" if narrow else "in,jn->ij", centred, centred))
    variances, axes = variances[::-1].clip(0), axes[:, ::-1][:, :2]
    points = np.zeros((len(vectors), 2))
    points[:, : axes.shape[1]] = centred @ axes if narrow else axes * np.sqrt(variances[:2])
    points /= np.abs(points).max() or 1
    return {
        "points": {str(name): points[categories == name].round(4).tolist() for name in dict.fromkeys(categories)},
        "variance": float(variances[:2].sum() / (variances.sum() or 1)),
    }


def shown_episodes(env: Environment) -> int:
    """How many episodes are replayed. It is always as many, so that one compiled replay serves every evaluation."""
    return 2 * min(len(env.categories), _SHOWN_CATEGORIES)


def sample_episodes(
    env: Environment, suite: Suite, groups: Mapping[str, np.ndarray], played: Played, replay: Replay
) -> list[dict[str, Any]]:
    """The first success and the first failure in each category of the train split, where there is one."""
    success = np.asarray(played.success)
    found = [rows[first(success[rows])] for rows in _training_groups(groups) for first in (np.argmax, np.argmin)]
    chosen = np.resize(found, shown_episodes(env))
    texts = transcripts(env, suite.rows, np.asarray(played.actions), chosen, replay=replay)
    written = dict(zip(chosen, texts, strict=True))
    return [{"category": str(suite.category[episode]), **text} for episode, text in written.items()]


def _training_groups(groups: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    return [episodes for name, episodes in groups.items() if name.startswith("train/")]
