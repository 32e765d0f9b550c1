"""`bench accelerator`: measures on a real card what `magellax compile` only models. It needs no network."""

import dataclasses
import statistics
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from magellax.engine import Engine, init_state
from magellax.engine.batched_runs import Snapshots, advance_with_snapshots, put, stack, stacked_shapes, zeros
from magellax.engine.evaluation import snapshot
from magellax.experiments.bench.environment import env_speed, town_speed
from magellax.experiments.bench.grpo import QWEN3_06B, Sizes, offline_speed
from magellax.experiments.bench.measure import Result, Turn, compiled, on_accelerator, peer_or_none, seconds
from magellax.experiments.bench.pretrained import peer_speed
from magellax.experiments.bench.side_by_side import Benchmark, side_by_side
from magellax.experiments.bench.states import sample_states
from magellax.experiments.bench.training import NO_LIMIT, Stepper
from magellax.experiments.config import RunConfig, make_config
from magellax.experiments.config.choices import environment
from magellax.experiments.run.assembly import plan_run
from magellax.experiments.runtime import start_runtime
from magellax.models.device import Device
from magellax.models.pretrained import Pretrained, random_weights

OFFLINE_MODEL = Path(__file__).parent / "flan-t5-base"  # its config and Little-Zoo's tokens, with no weights
_CRITICS = {"pair": "step.paper", "candidate": "step.paper.candidate-critic"}
_STATES = 256  # in each pass of the peer, and of the comparison with float32


def accelerator_speed() -> list[Result]:
    start_runtime(builtin=False)
    if not on_accelerator():
        raise ValueError("this benchmark needs a GPU or a TPU; `magellax compile` models a GPU's figures without one")
    paper = {critic: make_config("paper", {"model": str(OFFLINE_MODEL), "agent.critic": critic}) for critic in _CRITICS}
    cycle = partial(peer_speed, "cycle", str(OFFLINE_MODEL), sample_states(2 * _STATES), _STATES, repeats=3)
    peer = cache(partial(peer_or_none, cycle))
    benchmarks: Mapping[str, Benchmark] = {
        **{name: partial(paper_speed, name, paper[critic], peer) for critic, name in _CRITICS.items()},
        "step.default": partial(update_time, "step.default", make_config("default")),
        "step.wide": partial(update_time, "step.wide", make_config("wide")),
        "step.128-runs": partial(batched_update_time, "step.128-runs", make_config("default"), 128),
        "grpo.qwen3-0.6b": partial(offline_speed, "grpo.qwen3-0.6b", QWEN3_06B, Sizes(32, 8, 256), with_random_weights),
        "env.little-zoo": partial(env_speed, "little-zoo"),
        "env.babyai-text": partial(env_speed, "babyai-text,history=1"),
        "env.zombies": partial(town_speed, "zombies"),
        "error": partial(model_error, paper["candidate"]),
    }
    return side_by_side(benchmarks)


def paper_speed(name: str, config: RunConfig, peer: Callable[[], float | None], await_turn: Turn) -> list[Result]:
    """Times an update, and compares its env steps/s with the peer's."""
    update, compiling = update_time(name, config, await_turn)
    rate = config.rollout.env_steps(environment(config.env)) / (update.value / 1e3)
    return [update, Result(f"{name}.cycle", rate, "env steps/s", peer()), compiling]


def update_time(name: str, config: RunConfig, await_turn: Turn) -> list[Result]:
    """Times an update, with refreshes amortized, once the estimator's queue is full and the actor trains."""
    run = Stepper(config, with_random_weights)
    await_turn()
    run.advance(config.estimator.refresh_every * (config.estimator.queue_length - 1))
    return [
        Result(name, 1e3 * run.median_seconds_per_step(3), "ms"),
        Result(f"{name}.compile", run.compile_seconds, "s"),
    ]


def batched_update_time(name: str, config: RunConfig, runs: int, await_turn: Turn) -> list[Result]:
    """Times one update of all `runs`, which differ in their seeds, in the loop that a sweep uses."""
    engine, (goals,) = plan_run(config, runs)
    batching, first = engine.agent.batching, init_state(engine, goals, 0)
    engines, states = stack([engine] * runs, first)
    for seed in range(runs):
        states = put(batching, states, seed, init_state(engine, goals, seed))
    never, period = np.full(runs, NO_LIMIT, np.int32), config.estimator.refresh_every
    kept = zeros(stacked_shapes(batching, jax.eval_shape(snapshot, first), runs))
    snapshots = Snapshots(kept, never, np.zeros(runs, bool))
    program, compiling = compiled(advance_with_snapshots, engine.agent, engines, states, snapshots, never, never, 0, 0)
    await_turn()

    def advance(updates: int) -> Any:
        nonlocal states, snapshots
        states, snapshots = program(engine.agent, engines, states, snapshots, never, never, updates, period)
        return states

    timings = [seconds(partial(advance, number * period)) for number in range(4)]
    if (np.asarray(states.updates) != len(timings) * period).any():
        raise FloatingPointError("a run met a fault, so the timings are of fewer updates")
    each = statistics.median(timings[1:]) / period
    return [Result(name, 1e3 * each, "ms"), Result(f"{name}.compile", compiling, "s")]


def model_error(
    config: RunConfig, await_turn: Turn, states: int = _STATES, target: Device | None = None
) -> list[Result]:
    """Measures the tuned path's maximum error from float32 with plain attention, relative to a state's maximum."""
    engine = with_random_weights(plan_run(config, target=target).engine)
    tuned, text = engine.agent, sample_states(states)
    assert isinstance(tuned.backbone, Pretrained)
    plain = dataclasses.replace(tuned.backbone, dtype="float32", kernel="plain")
    exact = tuned.replace(backbone=plain, packed=None, frozen=jax.tree.map(jnp.float32, tuned.frozen))
    adapters = jax.jit(plain.init_adapters)(None, jax.random.key(0))

    @jax.jit
    def outputs(agent: Any, adapters: Any, text: Any) -> Any:
        return agent.map(lambda agent, rows: agent.backbone.score(agent.frozen, adapters, *agent.tokens(rows)), text)

    found, wanted = (jax.device_get(outputs(agent, adapters, text)) for agent in (tuned, exact))
    await_turn()

    def gap(x: np.ndarray, y: np.ndarray) -> float:
        x, y = (np.where(text.offered[..., None], one.reshape(*text.offered.shape, -1), 0) for one in (x, y))
        return 100 * float(np.max(np.abs(x - y).max(axis=(1, 2)) / np.abs(y).max(axis=(1, 2))))

    return [Result(f"error.{name}", gap(x, y), "%") for name, x, y in zip(found._fields, found, wanted, strict=True)]


def with_random_weights(engine: Engine) -> Engine:
    backbone, shapes = engine.agent.backbone, engine.agent.frozen
    if not isinstance(backbone, Pretrained):
        return engine
    # T5 folds the attention scale into its query weights. Unscaled random ones would magnify rounding error.
    scale = backbone.architecture.head_width**-0.5 / backbone.architecture.attention_scale

    def scaled(path: Any, weight: jax.Array) -> jax.Array:
        return weight * scale if "query" in jax.tree_util.keystr(path) else weight

    frozen = jax.tree.map_with_path(scaled, random_weights(shapes))
    return engine.replace(agent=engine.agent.replace(frozen=engine.agent.batching.place_frozen(frozen)))
