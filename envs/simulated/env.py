"""An environment of one step: read a goal's text, then succeed or fail."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np

from magellax.envs.core import Outcome, Text
from magellax.envs.listed import ListedTexts
from magellax.envs.simulated.missions import babyai_goals

_FIXED_PHRASES = ("", " succeed", " fail")


@dataclass(frozen=True, eq=False)
class Simulated(ListedTexts):
    """A one-step environment over goal texts, built by `of`. A goal is the row (number,), and so is the state.

    Each goal is one phrase, so its tokens reach the step in the lexicon, and are exact for any tokenizer.
    """

    longest: int | None  # the maximum number of a goal's characters that its prompt shows

    version = 1
    max_steps = 1

    @classmethod
    def of(
        cls,
        groups: Mapping[str, Sequence[str]],
        *,
        name: str | None = None,
        held_out: float = 0.0,
        longest: int | None = None,
    ) -> "Simulated":
        """Build from each group's name and goals, in the order in which the groups are to be learned."""
        return cls(*cls.listed(groups, name, held_out), longest)

    @classmethod
    def babyai(cls) -> "Simulated":
        return cls.of(babyai_goals(), name="babyai")

    @cached_property
    def phrases(self) -> tuple[str, ...]:
        return (*_FIXED_PHRASES, *(text.strip()[: self.longest].rstrip() for text in self.texts))

    def reset(self, goal: jax.Array, key: jax.Array) -> jax.Array:
        return jnp.asarray(goal)

    def step(self, state: jax.Array, action: jax.Array, key: jax.Array) -> tuple[jax.Array, Outcome]:
        success = (action == 0) & self.reachable[self.category(state)]
        return state, Outcome(success.astype(jnp.float32), success, jnp.bool(True), jnp.bool(False))

    def render(self, state: jax.Array) -> Text:
        return Text(state + len(_FIXED_PHRASES), jnp.array([[1], [2]]))

    def category_shown(self, prompt: jax.Array) -> jax.Array:
        """Return the category of the goal that a prompt shows."""
        return self.category(prompt.astype(jnp.int32) - len(_FIXED_PHRASES))

    @property
    def reachable(self) -> jax.Array:
        """Whether each category's goals can be reached: bool[categories]."""
        return jnp.array([name != "impossible" for name in self.categories])

    def longest_text(self, phrase_lengths: np.ndarray) -> tuple[int, int]:
        fixed, goals = np.split(np.asarray(phrase_lengths), [len(_FIXED_PHRASES)])
        return int(goals.max()), int(fixed.max())
