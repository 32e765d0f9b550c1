"""What the suite's tasks share: a prompt made of slots, and goals that are numbers into tables."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from magellax.envs.core import Outcome, Text
from magellax.envs.draws import draw_splits, grouped, shuffled, stream
from magellax.envs.goals import GoalList, GoalSpace, rows_of


@dataclass(frozen=True)
class Task:
    """An environment that always offers the same actions, and whose prompt has one phrase for each slot."""

    seed: int = 0  # decides the instance: its names, maps and recipes

    version: ClassVar[int] = 1
    splits: ClassVar[tuple[str, ...]] = ("train",)

    def __post_init__(self) -> None:
        if not 0 <= self.seed < 2**32:
            raise ValueError(f"an environment's seed must be between 0 and 2**32 - 1, but got {self.seed}")

    @property
    def slots(self) -> Sequence[Sequence[str]]:
        """The phrases that each slot may hold."""
        raise NotImplementedError

    @property
    def actions(self) -> Sequence[str]:
        raise NotImplementedError

    def choices(self, state: Any) -> Sequence[Any]:
        """For each slot, the place of the phrase that it holds."""
        raise NotImplementedError

    def generator(self) -> np.random.RandomState:
        """The source of the instance's content. NumPy promises that this one never changes."""
        return np.random.RandomState([self.seed, *type(self).__name__.encode()])

    @cached_property
    def phrases(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(itertools.chain([""], *self.slots, self.actions)))

    def render(self, state: Any) -> Text:
        *slots, actions = self._ids
        prompt = [jnp.asarray(ids)[choice] for ids, choice in zip(slots, self.choices(state), strict=True)]
        return Text(jnp.stack(prompt), jnp.asarray(actions)[:, None])

    def longest_text(self, phrase_lengths: np.ndarray) -> tuple[int, int]:
        *slots, action = (int(phrase_lengths[ids].max()) for ids in self._ids)
        return sum(slots), action

    @cached_property
    def _ids(self) -> list[np.ndarray]:
        number = {phrase: number for number, phrase in enumerate(self.phrases)}
        return [np.array([number[phrase] for phrase in slot], np.int32) for slot in (*self.slots, self.actions)]


class ListedTask(Task):
    """A task whose goal is the row (number,). The numbers are in a random order, so they tell a curriculum nothing."""

    categories: ClassVar[tuple[str, ...]]

    @property
    def goal_names(self) -> Sequence[str]:
        """Each goal as a user writes it."""
        raise NotImplementedError

    @property
    def labels(self) -> np.ndarray:
        """int[goals]: each goal's category."""
        raise NotImplementedError

    def category(self, goal: jax.Array) -> jax.Array:
        return jnp.asarray(self.labels, jnp.int32)[goal[0]]

    def goal_space(self, name: str | None = None, seed: int = 0) -> GoalSpace:
        """Return every goal, or those of the categories named, with commas between."""
        names = self.categories if name in (None, "all") else [one.strip() for one in str(name).split(",")]
        if not set(names) <= set(self.categories):
            raise ValueError(f"there is no goal set {name!r}; choose all, or some of {','.join(self.categories)}")
        return GoalList.of(np.argwhere(np.isin(self.labels, list(map(self.categories.index, names)))))

    def evaluation_goals(self, goals: GoalSpace, counts: Mapping[str, int], seed: int = 0) -> dict[str, np.ndarray]:
        rows = shuffled(rows_of(goals), stream(seed, "train"))
        return draw_splits(counts, lambda split, count: grouped(rows, self.labels[rows[:, 0]]), self.splits)

    def parse_goal(self, text: str) -> np.ndarray:
        if (number := self._numbers.get(" ".join(text.lower().split()))) is None:
            raise ValueError(f"{text[:60]!r} is not a goal of this task; write one such as {self.goal_names[0]!r}")
        return np.array([number], np.int32)

    def format_goal(self, goal: np.ndarray) -> str:
        if not 0 <= goal[0] < len(self.goal_names):
            raise ValueError(f"the goals are numbered 0 to {len(self.goal_names) - 1:,}, but got {goal[0]}")
        return self.goal_names[goal[0]]

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.goal_names)}


def outcome(*, success: Any, failure: Any = False, timeout: Any = False) -> Outcome:
    """Success pays 1. It or a failure terminates the episode, and otherwise a timeout truncates it."""
    ended = success | failure
    return Outcome(success.astype(jnp.float32), success, ended, ~ended & timeout)


def made_up_words(generator: np.random.RandomState, count: int) -> list[str]:
    syllables = [first + second for first in "bdfgklmnprstvz" for second in "aeiou"]
    words = [first + second for first in syllables for second in syllables]
    return [words[number] for number in generator.permutation(len(words))[:count]]


def spaced(words: Sequence[object]) -> list[str]:
    return [f" {word}" for word in words]
