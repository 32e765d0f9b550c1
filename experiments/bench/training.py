"""Benchmarks of the whole training step."""

import statistics
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from magellax.engine import Engine, advance, check_health, init_state
from magellax.experiments.bench.measure import Result, compiled, median_seconds, on_accelerator, seconds
from magellax.experiments.config import RunConfig, make_config
from magellax.experiments.run.assembly import plan_run
from magellax.experiments.run.audit import Audit
from magellax.experiments.run.costs import CostEstimate, step_bytes
from magellax.experiments.storage.folder import RunFolder
from magellax.models.pretrained import Pretrained, random_weights

NO_LIMIT = 2**31 - 1  # episodes


def reference_run(overrides: Mapping[str, Any] | None = None) -> RunConfig:
    """A fixed workload, whose figures stay comparable when a default changes: the model `small` under `frontier`."""
    return make_config("mastery", {"curriculum": "frontier", "episodes": 100_000, **(overrides or {})})


class Stepper:
    """A run that is timed one refresh period at a time, so that every timing includes one refresh."""

    def __init__(self, config: RunConfig) -> None:
        engine, (goals,) = plan_run(config)
        self.engine, self.period = with_random_weights(engine), config.estimator.refresh_every
        self.estimate = CostEstimate(config, engine, goals)
        self.state = init_state(self.engine, goals, config.seed)
        self.program, self.compile_seconds = compiled(advance, self.engine, self.state, 0, 0)
        self.advance(1)

    def advance(self, updates: int) -> None:
        self.state = self.program(self.engine, self.state, NO_LIMIT, updates)
        check_health(self.state)  # blocks on the device, and rejects a run that stopped early

    def update_seconds(self, periods: int = 1) -> float:
        return statistics.median(seconds(self.advance, self.period) for _ in range(periods)) / self.period


def step_speed(name: str) -> Iterator[Result]:
    """Measure the reference run's FLOP/s against a large matmul's, and steps/s for growing numbers of environments."""
    run, size = Stepper(reference_run()), 8192 if on_accelerator() else 2048
    each, matrix = run.update_seconds(7), jax.random.normal(jax.random.key(0), (size, size))
    peak = 2 * size**3 / median_seconds(jnp.matmul, matrix, matrix, repeats=15)
    yield Result(name, run.estimate.update_flops() / each, "FLOP/s", peak, run.compile_seconds)
    yield Result(f"{name}.envs-{run.engine.rollout.envs}", run.engine.env_steps / each, "env steps/s")
    for envs in (1024, 4096):
        wider = {"rollout.envs": envs, "learner.batch_size": envs}
        run = Stepper(RunConfig.from_settings(reference_run().settings() | wider))  # no other setting follows the width
        each = run.update_seconds(3 if on_accelerator() else 1)
        yield Result(f"{name}.envs-{envs}", run.engine.env_steps / each, "env steps/s")


def regulation_cost(name: str) -> Iterator[Result]:
    """Time the self-regulated agent, with its audit log, against the default curriculum that it is built on."""
    run, peer = (Stepper(make_config("default", {"curriculum": one})) for one in ("self-regulated", "progress"))
    run.advance(run.period - 1)  # so that each timing ends with a reflection
    with tempfile.TemporaryDirectory() as folder:
        audit = Audit(run.engine, RunFolder(Path(folder)), {})
        audit.review(run.state)
        ours, theirs = _rates(lambda: run.update_seconds() + seconds(audit.review, run.state) / run.period, peer)
    yield Result(name, ours, "env steps/s", theirs, run.compile_seconds)


def curriculum_scaling(name: str) -> Iterator[Result]:
    """Time the reference run on all 19.5M goals against the same run on 25k."""
    run, peer = (Stepper(reference_run({"goals": goals})) for goals in ("full", "25k"))
    ours, theirs = _rates(run.update_seconds, peer)
    yield Result(name, ours, "env steps/s", theirs, run.compile_seconds)
    yield Result(f"{name}.memory", 1e9 / step_bytes(run.program), "runs/GB", 1e9 / step_bytes(peer.program))


def town_step_speed(name: str, lives: int = 960) -> Iterator[Result]:
    """Time the preset `zombies` over its first `lives`."""
    run = Stepper(make_config("zombies"))
    each = int(run.state.episodes)
    updates = -(-lives // each)
    yield Result(name, updates * each / seconds(run.advance, updates), "lives/s", None, run.compile_seconds)


def with_random_weights(engine: Engine) -> Engine:
    """Give a planned pretrained model weights, which take as long as its real ones."""
    backbone, shapes = engine.agent.backbone, engine.agent.frozen
    if not isinstance(backbone, Pretrained):
        return engine
    # T5 folds the attention scale into its query weights. Unscaled random ones would magnify rounding error.
    scale = backbone.architecture.head_width**-0.5 / backbone.architecture.attention_scale

    def scaled(path: Any, weight: jax.Array) -> jax.Array:
        return weight * scale if "query" in jax.tree_util.keystr(path) else weight

    frozen = jax.tree.map_with_path(scaled, random_weights(shapes))
    return engine.replace(agent=engine.agent.replace(frozen=engine.agent.batching.place_frozen(frozen)))


def _rates(update_seconds: Callable[[], float], peer: Stepper) -> list[float]:
    """Our env steps/s and the peer's, which has as many in an update. The timings are interleaved to cancel drift."""
    timings = [(update_seconds(), peer.update_seconds()) for _ in range(7)]
    return [peer.engine.env_steps / statistics.median(column) for column in zip(*timings, strict=True)]
