"""Training several runs in one program. Each has its own folder and host loop; steps and evaluations are shared.

This thread only drives the device. All that a run writes is left to its `BackgroundWriter`.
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
from magellax.experiments.run.heap import frozen_heap, rare_collections
from magellax.experiments.run.loop import HostLoop, next_chunk
from magellax.experiments.run.programs import Programs
from magellax.experiments.run.session import Session
from magellax.experiments.run.signals import deferred_signals
from magellax.experiments.run.writer import BackgroundWriter, writer_threads
from magellax.experiments.runtime import usable_cores
from magellax.experiments.storage.folder import RunFolder

Ending = tuple[Path, Exception | None]

MAX_BACKLOG = 64  # jobs of one run. Beyond that, training waits for the disk


def train_batch(
    compiled: CompiledRun, runs: Sequence[tuple[RunConfig, Path]], *, quiet: bool = False
) -> Iterator[Ending]:
    """Train up to `compiled.batch` runs, and give each folder once it is written, with what `train` would have raised.

    The slots share one count of updates. A run that resumes ahead of the others waits for that count to reach its own,
    and the slot of one that has ended steps on unread.
    """
    console = plain_console(quiet=quiet)
    with rare_collections(), compiled.compiling(console.print) as programs:
        pass
    with deferred_signals() as stop_signal, frozen_heap(), ExitStack() as cleanup:
        # In reverse: jobs that have not begun are dropped, the others end, and only then are the folders let go.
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
class _Member:
    session: Session
    writer: BackgroundWriter
    opened: ExitStack = field(default_factory=ExitStack)  # the session's block, which the writer leaves
    loop: HostLoop = field(init=False)
    updates: int = 0
    loaded: bool = False  # its state is in its slot, and not with its trainer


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
        self.members: dict[int, _Member] = {}  # by slot, those that still train
        self.closing: dict[Future[None], _Member] = {}
        self.chunk = 1

    def open(
        self, slot: int, config: RunConfig, out: Path, console: Console, threads: Executor, claims: ExitStack
    ) -> None:
        writer, display = BackgroundWriter(threads), Display(config.episodes, console)
        run = Session(config, RunFolder(out), self.compiled, display, writer, partial(self.evaluator.submit, slot))
        member = self.members[slot] = _Member(run, writer)
        claims.push(member.opened)
        try:
            member.opened.enter_context(run.opened())
            if not run.prepare():
                return self._close(slot)
            run.begin(save=False)  # it would double the saves of a short run
            member.loop = HostLoop(config, run.trainer, run.progress, run.log, display, self.stop_signal, writer)
            member.updates = run.trainer.updates
            steps = member.loop.env_steps(member.updates)
            member.opened.enter_context(display.training(run.trainer.episodes, steps, panel=False))
        except jax.errors.JaxRuntimeError:  # the device, and its memory, belong to the whole batch
            raise
        except Exception as error:  # whatever else it is, the other runs go on
            return self._close(slot, error)
        return self._turn(slot)

    def advance(self) -> None:
        """Train for a chunk, and give a turn to each run that needs more than an evaluation."""
        members, evaluator = self.members, self.evaluator
        updates = min(member.updates for member in members.values())
        loaded = self._load(updates)
        review_in = next(iter(loaded.values())).session.trainer.until_review(updates)
        ahead = [member.updates - updates for member in members.values() if not member.loaded]
        needy, blocked = self._step(loaded, updates, min(self.chunk, review_in, *ahead))

        if next(iter(loaded.values())).updates == updates + review_in:
            needy |= loaded.keys()
        if self.stop_signal() is not None:
            needy |= members.keys()
        saving = {slot for slot, member in loaded.items() if member.loop.save_due}
        failed = {slot for slot, member in members.items() if member.writer.error is not None}
        for slot in sorted(needy | saving | failed):
            self._turn(slot)

        # An evaluation costs the same however many slots are full, so it waits until something waits for it.
        behind = [member.writer for member in members.values() if member.writer.backlog > MAX_BACKLOG]
        if blocked - needy or saving or behind or members.keys() <= evaluator.waiting.keys():
            evaluator.flush()
        for writer in behind:
            writer.wait_for_backlog(MAX_BACKLOG)

    def endings(self, closed: Iterable[Future[None]]) -> Iterator[Ending]:
        for future in closed:
            error = future.exception()
            assert error is None or isinstance(error, Exception)
            yield self.closing.pop(future).session.folder.path, error

    def abandon(self) -> None:
        for member in (*self.members.values(), *self.closing.values()):
            member.writer.abandon()

    def _load(self, updates: int) -> dict[int, _Member]:
        """Give their slots the states of the runs that have made so many updates."""
        for slot, member in self.members.items():
            if not member.loaded and member.updates == updates:
                self.states = put(self.agent.batching, self.states, slot, member.session.trainer.state)
                del member.session.trainer.state
                member.loaded = True
        return {slot: member for slot, member in self.members.items() if member.loaded}

    def _step(self, loaded: dict[int, _Member], updates: int, max_updates: int) -> tuple[set[int], set[int]]:
        """Run the compiled loop, and note the snapshots that it took.

        Gives the slots that have reached their stop or a fault, and those that are due but have no room for a snapshot.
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
                found = evaluator.expect(slot, trainer.engine, loop.progress.changes)
                loop.evaluated(taken_episodes[slot], taken_updates[slot], trainer.follow(found))
        return (
            {slot for slot in loaded if episodes[slot] >= stops[slot] or not (finite[slot] and text_fits[slot])},
            {slot for slot, member in loaded.items() if full[slot] and episodes[slot] >= member.loop.due_at},
        )

    def _turn(self, slot: int) -> None:
        """Let a run's host loop act on its state. A state that it changes has to be loaded again."""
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
        except jax.errors.JaxRuntimeError:  # the device, and its memory, belong to the whole batch
            raise
        except Exception as error:  # whatever else it is, the other runs go on
            return self._close(slot, error)
        member.loaded = trainer.state is taken
        if member.loaded:
            del trainer.state
        return None

    def _close(self, slot: int, error: Exception | None = None, *, finish: bool = False) -> None:
        """Leave the end of a run to its writer: the summary, the report and the claim on its folder."""
        member = self.members.pop(slot)
        if hasattr(member.session, "trainer"):
            vars(member.session.trainer).pop("state", None)  # a save that waits has its own reference

        def end(failed_write: Exception | None) -> None:
            with member.opened:
                if cause := failed_write or error:
                    raise cause
                if finish:
                    member.session.finish(member.loop.progress)

        self.closing[member.writer.close(end)] = member
