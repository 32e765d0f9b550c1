"""The preflight: it checks a sweep's settings and estimates their cost from shapes, with no training step compiled."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from magellax.engine.hosted import needs_host
from magellax.envs.tracing import explained_tracers
from magellax.experiments.config.choices import is_builtin
from magellax.experiments.config.stored import stored_config
from magellax.experiments.run.assembly import plan_run
from magellax.experiments.run.costs import CostEstimate
from magellax.experiments.runtime import memory_limit, start_runtime, usable_cores
from magellax.experiments.sweep.layout import Cost, Machine, Preflight, workers_per_device
from magellax.models.device import Device


@explained_tracers()
def run_preflight(
    samples: Mapping[int, tuple[Mapping[str, Any], str | None]],
    kind: str,
    workers: int | None = None,
    timed: bool = False,
) -> Preflight:
    """Check the samples from `preflight_request`. A run that could never start raises ValueError.

    Times are 0 unless `timed`, as only a dry run shows them and each takes a second to find.
    """
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # runs may be training on this GPU
    device = start_runtime(1, kind=kind)[0]
    machine = Machine(
        device.platform, device.device_kind, jax.local_device_count(), usable_cores(), memory_limit(device)
    )
    width = max(settings["devices"] or 1 for settings, _ in samples.values())
    target, sharing = Device.of(device), workers_per_device(machine, workers or 1, width)
    target = dataclasses.replace(target, memory=target.memory and target.memory // sharing)
    return Preflight(machine, {group: _group_cost(*sample, target, timed) for group, sample in samples.items()})


def _group_cost(settings: Mapping[str, Any], goal_folder: str | None, target: Device, timed: bool) -> Cost:
    config = dataclasses.replace(stored_config(settings).anywhere(), devices=1)
    engine, goals = plan_run(config, folder=None if goal_folder is None else Path(goal_folder), target=target)
    estimate = CostEstimate(config, engine, goals[0])
    memory = estimate.memory
    return Cost(
        shared_bytes=memory.frozen + memory.process,
        # The estimate has two copies of the state. In a batch, a third may wait for its save during the steps.
        run_bytes=memory.state * (1.5 if target.is_accelerator else 1) + memory.activations + memory.batches,
        unit_seconds=estimate.unit_seconds if timed else 0,
        # A curriculum that plays episodes does so when its own run is due. Under `vmap`, it would at every step.
        batches_well=is_builtin(config.model)
        and not config.keep_best
        and not any(curriculum.plays_episodes for curriculum in engine.curricula)
        and not needs_host(engine),
    )
