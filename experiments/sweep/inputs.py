"""Keeping all runs of a sweep on one version of a goal file, since a run's name does not hash the file's content."""

from collections.abc import Sequence
from pathlib import Path

from magellax.experiments.config import RunConfig
from magellax.experiments.run.goal_copy import COPY, check_copy
from magellax.experiments.scenarios import FROM_FILE, PROBLEMS
from magellax.experiments.sweep.status import SweepRun


def goal_folders(runs: Sequence[SweepRun]) -> dict[str, Path]:
    """For each variant with a file of goals, a run folder that holds a copy of its goals, if there is one.

    A goal file that differs from that copy raises ValueError.
    """
    sources: dict[str, str] = {}
    folders: dict[str, Path] = {}
    for run in runs:
        variant = run.variant
        if variant.value("env") not in FROM_FILE:
            continue
        if variant.name not in sources:
            reading = [value for name, value in variant.settings.items() if name.startswith("text.")]
            posed_to = variant.value("model") if variant.value("env") == PROBLEMS else None  # the copy has its prompts
            sources[variant.name] = repr([variant.value("goals"), posed_to, *reading])
        if sources[variant.name] not in folders and (run.folder / COPY).exists():
            check_copy(RunConfig.from_settings(variant.settings), run.folder)
            folders[sources[variant.name]] = run.folder.absolute()
    return {name: folders[source] for name, source in sources.items() if source in folders}
