"""One world: people walk and talk, and then zombies wander or attack. One place is a haven, which no zombie enters."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from magellax.envs.town.maps import FAR, NOWHERE, Layout

STAY, FLEE, TALK, GO = range(4)  # GO + n walks toward place n
EARSHOT = 3  # moves
ATTACK, CAUTION, BITE = 0.75, 0.05, 0.9  # chances: to attack, less for each person seen, and to kill a neighbour
DRIFT, RESTLESSNESS = 0.5, 0.05  # chances: that a wandering step is toward the zombie's haunt, and of a new haunt


class TownState(NamedTuple):
    people: jax.Array  # int32[people]: cells
    alive: jax.Array  # bool[people]
    heading: jax.Array  # int32[people]: the place last walked toward, or the number of places
    heard: jax.Array  # int32[people]: the phrase said to each in the last step, or 0
    zombies: jax.Array  # int32[zombies]: cells. A world with none has one, at NOWHERE
    haunts: jax.Array  # int32[zombies]: the places that they drift toward
    haven: jax.Array  # nothing shows which place it is
    steps: jax.Array


class View(NamedTuple):
    """All that a person perceives. Each is int32[people]."""

    place: jax.Array
    heading: jax.Array
    heard: jax.Array
    zombie_distance: jax.Array  # of the nearest in sight, or FAR
    infested: jax.Array  # a place in which a zombie is in sight, or the number of places
    company: jax.Array  # living people within earshot


def look_up(table: np.ndarray, *index: jax.Array) -> jax.Array:
    """Tables are stored narrow, so that they stay in the cache."""
    found = jnp.asarray(table).at[index].get(mode="promise_in_bounds")
    return found if table.dtype == bool else found.astype(jnp.int32)


def begin(layout: Layout, people: int, zombies: int, key: jax.Array) -> TownState:
    """People start in the street, and zombies in the middle of their haunts."""
    places, chance = len(layout.places), jax.random.uniform(key, (1 + people + max(zombies, 1),))
    haven = _index(chance[0], places)
    haunts = _other_place(haven, chance[1 + people :], places)
    return TownState(
        people=look_up(layout.street, _index(chance[1 : 1 + people], len(layout.street))),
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
        company=(_apart(layout, world) <= EARSHOT).sum(axis=1),
    )


def advance(layout: Layout, world: TownState, actions: jax.Array, says: jax.Array, key: jax.Array) -> TownState:
    """`says` is the phrase that each person would say by talking, or 0. The dead do nothing."""
    people, zombies = len(world.people), len(world.zombies)
    chance = jax.random.uniform(key, (people + 5 * zombies,))
    world = _walk(layout, _talk(layout, world, actions, says), actions, chance[:people])
    return _hunt(layout, world, chance[people:].reshape(5, zombies))._replace(steps=world.steps + 1)


def _apart(layout: Layout, world: TownState) -> jax.Array:
    """int32[people, people]: the distance to each other person who is alive, and otherwise FAR."""
    others = world.alive & ~np.eye(len(world.people), dtype=bool)
    return jnp.where(others, look_up(layout.distance, world.people[:, None], world.people), FAR)


def _talk(layout: Layout, world: TownState, actions: jax.Array, says: jax.Array) -> TownState:
    """Each hears the nearest speaker within earshot."""
    apart = jnp.where((actions == TALK) & (says != 0), _apart(layout, world), FAR)
    return world._replace(heard=jnp.where(world.alive & (apart.min(axis=1) <= EARSHOT), says[apart.argmin(axis=1)], 0))


def _walk(layout: Layout, world: TownState, actions: jax.Array, chance: jax.Array) -> TownState:
    goes = world.alive & (actions >= GO)
    options = look_up(layout.moves, world.people)  # [people, 9]
    left = look_up(layout.distance, look_up(layout.centres, jnp.maximum(actions - GO, 0))[:, None], options)

    seen = look_up(layout.sees, world.people[:, None], world.zombies)
    gaps = look_up(layout.distance, world.zombies[:, None], options[:, None])  # [people, zombies, 9]
    safety = jnp.where(seen[..., None], gaps, FAR).min(axis=1)
    flees = world.alive & (actions == FLEE) & seen.any(axis=1)
    chosen = _best(options, jnp.where(goes[:, None], -left, safety), chance)
    return world._replace(
        people=jnp.where(goes | flees, chosen, world.people), heading=jnp.where(goes, actions - GO, world.heading)
    )


def _hunt(layout: Layout, world: TownState, chance: jax.Array) -> TownState:
    """An attacker bites its target if that is next to it, and otherwise walks toward it."""
    to_attack, to_bite, to_drift, to_leave, tie = chance
    exposed = world.alive & (look_up(layout.place, world.people) != world.haven)
    pairs = world.zombies[:, None], world.people
    distance = jnp.where(look_up(layout.sees, *pairs) & exposed, look_up(layout.distance, *pairs), FAR)
    seen, target = (distance < FAR).sum(axis=1), distance.argmin(axis=1)
    attacks = (seen > 0) & (to_attack < ATTACK - CAUTION * seen)
    bites = attacks & (distance.min(axis=1) <= 1)
    killed = ((target[:, None] == jnp.arange(len(world.people))) & (bites & (to_bite < BITE))[:, None]).any(axis=0)

    options = look_up(layout.moves, world.zombies)
    aim = jnp.where(attacks, world.people[target], look_up(layout.centres, world.haunts))
    left = look_up(layout.distance, aim[:, None], options) * (attacks | (to_drift < DRIFT))[:, None]
    moved = _best(options, jnp.where(look_up(layout.place, options) == world.haven, -2 * FAR, -left), tie)
    other = _other_place(world.haven, jnp.minimum(to_leave / RESTLESSNESS, 1), len(layout.places))
    return world._replace(
        alive=world.alive & ~killed,
        zombies=jnp.where(bites, world.zombies, moved),
        haunts=jnp.where(to_leave < RESTLESSNESS, other, world.haunts),
    )


def _best(options: jax.Array, worth: jax.Array, chance: jax.Array) -> jax.Array:
    """For each row, one of the options of the highest worth, each as likely."""
    tied = worth == worth.max(axis=1, keepdims=True)
    rank = (tied[:, None] & np.tri(tied.shape[1], k=-1, dtype=bool)).sum(axis=-1)
    return jnp.sum(options * (tied & (rank == _index(chance, tied.sum(axis=1))[:, None])), axis=1)


def _other_place(haven: jax.Array, chance: jax.Array, places: int) -> jax.Array:
    return (haven + 1 + _index(chance, places - 1)) % places


def _index(chance: jax.Array, count: jax.Array | int) -> jax.Array:
    return jnp.minimum((chance * count).astype(jnp.int32), count - 1)
