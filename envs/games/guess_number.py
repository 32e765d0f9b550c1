"""Number guessing. An observation answers only the last guess, so a player must remember the others."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from magellax.envs.core import Outcome
from magellax.envs.suite.base import ListedTask, outcome, spaced

MAX_NUMBER = 1000


class State(NamedTuple):
    secret: jax.Array
    guess: jax.Array  # the last, or 0
    steps: jax.Array


@dataclass(frozen=True)
class GuessNumber(ListedTask):
    """A goal is the secret number. All goals have the same first prompt."""

    highest: int = 30
    turns: int = 6

    categories = ("guess",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (2 <= self.highest <= MAX_NUMBER and 1 <= self.turns <= MAX_NUMBER):
            raise ValueError(f"highest must be from 2 to {MAX_NUMBER:,}, and turns from 1 to that")

    @property
    def max_steps(self) -> int:
        return self.turns

    @property
    def instructions(self) -> str:
        return f"Guess my number, from 1 to {self.highest}, in {self.turns} turns."

    @cached_property
    def actions(self) -> list[str]:
        return spaced(range(1, self.highest + 1))

    @cached_property
    def slots(self) -> list[list[str]]:
        hints = [f"{word} than {number}" for word in ("Lower", "Higher") for number in range(1, self.highest + 1)]
        return [["First guess?", *hints]]

    @cached_property
    def secrets(self) -> np.ndarray:
        return 1 + self.generator().permutation(self.highest)

    @cached_property
    def goal_names(self) -> list[str]:
        return [f"number {secret}" for secret in self.secrets]

    @property
    def labels(self) -> np.ndarray:
        return np.zeros(self.highest, int)

    def choices(self, state: State) -> list[Any]:
        return [jnp.where(state.guess == 0, 0, state.guess + self.highest * (state.guess < state.secret))]

    def reset(self, goal: jax.Array, key: jax.Array) -> State:
        return State(jnp.asarray(self.secrets, jnp.int32)[goal[0]], jnp.int32(0), jnp.int32(0))

    def step(self, state: State, action: jax.Array, key: jax.Array) -> tuple[State, Outcome]:
        state = State(state.secret, jnp.int32(action + 1), state.steps + 1)
        return state, outcome(success=state.guess == state.secret, timeout=state.steps >= self.turns)
