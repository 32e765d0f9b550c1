"""Batched runs: one program is `vmap`ped over seeds and traced settings, and the runs share one frozen model."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from magellax.engine.agent import Agent
from magellax.engine.batching import RUNS, Batching
from magellax.engine.evaluation import Evaluation, Inputs, evaluate, snapshot
from magellax.engine.state import Engine, TrainState
from magellax.engine.step import step

IDLE = -1
"""The episode target of an unused slot. The slot is stepped like the others, but never ends the loop."""


class Snapshots(NamedTuple):
    """One slot per run for a `snapshot` that awaits evaluation. Every array has a leading [runs] axis."""

    states: TrainState
    due_at: jax.Array | np.ndarray  # int32: the episode count of the next snapshot, or IDLE
    every: jax.Array | np.ndarray  # int32: later snapshots are due at multiples of this many episodes
    full: jax.Array | np.ndarray  # bool: the slot's snapshot has not been evaluated yet


def stack_settings(engines: Sequence[Engine]) -> Engine:
    """Stack the traced settings of engines that differ in nothing else. The result has no agent."""
    batching = engines[0].agent.batching
    settings = [engine.replace(agent=None) for engine in engines]
    if len({jax.tree.structure(engine) for engine in engines}) > 1:
        raise ValueError("runs can share a program only if they differ in nothing but seeds and traced settings")
    return jax.tree.map(lambda *values: jax.device_put(np.array(values), _run_sharding(batching)), *settings)


def stacked_shapes(batching: Batching, template: Any, runs: int) -> Any:
    """Return the shapes, dtypes and shardings of `runs` stacked copies of `template`, without allocating."""
    sharding = _run_sharding(batching)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((runs, *x.shape), x.dtype, sharding=sharding), template)


@partial(jax.jit, static_argnames=("batching", "runs"))
def repeat(batching: Batching, state: TrainState, runs: int) -> tuple[TrainState, TrainState]:
    """Fill `runs` slots with one state, and as many with its snapshot."""
    stacked = jax.tree.map(lambda x: jnp.broadcast_to(x, (runs, *x.shape)), (state, snapshot(state)))
    return jax.lax.with_sharding_constraint(stacked, _run_sharding(batching))


@partial(jax.jit, static_argnames="batching", donate_argnames="states")
def put(batching: Batching, states: TrainState, slot: int, state: TrainState) -> TrainState:
    """Return `states` with one slot replaced. `states` is donated."""
    states = jax.tree.map(lambda stacked, x: jax.lax.dynamic_update_index_in_dim(stacked, x, slot, 0), states, state)
    return jax.lax.with_sharding_constraint(states, _run_sharding(batching))


@partial(jax.jit, static_argnames="batching", donate_argnames="snapshots")
def put_snapshot(batching: Batching, snapshots: TrainState, slot: int, state: TrainState) -> TrainState:
    return put(batching, snapshots, slot, snapshot(state))


@partial(jax.jit, static_argnames="batching")
def take(batching: Batching, states: TrainState, slot: int) -> TrainState:
    """Extract one run's state, with the sharding of an unbatched run."""
    state = jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, slot, keepdims=False), states)
    return jax.lax.with_sharding_constraint(state, batching.sharding)


@partial(jax.jit, donate_argnames=("states", "snapshots"))
def advance_stack(
    agent: Agent,
    engines: Engine,
    states: TrainState,
    snapshots: Snapshots,
    episodes: jax.Array,
    updates: int,
    max_updates: int,
) -> tuple[TrainState, Snapshots]:
    """Step all runs until one reaches its `episodes` [runs] or has a fault, for at most `max_updates` steps.

    A run that is due for evaluation leaves a snapshot, clears its metrics and goes on. If its snapshot's slot is still
    full, it ends the loop instead.

    Every run that is not IDLE must have made exactly `updates` updates. That count stays outside the `vmap`: mapped, it
    would turn each `lax.cond` on it into a select, and the refresh would be computed at every step.
    """

    def loop(agent: Agent, engines: Engine, carry: Any, episodes: jax.Array, first: Any, last: Any) -> Any:
        agent, take_snapshots = agent.prepared(), jax.vmap(_snapshot_if_due)

        def unfinished(carry: tuple[TrainState, Snapshots, jax.Array]) -> jax.Array:
            states, snapshots, updates = carry
            blocked = _is_due(states, snapshots) & snapshots.full
            running = (states.episodes < episodes) & states.finite & states.text_fits & ~blocked
            stopped = jnp.sum((episodes != IDLE) & ~running)
            if agent.batching.size(RUNS) > 1:
                stopped = jax.lax.psum(stopped, RUNS)
            return (stopped == 0) & (updates < last)

        def step_all(carry: tuple[TrainState, Snapshots, jax.Array]) -> Any:
            states, snapshots, updates = carry

            def step_one(engine: Engine, state: TrainState) -> TrainState:
                return step(engine.replace(agent=agent), state.replace(updates=updates))

            states, snapshots = take_snapshots(states, snapshots)
            return jax.vmap(step_one)(engines, states), snapshots, updates + 1

        return take_snapshots(*jax.lax.while_loop(unfinished, step_all, (*carry, jnp.int32(first)))[:2])

    arguments = (agent, engines, (states, snapshots), episodes, updates, updates + max_updates)
    return agent.batching.spread(loop, *arguments, by_run=(False, True, True, True, False, False))


@jax.jit
def evaluate_stack(agent: Agent, engines: Engine, snapshots: TrainState, inputs: Inputs) -> Evaluation:
    """Run `evaluate` for every slot. All but `agent` have a leading [runs] axis, as goals and keys follow the seed."""

    def evaluate_all(agent: Agent, *by_run: Any) -> Evaluation:
        return jax.vmap(lambda engine, *rest: evaluate(engine.replace(agent=agent), *rest))(*by_run)

    return agent.batching.spread(evaluate_all, agent, engines, snapshots, inputs, by_run=(False, True, True, True))


def _is_due(state: TrainState, snapshots: Snapshots) -> jax.Array:
    return (snapshots.due_at != IDLE) & (state.episodes >= snapshots.due_at)


def _snapshot_if_due(state: TrainState, slot: Snapshots) -> tuple[TrainState, Snapshots]:
    """Snapshot one run and clear its metrics, if it is due and its slot is empty."""
    due = _is_due(state, slot) & ~slot.full & state.finite & state.text_fits
    taken = Snapshots(snapshot(state), (state.episodes // slot.every + 1) * slot.every, slot.every, jnp.bool(True))
    metrics = jax.tree.map(lambda x: jnp.where(due, jnp.zeros_like(x), x), state.metrics)
    return state.replace(metrics=metrics), jax.tree.map(partial(jnp.where, due), taken, slot)


def _run_sharding(batching: Batching) -> NamedSharding:
    return NamedSharding(batching.mesh, PartitionSpec(RUNS)) if batching.size(RUNS) > 1 else batching.sharding
