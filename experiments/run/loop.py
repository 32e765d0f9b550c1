"""The host loop: between short chunks of compiled steps it evaluates, changes goals, saves and answers signals.

The clock only sizes chunks and times saves. Whatever affects a result falls at a fixed count of episodes.
"""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from magellax.engine.optimizer import rate_is_spent
from magellax.envs import RewardError
from magellax.experiments.config import RunConfig
from magellax.experiments.run.display import Display
from magellax.experiments.run.log import MetricsLog
from magellax.experiments.run.signals import Alarm, Interrupted
from magellax.experiments.run.writer import Writer
from magellax.experiments.statistics import objective
from magellax.experiments.storage.metrics import Line

CHUNK_SECONDS = 1.0
_MAX_UNSCORED = 10  # updates in a row. A completion with no reward is no episode, so such a run would never end


class Progress(NamedTuple):
    """The host loop's counters, saved with each checkpoint."""

    lines: int = 0  # in metrics.jsonl
    evaluated_at: int = 0  # episodes
    changes: int = 0  # goal changes made
    seconds: float = 0.0
    compile_seconds: float = 0.0
    step_bytes: int = 0  # the compiled step's arguments and working memory
    episodes: int = 0  # when it was saved
    milestone: int | None = None  # the multiple of `keep_every` that it was saved for
    length: int | None = None  # the episodes that were asked for, if the run had reached them
    best_at: int | None = None  # episodes at the evaluation with the highest `objective`, if that state is kept
    best_score: float | None = None  # that objective, unless the goals have changed since

    @classmethod
    def of(cls, notes: Mapping[str, Any]) -> "Progress":
        """Read the counters from a checkpoint's notes."""
        return cls(**{name: notes[name] for name in cls._fields if name in notes})


class Trainee(Protocol):
    """The training state and its operations, as the host loop uses them."""

    @property
    def episodes(self) -> int: ...

    @property
    def updates(self) -> int: ...

    @property
    def env_steps(self) -> int: ...

    def advance(self, episodes: int, max_updates: int) -> None:
        """Train until either limit, and raise if the state is invalid, as after a non-finite loss."""

    def evaluate(self, changes: int, *, scheduled: bool) -> Callable[[], Line]:
        """Evaluate the state, and return a function that the writer calls for the metrics line's fields.

        Only a scheduled evaluation may change the state.
        """

    def review(self) -> str | None:
        """Pass the state to the run's hooks. Return the name of an alarm that stops the run, if any."""

    def change_goals(self, number: int) -> None:
        """Apply the goal change with this number, counting from 1."""

    def hold(self, progress: Progress) -> None:
        """Copy the state, in place of any that is held. The next `save` writes it too."""

    def save(self, progress: Progress) -> None: ...


class HostLoop:
    """The host's work between chunks. The caller trains until `stop`, and then calls `turn` again."""

    def __init__(
        self,
        config: RunConfig,
        trainee: Trainee,
        progress: Progress,
        log: MetricsLog,
        display: Display,
        stop_signal: Callable[[], int | None],
        writer: Writer,
        clock: Callable[[], float] = time.monotonic,
        *,
        keep_best: bool = False,
    ) -> None:
        """`keep_best` needs a `writer` that works inline, as each evaluation must be known before training goes on."""
        self.config, self.trainee, self.log, self.display = config, trainee, log, display
        self.stop_signal, self.writer, self.clock = stop_signal, writer, clock
        self.progress = progress
        if progress.best_at is not None and not keep_best:
            display.warn(f"the best checkpoint stays the one at {progress.best_at:,} episodes, as keep_best is now off")
        self._keep_best, self._line, self._turned_at = keep_best, Line(), trainee.episodes
        self._stops = [*(change.episodes for change in config.changes), config.episodes]
        self._decaying = {"learner": config.learner, "estimator": config.estimator}  # until each is warned of
        self._saved_at = clock()
        self._began = self._saved_at - progress.seconds

    @property
    def due_at(self) -> int:
        """The episode count at the next scheduled evaluation."""
        every = self.config.evaluation.every
        return (self.progress.evaluated_at // every + 1) * every

    @property
    def stop(self) -> int:
        """The episode count at the next goal change or multiple of `keep_every`, or at the end."""
        every = self.config.keep_every or self.config.episodes
        return min(self._stops[self.progress.changes], (self._turned_at // every + 1) * every)

    @property
    def save_due(self) -> bool:
        return self.clock() - self._saved_at >= self.config.checkpoint_seconds and not self.writer.saving

    def turn(self) -> bool:
        """Evaluate, save and change goals if due. Return whether the run has finished. It saves before it stops."""
        config, trainee = self.config, self.trainee
        episodes, updates = trainee.episodes, trainee.updates
        finished, alarm = episodes >= config.episodes, trainee.review()
        scheduled = episodes >= self.due_at
        # An evaluation can be long, so after a signal it is left for the resumed run.
        if (scheduled or (finished and episodes > self.progress.evaluated_at)) and self.stop_signal() is None:
            self.evaluated(episodes, updates, trainee.evaluate(self.progress.changes, scheduled=scheduled))
            best = -math.inf if self.progress.best_score is None else self.progress.best_score
            if self._keep_best and (score := objective(self._line)) >= best:
                self.progress = self.progress._replace(best_at=episodes, best_score=score)
                trainee.hold(self._stamped())

        signal, milestone = self.stop_signal(), self._passed_milestone(episodes)
        if finished or alarm or signal is not None or milestone or self.save_due:
            self.save(milestone)
        if finished and self.progress.evaluated_at == episodes:
            return True
        if alarm:
            raise Alarm(alarm, episodes)
        if signal is not None:
            raise Interrupted(signal, episodes)

        while episodes >= self._stops[self.progress.changes]:
            changes = self.progress.changes + 1
            self.progress = self.progress._replace(changes=changes, best_score=None)  # other goals, other scores
            trainee.change_goals(changes)
            self.display.note(f"goals changed at {episodes:,} episodes: {config.goal_changes[changes - 1]}")
        return False

    def save(self, milestone: int | None = None) -> None:
        self.progress = self._stamped(milestone)
        self.trainee.save(self.progress)
        self._saved_at = self.clock()

    def advanced(self, episodes: int, updates: int) -> None:
        self.display.advanced(episodes, self.env_steps(updates))

    def evaluated(self, episodes: int, updates: int, fields: Callable[[], Line]) -> None:
        """Record an evaluation made at these counts, and submit its metrics line to the writer."""
        counts = {"episodes": episodes, "env_steps": self.env_steps(updates), "updates": updates}
        start = counts | {"seconds": round(self.clock() - self._began, 3)}

        def write() -> None:
            line = self._line = start | fields()
            self.log.add(line)
            self.display.evaluated(line)

        self.writer.submit(write)
        for name in [name for name, part in self._decaying.items() if rate_is_spent(part, updates)]:
            del self._decaying[name]
            self.display.warn(
                f"the {name}'s learning rate has decayed to 0 by update {updates:,}, so it learns no more; "
                f"to train longer, start a run with a larger --{name}.decay-updates"
            )
        self.progress = self.progress._replace(lines=self.progress.lines + 1, evaluated_at=episodes)

    def env_steps(self, updates: int) -> int:
        return updates * self.trainee.env_steps

    def _stamped(self, milestone: int | None = None) -> Progress:
        seconds, episodes = self.clock() - self._began, self.trainee.episodes
        length = self.config.episodes if episodes >= self.config.episodes else None
        return self.progress._replace(seconds=seconds, episodes=episodes, milestone=milestone, length=length)

    def _passed_milestone(self, episodes: int) -> int | None:
        """The multiple of `keep_every` that training has reached since the last turn, if any."""
        before, self._turned_at, every = self._turned_at, episodes, self.config.keep_every
        return episodes // every * every if every and episodes // every > before // every else None


def run_loop(
    config: RunConfig,
    trainee: Trainee,
    progress: Progress,
    log: MetricsLog,
    display: Display,
    stop_signal: Callable[[], int | None],
    clock: Callable[[], float] = time.monotonic,
) -> Progress:
    """Train an unbatched run to its end and save, or save and raise `Interrupted`, `Alarm` or `RewardError`."""
    keep_best = config.keep_best is not False
    loop = HostLoop(config, trainee, progress, log, display, stop_signal, Writer(), clock, keep_best=keep_best)
    scored_at, chunk = trainee.updates, 1
    try:
        while not loop.turn():
            episodes, updates, started = trainee.episodes, trainee.updates, clock()
            trainee.advance(min(loop.due_at, loop.stop), chunk)
            chunk = next_chunk(chunk, trainee.updates - updates, clock() - started)
            loop.advanced(trainee.episodes, trainee.updates)
            scored_at = trainee.updates if trainee.episodes > episodes else scored_at
            if config.reward and trainee.updates - scored_at >= _MAX_UNSCORED:
                raise RewardError(f"the reward function returned None for every completion of {_MAX_UNSCORED} updates")
    except RewardError as error:
        loop.save()
        raise RewardError(
            f"{error}. The run is saved at {trainee.episodes:,} episodes; the same command continues"
        ) from error
    return loop.progress


def next_chunk(chunk: int, updates: int, seconds: float) -> int:
    """Size the next chunk from the measured rate. Growth is capped, as a short chunk may miss the slow updates."""
    return max(1, min(4 * chunk, 2**20, int(updates * CHUNK_SECONDS / max(seconds, 1e-9))))
