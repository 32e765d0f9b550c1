"""Programs to carry out. Each further operation makes six times as many, so the easy ones are exponentially rare."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from magellax.envs.core import Outcome
from magellax.envs.draws import draw_splits
from magellax.envs.goals import GoalSpace
from magellax.envs.suite.base import Task, outcome, spaced

OPERATIONS, LONGEST = 6, 7
_VERBS = ("mix", "cut", "dry", "heat", "cool", "fold", "stir", "wash", "grind", "press", "sift", "soak", "spin", "peel")
_FIRSTS = np.cumsum([0, *OPERATIONS ** np.arange(1, LONGEST + 1)])  # the programs shorter than each length, from 1
_STRIDE = 4999  # coprime with their number. It scatters the short programs, so that an index tells a curriculum nothing


class AllPrograms(struct.PyTreeNode):
    """Every program, computed from its index: int32[LONGEST] of operations, filled with -1."""

    @property
    def capacity(self) -> int:
        return int(_FIRSTS[-1])

    @property
    def size(self) -> jax.Array:
        return jnp.int32(self.capacity)

    def at(self, index: jax.Array) -> jax.Array:
        place = (jnp.asarray(index)[..., None] + 1000) * _STRIDE % self.capacity
        used = place >= _FIRSTS[:-1]
        number = place - jnp.max(used * _FIRSTS[:-1], axis=-1, keepdims=True)
        return jnp.where(used, number // OPERATIONS ** np.arange(LONGEST) % OPERATIONS, -1)


class Programs(Task):
    """Apply the listed operations in order. The last pays, and a wrong one ends the episode. The state is the rest."""

    categories = tuple(f"length-{length + 1}" for length in range(LONGEST))
    max_steps = LONGEST

    @cached_property
    def verbs(self) -> list[str]:
        return [_VERBS[number] for number in self.generator().permutation(len(_VERBS))[:OPERATIONS]]

    @property
    def actions(self) -> list[str]:
        return spaced(self.verbs)

    @property
    def slots(self) -> list[list[str]]:
        return [["To do:"], *[["", *(f" {verb}," for verb in self.verbs)]] * LONGEST, ["\nAction:"]]

    def choices(self, state: jax.Array) -> list[Any]:
        return [0, *(state + 1), 0]

    def reset(self, goal: jax.Array, key: jax.Array) -> jax.Array:
        return jnp.asarray(goal)

    def step(self, state: jax.Array, action: jax.Array, key: jax.Array) -> tuple[jax.Array, Outcome]:
        right = action == state[0]
        return jnp.where(right, jnp.append(state[1:], -1), state), outcome(
            success=right & (state[1] < 0), failure=~right
        )

    def category(self, goal: jax.Array) -> jax.Array:
        return jnp.sum(goal >= 0) - 1

    def goal_space(self, name: str | None = None, seed: int = 0) -> GoalSpace:
        if name not in (None, "all"):
            raise ValueError(f"there is no goal set {name!r}; programs has only all")
        return AllPrograms()

    def evaluation_goals(self, goals: GoalSpace, counts: Mapping[str, int], seed: int = 0) -> dict[str, np.ndarray]:
        def by_length(split: str, count: int) -> np.ndarray:
            operations = np.random.RandomState(seed).randint(OPERATIONS, size=(LONGEST, count, LONGEST))
            return np.where(np.tri(LONGEST, dtype=bool)[:, None], operations, -1)

        return draw_splits(counts, by_length, self.splits)

    def parse_goal(self, text: str) -> np.ndarray:
        words = text.lower().replace(",", " ").split()
        if not (0 < len(words) <= LONGEST and set(words) <= set(self.verbs)):
            raise ValueError(f"{text[:60]!r} is not a program; list 1 to {LONGEST} of {', '.join(self.verbs)}")
        return np.array([*map(self.verbs.index, words), *[-1] * (LONGEST - len(words))], np.int32)

    def format_goal(self, goal: np.ndarray) -> str:
        return ", ".join(self.verbs[operation] for operation in goal if operation >= 0)
