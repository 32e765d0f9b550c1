"""Tasks whose answer is written and then scored, and the optional interfaces by which they score it."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from magellax.envs.core import Outcome, Text

BLANK = 0  # the symbol after an answer's end


class RewardError(ValueError):
    """A reward function or a Python game raised, or returned something that it must not."""


class WrittenTask:
    """The dynamics of an `Environment` that asks one question. A subclass adds `prompt` and a way to score answers.

    The state is the goal. Its one listed action, phrase 1, gives up; a learner that writes never takes it.
    """

    max_steps = 1

    def prompt(self, goal: jax.Array) -> jax.Array:
        """Return the question, as phrase ids."""
        raise NotImplementedError

    def reset(self, goal: jax.Array, key: jax.Array) -> jax.Array:
        return jnp.asarray(goal)

    def step(self, state: jax.Array, action: jax.Array, key: jax.Array) -> tuple[jax.Array, Outcome]:
        return state, Outcome(jnp.float32(0), jnp.bool(False), jnp.bool(True), jnp.bool(False))

    def render(self, state: jax.Array) -> Text:
        return Text(self.prompt(state), jnp.ones((1, 1), jnp.int32))


@runtime_checkable
class VerifiesAnswers(Protocol):
    """A task that scores answers in JAX, inside the compiled step."""

    @property
    def alphabet(self) -> str:
        """The characters of its answers. See `symbols`."""

    def verify(self, goal: jax.Array, answer: jax.Array) -> jax.Array:
        """Return the float32 reward of one answer, int32[length] from `symbols` and filled with `BLANK`."""


@runtime_checkable
class JudgesAnswers(Protocol):
    """A task that scores answers in Python, between compiled phases."""

    def judge(self, goals: np.ndarray, answers: Sequence[str], tokens: Sequence[list[int]]) -> np.ndarray:
        """Return float32[answers] for as many goal rows. NaN leaves an answer out. A fault raises `RewardError`."""


@runtime_checkable
class Demonstrates(Protocol):
    """A task with worked examples for a supervised start."""

    def example(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Draw one of the easiest training goals, and its answer: phrase ids, no longer than a candidate."""


def asks_once(env: object) -> bool:
    """Whether an episode is one written answer."""
    return isinstance(env, VerifiesAnswers | JudgesAnswers)


def symbols(alphabet: str, text: str) -> list[int]:
    """Number the characters from 1, by their place in `alphabet`; any other is one more. Spaces and commas go."""
    kept = (letter for letter in text if letter in alphabet or not (letter.isspace() or letter == ","))
    return [alphabet.find(letter) + 1 or len(alphabet) + 1 for letter in kept]
