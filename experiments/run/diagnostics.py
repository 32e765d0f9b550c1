"""What an evaluation says beyond its means: calibration, embeddings and sample episodes."""

from typing import Any, NamedTuple

import numpy as np

from magellax.engine.episodes import Played
from magellax.engine.evaluation import Estimates, Suite
from magellax.envs import Environment
from magellax.experiments.run.transcripts import transcripts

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
    members = [place == number for number in np.unique(place)]
    bins = [(float(predicted[rows].mean()), float(success[rows].mean()), int(rows.sum())) for rows in members]
    error = sum(count * abs(mean - rate) for mean, rate, count in bins) / len(predicted)
    return Calibration(float(np.mean((predicted - success) ** 2)), error, bins)


def calibrations(suite: Suite, played: Played, estimates: Estimates) -> dict[str, Calibration]:
    return {
        str(split): calibration(np.asarray(estimates.competence)[rows], np.asarray(played.success)[rows])
        for split in dict.fromkeys(suite.split)
        for rows in [suite.split == split]
    }


def embedded_episodes(suite: Suite) -> np.ndarray:
    """The episodes whose goals are followed through the estimator's embeddings."""
    return np.concatenate([rows[:EMBEDDED] for rows in _training_groups(suite)])


def projection(vectors: np.ndarray, categories: np.ndarray) -> dict[str, Any]:
    """Goal embeddings on their first two principal components, and the share of variance that those hold."""
    centred = vectors.astype(float) - vectors.mean(axis=0)
    left, scales, _ = np.linalg.svd(centred, full_matrices=False)
    points = np.zeros((len(vectors), 2))
    points[:, : len(scales)] = (left * scales)[:, :2]
    points /= np.abs(points).max() or 1
    return {
        "points": {str(name): points[categories == name].round(4).tolist() for name in dict.fromkeys(categories)},
        "variance": float(np.sum(scales[:2] ** 2) / (np.sum(scales**2) or 1)),
    }


def sample_episodes(env: Environment, suite: Suite, played: Played) -> list[dict[str, Any]]:
    """The first success and the first failure in each category of the train split, where there is one."""
    success = np.asarray(played.success)
    found = [rows[first(success[rows])] for rows in _training_groups(suite) for first in (np.argmax, np.argmin)]
    # Always as many, so that one compiled replay serves every evaluation.
    chosen = np.resize(found, 2 * min(len(env.categories), _SHOWN_CATEGORIES))
    written = dict(zip(chosen, transcripts(env, suite.rows, np.asarray(played.actions), chosen), strict=True))
    return [{"category": str(suite.category[episode]), **text} for episode, text in written.items()]


def _training_groups(suite: Suite) -> list[np.ndarray]:
    return [np.flatnonzero(members) for name, members in suite.groups() if name.startswith("train/")]
