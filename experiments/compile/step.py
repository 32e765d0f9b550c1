"""Ahead-of-time compilation of a run's step for an absent GPU. It needs only shapes, so it reads no weights."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from magellax.engine import Engine, TrainState
from magellax.engine.collectors import HostPlayed
from magellax.engine.hosted import needs_host, propose
from magellax.engine.state import on_all_devices
from magellax.engine.step import step, untaught_state
from magellax.experiments.compile.targets import Target
from magellax.experiments.config import RunConfig
from magellax.experiments.run.compiler import DETERMINISTIC
from magellax.experiments.run.costs import CostEstimate, plan_to_fit
from magellax.experiments.run.programs import lower_step

# The program is never run, so its machine code need not be optimized. The kernels and their order stay the same.
_NEVER_RUN: dict[str, Any] = {"xla_gpu_disable_gpuasm_optimizations": True, "xla_backend_optimization_level": 0}
if jax.__version_info__ >= (0, 12):  # these versions would ask the absent GPU for cuDNN's plans
    _NEVER_RUN["xla_gpu_experimental_disable_binary_libraries"] = True


class Compiled(NamedTuple):
    estimate: CostEstimate  # the one that `train` checks against memory
    text: str  # the optimized HLO
    argument_bytes: int  # on one device: the frozen weights, the tables and the state
    working_bytes: int


def compile_step(config: RunConfig, target: Target, runs: int = 1) -> Compiled:
    """Compile the training loop for `target` as `train` would, or as a sweep would for several `runs`."""
    on_host = dataclasses.replace(config, platform="cpu", devices=config.devices or 1)
    plan, estimate = plan_to_fit(on_host, runs, target=target.device)
    state = jax.eval_shape(untaught_state, plan.engine, plan.goals[0], np.uint32(0))
    engine = _on_target(plan.engine, target)
    state = _shapes(state, engine.agent.batching.sharding)
    lowered = _both_phases.lower(engine, state, 0) if needs_host(engine) else lower_step(engine, state, runs)
    options: dict[str, Any] = _NEVER_RUN | (DETERMINISTIC if config.deterministic else {})
    program: Any = lowered.compile(options)
    memory = program.memory_analysis()
    working = memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return Compiled(estimate, program.as_text(), memory.argument_size_in_bytes, working)


@partial(jax.jit, donate_argnames="state")
def _both_phases(engine: Engine, state: TrainState, updates: int) -> TrainState:
    """The two programs of a run with rewards from Python, as one loop. The barrier stands for the host's turn."""

    def update(state: TrainState) -> TrainState:
        proposal = jax.lax.optimization_barrier(propose(engine, state))
        if isinstance(engine.collector, HostPlayed):
            proposal = engine.collector.without_host(engine.agent, proposal)
        return on_all_devices(step)(engine, state.replace(collector=proposal))

    return jax.lax.while_loop(lambda state: state.updates < updates, update, state)


def _on_target(engine: Engine, target: Target) -> Engine:
    """Replace the engine's arrays with shapes sharded on the target's devices."""
    mesh = engine.agent.batching.mesh
    devices = np.reshape(target.absent_devices(mesh.size), mesh.devices.shape)
    batching = dataclasses.replace(engine.agent.batching, mesh=Mesh(devices, mesh.axis_names))
    engine = _shapes(engine, batching.sharding)
    return engine.replace(
        agent=engine.agent.replace(batching=batching, frozen=batching.place_frozen(engine.agent.frozen))
    )


def _shapes(tree: Any, sharding: NamedSharding) -> Any:
    def shape(leaf: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding, weak_type=leaf.weak_type)

    return jax.tree.map(shape, jax.eval_shape(lambda tree: tree, tree))
