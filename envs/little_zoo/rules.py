"""The dynamics of one Little-Zoo episode. A goal is the row (verb, target, four objects)."""

from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from magellax.envs.core import Outcome
from magellax.envs.little_zoo.objects import CARNIVORE, FIRST_LABEL, HERBIVORE, KIND, PLANT, SUPPLY

VERBS = ("Grasp", "Grow")
GRASP, GROW = range(2)
CATEGORIES: tuple[str, ...] = ("impossible", "grasp", "grow_plant", "grow_herbivore", "grow_carnivore")

SLOTS = 4
HANDS = 2
GROUND, HELD, GONE = range(3)
NO_SLOT = -1

# [verb, kind of target], the kinds being supply, plant, herbivore, carnivore, furniture
STEP_LIMIT = np.array([[3, 3, 3, 3, 3], [10, 6, 10, 15, 10]], np.int32)


class State(NamedTuple):
    """An episode's state. It stores no positions: they all look alike, and none has two objects on the ground."""

    goal: jax.Array  # int32[6]
    location: jax.Array  # int32[4]: GROUND, HELD or GONE
    grown: jax.Array  # bool[4]
    underfoot: jax.Array  # int32: a slot, or NO_SLOT
    steps: jax.Array  # int32

    @property
    def objects(self) -> jax.Array:
        return self.goal[2:]

    @property
    def labels(self) -> jax.Array:
        """Each slot's label, as int32[4] indices into `LABELS`."""
        return jnp.where(self.grown, self.objects, jnp.asarray(FIRST_LABEL)[self.objects])


def reset(goal: jax.Array) -> State:
    return State(
        goal=jnp.asarray(goal, jnp.int32),
        location=jnp.full(SLOTS, GROUND, jnp.int32),
        grown=jnp.zeros(SLOTS, bool),
        underfoot=jnp.int32(NO_SLOT),
        steps=jnp.int32(0),
    )


def step(state: State, action: jax.Array) -> tuple[State, Outcome]:
    """Take one action. A padding row only costs a step. A finished episode stays as it is and earns no reward."""
    limit = jnp.asarray(STEP_LIMIT[:, KIND])[state.goal[0], state.goal[1]]
    running = ~_reached(state) & (state.steps < limit)
    state = _act(state, jnp.where(running, action, -1))._replace(steps=state.steps + running)
    reached = _reached(state)
    success = reached & running
    return state, Outcome(success.astype(jnp.float32), success, reached, ~reached & (state.steps >= limit))


def listing(state: State) -> jax.Array:
    """Return int32[4]: each slot's position among the ground objects and then the held ones, or NO_SLOT if gone.

    The prompt shows the objects in this order, and candidate i + 1 acts on the one at position i.
    """
    order = state.location * SLOTS + jnp.arange(SLOTS)
    position = sum((order[slot] < order).astype(jnp.int32) for slot in range(SLOTS))
    return jnp.where(state.location == GONE, NO_SLOT, position)


def pick(values: jax.Array, slot: jax.Array) -> jax.Array:
    """Return `values[slot]`, or -1 for NO_SLOT. XLA fuses four selects with their neighbours, but not a gather."""
    value = jnp.int32(-1)
    for i in range(SLOTS):
        value = jnp.where(slot == i, values[i], value)
    return value


def first(mask: jax.Array) -> jax.Array:
    """Return the lowest slot set in a bool[4] mask, or NO_SLOT."""
    slot = jnp.int32(NO_SLOT)
    for i in reversed(range(SLOTS)):
        slot = jnp.where(mask[i], i, slot)
    return slot


def category(goal: Any, xp: ModuleType = jnp) -> Any:
    """Map goals [..., 6] to indices into `CATEGORIES`. With `xp=numpy` it runs on the host and compiles nothing."""
    verb, target, objects = goal[..., 0], goal[..., 1], goal[..., 2:]
    kind, kinds = xp.asarray(KIND)[target], xp.asarray(KIND)[objects]
    can_grow = (kind >= PLANT) & (kind <= CARNIVORE)
    for food in (SUPPLY, PLANT, HERBIVORE):
        can_grow &= (kind <= food) | (kinds == food).any(-1)
    feasible = (objects == target[..., None]).any(-1) & ((verb == GRASP) | can_grow)
    return xp.where(feasible, xp.where(verb == GRASP, 1, 1 + kind), 0)


def _act(state: State, action: jax.Array) -> State:
    slots, labels = jnp.arange(SLOTS), state.labels
    named = first((action > 0) & (listing(state) == action - 1))
    where = pick(state.location, named)
    # An action is identified by its text, so among objects with the same label it means the lowest slot.
    chosen = first((labels == pick(labels, named)) & (state.location == where))

    grasps = (action == 0) & (state.underfoot != NO_SLOT) & ((state.location == HELD).sum() < HANDS)
    held_eats = (where == HELD) & _eats(state, chosen, state.underfoot)
    held_is_eaten = (where == HELD) & _eats(state, state.underfoot, chosen)
    eater = jnp.where(held_eats, chosen, jnp.where(held_is_eaten, state.underfoot, NO_SLOT))
    food = jnp.where(held_eats, state.underfoot, jnp.where(held_is_eaten, chosen, NO_SLOT))

    location = jnp.where(grasps & (slots == state.underfoot), HELD, state.location)
    location = jnp.where(slots == eater, GROUND, jnp.where(slots == food, GONE, location))
    underfoot = jnp.where((where == GROUND) | held_eats, chosen, jnp.where(grasps, NO_SLOT, state.underfoot))
    return state._replace(location=location, grown=state.grown | (slots == eater), underfoot=underfoot)


def _eats(state: State, eater: jax.Array, food: jax.Array) -> jax.Array:
    kinds = jnp.asarray(KIND)[state.objects]
    wants = jnp.where(~state.grown & (kinds >= PLANT) & (kinds <= CARNIVORE), kinds - 1, -1)
    feeds = jnp.where(state.grown | (kinds == SUPPLY), kinds, -1)
    return (pick(wants, eater) >= 0) & (pick(wants, eater) == pick(feeds, food))


def _reached(state: State) -> jax.Array:
    achieved = jnp.where(state.goal[0] == GRASP, state.location == HELD, state.grown)
    return (achieved & (state.objects == state.goal[1])).any()
