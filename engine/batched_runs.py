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
from magellax.engine.evaluation import Evaluation, evaluate, snapshot
from magellax.engine.state import Engine, TrainState
from magellax.engine.step import step

IDLE = -1
"""The episode target of an unused slot. The slot is stepped like the others, but never ends the loop."""


class Stack(NamedTuple):
    """The engines and states of a batch of runs. Every array has a leading [runs] axis."""

    engines: Engine  # only the traced settings: the agent is None
    states: TrainState


class Snapshots(NamedTuple):
    """One slot per run for a `snapshot` that awaits evaluation. Every array has a leading [runs] axis."""

    states: TrainState
    due_at: jax.Array | np.ndarray  # int32: the episode count of the next snapshot, or IDLE
    full: jax.Array | np.ndarray  # bool: the slot's snapshot has not been evaluated yet


def stack(engines: Sequence[Engine], template: TrainState) -> Stack:
    """Stack engines that differ only in traced settings, with zeroed states. `put` loads a state into a slot."""
    return Stack(stack_settings(engines), zeros(stacked_shapes(engines[0].agent.batching, template, len(engines))))


def stack_settings(engines: Sequence[Engine]) -> Engine:
    batching = engines[0].agent.batching
    if len(engines) % batching.size(RUNS):
        raise ValueError(f"{len(engines)} runs cannot be split evenly over {batching.size(RUNS)} groups of devices")
    settings = [engine.replace(agent=None) for engine in engines]
    if len({jax.tree.structure(engine) for engine in engines}) > 1:
        raise ValueError("runs can share a program only if they differ in nothing but seeds and traced settings")
    return jax.tree.map(lambda *values: jax.device_put(np.array(values), _run_sharding(batching)), *settings)


def stacked_shapes(batching: Batching, template: Any, runs: int) -> Any:
    """Return the shapes, dtypes and shardings of `runs` stacked copies of `template`, without allocating."""
    sharding = _run_sharding(batching)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((runs, *x.shape), x.dtype, sharding=sharding), template)


def zeros(shapes: Any) -> Any:
    """Allocate zeros for `stacked_shapes` directly on the devices, as a full batch may not fit in host memory."""
    leaves, tree = jax.tree.flatten(shapes)
    return jax.tree.unflatten(tree, _zeros(tuple(leaves)))


@partial(jax.jit, static_argnames="shapes")
def _zeros(shapes: tuple[jax.ShapeDtypeStruct, ...]) -> list[jax.Array]:
    return [jax.lax.with_sharding_constraint(jnp.zeros(x.shape, x.dtype), x.sharding) for x in shapes]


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


@partial(jax.jit, donate_argnames="states")
def advance_stack(
    agent: Agent, engines: Engine, states: TrainState, episodes: jax.Array, updates: int, max_updates: int
) -> TrainState:
    """Step all runs until one reaches its `episodes` [runs] or has a fault, for at most `max_updates` steps.

    Every run that is not IDLE must have made exactly `updates` updates. That count stays outside the `vmap`: mapped, it
    would turn each `lax.cond` on it into a select, and the refresh would be computed at every step.
    """
    return advance_with_snapshots(agent, engines, states, None, None, episodes, updates, max_updates)[0]


@partial(jax.jit, donate_argnames=("states", "snapshots"))
def advance_with_snapshots(
    agent: Agent,
    engines: Engine,
    states: TrainState,
    snapshots: Snapshots | None,
    every: jax.Array | None,
    episodes: jax.Array,
    updates: int,
    max_updates: int,
) -> tuple[TrainState, Snapshots | None]:
    """Run `advance_stack`, but a run that is due for evaluation saves a snapshot, clears its metrics and continues.

    It is next due at a multiple of `every` [runs]. A run that is due while its slot is still full ends the loop
    unchanged, and saves its snapshot in the next call, once the slot has been emptied.
    """

    def loop(agent: Agent, engines: Engine, carry: Any, every: Any, episodes: jax.Array, first: Any, last: Any) -> Any:
        agent = agent.prepared()

        def unfinished(carry: tuple[TrainState, Snapshots | None, jax.Array]) -> jax.Array:
            states, snapshots, updates = carry
            running = (states.episodes < episodes) & states.finite & states.text_fits
            if snapshots is not None:
                running &= ~(_is_due(states, snapshots) & snapshots.full)
            stopped = jnp.sum((episodes != IDLE) & ~running)
            if agent.batching.size(RUNS) > 1:
                stopped = jax.lax.psum(stopped, RUNS)
            return (stopped == 0) & (updates < last)

        def step_all(carry: tuple[TrainState, Snapshots | None, jax.Array]) -> Any:
            states, snapshots, updates = carry

            def step_one(engine: Engine, state: TrainState) -> TrainState:
                return step(engine.replace(agent=agent), state.replace(updates=updates))

            states, snapshots = take_snapshots(states, snapshots)
            return jax.vmap(step_one)(engines, states), snapshots, updates + 1

        def take_snapshots(states: TrainState, snapshots: Snapshots | None) -> tuple[TrainState, Snapshots | None]:
            return (states, None) if snapshots is None else jax.vmap(_snapshot_if_due)(states, snapshots, every)

        return take_snapshots(*jax.lax.while_loop(unfinished, step_all, (*carry, jnp.int32(first)))[:2])

    arguments = (agent, engines, (states, snapshots), every, episodes, updates, updates + max_updates)
    return agent.batching.spread(loop, *arguments, by_run=(False, True, True, True, True, False, False))


@jax.jit
def evaluate_stack(
    agent: Agent,
    engines: Engine,
    snapshots: TrainState,
    rows: jax.Array,
    place: jax.Array,
    embedded: jax.Array,
    seeds: jax.Array,
) -> Evaluation:
    """Run `evaluate` for every slot. All but `agent` have a leading [runs] axis, as goals and keys follow the seed."""

    def evaluate_all(agent: Agent, *by_run: Any) -> Evaluation:
        return jax.vmap(lambda engine, *args: evaluate(engine.replace(agent=agent), *args))(*by_run)

    by_run = (engines, snapshots, rows, place, embedded, seeds)
    return agent.batching.spread(evaluate_all, agent, *by_run, by_run=(False, *[True] * len(by_run)))


def _is_due(state: TrainState, snapshots: Snapshots) -> jax.Array:
    return (snapshots.due_at != IDLE) & (state.episodes >= snapshots.due_at)


def _snapshot_if_due(state: TrainState, slot: Snapshots, every: Any) -> tuple[TrainState, Snapshots]:
    """Snapshot one run and clear its metrics, if it is due and its slot is empty."""
    due = _is_due(state, slot) & ~slot.full & state.finite & state.text_fits
    taken = Snapshots(snapshot(state), (state.episodes // every + 1) * every, jnp.bool(True))
    metrics = jax.tree.map(lambda x: jnp.where(due, jnp.zeros_like(x), x), state.metrics)
    return state.replace(metrics=metrics), jax.tree.map(partial(jnp.where, due), taken, slot)


def _run_sharding(batching: Batching) -> NamedSharding:
    return NamedSharding(batching.mesh, PartitionSpec(RUNS)) if batching.size(RUNS) > 1 else batching.sharding
