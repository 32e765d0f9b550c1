"""`run_sweep`: do whatever a sweep still lacks, and report on it."""

import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

from magellax.experiments.run.display import plain_console
from magellax.experiments.run.wandb_log import require_wandb
from magellax.experiments.sweep import slurm
from magellax.experiments.sweep.description import SlurmSettings, Sweep
from magellax.experiments.sweep.display import describe_layout
from magellax.experiments.sweep.folder import MANIFEST, RUNS, Plan, SweepFolder, Task
from magellax.experiments.sweep.inputs import goal_homes
from magellax.experiments.sweep.layout import lay_out
from magellax.experiments.sweep.local import preflight_in_subprocess, train_tasks
from magellax.experiments.sweep.page import write_sweep_report
from magellax.experiments.sweep.planning import plan_sweep
from magellax.experiments.sweep.status import SweepRun, count_states, read_states

Launcher = Literal["local", "slurm"]
_POLL_SECONDS = 10


@dataclass(frozen=True)
class Launch:
    """Where and how runs are trained. None of it changes what they are."""

    launcher: Launcher = "local"
    workers: int | None = None
    batch: int | None = None
    wait: bool = True
    slurm: SlurmSettings = field(default_factory=SlurmSettings)

    def __post_init__(self) -> None:
        check_options(self.launcher, self.workers, self.batch)


def run_sweep(
    sweep: Sweep,
    out: str | os.PathLike[str],
    *,
    launcher: Launcher = "local",
    workers: int | None = None,
    batch: int | None = None,
    wait: bool = True,
    store: str | os.PathLike[str] | None = None,
    quiet: bool = False,
) -> list[SweepRun]:
    """Train the runs that are not done, write the report, and give every run with its state.

    A run that fails is recorded and raises nothing. Without `wait`, Slurm's jobs are left in its queue, and no report
    is written. Sweeps with one `store`, the folder of the runs' folders, share the runs whose settings coincide.
    """
    launch = Launch(launcher, workers, batch, wait, sweep.slurm)
    folder, note = SweepFolder(Path(out)), partial(plain_console(quiet=quiet).print, soft_wrap=True)
    runs = run_plan(plan_sweep(sweep, folder.release()), folder, store, launch, note)
    if not any(run.job for run in runs):
        note(f"{count_states(runs)}\nreport: {write_sweep_report(folder, None)}")
    return runs


def run_plan(
    plan: Plan, folder: SweepFolder, store: str | os.PathLike[str] | None, launch: Launch, note: Callable[[str], None]
) -> list[SweepRun]:
    """Train the runs that are not done, and give every run with its state."""
    launcher, workers, batch = launch.launcher, launch.workers, launch.batch
    if any(variant.value("wandb") is not None for variant in plan.variants):
        require_wandb()
    if launcher == "slurm":
        slurm.check_slurm(folder.path)

    with folder.claimed():
        runs_at = store_of(folder, store)
        runs = read_states(folder, plan, runs_at)
        note("\n".join([f"{folder.path}: {len(runs):,} runs; {count_states(runs)}", *plan.notes()]))
        tasks = missing_tasks(runs)
        # The preflight also refuses unknown environments, goals and models. A login node may have no accelerator.
        preflight = preflight_in_subprocess(tasks, "cpu" if launcher == "slurm" else None) if tasks else None
        layout = lay_out(preflight, tasks, workers, batch) if preflight and launcher == "local" else None

        folder.write_plan(plan, os.path.relpath(runs_at.resolve(), folder.path.resolve()))
        folder.forget_attempts({task.name for task in tasks} | {run.name for run in runs if run.state == "done"})
        if preflight and layout:
            note(describe_layout(preflight.machine, layout))
            train_tasks(folder, tasks, preflight.machine, layout, note)
        elif tasks:
            slurm.submit(folder, tasks, launch.slurm, {"workers": workers, "batch": batch}, note)

    runs = read_states(folder, plan, runs_at)
    return _wait(runs, partial(read_states, folder, plan, runs_at), note) if launch.wait else runs


def check_options(launcher: str, workers: int | None, batch: int | None) -> None:
    if launcher not in ("local", "slurm"):
        raise ValueError(f"unknown launcher {launcher!r}; choose local or slurm")
    for name, value in (("workers", workers), ("batch", batch)):
        if value is not None and value < 1:
            raise ValueError(f"{name} must be at least 1, but got {value}")


def store_of(folder: SweepFolder, store: str | os.PathLike[str] | None) -> Path:
    """A sweep keeps to the store of its earlier launches."""
    if store is not None:
        return Path(store)
    return folder.read_plan()[1] if folder.has(MANIFEST) else folder.path / RUNS


def missing_tasks(runs: Sequence[SweepRun]) -> list[Task]:
    """The runs that are not done, and are in the hands of neither a process nor a Slurm job."""
    missing = [run for run in runs if run.state not in ("done", "running") and run.job is None]
    others = Counter(run.variant.group for run in runs) - Counter(run.variant.group for run in missing)
    homes = {name: str(folder) for name, folder in goal_homes(runs).items()}
    return [
        Task(run.name, str(run.folder.absolute()), group, run.settings, others[group], homes.get(run.variant.name))
        for run in missing
        for group in [run.variant.group]
    ]


def _wait(runs: list[SweepRun], read: Callable[[], list[SweepRun]], note: Callable[[str], None]) -> list[SweepRun]:
    shown = ""
    while any(run.job for run in runs):
        held = ", ".join(sorted({run.cause for run in runs if run.job and run.cause}))
        if (now := count_states(runs) + f"; Slurm holds jobs back for {held}" * bool(held)) != shown:
            note(shown := now)
        time.sleep(_POLL_SECONDS)
        runs = read()
    return runs
