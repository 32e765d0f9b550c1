"""The environment: the questions' text, their notation and the evaluation goals."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from magellax.envs.draws import draw_splits
from magellax.envs.goals import GoalSpace
from magellax.envs.reasoning import rules
from magellax.envs.reasoning.goals import (
    COUNTDOWN,
    EASIEST_SIZES,
    FAMILIES,
    LEVELS,
    MAX_SIZE,
    PER_LEVEL,
    ReasoningGoals,
    digits_of,
    level_of,
)
from magellax.envs.written import WrittenTask

_VERBS = ("Reverse", "Sort", "Add", "Make")
_MAX_TARGET = 9 * MAX_SIZE
# The symbols come first among the numbers, in the order of the alphabet.
_PHRASES = ("", " ?", " from", " =", *_VERBS, *(f" {x}" for x in (*rules.ALPHABET, *range(10, _MAX_TARGET + 1))))
_FROM, _EQUALS, _VERB, _SYMBOL = map(_PHRASES.index, (" from", " =", _VERBS[0], " 0"))
_NOTATION = re.compile(r"(?:(reverse|sort|add)|make +([0-9]+) +from) +([0-9 ,]+?)[ =]*", re.IGNORECASE)


@dataclass(frozen=True)
class Reasoning(WrittenTask):
    """Reverse, sort or add a list of 2 to 8 digits, or make a target from them. The reward is 1 if right, else 0."""

    version = 1
    splits = ("train", "test")
    phrases = _PHRASES
    alphabet = rules.ALPHABET
    categories = tuple(f"{family}-{level + 1}" for family in FAMILIES for level in range(LEVELS))
    ladders = tuple(tuple(f"{family}-{level + 1}" for level in range(LEVELS)) for family in FAMILIES)

    def prompt(self, goal: jax.Array) -> jax.Array:
        family, size, number, target = goal
        digits, written = digits_of(size, number), _SYMBOL + target + (len(rules.ALPHABET) - 10) * (target >= 10)
        opening = jnp.array([_VERB + family, written * (family == COUNTDOWN), _FROM * (family == COUNTDOWN)])
        return jnp.concatenate([opening, _as_phrases(digits), jnp.array([_EQUALS])])

    def verify(self, goal: jax.Array, answer: jax.Array) -> jax.Array:
        return rules.is_right(goal, answer - 1).astype(jnp.float32)

    def example(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        family, place = jax.random.randint(key, (2,), 0, np.array([len(FAMILIES), PER_LEVEL]))
        goal = self.goal_space().at(family * LEVELS * PER_LEVEL + place)
        return goal, _as_phrases(rules.solution(goal)[: 2 * EASIEST_SIZES[-1] - 1])

    def category(self, goal: jax.Array) -> jax.Array:
        return goal[0] * LEVELS + level_of(goal[1])

    def longest_text(self, phrase_lengths: np.ndarray) -> tuple[int, int]:
        verb, symbol, number = (
            phrase_lengths[first:last].max()
            for first, last in ((_VERB, _SYMBOL), (_SYMBOL, _SYMBOL + len(rules.ALPHABET)), (_SYMBOL, None))
        )
        prompt = verb + number + phrase_lengths[[_FROM, _EQUALS]].sum() + MAX_SIZE * symbol
        return int(prompt), int(max((2 * EASIEST_SIZES[-1] - 1) * symbol, phrase_lengths[1]))

    def goal_space(self, name: str | None = None, seed: int = 0) -> GoalSpace:
        """Return all the families, or those named, with commas between. Naming `rare` makes easy levels rare."""
        names = {one.strip() for one in (name or "all").split(",")}
        if not names <= {*FAMILIES, "all", "rare"}:
            raise ValueError(f"there is no goal set {name!r}; choose all, or some of {','.join(FAMILIES)},rare")
        named = [number for number, family in enumerate(FAMILIES) if family in names or "all" in names]
        return ReasoningGoals(tuple(named or range(len(FAMILIES))), "rare" in names)

    def evaluation_goals(self, goals: GoalSpace, counts: Mapping[str, int], seed: int = 0) -> dict[str, np.ndarray]:
        assert isinstance(goals, ReasoningGoals)

        def by_level(split: str, count: int) -> np.ndarray:
            cells, number = np.arange(len(goals.families) * LEVELS)[:, None], self.splits.index(split)
            places = np.random.RandomState([seed, number]).randint(PER_LEVEL, size=(len(cells), count))
            return np.asarray(_look_up(goals, *np.broadcast_arrays(cells, places), held_out=split != "train"))

        return draw_splits(counts, by_level, self.splits)

    def parse_goal(self, text: str) -> np.ndarray:
        match = _NOTATION.fullmatch(text.strip())
        digits = re.sub("[ ,]", "", match[3]) if match else ""
        if not match or not EASIEST_SIZES[0] <= len(digits) <= MAX_SIZE or int(match[2] or 0) > _MAX_TARGET:
            raise ValueError(
                f"{text[:60]!r} is not like 'Sort 3 1 4', 'Reverse 3 1 4', 'Add 3 1 4' or 'Make 6 from 3 1 4', with "
                f"{EASIEST_SIZES[0]} to {MAX_SIZE} digits and a target up to {_MAX_TARGET}"
            )
        family = _VERBS.index((match[1] or "make").capitalize())
        return np.array([family, len(digits), int(digits), int(match[2] or 0)], np.int32)

    def format_goal(self, goal: np.ndarray) -> str:
        family, size, number, target = map(int, goal)
        return f"{_VERBS[family]}{f' {target} from' * (family == COUNTDOWN)} {' '.join(str(number).zfill(size))}"


@partial(jax.jit, static_argnames="held_out")
def _look_up(goals: ReasoningGoals, cell: jax.Array, place: jax.Array, held_out: bool) -> jax.Array:
    return goals.problem(cell, place, held_out=held_out)


def _as_phrases(symbols: jax.Array) -> jax.Array:
    return jnp.where(symbols < 0, 0, _SYMBOL + symbols)
