"""The first state of a run that starts from another run's checkpoint. The parent is only ever read."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from magellax.engine import Engine, TrainState
from magellax.engine.checkpoint import Checkpoints, fingerprint, state_template
from magellax.engine.evaluation import clear_metrics
from magellax.engine.goal_change import branch_state
from magellax.envs import GoalSpace
from magellax.experiments.config import RunConfig
from magellax.experiments.config.resolve import check_branch
from magellax.experiments.config.stored import read_config
from magellax.experiments.run.assembly import goal_stages
from magellax.experiments.run.history import Progress, find_checkpoint, lost_checkpoint, reached
from magellax.experiments.storage import migration
from magellax.experiments.storage.folder import CHECKPOINTS, SUMMARY, RunFolder


def start_branch(
    config: RunConfig, engine: Engine, goals: Sequence[GoalSpace], warn: Callable[[str], None]
) -> tuple[TrainState, Progress, dict[str, Any]]:
    """Return the branch's first state, its progress, and the `parent` entry of its config.json."""
    folder = RunFolder(Path(str(config.branch_from)))
    parent, summary, budget = read_config(folder), folder.read_json(SUMMARY), config.budget
    check_branch(parent, config)
    parent_engine = engine.replace(curriculum=parent.curriculum, watchers=parent.watch)
    parent_goals = goal_stages(engine.env, parent)
    template = state_template(parent_engine, parent_goals[0])
    checkpoints = Checkpoints(folder.path / CHECKPOINTS, fingerprint(engine))
    step = find_checkpoint(checkpoints, config.checkpoint, budget.clock)
    restored = checkpoints.restore(template, warn, step, migration.arrays)
    if config.checkpoint is None and (lost := lost_checkpoint(folder.path, summary, restored)):
        raise ValueError(lost)
    if restored is None:
        raise ValueError(f"{folder.path} has no checkpoint to branch from; train it first")
    episodes, at = int(restored.state.episodes), reached(restored, budget.clock)
    if budget.length <= at:
        raise ValueError(f"a branch counts its parent's {budget.words(at)} too; ask for more with {budget.flag}")
    origin = {"folder": str(folder.path), "episodes": episodes, budget.clock: at, "state_digest": checkpoints.digest}

    state = clear_metrics(restored.state)
    if config.seed != parent.seed:
        key = jax.random.fold_in(jax.random.wrap_key_data(state.key), config.seed)
        state = state.replace(key=jax.random.key_data(key))
    changes = sum(change.at <= at for change in config.changes)
    # With the goals that its parent was given, a branch also keeps those that the parent has proposed.
    given = jax.tree.leaves(goals[changes]), jax.tree.leaves(parent_goals[restored.notes["changes"]])
    same = bool(given[0]) and len(given[0]) == len(given[1]) and all(map(np.array_equal, *given))
    state = branch_state(
        engine, engine.agent.batching.place(state), None if same else goals[changes], parent=parent_engine
    )
    # The parent's extra episodes stay paid for. A new curriculum counts its own from where its state starts.
    before, played = Progress.of(restored.notes), int(engine.curriculum.evaluation_episodes(state.curriculum))
    spent = Progress(episodes=episodes, env_steps=before.env_steps, extra_steps=before.extra_steps)
    return (
        state,
        spent._replace(evaluated_at=at, changes=changes, seconds=before.seconds, extra_episodes=played),
        origin,
    )
