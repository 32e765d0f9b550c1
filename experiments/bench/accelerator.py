"""Benchmarks that measure on a real card what `magellax compile` only models. They need no network."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from magellax.engine import init_state
from magellax.engine.batched_runs import Snapshots, advance_stack, put, repeat, stack_settings
from magellax.experiments.bench.measure import Result, compiled, median_seconds
from magellax.experiments.bench.states import peer_speed, sample_states
from magellax.experiments.bench.training import NO_LIMIT, Stepper, with_random_weights
from magellax.experiments.config import RunConfig
from magellax.experiments.run.assembly import plan_run
from magellax.models.device import Device
from magellax.models.pretrained import Pretrained

OFFLINE_MODEL = Path(__file__).parent / "flan-t5-base"  # its config and Little-Zoo's tokens, with no weights
_STATES = 256  # in each pass of the peer, and of the comparison with float32


def update_time(name: str, config: RunConfig, *, peer: bool = False) -> Iterator[Result]:
    """Time an update, with refreshes amortized, once the estimator's queue is full and the actor trains."""
    run = Stepper(config)
    run.advance(run.period * (config.estimator.queue_length - 1))
    each = run.update_seconds(3)
    yield Result(name, 1e3 * each, "ms", None, run.compile_seconds)
    if peer:
        flags = f"--batch={_STATES}", "--repeats=3", "--random-weights"
        theirs = peer_speed("cycle", config.model, sample_states(2 * _STATES), *flags)
        yield Result(f"{name}.cycle", run.engine.env_steps / each, "env steps/s", theirs)


def batched_update_time(name: str, config: RunConfig, runs: int) -> Iterator[Result]:
    """Time one update of all `runs`, which differ in their seeds, in the loop that a sweep uses."""
    engine, (goals,) = plan_run(config, runs)
    batching, first = engine.agent.batching, init_state(engine, goals, 0)
    engines, (states, kept) = stack_settings([engine] * runs), repeat(batching, first, runs)
    for seed in range(runs):
        states = put(batching, states, seed, init_state(engine, goals, seed))
    never, period = np.full(runs, NO_LIMIT, np.int32), config.estimator.refresh_every
    snapshots = Snapshots(kept, never, never, np.zeros(runs, bool))
    program, compiling = compiled(advance_stack, engine.agent, engines, states, snapshots, never, 0, 0)

    def advance() -> Any:
        nonlocal states, snapshots
        states, snapshots = program(engine.agent, engines, states, snapshots, never, states.updates[0], period)
        return states

    each = median_seconds(advance, repeats=3) / period
    if (np.asarray(states.updates) != 4 * period).any():
        raise FloatingPointError("a run met a fault, so the timings are of fewer updates")
    yield Result(name, 1e3 * each, "ms", None, compiling)


def model_error(name: str, config: RunConfig, states: int = _STATES, target: Device | None = None) -> Iterator[Result]:
    """Measure the tuned path's maximum error from float32 with plain attention, relative to a state's maximum."""
    tuned, text = with_random_weights(plan_run(config, target=target).engine).agent, sample_states(states)
    assert isinstance(tuned.backbone, Pretrained)
    plain = dataclasses.replace(tuned.backbone, dtype="float32", kernel="plain")
    exact = tuned.replace(backbone=plain, packed=None, frozen=jax.tree.map(jnp.float32, tuned.frozen))
    adapters = jax.jit(plain.init_adapters)(None, jax.random.key(0))

    @jax.jit
    def outputs(agent: Any, adapters: Any, text: Any) -> Any:
        return agent.map(lambda agent, rows: agent.backbone.score(agent.frozen, adapters, *agent.tokens(rows)), text)

    found, wanted = (jax.device_get(outputs(agent, adapters, text)) for agent in (tuned, exact))
    for field, *both in zip(found._fields, found, wanted, strict=True):
        x, y = (np.where(text.offered[..., None], one.reshape(*text.offered.shape, -1), 0) for one in both)
        gaps = np.abs(x - y).max(axis=(1, 2)) / np.abs(y).max(axis=(1, 2))
        yield Result(f"{name}.{field}", 100 * float(gaps.max()), "%")
