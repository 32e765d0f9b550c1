"""Launching the unfinished runs of a plan, locally or on Slurm. Sweeps and studies both go through `run_plan`."""

import os
import time
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from magellax.experiments.formatting import counted, printable
from magellax.experiments.parsing import local_path
from magellax.experiments.run.display import plain_console
from magellax.experiments.run.wandb_log import require_wandb
from magellax.experiments.sweep import slurm
from magellax.experiments.sweep.description import SlurmSettings, Sweep
from magellax.experiments.sweep.display import describe_layout
from magellax.experiments.sweep.folder import CONFIRMATION, MANIFEST, RUNS, Plan, SweepFolder
from magellax.experiments.sweep.halving import run_rounds
from magellax.experiments.sweep.layout import lay_out
from magellax.experiments.sweep.local import preflight_in_subprocess, train_tasks
from magellax.experiments.sweep.outcome import best_of, tie_words
from magellax.experiments.sweep.page import write_sweep_report
from magellax.experiments.sweep.planning import confirming, plan_sweep
from magellax.experiments.sweep.status import SweepRun, count_states, read_states
from magellax.experiments.sweep.stored import StoredSweep
from magellax.experiments.sweep.tables import UNLIKE
from magellax.experiments.sweep.tasks import missing_tasks
from magellax.experiments.sweep.variants import by_variant, rankings, within

Launcher = Literal["local", "slurm"]
_POLL_SECONDS = 10


@dataclass(frozen=True)
class Launch:
    """Where and how the runs of a sweep or a study are trained. None of it changes their settings or names."""

    launcher: Launcher = "local"
    workers: int | None = None
    batch: int | None = None
    wait: bool = True
    slurm: SlurmSettings = field(default_factory=SlurmSettings)
    quiet: bool = False

    def __post_init__(self) -> None:
        if self.launcher not in ("local", "slurm"):
            raise ValueError(f"unknown launcher {self.launcher!r}; choose local or slurm")
        for name, value in (("workers", self.workers), ("batch", self.batch)):
            if value is not None and value < 1:
                raise ValueError(f"{name} must be at least 1, but got {value}")

    def note(self, text: str) -> None:
        plain_console(quiet=self.quiet).print(text, soft_wrap=True)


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
    confirm: int = 0,
) -> list[SweepRun]:
    """Train the runs that are not done, write the report, and return every run with its state.

    A run that fails is recorded and raises nothing. Without `wait`, Slurm's jobs are left in its queue, and no report
    is written. Sweeps with one `store`, the folder of the runs' folders, share the runs whose settings coincide.
    `confirm` then trains the best variant and the base settings on so many fresh seeds, and returns those runs too.
    """
    launch, folder = Launch(launcher, workers, batch, wait, sweep.slurm, quiet), SweepFolder(Path(out))
    stored = StoredSweep(folder, runs_at := store_of(folder, store))
    plan = plan_sweep(sweep, stored)
    check_confirmation(sweep, plan, stored, confirm)

    def train_round(plan: Plan) -> list[SweepRun]:
        runs = read_states(folder, plan, runs_at)
        if plan.rounds_left and all(run.is_settled for run in runs):
            return runs  # to launch a round that is over would forget the Slurm jobs of a later one
        going = [variant for variant in plan.variants if not variant.stopped]
        launch.note(f"halving: {counted(len(going), 'variant')} to {going[0].budget}")
        return run_plan(plan, folder, runs_at, launch, leave={run.name for run in runs if run.diverged})

    if sweep.halving is None:
        runs = run_plan(plan, folder, runs_at, launch)
    else:
        runs = run_rounds(plan, sweep.halving, train_round, launch.note)
    if any(run.job for run in runs):
        return runs
    reached, _ = folder.read_plan()
    orders = rankings(by_variant(runs), plan.rank_by) if all(run.is_settled for run in runs) else {}
    for environment, order in orders.items():
        if len(best := best_of(order, reached)) > 1:
            launch.note(printable(f"{within('no best', environment)}: {tie_words(best, plan)}"))
        elif best:
            launch.note(printable(f"{within('best', environment)}: {best[0].one.variant.label}"))
            if confirm:  # which takes a sweep of one environment
                trial = SweepFolder(folder.path / CONFIRMATION)
                runs += run_plan(confirming(sweep, stored, best[0].one.variant, confirm), trial, runs_at, launch)
                write_sweep_report(trial)
    launch.note(f"{count_states(runs)}\nreport: {write_sweep_report(folder)}")
    return runs


def check_confirmation(sweep: Sweep, plan: Plan, stored: StoredSweep, count: int) -> None:
    if not 0 <= count <= min(1000, 2**32 - 1 - max(plan.seeds)):
        raise ValueError(f"confirm takes up to 1,000 seeds, which must stay under 2**32, but got {count}")
    if not count:
        return
    if len(plan.variants) < 2:
        raise ValueError("a sweep of one variant has no best to confirm; leave confirm out")
    try:
        base = confirming(sweep, stored, plan.variants[0], count).variants[0]
    except ValueError as error:
        raise ValueError(f"confirm also trains [base] alone, and there {error}") from error
    for name in (name for name in UNLIKE if any(one.value(name) != base.value(name) for one in plan.variants)):
        raise ValueError(f"confirm compares the best with [base], so all must have its {name}; set that there alone")


def count_unfinished(sweep: Sweep, runs: Sequence[SweepRun]) -> int:
    """Count the runs that a sweep still lacks. A search expects some to diverge, and only halving needs every log."""
    excused = sweep.is_search and any(run.state == "done" for run in runs)
    unfinished = [run for run in runs if run.state != "done" and not (excused and run.diverged)]
    return sum(sweep.halving is not None or not run.is_damaged for run in unfinished)


def run_plan(
    plan: Plan, folder: SweepFolder, store: Path, launch: Launch, leave: Container[str] = ()
) -> list[SweepRun]:
    """Train the runs that are not done, except those in `leave`, and return every run with its state."""
    launcher, workers, batch, note = launch.launcher, launch.workers, launch.batch, launch.note
    if any(variant.value("wandb") is not None for variant in plan.variants):
        require_wandb()
    if launcher == "slurm":
        slurm.check_slurm(folder.path)

    with folder.claimed():
        runs = read_states(folder, plan, store)
        note("\n".join([f"{folder.path}: {len(runs):,} runs; {count_states(runs)}", *plan.notes()]))
        tasks = [task for task in missing_tasks(runs) if task.name not in leave]
        # The preflight also refuses unknown environments, goals and models. A login node may have no accelerator.
        preflight = preflight_in_subprocess(tasks, "cpu" if launcher == "slurm" else None, workers) if tasks else None
        layout = lay_out(preflight, tasks, workers, batch) if preflight and launcher == "local" else None

        folder.write_plan(plan, os.path.relpath(store.resolve(), folder.path.resolve()))
        folder.forget_attempts({task.name for task in tasks} | {run.name for run in runs if run.state == "done"})
        if preflight and layout:
            note(describe_layout(preflight.machine, layout))
            train_tasks(folder, tasks, preflight.machine, layout, note)
        elif tasks:
            slurm.submit(folder, tasks, launch.slurm, {"workers": workers, "batch": batch}, note)

    shown = ""
    runs = read_states(folder, plan, store)
    while launch.wait and any(run.job for run in runs):
        held = ", ".join(sorted({run.cause for run in runs if run.job and run.cause}))
        if (now := count_states(runs) + f"; Slurm holds jobs back for {held}" * bool(held)) != shown:
            note(shown := now)
        time.sleep(_POLL_SECONDS)
        runs = read_states(folder, plan, store)
    return runs


def store_of(folder: SweepFolder, store: str | os.PathLike[str] | None) -> Path:
    """The folder of the run folders: `store` if it is given, or else that of the last launch."""
    if store is not None:
        return local_path(store)
    return folder.read_plan()[1] if folder.has(MANIFEST) else folder.path / RUNS
