"""Benchmarks of the whole training step with the built-in model."""

import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from magellax.engine import Engine, advance, check_health, init_state
from magellax.experiments.bench.measure import Result, compiled, median_seconds, on_accelerator, seconds
from magellax.experiments.bench.reference import reference_run
from magellax.experiments.config import RunConfig, make_config
from magellax.experiments.run.assembly import plan_run
from magellax.experiments.run.audit import Audit
from magellax.experiments.run.costs import step_bytes, step_flops
from magellax.experiments.storage.folder import RunFolder

NO_LIMIT = 2**31 - 1  # episodes


class Stepper:
    """Times a run one refresh period at a time, so that every timing includes one refresh."""

    def __init__(self, config: RunConfig, load: Callable[[Engine], Engine] = lambda engine: engine) -> None:
        engine, (self.goals,) = plan_run(config)
        self.engine = load(engine)
        self.state = init_state(self.engine, self.goals, config.seed)
        self.program, self.compile_seconds = compiled(advance, self.engine, self.state, 0, 0)
        self.env_steps = engine.env_steps
        self.advance(1)

    def seconds_per_step(self) -> float:
        updates = self.engine.estimator.refresh_every
        started = time.perf_counter()
        self.advance(updates)
        return (time.perf_counter() - started) / updates

    def median_seconds_per_step(self, repeats: int) -> float:
        return statistics.median(self.seconds_per_step() for _ in range(repeats))

    @property
    def bytes(self) -> int:
        return step_bytes(self.program)

    def advance(self, updates: int) -> None:
        self.state = self.program(self.engine, self.state, NO_LIMIT, updates)
        check_health(self.state)  # blocks on the device, and rejects a run that stopped early


def step_speed() -> list[Result]:
    """Measure the reference run's FLOP/s against a large matmul's, and steps/s for growing numbers of environments."""
    default = Stepper(reference_run())
    step_seconds = default.median_seconds_per_step(7)
    results = [
        Result("step.builtin", step_flops(default.engine, default.goals) / step_seconds, "FLOP/s", _matmul_rate()),
        Result("step.builtin.compile", default.compile_seconds, "s"),
        Result(f"step.builtin.envs-{default.engine.rollout.envs}", default.env_steps / step_seconds, "env steps/s"),
    ]
    for envs in (1024, 4096):
        wide = Stepper(reference_run({"rollout.envs": envs, "learner.batch_size": envs}))
        rate = wide.env_steps / wide.median_seconds_per_step(3 if on_accelerator() else 1)
        results.append(Result(f"step.builtin.envs-{envs}", rate, "env steps/s"))
    return results


def regulation_cost() -> list[Result]:
    """Time the self-regulated agent, with its audit log, against `frontier`, interleaved on 25k goals."""
    regulated, default = (Stepper(reference_run({"curriculum": name})) for name in ("self-regulated", "frontier"))
    regulated.advance(regulated.engine.estimator.refresh_every - 1)  # so that each timing ends with a reflection
    with tempfile.TemporaryDirectory() as folder:
        audit = Audit(regulated.engine, RunFolder(Path(folder)), {})
        audit.review(regulated.state)

        def audited() -> float:
            period = regulated.engine.estimator.refresh_every
            return regulated.seconds_per_step() + seconds(lambda: audit.review(regulated.state)) / period

        timings = [(audited(), default.seconds_per_step()) for _ in range(7)]
    ours, peer = (default.env_steps / statistics.median(column) for column in zip(*timings, strict=True))
    return [
        Result("step.self-regulated", ours, "env steps/s", peer),
        Result("step.self-regulated.compile", regulated.compile_seconds, "s"),
    ]


def town_step_speed(lives: int = 960, overrides: Mapping[str, Any] | None = None) -> list[Result]:
    """Time the preset `zombies` over its first `lives`."""

    def measured(config: RunConfig) -> tuple[float, float]:
        run = Stepper(config)
        each = int(run.state.episodes)
        updates = -(-lives // each)
        return updates * each / seconds(lambda: run.advance(updates)), run.compile_seconds

    ours, compiling = measured(make_config("zombies", overrides))
    return [Result("step.town", ours, "lives/s"), Result("step.town.compile", compiling, "s")]


def curriculum_scaling() -> list[Result]:
    """Time the reference run on all 19.5M goals against the same run on 25k, interleaved to cancel drift."""
    full, small = (Stepper(reference_run({"goals": goals})) for goals in ("full", "25k"))
    timings = [(full.seconds_per_step(), small.seconds_per_step()) for _ in range(7)]
    ours, peer = (full.env_steps / statistics.median(column) for column in zip(*timings, strict=True))
    return [
        Result("curriculum.scaling", ours, "env steps/s", peer),
        Result("curriculum.scaling.memory", 1e9 / full.bytes, "runs/GB", 1e9 / small.bytes),
        Result("curriculum.scaling.compile", full.compile_seconds, "s"),
    ]


def _matmul_rate() -> float:
    """Measure the FLOP/s of a float32 matmul at the step's precision, on all cores."""
    size = 8192 if on_accelerator() else 2048
    matrix = jax.random.normal(jax.random.key(0), (size, size))
    return 2 * size**3 / median_seconds(lambda: jnp.matmul(matrix, matrix), repeats=15)
