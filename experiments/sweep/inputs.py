"""Keeping all runs of a sweep on one version of a goal file and of a reward function, which no run's name hashes."""

import functools
from collections.abc import Sequence
from pathlib import Path

from magellax.experiments.config.stored import stored_config
from magellax.experiments.run.goal_copy import COPY, check_copy
from magellax.experiments.run.reward_code import OwnReward
from magellax.experiments.scenarios import FROM_FILE, PROBLEMS
from magellax.experiments.sweep.status import SweepRun


def goal_folders(runs: Sequence[SweepRun]) -> dict[str, Path]:
    """For each variant with a file of goals, a run folder that holds a copy of its goals, if there is one.

    A goal file that differs from that copy, or a reward function that differs from any run's, raises ValueError.
    """
    sources: dict[str, str] = {}
    folders: dict[str, Path] = {}
    reward = functools.cache(OwnReward)
    for run in runs:
        variant = run.variant
        if variant.value("env") not in FROM_FILE:
            continue
        if own := variant.settings.get("reward"):
            reward(own).check(run.folder)
        if variant.name not in sources:
            reading = [value for name, value in variant.settings.items() if name.startswith("text.")]
            posed_to = variant.value("model") if variant.value("env") == PROBLEMS else None  # the copy has its prompts
            # A reward function gets the answers as they are written, and matching gets options as letters.
            sources[variant.name] = repr([variant.value("goals"), posed_to, bool(own), *reading])
        if sources[variant.name] not in folders and (run.folder / COPY).exists():
            check_copy(stored_config(variant.settings), run.folder)
            folders[sources[variant.name]] = run.folder.absolute()
    return {name: folders[source] for name, source in sources.items() if source in folders}
