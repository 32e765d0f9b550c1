"""The town's dynamics: people walk and talk, then zombies wander or attack. No zombie enters one place, the haven."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from magellax.envs.town.maps import FAR, NOWHERE, Layout

STAY, FLEE, TALK, GO = range(4)  # GO + n walks toward place n
EARSHOT, CLOSE = 3, 3  # moves. A zombie that is not close is far off
ATTACK, CAUTION, BITE = 0.75, 0.05, 0.9  # P(attack), its drop per person in sight, and P(a bite kills)
DRIFT, RESTLESSNESS = 0.5, 0.05  # P(a wandering step is toward the zombie's haunt), and P(it picks a new haunt)


class TownState(NamedTuple):
    people: jax.Array  # int32[people]: cells
    alive: jax.Array  # bool[people]
    heading: jax.Array  # int32[people]: the place last walked toward, or the number of places
    heard: jax.Array  # int32[people]: the phrase said to each in the last step, or 0
    zombies: jax.Array  # int32[zombies]: cells. A town with no zombies has a dummy at NOWHERE
    haunts: jax.Array  # int32[zombies]: the places that they drift toward
    haven: jax.Array  # a place, which is never observed
    steps: jax.Array


class View(NamedTuple):
    """The people's observations. Each field is int32[people]."""

    place: jax.Array
    heading: jax.Array
    heard: jax.Array
    zombie_distance: jax.Array  # of the nearest in sight, or FAR
    infested: jax.Array  # a place in which a zombie is in sight, or the number of places
    company: jax.Array  # living people within earshot


def look_up(table: np.ndarray, *index: jax.Array) -> jax.Array:
    """Index a table and widen integers to int32. Tables have narrow dtypes so that they stay in the cache."""
    found = jnp.asarray(table).at[index].get(mode="promise_in_bounds")
    return found if table.dtype == bool else found.astype(jnp.int32)


def begin(layout: Layout, people: int, zombies: int, key: jax.Array) -> TownState:
    """Draw the initial state. People start in the street, and zombies in the middle of their haunts."""
    places, uniform = len(layout.places), jax.random.uniform(key, (1 + people + max(zombies, 1),))
    haven = _index(uniform[0], places)
    haunts = _other_place(haven, uniform[1 + people :], places)
    return TownState(
        people=look_up(layout.street, _index(uniform[1 : 1 + people], len(layout.street))),
        alive=jnp.ones(people, bool),
        heading=jnp.full(people, places, jnp.int32),
        heard=jnp.zeros(people, jnp.int32),
        zombies=look_up(layout.centres, haunts) if zombies else jnp.full(1, NOWHERE, jnp.int32),
        haunts=haunts,
        haven=haven,
        steps=jnp.int32(0),
    )


def perceive(layout: Layout, world: TownState) -> View:
    pairs, nowhere = (world.people[:, None], world.zombies), len(layout.places)
    distance = jnp.where(look_up(layout.sees, *pairs), look_up(layout.distance, *pairs), FAR)  # [people, zombies]
    inside = jnp.where(distance < FAR, look_up(layout.place, world.zombies), nowhere)
    return View(
        place=look_up(layout.place, world.people),
        heading=world.heading,
        heard=world.heard,
        zombie_distance=distance.min(axis=1),
        infested=inside.min(axis=1),
        company=(_distances(layout, world) <= EARSHOT).sum(axis=1),
    )


def advance(layout: Layout, world: TownState, actions: jax.Array, says: jax.Array, key: jax.Array) -> TownState:
    """Step the town. `says` is the phrase that each person would say by talking, or 0. The dead do nothing."""
    people, zombies = len(world.people), len(world.zombies)
    uniform = jax.random.uniform(key, (people + 5 * zombies,))
    world = _walk(layout, _talk(layout, world, actions, says), actions, uniform[:people])
    return _hunt(layout, world, uniform[people:].reshape(5, zombies))._replace(steps=world.steps + 1)


def _distances(layout: Layout, state: TownState) -> jax.Array:
    """Return int32[people, people]: the distance to each other living person, and FAR elsewhere."""
    others = state.alive & ~np.eye(len(state.people), dtype=bool)
    return jnp.where(others, look_up(layout.distance, state.people[:, None], state.people), FAR)


def _talk(layout: Layout, state: TownState, actions: jax.Array, says: jax.Array) -> TownState:
    """Let each person hear the nearest speaker within earshot."""
    gaps = jnp.where((actions == TALK) & (says != 0), _distances(layout, state), FAR)
    return state._replace(heard=jnp.where(state.alive & (gaps.min(axis=1) <= EARSHOT), says[gaps.argmin(axis=1)], 0))


def _walk(layout: Layout, state: TownState, actions: jax.Array, uniform: jax.Array) -> TownState:
    goes = state.alive & (actions >= GO)
    options = look_up(layout.moves, state.people)  # [people, 9]
    remaining = look_up(layout.distance, look_up(layout.centres, jnp.maximum(actions - GO, 0))[:, None], options)

    seen = look_up(layout.sees, state.people[:, None], state.zombies)
    gaps = look_up(layout.distance, state.zombies[:, None], options[:, None])  # [people, zombies, 9]
    safety = jnp.where(seen[..., None], gaps, FAR).min(axis=1)
    flees = state.alive & (actions == FLEE) & seen.any(axis=1)
    chosen = _best(options, jnp.where(goes[:, None], -remaining, safety), uniform)
    return state._replace(
        people=jnp.where(goes | flees, chosen, state.people), heading=jnp.where(goes, actions - GO, state.heading)
    )


def _hunt(layout: Layout, state: TownState, uniform: jax.Array) -> TownState:
    """Move the zombies. An attacker bites its target if that is adjacent, and otherwise walks toward it."""
    to_attack, to_bite, to_drift, to_leave, tie = uniform
    exposed = state.alive & (look_up(layout.place, state.people) != state.haven)
    pairs = state.zombies[:, None], state.people
    distance = jnp.where(look_up(layout.sees, *pairs) & exposed, look_up(layout.distance, *pairs), FAR)
    seen, target = (distance < FAR).sum(axis=1), distance.argmin(axis=1)
    attacks = (seen > 0) & (to_attack < ATTACK - CAUTION * seen)
    bites = attacks & (distance.min(axis=1) <= 1)
    killed = ((target[:, None] == jnp.arange(len(state.people))) & (bites & (to_bite < BITE))[:, None]).any(axis=0)

    options = look_up(layout.moves, state.zombies)
    aim = jnp.where(attacks, state.people[target], look_up(layout.centres, state.haunts))
    remaining = look_up(layout.distance, aim[:, None], options) * (attacks | (to_drift < DRIFT))[:, None]
    moved = _best(options, jnp.where(look_up(layout.place, options) == state.haven, -2 * FAR, -remaining), tie)
    other = _other_place(state.haven, jnp.minimum(to_leave / RESTLESSNESS, 1), len(layout.places))
    return state._replace(
        alive=state.alive & ~killed,
        zombies=jnp.where(bites, state.zombies, moved),
        haunts=jnp.where(to_leave < RESTLESSNESS, other, state.haunts),
    )


def _best(options: jax.Array, score: jax.Array, uniform: jax.Array) -> jax.Array:
    """Pick each row's option with the highest score, breaking ties uniformly."""
    tied = score == score.max(axis=1, keepdims=True)
    rank = (tied[:, None] & np.tri(tied.shape[1], k=-1, dtype=bool)).sum(axis=-1)
    return jnp.sum(options * (tied & (rank == _index(uniform, tied.sum(axis=1))[:, None])), axis=1)


def _other_place(haven: jax.Array, uniform: jax.Array, places: int) -> jax.Array:
    return (haven + 1 + _index(uniform, places - 1)) % places


def _index(uniform: jax.Array, count: jax.Array | int) -> jax.Array:
    return jnp.minimum((uniform * count).astype(jnp.int32), count - 1)
