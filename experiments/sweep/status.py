"""The state of each run of a sweep or a study. This module imports no JAX, and writes nothing."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, get_args

from magellax.experiments.storage.budget import EPISODES
from magellax.experiments.storage.folder import AUDIT, METRICS, RunFolder
from magellax.experiments.storage.metrics import Line, read_lines
from magellax.experiments.sweep.folder import (
    MANIFEST,
    SLURM,
    STUDY_RESULTS,
    STUDY_SWEEP,
    Plan,
    SweepFolder,
    Variant,
    is_done,
)

State = Literal["done", "running", "failed", "pending"]
JOB_NAME = "magellax"
_ORDINARY_WAITS = ("None", "Priority", "Resources", "BeginTime", "JobArrayTaskLimit")


@dataclass(frozen=True)
class SweepRun:
    """One run of a sweep, with its state when it was read."""

    name: str
    variant: Variant
    seed: int
    folder: Path
    state: State
    cause: str = ""  # why it failed, or why Slurm holds it back
    job: str | None = None  # the Slurm job that has it now
    diverged: bool = False  # it failed by its settings, so trying again would not help
    is_damaged: bool = False  # it finished and a log was damaged since, which training cannot mend

    @property
    def label(self) -> str:
        return self.variant.label

    @property
    def is_settled(self) -> bool:
        """Whether a search can rank it as it is."""
        return self.state == "done" or self.diverged

    @property
    def settings(self) -> dict[str, Any]:
        return self.variant.settings | {"seed": self.seed}

    @property
    def episodes(self) -> int:
        return self.latest(EPISODES)

    def latest(self, clock: str | None = None) -> int:
        """The count at its latest evaluation, by default on its own clock."""
        try:
            return int(json.loads(last_line(self.folder / METRICS))[clock or self.variant.budget.clock])
        except (ValueError, KeyError, TypeError):
            return 0

    def metrics(self) -> list[Line]:
        """Its metrics lines up to this sweep's length. Another sweep may have trained it for longer."""
        lines, (clock, wanted) = [], self.variant.budget
        for line in read_lines(RunFolder(self.folder)):
            lines.append(line)
            if line[clock] >= wanted:
                break
        return lines


def sweep_runs(folder: str | os.PathLike[str]) -> list[SweepRun]:
    """Every run of the sweep in `folder`, with its state. For a study, the runs of its latest stage."""
    sweep = SweepFolder(Path(folder))
    if sweep.has(STUDY_RESULTS) and not sweep.has(MANIFEST):
        if not sweep.has(f"{STUDY_SWEEP}/{MANIFEST}"):
            raise ValueError(f"the study in {folder} has trained no run there; `magellax report {folder}` shows it")
        sweep = SweepFolder(sweep.path / STUDY_SWEEP)
    return read_states(sweep, *sweep.read_plan())


def read_states(sweep: SweepFolder, plan: Plan, store: Path) -> list[SweepRun]:
    jobs = sweep.jobs()
    queued = slurm_queue() if jobs else {}  # first, so that a job which ends meanwhile is not taken for a dead one
    failures = sweep.failures()
    started = {entry.name for entry in store.iterdir()} if store.is_dir() else set()

    def read(name: str, variant: Variant, seed: int) -> SweepRun:
        run, job = SweepRun(name, variant, seed, store / name, "pending"), jobs.get(name)
        if name in started and is_done(run.folder, variant.value):
            return finished(run)
        alive = job is not None and (queued is None or job in queued)
        if name in started and RunFolder(run.folder).is_claimed():
            return replace(run, state="running", job=job if alive else None)
        if name in failures:
            return replace(run, state="failed", cause=failures[name].cause, diverged=failures[name].diverged)
        if alive:  # locks do not reach across the hosts of every cluster
            state, _, reason = (queued or {}).get(str(job), "").partition(" ")
            if state == "RUNNING" and name in started:
                return replace(run, state="running", job=job)
            return replace(run, job=job, cause=reason if state == "PENDING" and reason not in _ORDINARY_WAITS else "")
        if job is not None:
            words = last_line(sweep.path / SLURM / f"{job}_0_log.out", ("slurmstepd", "srun")) or "it never started"
            return replace(run, state="failed", cause=f"its Slurm job {job} ended first: {words}")
        return run

    return [read(*run) for run in plan.runs()]


def finished(run: SweepRun) -> SweepRun:
    """Mark a run that reached its length as done, or as failed if one of its logs is damaged."""
    cause = damage(run.folder)
    return replace(run, state="failed" if cause else "done", cause=cause, is_damaged=bool(cause))


def damage(folder: Path) -> str:
    """Say which of a run's logs is damaged, or nothing."""
    for name in (METRICS, AUDIT):
        try:
            list(read_lines(RunFolder(folder), name))
        except ValueError:
            return f"its {name} is damaged; restore it, or delete {folder} to train it again"
    return ""


def slurm_queue() -> dict[str, str] | None:
    """The state and reason of each of our jobs that has not ended, or None if Slurm cannot be asked just now."""
    if shutil.which("squeue") is None:  # the folder has left its cluster
        return {}
    listing = ask_slurm("squeue", "--noheader", "--array", "--all", f"--name={JOB_NAME}", "--format=%i %T %r")
    if listing is None:
        print("warning: squeue gave no answer, so the recorded jobs are taken to be alive", file=sys.stderr)
    return None if listing is None else dict(line.split(" ", 1) for line in listing.splitlines())


def ask_slurm(*command: str) -> str | None:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return None


def count_states(runs: Sequence[SweepRun]) -> str:
    counts = Counter(run.state for run in runs)
    return ", ".join(f"{counts[state]:,} {state}" for state in get_args(State))


def last_line(path: Path, preferred: tuple[str, ...] = ()) -> str:
    """A file's last complete non-empty line, or the last that starts with a `preferred` word if there is one."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - 2**17))
            whole = file.read().rpartition(b"\n")[0]
    except OSError:
        return ""
    lines = whole.rstrip().decode(errors="replace").split("\n")
    return next((line for line in reversed(lines) if line.startswith(preferred)), lines[-1])
