"""Evaluation on the device: immediate for a single run, and deferred and batched for a batch of runs."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from magellax.engine import Engine, TrainState
from magellax.engine.batched_runs import put_snapshot, zeros
from magellax.engine.evaluation import Evaluation, counters
from magellax.experiments.run.findings import Findings
from magellax.experiments.run.programs import Programs
from magellax.experiments.run.suites import Suites
from magellax.experiments.run.written import judged

Tree = TypeVar("Tree")

Evaluator = Callable[[Programs, Suites, Engine, TrainState, int], Future[Findings]]
"""Evaluates a state on a stage's goals, now or later. It keeps no reference to the state, which may be donated."""


def evaluate_alone(
    programs: Programs, suites: Suites, engine: Engine, state: TrainState, stage: int
) -> Future[Findings]:
    grown = state.goals if _adds_goals(engine) else None
    rows, place, embedded, seed = suites.inputs(stage, grown)
    policy, estimator = state.policy, state.estimator.network
    evaluation = Evaluation(
        programs.play.result()(engine, policy, rows, seed, estimator),
        programs.estimate.result()(engine, state, rows, place),
        programs.embed.result()(engine, estimator, embedded),
        counters(engine, state),
    )
    evaluation, found = jax.device_get(evaluation), Future[Findings]()
    played, selection = judged(engine, rows, evaluation.played, suites.selection(stage, grown))
    found.set_result(Findings(engine, programs, suites, selection, evaluation._replace(played=played)))
    return found


class _Request(NamedTuple):
    suites: Suites
    engine: Engine
    stage: int
    found: Future[Findings]


class BatchEvaluator:
    """Keeps a snapshot of each run that is due, until `flush` evaluates them all in one program."""

    def __init__(self, programs: Programs, engine: Engine, settings: Engine) -> None:
        """`engine` is that of any of the runs, and `settings` has the traced settings of all."""
        self._programs, self._engine, self._settings = programs, engine, settings
        self.snapshots: TrainState = zeros(programs.slot_shapes[1])
        self.waiting: dict[int, _Request] = {}  # by slot

    def expect(self, slot: int, suites: Suites, engine: Engine, stage: int) -> Future[Findings]:
        """Register a snapshot that is already in its slot, and return the future of its evaluation."""
        self.waiting[slot] = _Request(suites, engine, stage, Future())
        return self.waiting[slot].found

    def submit(
        self, slot: int, programs: Programs, suites: Suites, engine: Engine, state: TrainState, stage: int
    ) -> Future[Findings]:
        """Snapshot `state` from the host and queue its evaluation. With `slot` bound, this is an `Evaluator`."""
        if slot in self.waiting:
            self.flush()
        self.snapshots = put_snapshot(engine.agent.batching, self.snapshots, slot, state)
        return self.expect(slot, suites, engine, stage)

    def flush(self) -> None:
        if not self.waiting:
            return
        programs = self._programs
        grown = jax.device_get(self.snapshots.goals) if _adds_goals(self._engine) else None
        inputs = {slot: one.suites.inputs(one.stage, _row(grown, slot)) for slot, one in self.waiting.items()}
        filler = inputs[min(inputs)]  # for the slots that do not wait
        slots = [inputs.get(slot, filler) for slot in range(len(self.snapshots.episodes))]
        stacked = map(np.stack, zip(*slots, strict=True))
        evaluations = jax.device_get(
            programs.evaluate.result()(self._engine.agent, self._settings, self.snapshots, *stacked)
        )
        waiting, self.waiting = self.waiting, {}
        findings = [
            Findings(engine, programs, suites, suites.selection(stage, _row(grown, slot)), _row(evaluations, slot))
            for slot, (suites, engine, stage, _) in waiting.items()
        ]
        # Do this last: it wakes the writer threads, which compete for the GIL.
        for request, found in zip(waiting.values(), findings, strict=True):
            request.found.set_result(found)


def _adds_goals(engine: Engine) -> bool:
    return engine.curriculum.goal_room() > 0


def _row(tree: Tree, slot: int) -> Tree:
    return jax.tree.map(lambda x: x[slot], tree)
