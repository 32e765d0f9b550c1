"""The preflight: it checks a sweep's settings and estimates their cost from shapes, with no training step compiled."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from magellax.engine.collectors import HostScored
from magellax.envs.tracing import explained_tracers
from magellax.experiments.config.choices import is_builtin
from magellax.experiments.config.stored import stored_config
from magellax.experiments.run import costs
from magellax.experiments.run.assembly import Plan, check_curricula, plan_run, with_settings
from magellax.experiments.runtime import memory_limit, start_runtime, usable_cores
from magellax.experiments.scenarios import FROM_FILE
from magellax.experiments.sweep.layout import Cost, Machine, Preflight, workers_per_device
from magellax.models.device import Device


@explained_tracers()
def run_preflight(
    samples: Mapping[int, tuple[Mapping[str, Any], str | None]], kind: str, workers: int | None = None
) -> Preflight:
    """Check the samples from `preflight_request`. A run that could never start raises ValueError."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # runs may be training on this GPU
    device = start_runtime(1, kind=kind)[0]
    machine = Machine(
        device.platform, device.device_kind, jax.local_device_count(), usable_cores(), memory_limit(device)
    )
    width = max(settings["devices"] or 1 for settings, _ in samples.values())
    target, sharing = Device.of(device), workers_per_device(machine, workers or 1, width)
    target = dataclasses.replace(target, memory=target.memory and target.memory // sharing)
    peak = costs.product_rate(512 if device.platform == "cpu" else 4096)
    plans: dict[Any, Plan] = {}
    needs = {}
    for group, (settings, goal_folder) in samples.items():
        config = dataclasses.replace(stored_config(settings).anywhere(), devices=1)
        shapes_agent = hasattr(config.learner, "wrap_agent") or config.env in FROM_FILE
        shared = (
            config.env,
            config.goals,
            config.goal_changes,
            config.model,
            config.backbone,
            config.agent,
            config.text,
            config.reward,
            (config.learner, config.rollout) if shapes_agent else None,
        )
        if shared not in plans:
            plans[shared] = plan_run(config, folder=None if goal_folder is None else Path(goal_folder), target=target)
        engine, goals = with_settings(plans[shared].engine, config), plans[shared].goals[0]
        curricula = (config.curriculum, *config.watchers)
        check_curricula(config, goals)
        memory, builtin = (
            costs.estimate_memory(engine, goals, costs.state_shapes(engine, goals)),
            is_builtin(config.model),
        )
        needs[group] = Cost(
            shared_bytes=memory.frozen + memory.process,
            # The estimate has two copies of the state. In a batch, a third may wait for its save during the steps.
            run_bytes=memory.state * (1 if device.platform == "cpu" else 1.5) + memory.activations + memory.batches,
            episode_seconds=costs.run_flops(engine, goals, config) / config.episodes / costs.usual_rate(config, peak),
            # A curriculum that plays episodes does so when its own run is due. Under `vmap`, it would at every step.
            batches_well=builtin
            and not config.keep_best
            and not any(curriculum.plays_episodes for curriculum in curricula)
            and not isinstance(engine.collector, HostScored),
        )
    return Preflight(machine, needs)
