"""A run while it trains: what the host does for it between chunks of compiled steps.

The wall clock only times saves. Whatever affects a result falls at a fixed count of episodes, steps or updates.
"""

import copy
import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from magellax.engine import TrainState
from magellax.engine.checkpoint import Notes, Restored
from magellax.engine.evaluation import Evaluation, clear_metrics, summarize_counters
from magellax.engine.goal_change import extend_goals, replace_goals, shift_goals
from magellax.engine.optimizer import rate_is_spent
from magellax.engine.state import Start
from magellax.envs import GoalList, RewardError
from magellax.envs.tracing import explained_tracers
from magellax.experiments.config import RunConfig
from magellax.experiments.run import hosts
from magellax.experiments.run.assembly import hook_classes
from magellax.experiments.run.branching import start_branch
from magellax.experiments.run.display import Display
from magellax.experiments.run.files import RunFiles
from magellax.experiments.run.findings import Findings
from magellax.experiments.run.history import Progress, reached
from magellax.experiments.run.hooks import RunHook
from magellax.experiments.run.programs import Programs
from magellax.experiments.run.signals import Alarm, Interrupted
from magellax.experiments.run.slots import Advanced, Moment, Request, Slots, Target
from magellax.experiments.run.transfer import inherited
from magellax.experiments.run.writer import Writer
from magellax.experiments.statistics import objective
from magellax.experiments.storage.budget import EPISODES, STEPS
from magellax.experiments.storage.folder import CHECKPOINTS
from magellax.experiments.storage.metrics import Line

_NEVER = 2**31 - 1  # episodes or updates


class TrainingRun:
    """Call `open`, `start` and `begin`, and then `turn` and `advanced` until it has `ended`, each through `attempt`."""

    def __init__(self, config: RunConfig, out: Path, programs: Programs, display: Display, writer: Writer) -> None:
        self.config, self.programs, self.display, self.writer = config, programs, display, writer
        self.files, self.budget = RunFiles(config, out, programs, display), config.budget
        self.clock: Callable[[], float] = time.monotonic
        self.state: Any = None  # None before it starts, and while the state is in its slot
        self.progress, self.now = Progress(), Moment(0, 0)
        self.slot = -1  # until it begins
        self.hooks: list[RunHook] = []
        self.ended: Future[None] | None = None  # done once the folder is unlocked, with what `train` would raise
        self._alone = programs.batch == 1
        self._restored: Restored | None = None
        self._weights: Start | None = None  # of the run that it starts from, until it has a state
        self._hook_notes: dict[str, Any] = {}
        self._error: Exception | None = None  # from the last chunk
        self._line = Line()  # the last that was logged
        self._best: tuple[TrainState, Notes] | None = None  # on the host, until the next save
        self._panel = ExitStack()

    def attempt(self, action: Callable[..., None], *arguments: Any) -> None:
        """Call an action, unless the run has ended. Any error but the device's ends this run and no other."""
        try:
            if self.ended is None:
                with explained_tracers():
                    action(*arguments)
        except jax.errors.JaxRuntimeError:
            raise
        except Exception as error:
            self._end(error)

    def open(self) -> None:
        """Read the state of a run that resumes or branches. A run that has finished ends here."""
        config, files = self.config, self.files
        if config.init_from is not None and not (files.folder.path / CHECKPOINTS).exists():
            self._inherit()  # before this run's model loads, so that there is only one at a time
        self.engine, restored = self.programs.engine(config), files.restore()
        if restored:
            self.state, self.progress = restored.state, Progress.of(restored.notes)
            self._restored, self._hook_notes = restored, restored.notes["hooks"]
        if files.has_finished(restored, self.progress):
            self._end(None)
            return
        if restored:
            self.display.note(f"resuming at {self.budget.words(reached(restored, self.budget.clock))}")
        else:
            if config.branch_from is not None:
                branch = start_branch(config, self.engine, self.programs.plan.goals, self.display.warn)
                self.state, self.progress, files.record["parent"] = branch
                self.display.note(
                    f"branching from {config.branch_from} at {self.budget.words(self.progress.evaluated_at)}"
                )
            else:
                self._inherit()
                _ = self.programs.example_tokens  # a bad file is refused before anything is written
            self._open_files(None)
        hosts.agree()

    def start(self) -> None:
        """Make the first state of a new run, which need not wait for the step to compile."""
        if self.state is None:
            self.state = self.programs.first_state(self.engine, self.config.seed, self._weights)
            self._weights = None

    def begin(self, slots: Slots, slot: int) -> None:
        """Get ready for the first turn, and evaluate a new run. Signals should be deferred by now."""
        config, programs, is_new = self.config, self.programs, self._restored is None
        self.slots, self.slot = slots, slot
        if not is_new:  # only now, so that interrupting the compile of an extension leaves the finished run unchanged
            self._open_files(self._restored)
        self._restored, self.suites = None, programs.suites(config.seed)
        compiled, programs.unbilled_seconds = self.progress.compile_seconds + programs.unbilled_seconds, 0.0
        self.progress = self.progress._replace(compile_seconds=compiled, step_bytes=programs.step_bytes)
        for hook in self.hooks:
            self.state = hook.begin(self.state, self.display.warn)
        self.now = Moment(int(self.state.episodes), int(self.state.updates))
        self._turned_at, self._reviewed_at = self.at, self.now.updates  # a saved state was reviewed before it was saved
        keep_best = self._alone and config.keep_best is not False
        self._keep_best = keep_best and hosts.is_first()
        if (best_at := self.progress.best_at) is not None and not keep_best:
            self.display.warn(
                f"the best checkpoint stays the one at {self.budget.words(best_at)}, as keep_best is now off"
            )

        # An early save reveals a bad disk at once, and frees a branch from its parent. It would double a batch's saves.
        if is_new and (self._alone or config.branch_from or config.init_from):
            self._save(self.progress)
        hosts.agree()
        if is_new or self.now.updates == 0:
            write = partial(self.files.write_first_evaluation, self.at)
            slots.evaluate(slot, self.state, self._request(self._moment(), write))
        self._saved_at = self.clock()
        self._began = self._saved_at - self.progress.seconds
        self._panel.enter_context(self.display.training(self.at, self._counts(self.now)[STEPS], panel=self._alone))

    @property
    def at(self) -> int:
        """Where the run is, on its clock."""
        return self._counts(self.now)[self.budget.clock]

    @property
    def finished(self) -> bool:
        return self.at >= self.budget.length

    @property
    def awaits_evaluation(self) -> bool:
        return self.slot >= 0 and self.slot in self.slots.waiting

    @property
    def target(self) -> Target:
        """The run stops at the next goal change or multiple of `keep_every`, or at the end."""
        config, every = self.config, self.config.evaluation.every
        stops = [self.budget.length, *(change.at for change in config.changes[self.progress.changes :])]
        if config.keep_every:
            stops.append(_next_multiple(self._turned_at, config.keep_every))
        return Target(min(stops), _next_multiple(self.progress.evaluated_at, every), every)

    @property
    def slot_target(self) -> Target:
        """Only the device can tell when episodes end. Steps follow from updates, so `max_updates` meets those."""
        return self.target if self.budget.clock == EPISODES else Target(_NEVER, _NEVER, _NEVER)

    @property
    def max_updates(self) -> int:
        """The updates until the host must see the state: for a hook's review, extra episodes or a count of steps."""
        limits = [every - self.now.updates % every for hook in self.hooks if (every := hook.review_every)]
        if self.budget.clock == STEPS:
            steps = min(self.target.stop, self.target.due_at) - self.at
            limits.append(1 if self.engine.curriculum.plays_episodes else math.ceil(steps / self.engine.env_steps))
        return min(limits, default=_NEVER)

    def load(self) -> None:
        """Hand the state to its slot, unless it is there already."""
        if self.state is not None:
            self.slots.put(self.slot, self.state)
            self.state = None

    def advanced(self, advanced: Advanced) -> None:
        """Take note of a chunk of training."""
        self.now, self._error, snapshot = advanced
        if self.budget.clock == STEPS and self.engine.curriculum.plays_episodes:
            self._charge(int(self.engine.curriculum.evaluation_episodes(self.slots.take(self.slot).curriculum)))
        self.display.advanced(self.at, self._counts(self.now)[STEPS])
        if snapshot is not None:
            self.slots.waiting[self.slot] = self._request_line(snapshot)
            self._count_line(snapshot)

    def turn(self, signal: int | None) -> None:
        """Review, evaluate, save and change goals if due, and end if the run must. It saves before it stops."""
        if failed_write := self.writer.error:
            raise failed_write
        stop, due_at, _ = self.target
        is_due = self.at >= min(stop, due_at) or self._save_due or self._reviewers()
        if not (is_due or signal or self._error):
            return
        taken = None
        if self.state is None:
            taken = self.state = self.slots.take(self.slot)
        try:
            if self._error:
                raise self._error
            self._turn(signal)
        except RewardError as error:
            self._save(self._stamped())
            saved = f"The run is saved at {self.budget.words(self.at)}; the same command continues"
            raise RewardError(f"{error}. {saved}") from error
        except FloatingPointError:
            if self._best:  # the state is broken, but the best since the last save is sound
                self.writer.submit_save(partial(self.files.save, [self._best]))
            raise
        if self.state is taken and not self.finished:
            self.state = None  # its slot still has it

    def abandon(self) -> None:
        """Drop the writes that have not begun."""
        self._panel.close()
        self.writer.abandon()

    def _inherit(self) -> None:
        if self.config.init_from is not None and self._weights is None:
            self._weights, source = inherited(self.config, self.programs.plan.engine)
            self.files.record["init_from"] = source
            self.display.note(f"starting from the weights of {source['folder']} at {source['episodes']:,} episodes")

    def _counts(self, moment: Moment) -> dict[str, int]:
        steps = moment.updates * self.engine.env_steps + self.progress.extra_steps
        return {EPISODES: moment.episodes, STEPS: steps, "updates": moment.updates}

    def _charge(self, played: int) -> None:
        """Count the curriculum's new extra episodes at the mean length of training's so far, up to the step limit."""
        engine, progress = self.engine, self.progress
        length = min(self.now.updates * engine.env_steps / max(self.now.episodes, 1), engine.env.max_steps)
        steps = progress.extra_steps + round((played - progress.extra_episodes) * length)
        self.progress = progress._replace(extra_episodes=played, extra_steps=steps)

    def _turn(self, signal: int | None) -> None:
        config, at = self.config, self.at
        alarms = [hook.review(self.state) for hook in self._reviewers()]
        alarm, self._reviewed_at = next(filter(None, alarms), None), self.now.updates

        # An evaluation can be long, so after a signal it is left for the resumed run.
        scheduled = at >= self.target.due_at
        if signal is None and (scheduled or (self.finished and at > self.progress.evaluated_at)):
            self._evaluate(scheduled=scheduled)
        must_save = alarm or signal or self._save_due
        if self.finished and self.awaits_evaluation and not must_save:
            return  # it trains no more, so it can wait until its batch is next evaluated

        every, before, self._turned_at = config.keep_every, self._turned_at, at
        milestone = at // every * every if every and at // every > before // every else None
        if must_save or self.finished or milestone:
            self._save(self._stamped(milestone))
        if self.finished and self.progress.evaluated_at == at:
            self.writer.submit(partial(self.files.write_summary, self.progress))
            self._end(None)
        elif alarm:
            raise Alarm(alarm, self.budget.words(at), str(self.files.folder.path))
        elif signal:
            raise Interrupted(signal, self.budget.words(at))
        else:
            self._change_goals()

    def _reviewers(self) -> list[RunHook]:
        updates = self.now.updates
        due = (hook for hook in self.hooks if hook.review_every and updates % hook.review_every == 0)
        return [] if updates == self._reviewed_at else list(due)

    def _change_goals(self) -> None:
        for at, kind, name in self.config.changes[self.progress.changes :]:
            if at > self.at:
                break
            hosts.agree()
            number = self.progress.changes + 1
            goals = self.programs.plan.goals[number]
            assert isinstance(goals, GoalList)
            if kind == "shift":
                self.state = shift_goals(self.engine, self.state, name)
            else:
                change = extend_goals if kind == "extend" else replace_goals
                self.state = change(self.engine, self.state, np.asarray(goals.rows)[: int(goals.size)])
            self.progress = self.progress._replace(changes=number, best_score=None)  # other goals, other scores
            typed = self.config.goal_changes[number - 1]
            self.display.note(f"goals changed at {self.budget.words(self.at)}: {typed}")

    def _evaluate(self, *, scheduled: bool) -> None:
        moment = self._moment()
        self.slots.evaluate(self.slot, self.state, self._request_line(moment))
        self._count_line(moment)
        hosts.agree()  # the first host may have failed to write the line
        if scheduled:  # a closing one keeps the metrics, so that extending a run changes no result
            self.state = clear_metrics(self.state)
        best = -math.inf if self.progress.best_score is None else self.progress.best_score
        if self._keep_best and (score := objective(self._line)) >= best:
            # A save at each new best would outlast training on an accelerator, so only the latest is ever written.
            self.progress = self.progress._replace(best_at=self.at, best_score=score)
            self._best = None  # so that there are never two copies
            self._best = jax.tree.map(np.array, self.state), self._notes(self._stamped())

    def _moment(self) -> Moment:
        return self.now._replace(goals=self.state.goals if self.engine.curriculum.goal_room() else None)

    def _request(self, moment: Moment, write: Callable[[Findings], None]) -> Request:
        findings = Findings(self.engine, self.hooks, self.suites, self.progress.changes, moment.goals)

        def receive(evaluation: Evaluation) -> None:
            findings.receive(evaluation)
            self.writer.submit(findings.check_finite)
            self.writer.submit(partial(write, findings))

        return Request(findings.inputs, receive)

    def _request_line(self, moment: Moment) -> Request:
        counts = self._counts(moment) | {"seconds": round(self.clock() - self._began, 3)}

        def write(findings: Findings) -> None:
            work = self.programs.fitted[1].work(findings.counters.tokens, moment.updates)
            self._line = counts | work | findings.scores() | summarize_counters(self.engine, findings.counters)
            self.files.write_evaluation(self._line, findings)
            self.display.evaluated(self._line)

        return self._request(moment, write)

    def _count_line(self, moment: Moment) -> None:
        at = self._counts(moment)[self.budget.clock]
        self.progress = self.progress._replace(lines=self.progress.lines + 1, evaluated_at=at)
        for name in ("learner", "estimator"):
            if rate_is_spent(getattr(self.config, name), moment.updates):
                self.display.warn_once(
                    name,
                    f"the {name}'s learning rate has decayed to 0 by update {moment.updates:,}, so it learns no more; "
                    f"to train longer, start a run with a larger --{name}.decay-updates",
                )

    @property
    def _save_due(self) -> bool:
        return self.clock() - self._saved_at >= self.config.checkpoint_seconds and not self.writer.saving

    def _save(self, progress: Progress) -> None:
        if self.awaits_evaluation:  # a checkpoint follows the lines that it counts
            self.slots.flush()
        best, self._best, self.progress = self._best, None, progress
        states = [best] if best and best[1][self.budget.clock] != self.at else []
        states.append((self.state, self._notes(progress)))
        self.writer.submit_save(partial(self.files.save, states), kept=progress.milestone is not None)
        self._saved_at = self.clock()

    def _stamped(self, milestone: int | None = None) -> Progress:
        seconds, length = self.clock() - self._began, self.budget.length if self.finished else None
        progress = self.progress._replace(episodes=self.now.episodes, env_steps=self._counts(self.now)[STEPS])
        return progress._replace(seconds=seconds, milestone=milestone, length=length)

    def _notes(self, progress: Progress) -> Notes:
        return progress._asdict() | {"hooks": copy.deepcopy(self._hook_notes)}

    def _open_files(self, restored: Restored | None) -> None:
        folder = self.files.folder if hosts.is_first() else None
        if folder:
            self.files.write_record(0 if self.state is None else int(self.state.episodes), restored)
        self.hooks = [hook(self.engine, folder, self._hook_notes, self.writer) for hook in hook_classes(self.engine)]
        if folder:
            self.files.open_log(self.progress.lines)

    def _end(self, error: Exception | None) -> None:
        if self.awaits_evaluation:
            self.slots.flush()
        self._panel.close()
        self.state = self._restored = None  # a pending save has its own reference
        self.ended = self.writer.close(lambda: self.files.close(self.writer.error or error))


def _next_multiple(count: int, every: int) -> int:
    return (count // every + 1) * every
