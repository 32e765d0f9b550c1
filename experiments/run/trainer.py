"""The operations of the host loop on one run: advance, evaluate, change goals and save."""

import copy
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from magellax.engine import Engine, TrainState, check_health
from magellax.engine.checkpoint import Checkpoints, Notes
from magellax.engine.evaluation import clear_metrics
from magellax.engine.goal_change import extend_goals, replace_goals, shift_goals
from magellax.engine.hosted import with_rewards
from magellax.envs import GoalList, GoalSpace
from magellax.experiments.config import RunConfig
from magellax.experiments.run import diagnostics, hosts
from magellax.experiments.run.evaluators import Evaluator
from magellax.experiments.run.findings import Findings
from magellax.experiments.run.hooks import RunHook
from magellax.experiments.run.log import MetricsLog
from magellax.experiments.run.loop import Progress
from magellax.experiments.run.programs import Programs
from magellax.experiments.run.writer import Writer
from magellax.experiments.storage.folder import FIRST_EMBEDDINGS, FIRST_EVALUATION, LAST_EVALUATION, SAMPLES, RunFolder
from magellax.experiments.storage.metrics import Line


@dataclass(eq=False, repr=False)
class Trainer:
    config: RunConfig
    engine: Engine
    goals: Sequence[GoalSpace]
    state: TrainState  # in a batch, valid only while the host handles this run
    programs: Programs
    evaluator: Evaluator
    folder: RunFolder
    checkpoints: Checkpoints
    log: MetricsLog
    writer: Writer
    hooks: Sequence[RunHook]
    hook_notes: dict[str, Any]
    _pending_diagnostics: Future[Findings] | None = None  # the latest evaluation, until it is written
    _held: tuple[TrainState, Notes] | None = None  # on the host, until the next save

    def __post_init__(self) -> None:
        self.suites = self.programs.suites(self.config.seed)
        self._reviewed_at = self.updates  # a saved state was reviewed before it was saved

    @property
    def episodes(self) -> int:
        return int(self.state.episodes)

    @property
    def updates(self) -> int:
        return int(self.state.updates)

    @property
    def env_steps(self) -> int:
        return self.engine.env_steps

    def until_review(self, updates: int) -> int:
        """Return the number of updates from `updates` to the next hook review."""
        periods = [hook.review_every for hook in self.hooks if hook.review_every]
        return min((period - updates % period for period in periods), default=2**30)

    def review(self) -> str | None:
        before, self._reviewed_at = self._reviewed_at, self.updates
        due = (hook for hook in self.hooks if hook.review_every and self._reviewed_at % hook.review_every == 0)
        alarms = [hook.review(self.state) for hook in due if self._reviewed_at != before]
        return next(filter(None, alarms), None)

    def advance(self, episodes: int, max_updates: int) -> None:
        max_updates = hosts.agree(max_updates)  # each host has sized the chunk by its own clock
        max_updates = min(max_updates, self.until_review(self.updates))
        if self.programs.propose is not None:
            self.state, max_updates = with_rewards(self.engine, self.state, self.programs.propose.result()), 1
        self.state = self.programs.advance.result()(self.engine, self.state, episodes, max_updates)
        check_health(self.state)

    def evaluate(self, changes: int, *, scheduled: bool) -> Callable[[], Line]:
        found = self.evaluator(self.programs, self.suites, self.engine, self.state, changes)
        if scheduled:  # an unscheduled one keeps the metrics, so that extending a run changes no result
            self.state = clear_metrics(self.state)
        return self.follow(found)

    def follow(self, found: Future[Findings]) -> Callable[[], Line]:
        """Hold later writes until the evaluation is done, and return a function that gives its metrics line.

        A finished evaluation's diagnostics are written now; a pending one's only if it is the last before a save.
        """
        self._pending_diagnostics = found
        self.writer.hold_until(found)
        self._write_samples(found, lambda: self.log.lines + 1)
        if found.done():
            self._write_diagnostics()
        return lambda: found.result().line(self.hooks)

    def evaluate_start(self, changes: int) -> None:
        """Evaluate the state that training starts from. It stays out of the log, whose means are over training."""
        found = self.evaluator(self.programs, self.suites, self.engine, self.state, changes)
        self.writer.hold_until(found)
        self._write_samples(found, lambda: 0)
        if hosts.is_first():
            self.writer.submit(lambda: self.folder.write_json(FIRST_EVALUATION, found.result().first_line(self.hooks)))

    def write_first_embeddings(self) -> None:
        suites = self.suites
        vectors = self.programs.embed.result()(self.engine, self.state.estimator.network, suites.embedded_rows)

        def write() -> None:
            projection = diagnostics.projection(np.asarray(vectors), suites.embedded_categories)
            self.folder.write_json(FIRST_EMBEDDINGS, projection, indent=None)

        if hosts.is_first():
            self.writer.submit(write)

    def change_goals(self, number: int) -> None:
        hosts.agree()
        goals, (_, kind, name) = self.goals[number], self.config.changes[number - 1]
        if kind == "shift":
            self.state = shift_goals(self.engine, self.state, name)
            return
        assert isinstance(goals, GoalList)
        change = extend_goals if kind == "extend" else replace_goals
        self.state = change(self.engine, self.state, np.asarray(goals.rows)[: int(goals.size)])

    def hold(self, progress: Progress) -> None:
        """A save at each new best would outlast training on an accelerator, so only the latest best is ever written."""
        if hosts.is_first():
            self._held = None  # so that there are never two copies
            self._held = jax.tree.map(np.array, self.state), self._notes(progress)

    def save(self, progress: Progress) -> None:
        held, self._held = self._held, None
        states = [held] if held and held[1]["episodes"] != progress.episodes else []
        states.append((self.state, self._notes(progress)))

        def write() -> None:
            self.log.sync()  # the lines that the checkpoint counts must reach the disk before it does
            for state, notes in states:
                self.checkpoints.save(state, notes)

        if hosts.is_first():
            self._write_diagnostics()
            self.writer.submit_save(write, kept=progress.milestone is not None)

    def _notes(self, progress: Progress) -> Notes:
        return progress._asdict() | {"hooks": copy.deepcopy(self.hook_notes)}

    def _write_samples(self, found: Future[Findings], number: Callable[[], int]) -> None:
        """Keep the episodes of evaluations 0, 1, 2, 4, 8 and so on. Only the writer knows an evaluation's number."""

        def write() -> None:
            if number().bit_count() <= 1 and "transcripts" in (details := found.result().details(self.hooks)):
                kept = {"episodes": details["episodes"], "transcripts": details["transcripts"]}
                self.folder.write_json(SAMPLES.format(number()), kept, indent=None)

        if hosts.is_first():
            self.writer.submit(write)

    def _write_diagnostics(self) -> None:
        found, self._pending_diagnostics = self._pending_diagnostics, None
        if found is not None and hosts.is_first():
            self.writer.submit(
                lambda: self.folder.write_json(LAST_EVALUATION, found.result().details(self.hooks), indent=None)
            )
