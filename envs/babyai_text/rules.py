"""The dynamics of one BabyAI-Text episode."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from magellax.envs.babyai_text.things import AHEAD, CARRIED, FIRST_BOX, FIRST_DOOR, GONE, NOTHING, SIDE, Goal
from magellax.envs.core import Outcome

ACTIONS = ("turn left", "turn right", "go forward", "pick up", "drop", "toggle")
LEFT, RIGHT, FORWARD, PICK_UP, DROP, TOGGLE = range(6)


class Scene(NamedTuple):
    """The agent's pose and the objects' positions."""

    agent: jax.Array  # int32: a cell
    direction: jax.Array  # int32
    cells: jax.Array  # int32[10]: a cell, CARRIED or GONE

    @property
    def front(self) -> jax.Array:
        return self.agent + jnp.asarray(AHEAD)[self.direction]


class Level(NamedTuple):
    kinds: jax.Array  # int32[10], with NOTHING in an unused slot
    scene: Scene


class State(NamedTuple):
    goal: Goal
    kinds: jax.Array  # int32[10]
    scenes: Scene  # [history, ...], the present one last
    actions: jax.Array  # int32[history]: the action that led to each scene
    remembered: jax.Array  # int32[10]: object positions at the reset or the latest `drop`
    fetched: jax.Array  # bool: an A object has been picked up
    solved: jax.Array  # bool
    steps: jax.Array  # int32
    limit: jax.Array  # int32

    @property
    def scene(self) -> Scene:
        return jax.tree.map(lambda x: x[-1], self.scenes)


def start(goal: Goal, level: Level, limit: jax.Array, history: int) -> State:
    return State(
        goal=goal,
        kinds=level.kinds,
        scenes=jax.tree.map(lambda x: jnp.broadcast_to(x, (history, *x.shape)), level.scene),
        actions=jnp.zeros(history, jnp.int32),
        remembered=level.scene.cells,
        fetched=jnp.bool(False),
        solved=jnp.bool(False),
        steps=jnp.int32(0),
        limit=limit,
    )


def step(state: State, action: jax.Array) -> tuple[State, Outcome]:
    """Take one action. A finished episode stays as it is and earns no more reward."""
    running = ~state.solved & (state.steps < state.limit)
    state = jax.tree.map(lambda new, old: jnp.where(running, new, old), _act(state, action), state)
    success = running & state.solved
    earned = jnp.where(success, reward(state.steps, state.limit), 0).astype(jnp.float32)
    return state, Outcome(earned, success, state.solved, ~state.solved & (state.steps >= state.limit))


def reward(steps: Any, limit: Any) -> Any:
    """Return the reward for a success at this step."""
    return 1 - 0.9 * (steps / limit)


def kind_at(kinds: jax.Array, cells: jax.Array, cell: jax.Array | int) -> jax.Array:
    return jnp.where(cells == cell, kinds, NOTHING).max()


def _act(state: State, action: jax.Array) -> State:
    goal, kinds, before = state.goal, state.kinds, state.scene
    front = before.front
    faced, held = kind_at(kinds, before.cells, front), kind_at(kinds, before.cells, CARRIED)
    free = (faced == NOTHING) & _is_floor(front)

    takes = (action == PICK_UP) & (held == NOTHING) & (faced != NOTHING) & (faced < FIRST_DOOR)
    drops = (action == DROP) & (held != NOTHING) & free
    breaks = (action == TOGGLE) & (faced >= FIRST_BOX) & (faced < FIRST_DOOR)
    opens = (action == TOGGLE) & (faced >= FIRST_DOOR) & (held == faced - FIRST_DOOR)
    cells = jnp.where(drops & (before.cells == CARRIED), front, before.cells)
    cells = jnp.where((takes | breaks) & (before.cells == front), jnp.where(takes, CARRIED, GONE), cells)
    scene = Scene(
        agent=jnp.where((action == FORWARD) & free, front, before.agent),
        direction=(before.direction + (action == RIGHT) - (action == LEFT)) % 4,
        cells=cells,
    )

    remembered = jnp.where(action == DROP, cells, state.remembered)
    fetched = state.fetched | (takes & (faced == goal.a))
    is_b, gap = kinds == goal.b, jnp.abs(cells - front)
    by_family = (
        kind_at(kinds, cells, scene.front) == goal.a,
        fetched,
        opens,
        drops & (held == goal.a) & (is_b & ((gap == 1) | (gap == SIDE))).any(),
        fetched & (is_b & (remembered == scene.front)).any(),
    )
    scenes, actions = jax.tree.map(_push, (state.scenes, state.actions), (scene, jnp.asarray(action, jnp.int32)))
    return state._replace(
        scenes=scenes,
        actions=actions,
        remembered=remembered,
        fetched=fetched,
        solved=jax.lax.select_n(goal.family, *by_family),
        steps=state.steps + 1,
    )


def _is_floor(cell: jax.Array) -> jax.Array:
    x, y = cell % SIDE, cell // SIDE
    return (x > 0) & (x < SIDE - 1) & (y > 0) & (y < SIDE - 1)


def _push(history: jax.Array, newest: jax.Array) -> jax.Array:
    return jnp.concatenate([history[1:], newest[None]])
