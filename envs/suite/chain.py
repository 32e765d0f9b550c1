"""A long chain of rooms, whose names do not tell their order. Only the next stretch can be learned."""

from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from magellax.envs.core import Outcome
from magellax.envs.suite.base import ListedTask, made_up_words, outcome, spaced

ROOMS = 96  # after the first
STRETCH, STRETCHES = 2, 6  # the rooms of a category, and the categories before `far`
DOORS = ("north", "east", "south", "west")


class State(NamedTuple):
    goal: jax.Array
    room: jax.Array  # counted from the first


class Layout(NamedTuple):
    names: list[str]  # of the rooms, in order
    exits: np.ndarray  # int[rooms + 1]: the one door of each that leads on
    targets: np.ndarray  # int[goals]: each goal's room


class Chain(ListedTask):
    """Walk to a named room. One door of each room leads to the next, and any other ends the episode."""

    categories = (*(f"stretch-{number + 1}" for number in range(STRETCHES)), "far")
    ladders = (categories[:-1],)
    actions = spaced(DOORS)
    max_steps = ROOMS

    @cached_property
    def layout(self) -> Layout:
        generator = self.generator()
        names = made_up_words(generator, ROOMS + 1)
        return Layout(names, generator.randint(len(DOORS), size=ROOMS + 1), 1 + generator.permutation(ROOMS))

    @cached_property
    def goal_names(self) -> list[str]:
        return [self.layout.names[room] for room in self.layout.targets]

    @property
    def labels(self) -> np.ndarray:
        return np.minimum((self.layout.targets - 1) // STRETCH, STRETCHES)

    @property
    def slots(self) -> list[list[str]]:
        return [["Go to:"], spaced(self.goal_names), ["\nYou are in:"], spaced(self.layout.names), ["\nDoor:"]]

    def choices(self, state: State) -> list[Any]:
        return [0, state.goal, 0, state.room, 0]

    def reset(self, goal: jax.Array, key: jax.Array) -> State:
        return State(goal[0], jnp.int32(0))

    def step(self, state: State, action: jax.Array, key: jax.Array) -> tuple[State, Outcome]:
        right = action == jnp.asarray(self.layout.exits)[state.room]
        room, target = jnp.minimum(state.room + right, ROOMS), jnp.asarray(self.layout.targets)[state.goal]
        return State(state.goal, room), outcome(success=room == target, failure=~right)
