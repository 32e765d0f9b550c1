"""The goals of an environment that is a list of texts in groups, and their held-out split."""

import dataclasses
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from magellax.envs.draws import draw_splits, grouped
from magellax.envs.goals import GoalList, GoalSpace, rows_of

HELD_OUT = "held-out"
MAX_GROUPS = 100


def loose_form(text: str) -> str:
    """Goals that agree in this are one, as far as a test is concerned."""
    return "".join(text.casefold().split())


@dataclass(frozen=True, eq=False)
class ListedTexts:
    """A goal is the row (number,). Goals are numbered group by group, so a category is found with no table."""

    texts: tuple[str, ...] = field(repr=False)  # texts past the last group belong to no goal set; see `including`
    group_names: tuple[str, ...]
    sizes: tuple[int, ...]  # goals in each group
    name: str | None  # a name under which `goal_space` also returns the training goals
    held_out: float  # the share of each group that training never draws
    verbatim: bool = field(default=False, kw_only=True)  # whether to split goals that differ only in case or spacing
    tested: tuple[int, ...] = field(default=(), kw_only=True)  # the numbers of goals that a file of their own holds out

    splits = ("train", "test")

    @staticmethod
    def listed(
        groups: Mapping[str, Sequence[str]], name: str | None, held_out: float
    ) -> tuple[tuple[str, ...], tuple[str, ...], tuple[int, ...], str | None, float]:
        """Check each group's goals, and return the values of the fields above."""
        if not 0 < len(groups) <= MAX_GROUPS:
            raise ValueError(f"a list of goals has 1 to {MAX_GROUPS} groups, but got {len(groups):,}")
        if not 0 <= held_out < 1:
            raise ValueError(f"the held-out share must be at least 0 and under 1, but got {held_out}")
        texts = tuple(text for members in groups.values() for text in members)
        if not all(groups.values()) or not all(map(str.strip, texts)) or len(set(texts)) < len(texts):
            raise ValueError("every group needs a goal, and every goal a text of its own that is not blank")
        return texts, tuple(groups), tuple(map(len, groups.values())), name, held_out

    @property
    def groups(self) -> dict[str, list[str]]:
        ends = np.cumsum(self.sizes)
        return {
            name: list(self.texts[end - size : end])
            for name, size, end in zip(self.group_names, self.sizes, ends, strict=True)
        }

    def including(self, texts: Iterable[str]) -> Self:
        """Return a copy that also parses and renders `texts`. They join no goal set, and have no true category."""
        return dataclasses.replace(
            self, texts=self.texts + tuple(text for text in dict.fromkeys(texts) if text not in self._numbers)
        )

    @property
    def categories(self) -> tuple[str, ...]:
        # A slash would split the group's name in the names of its metrics.
        return tuple(group.replace("/", "\N{DIVISION SLASH}") for group in self.group_names)

    def category(self, goal: jax.Array) -> jax.Array:
        return jnp.sum(goal[0] >= np.cumsum(self.sizes[:-1], dtype=np.int32), dtype=jnp.int32)

    def goal_space(self, name: str | None = None, seed: int = 0) -> GoalSpace:
        """Return the training goals, or the others under the name "held-out"."""
        if name not in (None, self.name, HELD_OUT):
            raise ValueError(f"there is no goal set {name!r}; choose from {self.name or 'the default'}, {HELD_OUT}")
        # RandomState is stable across NumPy versions, and a stored run must get the same split again.
        rng = np.random.RandomState(seed)
        held, first = np.zeros(sum(self.sizes), bool), self._firsts
        for group in np.split(np.arange(len(held)), np.cumsum(self.sizes[:-1], dtype=int)):
            drawn = group[first[group] == group]
            held[drawn] = rng.permutation(len(drawn)) < int(self.held_out * len(drawn))
        held = held[first]
        held[list(self.tested)] = True
        if name == HELD_OUT and not held.any():
            raise ValueError("no goals are held out; raise the held-out share, text.held_out")
        return GoalList.of(np.flatnonzero(held == (name == HELD_OUT))[:, None])

    def evaluation_goals(self, goals: GoalSpace, counts: Mapping[str, int], seed: int = 0) -> dict[str, np.ndarray]:
        group = np.repeat(np.arange(len(self.sizes)), self.sizes)
        trained = np.isin(np.arange(len(group)), rows_of(goals))

        def by_group(split: str, count: int) -> list[np.ndarray]:
            rng, numbers = np.random.RandomState(seed), np.flatnonzero(trained == (split == "train"))
            return [rng.permutation(members)[:, None] for members in grouped(numbers, group[numbers])]

        return draw_splits(counts, by_group, self.splits)

    def parse_goal(self, text: str) -> np.ndarray:
        if text not in self._numbers:
            raise ValueError(f"{text[:60]!r} is not one of this run's goals; give one as it is written there")
        return np.array([self._numbers[text]], np.int32)

    def format_goal(self, goal: np.ndarray) -> str:
        if not 0 <= goal[0] < len(self.texts):
            raise ValueError(f"there is no goal number {goal[0]} among {len(self.texts):,}")
        return self.texts[goal[0]]

    # `jit` hashes and compares its static arguments at every call, which must not walk a million strings.
    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ListedTexts) and self._identity == other._identity

    @cached_property
    def _identity(self) -> bytes:
        return hashlib.sha256(repr((self, self.texts)).encode()).digest()

    @cached_property
    def _firsts(self) -> np.ndarray:
        """For each goal, the first that equals it but for case and spacing. It takes that one's side of the split."""
        if self.verbatim or not self.held_out:
            return np.arange(sum(self.sizes))
        keys = map(loose_form, self.texts[: sum(self.sizes)])
        first: dict[str, int] = {}
        return np.array([first.setdefault(key, number) for number, key in enumerate(keys)])

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {text: number for number, text in enumerate(self.texts)}
