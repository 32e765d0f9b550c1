"""Diagnostics of an evaluation beyond its means: calibration, embeddings and sample episodes."""

from typing import Any, NamedTuple

import numpy as np

from magellax.experiments.run.hooks import Evaluated, RunHook
from magellax.experiments.run.suites import training_groups
from magellax.experiments.run.transcripts import transcripts
from magellax.experiments.storage.metrics import Line

BINS = 10
_SHOWN_CATEGORIES = 20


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


class EpisodicHook(RunHook):
    """Adds calibration, and transcripts of the first success and first failure in each train category."""

    def metrics(self, evaluated: Evaluated) -> Line:
        line: Line = {}
        for split, scores in _calibrations(evaluated).items():
            line |= {f"brier/{split}": scores.brier, f"calibration_error/{split}": scores.error}
        return line

    def details(self, evaluated: Evaluated) -> dict[str, Any]:
        suite = evaluated.selection
        success = evaluated.played.success[suite.episodes]
        found = [rows[first(success[rows])] for rows in training_groups(suite) for first in (np.argmax, np.argmin)]
        # Their number is fixed, so that one compiled replay serves every evaluation.
        chosen = np.resize(found, 2 * min(len(self.engine.env.categories), _SHOWN_CATEGORIES))
        distinct = dict(zip(chosen, self.transcripts(evaluated, chosen), strict=True))
        return {
            "calibration": {split: scores._asdict() for split, scores in _calibrations(evaluated).items()},
            "transcripts": [{"category": str(suite.category[episode]), **text} for episode, text in distinct.items()],
        }

    def transcripts(self, evaluated: Evaluated, chosen: np.ndarray) -> list[dict[str, Any]]:
        """The `chosen` of the episodes that count, as text."""
        suite = evaluated.selection
        return transcripts(
            self.engine.env, suite.rows, evaluated.played.actions[suite.episodes], chosen, evaluated.seed
        )


def _calibrations(evaluated: Evaluated) -> dict[str, Calibration]:
    played, estimates, selection, _ = evaluated
    predicted, success = np.asarray(estimates.competence)[selection.episodes], played.success[selection.episodes]
    return {split: calibration(predicted[rows], success[rows]) for split, rows in selection.splits.items()}
