"""The host loop: between short chunks of compiled steps it evaluates, changes goals, saves and answers signals.

The clock only sizes chunks and times saves. Whatever affects a result falls at a fixed count of episodes.
"""

import time
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple, Protocol

from magellax.experiments.config import RunConfig
from magellax.experiments.run.display import Display
from magellax.experiments.run.log import MetricsLog
from magellax.experiments.run.metrics import Line
from magellax.experiments.run.signals import Alarm, Interrupted

CHUNK_SECONDS = 1.0


class Progress(NamedTuple):
    """The host's part of a checkpoint."""

    lines: int = 0  # in metrics.jsonl
    evaluated_at: int = 0  # episodes
    changes: int = 0  # goal changes made
    seconds: float = 0.0
    compile_seconds: float = 0.0
    step_bytes: int = 0  # the compiled step's arguments and working memory
    decisions: int = 0  # in audit.jsonl
    bounds: str = ""  # those of a self-regulated run that the state is under, as JSON
    failing: Sequence[str] = ()  # its alarms that have been raised and not yet cleared


class Trainee(Protocol):
    """What the loop drives."""

    @property
    def episodes(self) -> int: ...

    @property
    def updates(self) -> int: ...

    def advance(self, episodes: int, most_updates: int) -> None:
        """Train until either limit, and raise if the state is no longer worth saving."""

    def evaluate(self, changes: int, *, scheduled: bool) -> Line:
        """The fields of a metrics line. Only a scheduled evaluation may change the state."""

    def review(self) -> str | None:
        """Log what the agent has decided since the last call, and name an alarm at which the run must stop."""

    def change_goals(self, number: int) -> None:
        """Make the goal change of this number, counting from 1."""

    def save(self, progress: Progress) -> None: ...


def run_loop(
    config: RunConfig,
    trainee: Trainee,
    progress: Progress,
    log: MetricsLog,
    display: Display,
    stop_signal: Callable[[], int | None],
    clock: Callable[[], float] = time.monotonic,
) -> Progress:
    """Train to `config.episodes` and save, or save and raise `Interrupted` or `Alarm`."""
    turns, chunk = host_turns(config, trainee, progress, log, display, stop_signal, clock), 1
    while True:
        try:
            episodes = next(turns)
        except StopIteration as end:
            return end.value
        updates, started = trainee.updates, clock()
        trainee.advance(episodes, chunk)
        chunk = next_chunk(chunk, trainee.updates - updates, clock() - started)


def host_turns(
    config: RunConfig,
    trainee: Trainee,
    progress: Progress,
    log: MetricsLog,
    display: Display,
    stop_signal: Callable[[], int | None],
    clock: Callable[[], float] = time.monotonic,
) -> Generator[int, None, Progress]:
    """All of the loop but the training. It yields the episodes by which it must have its next turn."""
    every, steps_an_update = config.evaluation.every, config.rollout.envs * config.rollout.steps
    stops = [*(change.episodes for change in config.changes), config.episodes]
    saved_at = clock()
    began = saved_at - progress.seconds

    while True:
        episodes, updates = trainee.episodes, trainee.updates
        finished, alarm = episodes >= config.episodes, trainee.review()
        scheduled = episodes // every > progress.evaluated_at // every
        # An evaluation can be long. After a signal, it is the first thing that the continued run does.
        if (scheduled or (finished and episodes > progress.evaluated_at)) and stop_signal() is None:
            fields = trainee.evaluate(progress.changes, scheduled=scheduled)
            counts = {"episodes": episodes, "env_steps": updates * steps_an_update, "updates": updates}
            line = {**counts, "seconds": round(clock() - began, 3), **fields}
            log.add(line)
            display.evaluated(line)
            progress = progress._replace(lines=log.lines, evaluated_at=episodes)

        signal = stop_signal()
        if finished or alarm or signal is not None or clock() - saved_at >= config.checkpoint_seconds:
            progress = progress._replace(seconds=clock() - began)
            trainee.save(progress)
            saved_at = clock()
        if finished and progress.evaluated_at == episodes:
            return progress
        if alarm:
            raise Alarm(alarm, episodes)
        if signal is not None:
            raise Interrupted(signal, episodes)

        while episodes >= stops[progress.changes]:
            progress = progress._replace(changes=progress.changes + 1)
            trainee.change_goals(progress.changes)
            display.note(f"goals changed at {episodes:,} episodes: {config.goal_changes[progress.changes - 1]}")

        yield min((episodes // every + 1) * every, stops[progress.changes])
        display.advanced(trainee.episodes, trainee.updates * steps_an_update)


def next_chunk(chunk: int, updates: int, seconds: float) -> int:
    """The updates that fill a chunk at the pace just seen. It grows by steps, as most updates have no refresh."""
    return max(1, min(4 * chunk, 2**20, int(updates * CHUNK_SECONDS / max(seconds, 1e-9))))
