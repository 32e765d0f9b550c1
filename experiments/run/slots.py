"""Where the states of runs train: one alone, or a stack of them in one program. The host treats both alike."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from magellax.engine import Engine, TrainState, check_health, with_rewards
from magellax.engine.batched_runs import IDLE, Snapshots, put, put_snapshot, repeat, stack_settings, take
from magellax.engine.evaluation import Evaluation, Inputs
from magellax.engine.hosted import needs_host
from magellax.envs import GoalSpace, RewardError
from magellax.experiments.run import hosts
from magellax.experiments.run.programs import Programs

_MAX_UNSCORED = 10  # updates in a row. A completion with no reward is no episode, so such a run would never end


class Request(NamedTuple):
    """An evaluation that a run has asked for."""

    inputs: Inputs
    receive: Callable[[Evaluation], None]


class Target(NamedTuple):
    """How far a run may train. A slot takes it in episodes."""

    stop: int
    due_at: int  # its next evaluation
    every: int  # and those after it


class Moment(NamedTuple):
    """The counts of a state, and its goals if they may have grown."""

    episodes: int
    updates: int
    goals: GoalSpace | None = None


class Advanced(NamedTuple):
    """What a chunk of training did to one run."""

    now: Moment
    error: Exception | None = None  # the run cannot go on
    snapshot: Moment | None = None  # one that the device took in passing, for which the run owes a `Request`


class Single:
    """One run's slot. Training stops at each evaluation, which is made at once."""

    def __init__(self, programs: Programs, engine: Engine) -> None:
        self.waiting: dict[int, Request] = {}  # it stays empty
        self._programs, self._engine, self._unscored = programs, engine, 0

    def put(self, slot: int, state: TrainState) -> None:
        self._state = state

    def take(self, slot: int) -> TrainState:
        return self._state

    def evaluate(self, slot: int, state: TrainState, request: Request) -> None:
        request.receive(jax.device_get(self._programs.program("evaluate")(self._engine, state, request.inputs)))

    def flush(self) -> None:
        """Do nothing, as no evaluation waits."""

    def advance(self, targets: Mapping[int, Target], updates: int, max_updates: int) -> dict[int, Advanced]:
        ((slot, target),) = targets.items()
        engine, program, before = self._engine, self._programs.program, int(self._state.episodes)
        max_updates = hosts.agree(max_updates)  # each host has sized the chunk by its own clock
        if needs_host(engine):
            try:
                self._state, max_updates = with_rewards(engine, self._state, program("propose")), 1
            except Exception as error:
                return {slot: Advanced(Moment(before, updates), error)}
        state = self._state = program("advance")(engine, self._state, min(target.stop, target.due_at), max_updates)
        now, fault = Moment(int(state.episodes), int(state.updates)), _fault(state)
        self._unscored = self._unscored + 1 if needs_host(engine) and now.episodes == before else 0
        if fault is None and self._unscored >= _MAX_UNSCORED:
            fault = RewardError(f"the reward function returned None for every completion of {_MAX_UNSCORED} updates")
        return {slot: Advanced(now, fault)}


class Stack:
    """The slots of a batch. All are stepped and evaluated together, whether or not they hold a run.

    Runs reach their evaluations at different updates, so each leaves a snapshot that waits for `flush`.
    """

    def __init__(self, programs: Programs, engines: Sequence[Engine]) -> None:
        self.waiting: dict[int, Request] = {}  # by slot
        self._programs, self._agent = programs, engines[0].agent
        self._settings = stack_settings([*engines, *[engines[-1]] * (programs.batch - len(engines))])
        self._goals_grow = engines[0].curriculum.goal_room() > 0
        self._states: Any = None  # until the first state fills every slot
        self._snapshots: Any = None

    def put(self, slot: int, state: TrainState) -> None:
        self._allocate(state)
        self._states = put(self._agent.batching, self._states, slot, state)

    def take(self, slot: int) -> TrainState:
        return take(self._agent.batching, self._states, slot)

    def evaluate(self, slot: int, state: TrainState, request: Request) -> None:
        if slot in self.waiting:
            self.flush()
        self._allocate(state)
        self._snapshots = put_snapshot(self._agent.batching, self._snapshots, slot, state)
        self.waiting[slot] = request

    def flush(self) -> None:
        """Evaluate the snapshots that wait. It costs the same however many do."""
        waiting, self.waiting = self.waiting, {}
        if not waiting:
            return
        requests = (waiting.get(slot, waiting[min(waiting)]) for slot in range(self._programs.batch))
        inputs = jax.tree.map(lambda *rows: np.stack(rows), *(request.inputs for request in requests))
        evaluate = self._programs.program("evaluate")
        evaluations = jax.device_get(evaluate(self._agent, self._settings, self._snapshots, inputs))
        for slot, request in waiting.items():
            request.receive(_row(evaluations, slot))

    def advance(self, targets: Mapping[int, Target], updates: int, max_updates: int) -> dict[int, Advanced]:
        slots = range(self._programs.batch)
        rows = [targets.get(slot, Target(IDLE, IDLE, 1)) for slot in slots]
        stop, due_at, every = np.minimum(rows, 2**31 - 1).astype(np.int32).T.copy()
        snapshots = Snapshots(self._snapshots, due_at, every, np.array([slot in self.waiting for slot in slots]))
        states, snapshots = self._programs.program("advance")(
            self._agent, self._settings, self._states, snapshots, stop, updates, max_updates
        )
        self._states, self._snapshots = states, snapshots.states
        taken = snapshots.states
        now, then, full, finite, text_fits = jax.device_get(
            (
                Moment(states.episodes, states.updates),
                Moment(taken.episodes, taken.updates, taken.goals if self._goals_grow else None),
                snapshots.full,
                states.finite,
                states.text_fits,
            )
        )
        return {
            slot: Advanced(
                _moment(now, slot),
                None if finite[slot] and text_fits[slot] else _fault(self.take(slot)),
                _moment(then, slot) if full[slot] and slot not in self.waiting else None,
            )
            for slot in targets
        }

    def _allocate(self, state: TrainState) -> None:
        if self._states is None:
            self._states, self._snapshots = repeat(self._agent.batching, state, self._programs.batch)


Slots = Single | Stack


def _fault(state: TrainState) -> Exception | None:
    try:
        check_health(state)
    except (ValueError, FloatingPointError) as error:
        return error
    return None


def _row(tree: Any, slot: int) -> Any:
    return jax.tree.map(lambda x: x[slot], tree)


def _moment(stacked: Any, slot: int) -> Moment:
    goals = jax.tree.map(lambda x: np.array(x[slot]), stacked.goals)  # a copy, as the snapshots will be donated
    return Moment(int(stacked.episodes[slot]), int(stacked.updates[slot]), goals)
