"""The runs that a launch must train, as tasks for its workers."""

import functools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from magellax.experiments.config.stored import stored_config
from magellax.experiments.goals.goal_set import COPY
from magellax.experiments.presets import EXECUTION
from magellax.experiments.run.goal_files import run_goals
from magellax.experiments.run.reward_code import OwnReward
from magellax.experiments.scenarios import FROM_FILE, PROBLEMS
from magellax.experiments.storage.folder import RunFolder
from magellax.experiments.sweep.folder import Task
from magellax.experiments.sweep.planning import program_key
from magellax.experiments.sweep.status import SweepRun


def missing_tasks(runs: Sequence[SweepRun]) -> list[Task]:
    """A task for each run that has not finished, and is not running or queued."""
    missing = [run for run in runs if run.state not in ("done", "running") and run.job is None and not run.is_damaged]
    others = Counter(run.variant.group for run in runs) - Counter(run.variant.group for run in missing)
    goals = {name: str(folder) for name, folder in goal_folders(runs).items()}

    def task(run: SweepRun) -> Task:
        kept = _kept_settings(run)
        group = program_key(run.variant.group, kept) if kept else run.variant.group  # they may shape its programs
        folder = str(run.folder.absolute())
        return Task(run.name, folder, group, run.settings | kept, others[group], goals.get(run.variant.name))

    return list(map(task, missing))


def goal_folders(runs: Sequence[SweepRun]) -> dict[str, Path]:
    """For each variant with a file of goals, a run folder that holds a copy of its goals, if there is one.

    No run's name hashes these, so a goal file or a reward function that has changed raises ValueError.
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
            run_goals(stored_config(variant.settings), run.folder)
            folders[sources[variant.name]] = run.folder.absolute()
    return {name: folders[source] for name, source in sources.items() if source in folders}


def _kept_settings(run: SweepRun) -> dict[str, Any]:
    """The resumable settings that the sweep's file omits, and for which the run has stored another value."""
    try:
        stored = RunFolder(run.folder).read_record()["settings"]
    except ValueError:  # it has not begun, or its worker will name the damage
        return {}
    planned = run.settings | {"devices": run.variant.value("devices") or 1}  # as a worker stores it
    if stored.get("platform") == "gpu":  # the Slurm launcher sets that, and auto finds a GPU where there is one
        del stored["platform"]
    omitted = (name for name in EXECUTION if name in stored and name not in run.variant.changes)
    return {name: stored[name] for name in omitted if stored[name] != planned[name]}
