"""`train`: start or resume runs, and drive them to their ends. A single run is a batch of one."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from pathlib import Path

import jax

from magellax.engine.batching import MODEL
from magellax.envs.tracing import explained_tracers
from magellax.experiments.config import RunConfig
from magellax.experiments.config.choices import is_builtin
from magellax.experiments.config.stored import continued
from magellax.experiments.formatting import counted
from magellax.experiments.run import hosts
from magellax.experiments.run.display import Display, plain_console
from magellax.experiments.run.profile import Profiler
from magellax.experiments.run.programs import Programs
from magellax.experiments.run.signals import deferred_signals
from magellax.experiments.run.slots import Single, Slots, Stack
from magellax.experiments.run.training_run import TrainingRun
from magellax.experiments.run.writer import Writer
from magellax.experiments.runtime import describe_devices, idle_accelerators, start_runtime, usable_cores
from magellax.experiments.storage.folder import SUMMARY, RunFolder
from magellax.experiments.storage.metrics import Line

Ending = tuple[Path, BaseException | None]

CHUNK_SECONDS = 1.0
MAX_WRITER_THREADS = 8  # each may hold one state in the host's memory


def train(config: RunConfig, out: str | os.PathLike[str], *, quiet: bool = False, profile: bool = False) -> Line:
    """Train in the folder `out`, from its newest checkpoint if it has one, and return the contents of summary.json.

    Bad settings or a wrong folder raise ValueError, a signal `Interrupted`, a diverged loss FloatingPointError and
    a failed write OSError. None of them harms the last checkpoint. After `join_hosts`, every host calls it alike.
    `profile` traces the first updates into the folder's profile/.
    """
    folder = Path(out)
    config = continued(config, folder)
    if hosts.several():  # asking for the host's index starts JAX, so the devices must be configured first
        start_runtime(config.devices, builtin=is_builtin(config.model), kind=config.platform)
    with hosts.together():
        programs, quiet = Programs(config, folder=folder), quiet or not hosts.is_first()
        ((_, error),) = train_batch(programs, [(config, folder)], quiet=quiet, profile=profile)
        if error is not None:
            raise error
    return RunFolder(folder).read_json(SUMMARY)


def train_batch(
    programs: Programs, batch: Sequence[tuple[RunConfig, Path]], *, quiet: bool = False, profile: bool = False
) -> Iterator[Ending]:
    """Train up to `programs.batch` runs. Yield each folder as its run ends, with the error that `train` would raise.

    An error of the whole batch, in planning, in compiling or on the device, is raised instead.
    """
    alone, console = programs.batch == 1, plain_console(quiet=quiet)
    if not alone and any(config.keep_best for config, _ in batch):
        raise ValueError("keep_best needs each evaluation at once, and a batch defers them; use a batch of 1")
    with explained_tracers(), ExitStack() as cleanup:
        # On leaving, in reverse: writes that have not begun are dropped, the rest finish, and the folders are unlocked.
        locks = cleanup.enter_context(ExitStack())
        count = max(1, min(usable_cores() - 1, MAX_WRITER_THREADS))
        threads = [None] if alone else [cleanup.enter_context(ThreadPoolExecutor(1)) for _ in range(count)]
        runs = [
            TrainingRun(config, out, programs, Display(config.budget, console), Writer(threads[slot % len(threads)]))
            for slot, (config, out) in enumerate(batch)
        ]
        for run in runs:
            locks.push(run.files.held)
            cleanup.callback(run.abandon)

        _prepare(programs, runs, console.print)
        if profile and runs[0].ended and runs[0].files.summary:
            runs[0].display.warn(f"a finished run has no update to profile; ask for more {runs[0].budget.flag}")

        if active := [run for run in runs if not run.ended]:
            own_signal = cleanup.enter_context(deferred_signals())
            slots = Single(programs, active[0].engine) if alone else Stack(programs, [run.engine for run in active])
            for slot, run in enumerate(active):
                run.attempt(run.begin, slots, slot)
            if profile:
                active[0].files.held.callback(Profiler(active[0]).close)
            for _ in drive(active, slots, lambda: hosts.agree(own_signal() or 0) or None):
                yield from _endings(runs, wait=False)
        yield from _endings(runs, wait=True)


def drive(runs: Sequence[TrainingRun], slots: Slots, stop_signal: Callable[[], int | None]) -> Iterator[None]:
    """Give each run its turn, then train all for about CHUNK_SECONDS, until they have ended. Yield after each chunk.

    The slots share one count of updates, so a run that resumes ahead of the others waits for them to catch up.
    """
    chunk = 1
    while runs := [run for run in runs if not run.ended]:
        if all(run.awaits_evaluation for run in runs):
            slots.flush()
        signal = stop_signal()
        for run in runs:
            run.attempt(run.turn, signal)

        training = [run for run in runs if not (run.ended or run.finished)]
        if not training or stop_signal():
            continue
        updates = min(run.now.updates for run in training)
        ahead = [run.now.updates - updates for run in training if run.now.updates > updates]
        training = [run for run in training if run.now.updates == updates]
        for run in training:
            run.load()
        started = time.monotonic()
        limit = min(chunk, *(run.max_updates for run in training), *ahead)
        advanced = slots.advance({run.slot: run.slot_target for run in training}, updates, limit)
        for run in training:
            run.attempt(run.advanced, advanced[run.slot])

        # Growth is capped, as a short chunk may miss the slow updates.
        pace = (training[0].now.updates - updates) / max(time.monotonic() - started, 1e-9)
        chunk = max(1, min(int(pace * CHUNK_SECONDS), 4 * chunk, 2**20))
        yield


def _endings(runs: list[TrainingRun], *, wait: bool) -> Iterator[Ending]:
    """Take the runs whose folders are closed out of the list, and yield how each ended."""
    closing = {run.ended: run for run in runs if run.ended and (wait or run.ended.done())}
    for ended in as_completed(closing):
        runs.remove(closing[ended])
        yield closing[ended].files.folder.path, ended.exception()


def _prepare(programs: Programs, runs: Sequence[TrainingRun], note: Callable[[str], None]) -> None:
    """Lock the folders, find or make each run's state, and compile. Cheap checks come before costly ones."""
    for run in runs:
        run.attempt(run.files.claim)
    for run in (run for run in runs if not run.ended):
        _announce(run)
        run.attempt(run.open)
    if runs := [run for run in runs if not run.ended]:
        with programs.compiling(note, starting=any(run.state is None for run in runs)):
            for run in runs:
                run.attempt(run.start)


def _announce(run: TrainingRun) -> None:
    """Print the run's estimated cost, and refuse one that cannot fit, before any weights are read."""
    config, note = run.config, run.display.note
    (engine, (goals, *_)), estimate = run.programs.fitted
    batching = engine.agent.batching
    devices = list(batching.mesh.devices.flat)
    shards = f", the frozen weights split {batching.size(MODEL)} ways" * (batching.size(MODEL) > 1)
    note(
        f"{run.files.folder.path}: {config.env} with {counted(int(goals.size), 'goal')}, model {config.model}, "
        f"curriculum {config.settings()['curriculum']}, learner {config.settings()['learner']}, "
        f"seed {config.seed}, on {describe_devices(devices)}{shards}"
    )
    if idle := idle_accelerators(devices, jax.local_devices()):
        note(idle)
    for line in estimate.opening_lines():
        note(line)
