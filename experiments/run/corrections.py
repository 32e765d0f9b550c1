"""Runs that began before evaluation followed the seed and answers were matched whole. They take both corrections."""

from collections.abc import Mapping, Sequence
from typing import Any

from magellax.experiments.config import RunConfig
from magellax.experiments.config.releases import release_of
from magellax.experiments.run.loop import Progress
from magellax.experiments.scenarios import PROBLEMS
from magellax.experiments.statistics import objective
from magellax.experiments.storage.folder import CORRECTED_IN
from magellax.experiments.storage.metrics import Line


def correction(record: Mapping[str, Any], config: RunConfig, episodes: int) -> dict[str, Any] | None:
    """The entry "corrected" of config.json, for a run that goes on from `episodes`. None if it needs none."""
    if release_of(record).number >= CORRECTED_IN:
        return None
    parts = ["evaluation", *["reward"] * (config.env == PROBLEMS and config.reward is None)]
    return {"parts": parts, "episodes": min(episodes, record.get("corrected", {}).get("episodes", episodes))}


def correction_words(corrected: Mapping[str, Any]) -> str:
    return f"an earlier release began this run; it takes the corrected {' and '.join(corrected['parts'])}"


def with_best_score(progress: Progress, notes: Mapping[str, Any], lines: Sequence[Line]) -> Progress:
    """Score the best checkpoint of such a run, whose notes have only its success, or -1 after a goal change."""
    scores = [objective(line) for line in lines if line["episodes"] == progress.best_at]
    return progress._replace(best_score=scores[0]) if scores and notes.get("best_success", -1) >= 0 else progress
