"""Scripted policies, for baselines and for the other people around one agent. Only `oracle` knows the haven."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from magellax.envs.town.rules import FLEE, GO, TALK, View, look_up
from magellax.envs.town.words import Words

POLICIES = ("idle", "stubborn", "adaptive", "oracle")
_FLEE_DISTANCE = 2  # a person flees from a zombie within this many moves
_MOVE_ON_PROB = 0.05  # the probability per step that someone who is searching a place moves on


class Notes(NamedTuple):
    """The scripted policy's state. Every field has a leading [people] axis."""

    plan: jax.Array  # the place to go to
    ruled_out: jax.Array  # bool[people, places]
    sure: jax.Array  # bool: the plan is known to be right
    news: jax.Array  # the phrase to pass on, or 0


def first_notes(people: int, places: int, key: jax.Array) -> Notes:
    plan = jax.random.randint(key, (people,), 0, places)
    return Notes(plan, jnp.zeros((people, places), bool), jnp.zeros(people, bool), jnp.zeros(people, jnp.int32))


def revise(words: Words, notes: Notes, view: View, told: jax.Array, searching: bool, key: jax.Array) -> Notes:
    """Update plans, ruling out places with reported zombies. `told` is the place that each knows for sure, if any."""
    places = jnp.arange(notes.ruled_out.shape[1])
    invited = (view.heard[:, None] == words.invitation[:-1]) | (told[:, None] == places)
    bad = (view.infested[:, None] == places) | (view.heard[:, None] == words.infested[:-1])
    ruled_out, sure = notes.ruled_out | bad, notes.sure | invited.any(axis=1)
    uniform = jax.random.uniform(key, (len(sure), 1 + len(places)))
    bored = searching & (view.place == notes.plan) & (uniform[:, 0] < _MOVE_ON_PROB)
    gives_up = ~sure & (bored | (ruled_out & (notes.plan[:, None] == places)).any(axis=1))
    plan = jnp.where(gives_up, (uniform[:, 1:] - ruled_out).argmax(axis=1), notes.plan)
    plan = jnp.where(invited.any(axis=1), invited.argmax(axis=1), plan)
    news = jnp.where(bad.any(axis=1), look_up(words.infested, bad.argmax(axis=1)), notes.news)
    return Notes(plan, ruled_out, sure, jnp.where(searching & sure, look_up(words.invitation, plan), news))


def act(notes: Notes, view: View, steps: jax.Array) -> jax.Array:
    """Flee if in danger, pass on any news at every fourth step, and otherwise walk to the planned place."""
    talks = (notes.news != 0) & (view.company > 0) & (steps % 4 == 0)
    flees = (view.zombie_distance <= _FLEE_DISTANCE) & ((view.place != notes.plan) | (view.infested == view.place))
    return jnp.where(flees, FLEE, jnp.where(talks, TALK, GO + notes.plan))
