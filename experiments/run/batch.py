"""Training several runs in one program. Each has its own folder and host loop, and only the steps are shared."""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np

from magellax.engine import check_health
from magellax.engine.lockstep import IDLE, put, stack, take
from magellax.experiments.config import RunConfig
from magellax.experiments.run.display import Display, plain_console
from magellax.experiments.run.folder import RunFolder
from magellax.experiments.run.kit import Kit
from magellax.experiments.run.loop import host_turns, next_chunk
from magellax.experiments.run.session import Session
from magellax.experiments.run.signals import deferred_signals

Ending = tuple[Path, Exception | None]


@dataclass
class _Member:
    session: Session
    turns: Generator[int, None, None]
    stop: int = 0  # the episodes by which it needs its next turn
    updates: int = 0  # as of its last turn
    seated: bool = False  # whether its slot holds its state


def train_batch(kit: Kit, runs: Sequence[tuple[RunConfig, Path]]) -> Iterator[Ending]:
    """Train up to `kit.batch` runs, and give each folder as its run ends, with what `train` would have raised.

    The slots share one count of updates. A run that resumes ahead of the others waits for that count to reach its own,
    and the slot of one that has ended steps on unread.
    """
    console = plain_console()
    with kit.compiling(console.print) as programs:
        pass
    engines = [kit.engine(runs[min(slot, len(runs) - 1)][0]) for slot in range(kit.batch)]
    agent, (settings, states) = engines[0].agent, stack(engines, kit.template)
    patience = min(config.checkpoint_seconds for config, _ in runs) / 4  # how late a save may be

    with deferred_signals() as stop_signal, ExitStack() as cleanup:
        members: dict[int, _Member] = {}
        for slot, (config, out) in enumerate(runs):
            session = Session(config, RunFolder(out), kit, Display(config.episodes, console))
            members[slot] = _Member(session, cleanup.enter_context(closing(_turns(session, stop_signal))))
        due, chunk, all_woken = list(members), 1, time.monotonic()

        while True:
            for slot in due:
                member = members[slot]
                if member.seated:
                    member.session.trainer.state = take(agent.batching, states, slot)
                if ending := _take_turn(member):
                    del members[slot]
                    yield ending
            if not members:
                return

            updates = min(member.updates for member in members.values())
            for slot, member in members.items():
                if not member.seated and member.updates == updates:
                    states, member.seated = put(agent.batching, states, slot, member.session.trainer.state), True
            seated = {slot: member for slot, member in members.items() if member.seated}
            stops = np.array([seated[slot].stop if slot in seated else IDLE for slot in range(kit.batch)], np.int32)
            most = min([chunk, *(member.updates - updates for member in members.values() if not member.seated)])
            review_in = seated[min(seated)].session.trainer.until_review(updates)
            most = min(most, review_in)

            started = time.monotonic()
            states = programs.advance.result()(agent, settings, states, stops, updates, most)
            made, episodes, *sound = jax.device_get((states.updates, states.episodes, states.finite, states.text_fits))
            chunk = next_chunk(chunk, int(made[min(seated)]) - updates, time.monotonic() - started)
            for slot, member in seated.items():
                member.updates = int(made[slot])
            due = [slot for slot in seated if episodes[slot] >= stops[slot] or not all(flag[slot] for flag in sound)]
            reviewed = int(made[min(seated)]) - updates == review_in
            if reviewed or stop_signal() is not None or time.monotonic() - all_woken >= patience:
                due, all_woken = list(members), time.monotonic()


def _turns(run: Session, stop_signal: Callable[[], int | None]) -> Generator[int, None, None]:
    with run.opened():
        if run.prepare():
            run.begin()
            trainer, rollout = run.trainer, run.config.rollout
            with run.display.training(trainer.episodes, trainer.updates * rollout.envs * rollout.steps, panel=False):
                progress = yield from host_turns(run.config, trainer, run.progress, run.log, run.display, stop_signal)
            run.finish(trainer.state, progress)


def _take_turn(member: _Member) -> Ending | None:
    """Let a run's host loop act on its state. It may change the state, which then has to be seated again."""
    path = member.session.folder.path
    try:
        try:
            if member.seated:
                check_health(member.session.trainer.state)
        except (ValueError, FloatingPointError) as fault:
            member.turns.throw(fault)
        member.stop = next(member.turns)
    except StopIteration:
        return path, None
    except Exception as error:  # whatever it is, the other runs go on
        return path, error
    member.updates, member.seated = member.session.trainer.updates, False
    return None
