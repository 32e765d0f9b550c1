"""The control: every goal is as easy as any other, so a curriculum has nothing to gain."""

from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from magellax.envs.core import Outcome
from magellax.envs.suite.base import ListedTask, made_up_words, outcome, spaced

CARDS = 512
COLOURS = ("red", "green", "blue", "yellow", "black", "white")


class Flashcards(ListedTask):
    """Name the colour on the back of a card, in one try. The state is the card's number."""

    categories = ("deck-1", "deck-2", "deck-3", "deck-4")  # they differ in nothing
    ladders = tuple((deck,) for deck in categories)
    labels = np.arange(CARDS) % len(categories)
    actions = spaced(COLOURS)
    max_steps = 1

    @cached_property
    def goal_names(self) -> list[str]:
        return made_up_words(self.generator(), CARDS)

    @cached_property
    def backs(self) -> np.ndarray:
        return self.generator().randint(len(COLOURS), size=CARDS)

    @property
    def slots(self) -> list[list[str]]:
        return [["Card:"], spaced(self.goal_names), ["\nColour:"]]

    def choices(self, state: jax.Array) -> list[Any]:
        return [0, state, 0]

    def reset(self, goal: jax.Array, key: jax.Array) -> jax.Array:
        return goal[0]

    def step(self, state: jax.Array, action: jax.Array, key: jax.Array) -> tuple[jax.Array, Outcome]:
        return state, outcome(success=action == jnp.asarray(self.backs)[state], failure=True)
