"""From a config to the engine and the goals that it describes."""

from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from magellax.engine import Engine
from magellax.engine.evaluation import places
from magellax.envs import Environment, GoalList, GoalSpace
from magellax.envs.simulated import Simulated
from magellax.experiments.config import RunConfig
from magellax.experiments.config.choices import environment, is_builtin
from magellax.experiments.goals.simulation import simulated_environment, simulating
from magellax.experiments.runtime import start_runtime
from magellax.models import Backbone
from magellax.models.backbone import Weights
from magellax.models.builtin import SIZES, BuiltinSettings, load_builtin, load_builtin_for_text
from magellax.models.pretrained import describe_pretrained, load_pretrained


class Plan(NamedTuple):
    """A run before its weights are read: a pretrained model's `engine.agent.frozen` holds only shapes."""

    engine: Engine
    goals: list[GoalSpace]  # at the start, then after each goal change


def plan_run(config: RunConfig, folder: Path | None = None, *, training: bool = True) -> Plan:
    """Start JAX and check everything that can be checked cheaply. `load_weights` makes the engine usable."""
    devices = start_runtime(config.devices, builtin=is_builtin(config.model))
    env = simulated_environment(config, folder, training=training) or environment(config.env)
    goals = goal_stages(env, config)
    for curriculum in (config.curriculum, *config.watchers):
        curriculum.check(goals[0])
    backbone, frozen = _describe(config, env)
    engine = Engine.build(
        env,
        backbone,
        None,
        agent=config.agent,
        rollout=config.rollout,
        learner=config.learner,
        estimator=config.estimator,
        curriculum=config.curriculum,
        watchers=config.watch,
        devices=devices,
    )
    return Plan(_with_frozen(simulating(engine), frozen), goals)


def load_weights(engine: Engine, config: RunConfig) -> Engine:
    if isinstance(config.backbone, BuiltinSettings):
        return engine
    return _with_frozen(engine, load_pretrained(config.model, config.backbone)[1])


def goal_stages(env: Environment, config: RunConfig) -> list[GoalSpace]:
    """The goals at the start and after each change. All have one capacity, so that no change recompiles the step."""
    if not config.changes:
        return [env.goal_space(config.goals)]
    stages = [_listed(env, config.goals)]
    for change in config.changes:
        rows = _listed(env, change.goals)
        if change.kind == "extend":
            new = rows[places(GoalList.of(stages[-1]), rows) < 0]
            if not len(new):
                raise ValueError(f"the run has every goal of {change.goals} by then; extend it with another set")
            rows = np.concatenate([stages[-1], new])
        stages.append(rows)
    return [GoalList.of(rows, max(map(len, stages))) for rows in stages]


def _listed(env: Environment, name: str | None) -> np.ndarray:
    goals = env.goal_space(name)
    if not isinstance(goals, GoalList):
        raise ValueError(f"goal_changes needs listed goal sets, and {name} is not one; branch a new run onto it")
    return np.asarray(goals.rows)[: int(goals.size)]


def _describe(config: RunConfig, env: Environment) -> tuple[Backbone, Weights]:
    if isinstance(config.backbone, BuiltinSettings):
        if isinstance(env, Simulated):
            return load_builtin_for_text(config.model, config.backbone, env.phrases)
        return load_builtin(config.model, config.backbone, env.phrases, env.longest_text)
    try:
        return describe_pretrained(config.model, config.backbone)
    except ValueError as error:
        if "/" in config.model:
            raise
        raise ValueError(f"{error}. The built-in models are {', '.join(SIZES)}") from error


def _with_frozen(engine: Engine, frozen: Weights) -> Engine:
    batching = engine.agent.batching

    def place(leaf: jax.Array | jax.ShapeDtypeStruct) -> jax.Array | jax.ShapeDtypeStruct:
        is_shape = isinstance(leaf, jax.ShapeDtypeStruct)
        return (
            jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=batching.sharding)
            if is_shape
            else batching.place(leaf)
        )

    return engine.replace(agent=engine.agent.replace(frozen=jax.tree.map(place, frozen)))
