"""The device's side of the host loop: a state, and the compiled programs that act on it."""

from collections.abc import Sequence
from concurrent.futures import Executor, Future
from typing import Any

import jax
import numpy as np

from magellax.engine import Engine, TrainState, advance, check_health
from magellax.engine.checkpoint import Checkpoints
from magellax.engine.curricula import SelfRegulated
from magellax.engine.evaluation import (
    Estimates,
    build_suite,
    census_of,
    embed_goals,
    estimate_goals,
    places,
    play_goals,
    read_tally,
    summarize,
)
from magellax.engine.goal_change import extend_goals, replace_goals, shift_goals
from magellax.engine.lockstep import advance_stack, stack
from magellax.envs import GoalList, GoalSpace
from magellax.experiments.config import RunConfig
from magellax.experiments.run import diagnostics, hosts
from magellax.experiments.run.audit import Audit
from magellax.experiments.run.chronicle import census_line, chronicle
from magellax.experiments.run.folder import LAST_EVALUATION, RunFolder
from magellax.experiments.run.loop import Progress
from magellax.experiments.run.metrics import Line
from magellax.experiments.runtime import DETERMINISTIC, return_freed_memory

_SEED = np.uint32(0)  # of every evaluation, whatever the run's


class Programs:
    """Everything that a run calls, compiled ahead. A call with other shapes is an error, never a second compile."""

    def __init__(
        self,
        config: RunConfig,
        engine: Engine,
        goals: Sequence[GoalSpace],
        template: TrainState,
        compiler: Executor,
        batch: int = 1,
    ) -> None:
        def compiled(function: Any, *arguments: Any, **static: Any) -> Future[Any]:
            # XLA compiles one program on `compiler` while Python traces the next.
            program = compiler.submit(
                function.lower(*arguments, **static).compile, DETERMINISTIC if config.deterministic else None
            )
            compiler.submit(return_freed_memory)
            return program

        if batch == 1:
            self.advance = compiled(advance, engine, template, 0, 0)
        else:
            slots = stack([engine] * batch, template)
            self.advance = compiled(advance_stack, engine.agent, *slots, np.zeros(batch, np.int32), 0, 0)
        self.suites = [build_suite(engine.env, stage, config.evaluation.counts) for stage in goals]
        self.embedded = diagnostics.embedded_episodes(self.suites[0])
        rows, place = self.padded(0)
        if engine.mind is None:
            self.play = compiled(play_goals, engine, template.policy, rows, _SEED)
        else:
            self.play = compiled(
                census_of, engine, template.policy, template.estimator.network, _SEED, worlds=len(rows)
            )
        self.estimate = compiled(estimate_goals, engine, template, rows, place)
        self.embed = compiled(embed_goals, engine, template.estimator.network, rows[self.embedded])

    def padded(self, stage: int) -> tuple[np.ndarray, np.ndarray]:
        """A suite's rows and places, repeated to the length of the longest. No episode depends on another."""
        suite = self.suites[stage]
        order = np.arange(max(len(other.rows) for other in self.suites)) % len(suite.rows)
        return suite.rows[order], suite.place[order]


class Trainer:
    def __init__(
        self,
        config: RunConfig,
        engine: Engine,
        goals: Sequence[GoalSpace],
        state: TrainState,
        programs: Programs,
        folder: RunFolder,
        checkpoints: Checkpoints,
        progress: Progress,
    ) -> None:
        self.config, self.engine, self.goals, self.state = config, engine, goals, state
        self.programs, self.folder, self.checkpoints = programs, folder, checkpoints
        self.audit = None
        if isinstance(engine.curriculum, SelfRegulated):
            self.audit = Audit(engine, folder if hosts.is_first() else None, progress)
            self.state = self.audit.begin(state)

    @property
    def episodes(self) -> int:
        return int(self.state.episodes)

    @property
    def updates(self) -> int:
        return int(self.state.updates)

    def until_review(self, updates: int) -> int:
        """The most updates that may follow so many before the host must see the state."""
        period = self.engine.estimator.refresh_every
        return period - updates % period if self.audit else 2**30

    def review(self) -> str | None:
        return self.audit.review(self.state) if self.audit else None

    def advance(self, episodes: int, most_updates: int) -> None:
        most_updates = hosts.agree(most_updates)  # each host has sized the chunk by its own clock
        most_updates = min(most_updates, self.until_review(self.updates))
        self.state = self.programs.advance.result()(self.engine, self.state, episodes, most_updates)
        check_health(self.state)

    def evaluate(self, changes: int, *, scheduled: bool) -> Line:
        line, details = self._examine(changes) if self.engine.mind is None else self._take_census()
        cleared, tally = read_tally(self.engine, self.state)
        if scheduled:  # a closing evaluation leaves the tally, so that an extended run equals a straight one
            self.state = cleared
        if hosts.is_first():
            self.folder.write_json(LAST_EVALUATION, {"episodes": self.episodes} | details, indent=None)
        return line | tally

    def _examine(self, changes: int) -> tuple[Line, dict[str, Any]]:
        engine, programs = self.engine, self.programs
        suite, (rows, place) = programs.suites[changes], programs.padded(changes)
        if engine.curriculum.goal_room():  # its own goals have joined the list
            place = places(self.state.goals, rows)
        results = programs.play.result()(engine, self.state.policy, rows, _SEED), self._estimates(rows, place)
        # A held-out goal that the agent has since proposed is held out no more. The train split comes first, and stays.
        kept = np.flatnonzero((suite.split == "train") | (place[: len(suite.rows)] < 0))
        suite, played, estimates = jax.tree.map(lambda x: np.asarray(x)[kept], (suite, *results))
        line = summarize(suite, played, estimates)
        calibrations = diagnostics.calibrations(suite, played, estimates)
        for split, calibration in calibrations.items():
            line |= {f"brier/{split}": calibration.brier, f"calibration_error/{split}": calibration.error}
        return line, {
            "calibration": {split: calibration._asdict() for split, calibration in calibrations.items()},
            "embeddings": self.embeddings(),
            "transcripts": diagnostics.sample_episodes(engine.env, suite, played),
        }

    def _take_census(self) -> tuple[Line, dict[str, Any]]:
        engine, state, suite = self.engine, self.state, self.programs.suites[0]
        estimates = self._estimates(suite.rows, suite.place)
        census = jax.device_get(self.programs.play.result()(engine, state.policy, state.estimator.network, _SEED))
        return census_line(engine, suite, census, estimates), {"world": chronicle(engine, census.first)}

    def _estimates(self, rows: np.ndarray, place: np.ndarray) -> Estimates:
        estimates = jax.device_get(self.programs.estimate.result()(self.engine, self.state, rows, place))
        if not np.isfinite(estimates.competence).all():  # a loss shows broken weights only in the next update
            raise FloatingPointError(
                f"competence stopped being finite at update {self.updates:,}; try a lower learning rate"
            )
        return estimates

    def embeddings(self) -> dict[str, Any]:
        suite, chosen = self.programs.suites[0], self.programs.embedded
        vectors = self.programs.embed.result()(self.engine, self.state.estimator.network, suite.rows[chosen])
        return diagnostics.projection(np.asarray(vectors), suite.category[chosen])

    def change_goals(self, number: int) -> None:
        hosts.agree()
        goals, (_, kind, name) = self.goals[number], self.config.changes[number - 1]
        if kind == "shift":
            self.state = shift_goals(self.engine, self.state, name)
            return
        assert isinstance(goals, GoalList)
        change = extend_goals if kind == "extend" else replace_goals
        self.state = change(self.engine, self.state, np.asarray(goals.rows)[: int(goals.size)])

    def save(self, progress: Progress) -> None:
        if hosts.is_first():
            self.checkpoints.save(self.state, (self.audit.noted(progress) if self.audit else progress)._asdict())
            return_freed_memory()
