"""Changing a run's goals between chunks, and branching a run. The input state is never donated."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from magellax.engine.curricula import Curriculum, Draws
from magellax.engine.rollout import Rollout
from magellax.engine.state import Engine, TrainState
from magellax.engine.step import reset_collector, untaught_state
from magellax.envs import Environment, GoalList, GoalSpace

__all__ = ["branch_state", "extend_goals", "replace_goals", "shift_goals"]

Roles = frozenset[str | None]
"""Some of a run's curricula: None is the one that draws goals, and a name is a watcher."""

_CHANGE_STREAM = 2**31  # folded into the run's key; large, to avoid the indices of a step's key split


def replace_goals(engine: Engine, state: TrainState, rows: np.ndarray) -> TrainState:
    """Train on `rows` [goals, width] alone from here on. Episodes in progress are dropped, and nothing recompiles."""
    return _keep_and_add(engine, state, 0, rows)


def extend_goals(engine: Engine, state: TrainState, rows: np.ndarray) -> TrainState:
    """Append those of `rows` [goals, width] that are new. Every goal keeps its index, and nothing recompiles."""
    return _keep_and_add(engine, state, int(state.goals.size), rows)


def shift_goals(engine: Engine, state: TrainState, shift: str) -> TrainState:
    """Apply the environment's `shift` to the goals, without resetting the curriculum.

    Every goal keeps its index, and episodes in progress end under the old rules.
    """
    _listed(state.goals)
    assert isinstance(state.goals, GoalList)
    rows = shifted(engine.env, np.asarray(state.goals.rows), shift)
    state = state.replace(goals=engine.agent.batching.place(state.goals.replace(rows=rows)))
    return apply_bounds(engine, state) if engine.curriculum.excludes_goals() else state


def shifted(env: Environment, rows: np.ndarray, shift: str) -> np.ndarray:
    if not hasattr(env, "shift"):
        raise ValueError(f"this environment has no shifts, such as {shift}; shifting-zoo has")
    return env.shift(rows, shift)


def apply_bounds(engine: Engine, state: TrainState) -> TrainState:
    """Apply the curriculum's goal filters again, after they or the goals' text have changed."""
    engine.check(state.goals)
    return state.replace(curriculum=_moved(engine, state, state.goals, int(state.goals.size), changed=True).curriculum)


def branch_state(engine: Engine, state: TrainState, goals: GoalSpace | None = None, *, parent: Engine) -> TrainState:
    """Adapt a state of `parent` to an engine with a different curriculum or watchers, and optionally new `goals`.

    The policy, learner, estimator, counters and key are kept. A curriculum or watcher keeps its state if `parent` ran
    one of the same class and static settings, in either role. New goals act as in `replace_goals`, or as in
    `extend_goals` if they start with the old ones. Their capacity may differ. Episodes in progress are dropped if the
    curriculum changes and either one tags its draws, as the new one could not read their tags.
    """
    goals = state.goals if goals is None else goals
    engine.check(goals)
    wanted = _check_same_agent(engine, parent, state, goals)
    tagged = any(_structure(one.collector) != _structure(_untagged(one.collector)) for one in (state, wanted))
    restart = tagged and _structure(engine.curriculum) != _structure(parent.curriculum)
    parents = _by_role(parent.curriculum, parent.watchers)
    stored, memories = _by_role(state.curriculum, state.watchers), {}
    for role, curriculum in (roles := _by_role(engine.curriculum, engine.watchers)).items():
        if alike := [name for name, other in parents.items() if _structure(other) == _structure(curriculum)]:
            memories[role] = stored[role if role in alike else alike[0]]
    state = state.replace(
        curriculum=memories.get(None), watchers={name: memories.get(name) for name in engine.watchers}
    )
    kept = int(state.goals.size) if _starts_with(goals, state.goals) else 0
    changed = kept != int(goals.size) or goals.capacity != state.goals.capacity
    fresh = frozenset(roles.keys() - memories.keys())
    return _moved(engine, state, goals, kept, changed=changed, fresh=fresh, restart=restart)


def _by_role(curriculum: Any, watchers: dict[str, Any]) -> dict[str | None, Any]:
    return dict([(None, curriculum), *watchers.items()])


def _keep_and_add(engine: Engine, state: TrainState, kept: int, rows: np.ndarray) -> TrainState:
    """Keep the first `kept` goals, and add each of `rows` that is not among them."""
    old, rows, capacity = _listed(state.goals), np.asarray(rows), state.goals.capacity
    if rows.shape[1:] != old.shape[1:] or rows.dtype.kind not in "iu":
        raise ValueError(
            f"goals must be integers of shape [goals, {old.shape[1]}], but got {rows.dtype}{list(rows.shape)}"
        )
    for row in rows:
        engine.env.format_goal(row)  # it raises on an invalid goal, which the device would silently clamp
    rows = np.concatenate([old[:kept], rows.astype(np.int32)])
    rows = rows[np.sort(np.unique(rows, axis=0, return_index=True)[1])]
    if len(rows) > capacity:
        raise ValueError(
            f"{len(rows):,} goals do not fit in this run's capacity of {capacity:,} (it holds {len(old):,} now); "
            "start with room to spare, as in GoalList.of(rows, capacity), or move to a larger list with branch_state"
        )
    engine.check(goals := GoalList.of(rows, capacity))
    return _moved(engine, state, goals, kept, changed=kept != len(rows))


def _moved(
    engine: Engine,
    state: TrainState,
    goals: GoalSpace,
    kept: int,
    *,
    changed: bool,
    fresh: Roles = frozenset(),
    restart: bool = False,
) -> TrainState:
    """Move a state onto `goals`, of which the first `kept` are its own. The curricula in `fresh` start again."""
    place = engine.agent.batching.place
    state, count = place((state.replace(goals=goals), np.int32(kept)))
    return place(_rebuild(engine, state, count, changed=changed, restart=restart or kept == 0, fresh=fresh))


@partial(jax.jit, static_argnames=("changed", "restart", "fresh"))
def _rebuild(
    engine: Engine, state: TrainState, kept: jax.Array, *, changed: bool, restart: bool, fresh: Roles
) -> TrainState:
    curriculum_key, play_key = jax.random.split(jax.random.fold_in(jax.random.wrap_key_data(state.key), _CHANGE_STREAM))

    def follow(role: str | None, curriculum: Curriculum, memory: Any) -> Any:
        context = engine.context(state, curriculum)
        if role in fresh:
            return curriculum.init(context, curriculum_key)
        return curriculum.goals_changed(memory, context, kept, curriculum_key) if changed else memory

    state = state.replace(
        curriculum=follow(None, engine.curriculum, state.curriculum),
        watchers={name: follow(name, watcher, state.watchers[name]) for name, watcher in engine.watchers.items()},
    )
    if not restart:
        return state
    learner = jax.tree.map(_blank_unfinished, state.learner, is_leaf=lambda part: isinstance(part, Rollout))
    return reset_collector(engine, state.replace(learner=learner), play_key)


def _blank_unfinished(part: Any) -> Any:
    """Zero the learner's pending steps of dropped episodes, or they would get the next episode's rewards."""
    if not isinstance(part, Rollout):
        return part
    finished = jnp.cumsum(part.outcome.done[::-1], axis=0)[::-1] > 0  # [time, envs]
    return jax.tree.map(lambda x: jax.vmap(jax.vmap(jnp.where))(finished, x, jnp.zeros_like(x)), part)


def _listed(goals: GoalSpace) -> np.ndarray:
    if not isinstance(goals, GoalList):
        raise ValueError(
            f"only a GoalList can change in mid-run, and this run's {goals.capacity:,} goals are not listed; "
            "use branch_state to move it to another goal space"
        )
    return np.asarray(goals.rows)[: int(goals.size)]


def _starts_with(goals: GoalSpace, old: GoalSpace) -> bool:
    if isinstance(goals, GoalList) and isinstance(old, GoalList):
        return np.array_equal(_listed(goals)[: int(old.size)], _listed(old))
    leaves = jax.tree.leaves(goals), jax.tree.leaves(old)
    return _structure(goals) == _structure(old) and all(map(np.array_equal, *leaves))


def _check_same_agent(engine: Engine, parent: Engine, state: TrainState, goals: GoalSpace) -> TrainState:
    """Refuse a state that `engine` cannot take over. Return the shapes of one that it can."""
    if engine.env != parent.env:
        raise ValueError(f"a branch must keep its parent's environment, {parent.env}, but has {engine.env}")
    wanted = jax.eval_shape(untaught_state, engine, goals, np.uint32(0))
    parts = {"policy": "model and agent", "collector": "rollout", "learner": "learner", "estimator": "estimator"}
    for part, settings in parts.items():
        ours, theirs = _untagged((getattr(wanted, part), getattr(state, part)))
        if _structure(ours) != _structure(theirs) or _shapes(ours) != _shapes(theirs):
            raise ValueError(f"the parent's state does not fit the branch; give both the same {settings} settings")
    return wanted


def _untagged(tree: Any) -> Any:
    def are_draws(part: Any) -> bool:
        return isinstance(part, Draws)

    return jax.tree.map(lambda part: part._replace(source=None) if are_draws(part) else part, tree, is_leaf=are_draws)


def _structure(tree: Any) -> Any:
    """Return the class and treedef, as JAX's treedef comparison ignores a dataclass's class."""
    return type(tree), jax.tree.structure(tree)


def _shapes(tree: Any) -> list[Any]:
    return [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(tree)]
