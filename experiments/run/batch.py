"""Training of several runs in one program. Each has its own folder and host loop; steps and evaluations are batched.

The calling thread only drives the device. Each run's `BackgroundWriter` does all of its writing.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, as_completed
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import jax
import numpy as np
from rich.console import Console

from magellax.engine import check_health
from magellax.engine.batched_runs import IDLE, Snapshots, put, stack_settings, take, zeros
from magellax.experiments.config import RunConfig
from magellax.experiments.run.compiled_run import CompiledRun
from magellax.experiments.run.display import Display, plain_console
from magellax.experiments.run.evaluators import BatchEvaluator
from magellax.experiments.run.loop import HostLoop, next_chunk
from magellax.experiments.run.programs import Programs
from magellax.experiments.run.session import Session
from magellax.experiments.run.signals import deferred_signals
from magellax.experiments.run.writer import BackgroundWriter, writer_threads
from magellax.experiments.runtime import usable_cores
from magellax.experiments.storage.folder import RunFolder

Ending = tuple[Path, Exception | None]

MAX_BACKLOG = 64  # queued write jobs per run, beyond which training waits for the disk


def train_batch(
    compiled: CompiledRun, runs: Sequence[tuple[RunConfig, Path]], *, quiet: bool = False
) -> Iterator[Ending]:
    """Train up to `compiled.batch` runs. Yield each finished folder, with the error that `train` would have raised.

    The slots share one update count. A run that resumes ahead of the others waits for that count to reach its own. A
    finished run's slot keeps stepping, and is ignored.
    """
    if any(config.keep_best for config, _ in runs):
        raise ValueError("keep_best needs each evaluation at once, and a batch defers them; use a batch of 1")
    console = plain_console(quiet=quiet)
    with compiled.compiling(console.print) as programs:
        pass
    with deferred_signals() as stop_signal, ExitStack() as cleanup:
        # On exit, in reverse: pending jobs are dropped, running ones finish, and only then are the folders unlocked.
        claims = cleanup.enter_context(ExitStack())
        threads = cleanup.enter_context(writer_threads(usable_cores()))
        batch = _Batch(compiled, programs, [config for config, _ in runs], stop_signal)
        cleanup.callback(batch.abandon)
        for slot, (config, out) in enumerate(runs):
            batch.open(slot, config, out, console, threads, claims)
        while batch.members:
            batch.advance()
            yield from batch.endings([closed for closed in batch.closing if closed.done()])
        batch.evaluator.flush()
        yield from batch.endings(as_completed(list(batch.closing)))


@dataclass
class _Run:
    session: Session
    writer: BackgroundWriter
    opened: ExitStack = field(default_factory=ExitStack)  # the session's context, which the writer exits
    loop: HostLoop = field(init=False)
    updates: int = 0
    loaded: bool = False  # its state is in its slot on the device, not in its trainer


class _Batch:
    def __init__(
        self,
        compiled: CompiledRun,
        programs: Programs,
        configs: Sequence[RunConfig],
        stop_signal: Callable[[], int | None],
    ) -> None:
        self.compiled, self.programs, self.stop_signal = compiled, programs, stop_signal
        configs = [configs[min(slot, len(configs) - 1)] for slot in range(compiled.batch)]
        engines = [compiled.engine(config) for config in configs]
        self.agent, self.settings = engines[0].agent, stack_settings(engines)
        self.every = np.array([config.evaluation.every for config in configs], np.int32)
        self.states = zeros(programs.slot_shapes[0])
        self.evaluator = BatchEvaluator(programs, engines[0], self.settings)
        self.members: dict[int, _Run] = {}  # the runs still training, by slot
        self.closing: dict[Future[None], _Run] = {}
        self.chunk = 1

    def open(
        self, slot: int, config: RunConfig, out: Path, console: Console, threads: Executor, claims: ExitStack
    ) -> None:
        writer, display = BackgroundWriter(threads), Display(config.episodes, console)
        run = Session(config, RunFolder(out), self.compiled, display, writer, partial(self.evaluator.submit, slot))
        member = self.members[slot] = _Run(run, writer)
        claims.push(member.opened)
        try:
            member.opened.enter_context(run.opened())
            if not run.prepare():
                return self._close(slot)
            run.begin(save=False)  # an initial save would double the saves of a short run
            member.loop = HostLoop(config, run.trainer, run.progress, run.log, display, self.stop_signal, writer)
            member.updates = run.trainer.updates
            steps = member.loop.env_steps(member.updates)
            member.opened.enter_context(display.training(run.trainer.episodes, steps, panel=False))
        except jax.errors.JaxRuntimeError:  # a device error affects the whole batch
            raise
        except Exception as error:  # any other error ends only this run
            return self._close(slot, error)
        return self._turn(slot)

    def advance(self) -> None:
        """Train for one chunk, then run the host loop of each run that needs more than an evaluation."""
        members, evaluator = self.members, self.evaluator
        updates = min(member.updates for member in members.values())
        loaded = self._load(updates)
        review_in = next(iter(loaded.values())).session.trainer.until_review(updates)
        ahead = [member.updates - updates for member in members.values() if not member.loaded]
        need_host, blocked = self._step(loaded, updates, min(self.chunk, review_in, *ahead))

        if next(iter(loaded.values())).updates == updates + review_in:
            need_host |= loaded.keys()
        if self.stop_signal() is not None:
            need_host |= members.keys()
        saving = {slot for slot, member in loaded.items() if member.loop.save_due}
        failed = {slot for slot, member in members.items() if member.writer.error is not None}
        for slot in sorted(need_host | saving | failed):
            self._turn(slot)

        # An evaluation costs the same however many slots are full, so it is deferred until something depends on it.
        writers = [member.writer for member in members.values()]
        backlogged = [writer for writer in writers if writer.backlog > MAX_BACKLOG or writer.keeping]
        if blocked - need_host or saving or backlogged or members.keys() <= evaluator.waiting.keys():
            evaluator.flush()
        for writer in backlogged:
            writer.wait_for_backlog(0 if writer.keeping else MAX_BACKLOG)

    def endings(self, closed: Iterable[Future[None]]) -> Iterator[Ending]:
        for future in closed:
            error = future.exception()
            assert error is None or isinstance(error, Exception)
            yield self.closing.pop(future).session.folder.path, error

    def abandon(self) -> None:
        for member in (*self.members.values(), *self.closing.values()):
            member.writer.abandon()

    def _load(self, updates: int) -> dict[int, _Run]:
        """Load the states of the runs that have made `updates` updates into their slots, and return all loaded runs."""
        for slot, member in self.members.items():
            if not member.loaded and member.updates == updates:
                self.states = put(self.agent.batching, self.states, slot, member.session.trainer.state)
                del member.session.trainer.state
                member.loaded = True
        return {slot: member for slot, member in self.members.items() if member.loaded}

    def _step(self, loaded: dict[int, _Run], updates: int, max_updates: int) -> tuple[set[int], set[int]]:
        """Run the compiled loop, and register the snapshots that it took.

        Returns the slots that reached their stop or a fault, and those due for evaluation whose snapshot slot is full.
        """
        evaluator = self.evaluator
        stops, due_at = np.full((2, self.compiled.batch), IDLE, np.int32)
        for slot, member in loaded.items():
            stops[slot], due_at[slot] = member.loop.stop, min(member.loop.due_at, 2**31 - 1)
        slots = Snapshots(evaluator.snapshots, due_at, np.isin(np.arange(self.compiled.batch), list(evaluator.waiting)))

        started = time.monotonic()
        states, slots = self.programs.advance.result()(
            self.agent, self.settings, self.states, slots, self.every, stops, updates, max_updates
        )
        self.states, evaluator.snapshots = states, slots.states
        fetched = (states.updates, states.episodes, states.finite, states.text_fits, slots.full)
        made, episodes, finite, text_fits, full, taken_episodes, taken_updates = (
            x.tolist() for x in jax.device_get((*fetched, slots.states.episodes, slots.states.updates))
        )
        self.chunk = next_chunk(self.chunk, made[min(loaded)] - updates, time.monotonic() - started)

        for slot, member in loaded.items():
            loop, trainer, member.updates = member.loop, member.session.trainer, made[slot]
            loop.advanced(episodes[slot], made[slot])
            if full[slot] and slot not in evaluator.waiting:
                found = evaluator.expect(slot, trainer.suites, trainer.engine, loop.progress.changes)
                loop.evaluated(taken_episodes[slot], taken_updates[slot], trainer.follow(found))
        return (
            {slot for slot in loaded if episodes[slot] >= stops[slot] or not (finite[slot] and text_fits[slot])},
            {slot for slot, member in loaded.items() if full[slot] and episodes[slot] >= member.loop.due_at},
        )

    def _turn(self, slot: int) -> None:
        """Run one iteration of a run's host loop. If that changes the state, the state must be loaded again."""
        member = self.members[slot]
        trainer, taken = member.session.trainer, None
        if member.writer.error is not None:
            return self._close(slot, member.writer.error)
        try:
            if member.loaded:
                taken = trainer.state = take(self.agent.batching, self.states, slot)
                check_health(taken)
            if member.loop.turn():
                return self._close(slot, finish=True)
        except jax.errors.JaxRuntimeError:  # a device error affects the whole batch
            raise
        except Exception as error:  # any other error ends only this run
            return self._close(slot, error)
        member.loaded = trainer.state is taken
        if member.loaded:
            del trainer.state
        return None

    def _close(self, slot: int, error: Exception | None = None, *, finish: bool = False) -> None:
        """Hand the end of a run to its writer, which writes the summary and the report and unlocks the folder."""
        member = self.members.pop(slot)
        if hasattr(member.session, "trainer"):
            vars(member.session.trainer).pop("state", None)  # a pending save has its own reference

        def end(failed_write: Exception | None) -> None:
            with member.opened:
                if cause := failed_write or error:
                    raise cause
                if finish:
                    member.session.finish(member.loop.progress)

        self.closing[member.writer.close(end)] = member
