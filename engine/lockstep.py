"""Many runs in one program, by `vmap` over their seeds and traced settings. They share one frozen model."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from magellax.engine.agent import Agent
from magellax.engine.batching import RUNS, Batching
from magellax.engine.state import Engine, TrainState
from magellax.engine.step import step

IDLE = -1
"""In place of a run's episodes to reach: its slot is stepped like the others, but never stops them."""


class Stack(NamedTuple):
    """Each array starts with [runs]."""

    engines: Engine  # with no agent, so only the traced settings
    states: TrainState


def stack(engines: Sequence[Engine], template: TrainState) -> Stack:
    """A slot for each of these engines, which may differ only in traced settings. `put` gives a slot its state."""
    batching = engines[0].agent.batching
    if len(engines) % batching.size(RUNS):
        raise ValueError(f"{len(engines)} runs cannot be split evenly over {batching.size(RUNS)} groups of devices")
    settings = [engine.replace(agent=None) for engine in engines]
    if len({jax.tree.structure(engine) for engine in engines}) > 1:
        raise ValueError("runs can share a program only if they differ in nothing but seeds and traced settings")
    sharding = _by_run(batching)
    return Stack(
        jax.tree.map(lambda *values: jax.device_put(np.array(values), sharding), *settings),
        jax.tree.map(lambda x: jax.device_put(np.zeros((len(engines), *x.shape), x.dtype), sharding), template),
    )


@partial(jax.jit, static_argnames="batching", donate_argnames="states")
def put(batching: Batching, states: TrainState, slot: int, state: TrainState) -> TrainState:
    """`states`, which is consumed, with one slot replaced."""
    states = jax.tree.map(lambda stacked, x: stacked.at[slot].set(x), states, state)
    return jax.lax.with_sharding_constraint(states, _by_run(batching))


@partial(jax.jit, static_argnames="batching")
def take(batching: Batching, states: TrainState, slot: int) -> TrainState:
    """One run's state, placed as a lone run's is."""
    return jax.lax.with_sharding_constraint(jax.tree.map(lambda x: x[slot], states), batching.sharding)


@partial(jax.jit, donate_argnames="states")
def advance_stack(
    agent: Agent, engines: Engine, states: TrainState, episodes: jax.Array, updates: int, most_updates: int
) -> TrainState:
    """Step all runs until one of them has its `episodes` [runs] or a fault, for at most `most_updates` steps.

    Every run that is not IDLE must have made just `updates` updates. That count stays outside the `vmap`: mapped, it
    would turn each `lax.cond` on it into a select, and the refresh would be computed at every step.
    """

    def loop(agent: Agent, engines: Engine, states: TrainState, episodes: jax.Array, first: Any, most: Any) -> Any:
        def unfinished(carry: tuple[TrainState, jax.Array]) -> jax.Array:
            states, updates = carry
            going = (states.episodes < episodes) & states.finite & states.text_fits
            stopped = jnp.sum((episodes != IDLE) & ~going)
            if agent.batching.size(RUNS) > 1:
                stopped = jax.lax.psum(stopped, RUNS)
            return (stopped == 0) & (updates < first + most)

        def step_all(carry: tuple[TrainState, jax.Array]) -> tuple[TrainState, jax.Array]:
            states, updates = carry

            def step_one(engine: Engine, state: TrainState) -> TrainState:
                return step(engine.replace(agent=agent), state.replace(updates=updates))

            return jax.vmap(step_one)(engines, states), updates + 1

        return jax.lax.while_loop(unfinished, step_all, (states, jnp.int32(first)))[0]

    arguments = (agent, engines, states, episodes, updates, most_updates)
    return agent.batching.spread(loop, *arguments, by_run=(False, True, True, True, False, False))


def _by_run(batching: Batching) -> NamedSharding:
    return NamedSharding(batching.mesh, PartitionSpec(RUNS)) if batching.size(RUNS) > 1 else batching.sharding
