"""Little-Zoo under distribution shifts. A goal's seventh number, `world`, is a hidden bit mask of the shifts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from magellax.envs.core import Outcome, Text
from magellax.envs.goals import GoalList, GoalSpace, rows_of
from magellax.envs.little_zoo import goal_sets, notation, rules, sampling, text
from magellax.envs.little_zoo.env import Zoo
from magellax.envs.little_zoo.objects import CARNIVORE, HERBIVORE, KIND, NAMES

SHIFTS = ("renamed", "rules", "noisy", "farmable")
RENAMED, RULES, NOISY, FARMABLE = (1 << bit for bit in range(len(SHIFTS)))

NOISE = 0.3  # the share of successes that are not counted
FARMED = 0.7  # the share of an episode's reward that is paid for walking; the rest is for success

_OTHER_NAMES = """gate stool counter couch wardrobe hammock  radish turnip melon garlic pepper pumpkin
    camel zebra moose llama donkey antelope  puma fox lynx jaguar cheetah dingo"""
NEW_NAME = dict(zip(NAMES, _OTHER_NAMES.split(), strict=False))  # for each training object except water


def _renamed(phrase: str) -> str:
    body = phrase.removesuffix(",")
    return " ".join(NEW_NAME.get(word, word) for word in body.split(" ")) + phrase[len(body) :]


PHRASES = tuple(dict.fromkeys([*text.PHRASES, *map(_renamed, text.PHRASES)]))
_RENAMED_PHRASE = np.array([PHRASES.index(_renamed(phrase)) for phrase in text.PHRASES], np.int32)

# Under the "rules" shift each herbivore acts as the carnivore of the same rank, and the reverse.
_HERBIVORES, _CARNIVORES = np.flatnonzero(KIND == HERBIVORE), np.flatnonzero(KIND == CARNIVORE)
_COUNTERPART = np.arange(len(NAMES), dtype=np.int32)
_COUNTERPART[_HERBIVORES], _COUNTERPART[_CARNIVORES] = _CARNIVORES, _HERBIVORES


class State(NamedTuple):
    zoo: rules.State  # with each object replaced by the one that it acts as
    world: jax.Array


def swapped(goal: Any, world: Any, xp: Any = jnp) -> Any:
    """Swap herbivores and carnivores in goals [..., 6] under the "rules" shift. It is its own inverse."""
    objects = xp.where((world & RULES)[..., None] > 0, xp.asarray(_COUNTERPART)[goal[..., 1:]], goal[..., 1:])
    return xp.concatenate([goal[..., :1], objects], axis=-1)


@dataclass(frozen=True)
class ShiftingZoo(Zoo):
    """Little-Zoo with optional shifts. With none, it behaves as `LittleZoo` does."""

    phrases = PHRASES

    def reset(self, goal: jax.Array, key: jax.Array) -> State:
        return State(rules.reset(swapped(goal[:-1], goal[-1])), jnp.asarray(goal[-1], jnp.int32))

    def step(self, state: State, action: jax.Array, key: jax.Array) -> tuple[State, Outcome]:
        zoo, outcome = rules.step(state.zoo, action)
        success = outcome.success & ~((state.world & NOISY > 0) & jax.random.bernoulli(key, NOISE))
        walked = (zoo.underfoot != state.zoo.underfoot) & (zoo.location == state.zoo.location).all()
        limit = jnp.asarray(rules.STEP_LIMIT[:, KIND])[zoo.goal[0], zoo.goal[1]]
        reward = jnp.where(state.world & FARMABLE > 0, FARMED * walked / limit + (1 - FARMED) * success, success)
        return State(zoo, state.world), outcome._replace(reward=reward, success=success)

    def render(self, state: State) -> Text:
        shown = text.render(state.zoo._replace(goal=swapped(state.zoo.goal, state.world)))
        renamed = jnp.asarray(_RENAMED_PHRASE)
        return jax.tree.map(lambda ids: jnp.where(state.world & RENAMED > 0, renamed[ids], ids), shown)

    def category(self, goal: jax.Array) -> jax.Array:
        return rules.category(swapped(goal[:-1], goal[-1]))

    def shift(self, rows: np.ndarray, name: str) -> np.ndarray:
        """Toggle a shift in the goals `rows`, so that applying it twice undoes it."""
        return np.column_stack([rows[:, :-1], rows[:, -1] ^ _shift_mask([name])]).astype(np.int32)

    def longest_text(self, phrase_lengths: np.ndarray) -> tuple[int, int]:
        lengths = np.asarray(phrase_lengths)
        return text.longest_text(np.maximum(lengths[: len(text.PHRASES)], lengths[_RENAMED_PHRASE]))

    def goal_space(self, name: str | None = None, seed: int = 0) -> GoalSpace:
        """Build a listed Little-Zoo goal set, with any initial shifts: "25k+renamed+rules"."""
        base, *shifts = (name or "25k").split("+")
        goals = goal_sets.goal_space(base, seed)
        if not isinstance(goals, GoalList):
            raise ValueError(f"a world can shift only under a listed goal set, and {base} is not one")
        return GoalList.of(_with_shifts(np.asarray(goals.rows), _shift_mask(shifts)))

    def evaluation_goals(self, goals: GoalSpace, counts: Mapping[str, int], seed: int = 0) -> dict[str, np.ndarray]:
        """Draw evaluation goals, categorized under the shifts that `goals` has."""
        rows = rows_of(goals)
        shift_mask = rows[0, -1:]
        if (rows[:, -1] != shift_mask).any():
            raise ValueError("these goals are from different worlds; add goals under the shifts in force, as 50k+noisy")
        splits = goal_sets.evaluation_goals(GoalList.of(swapped(rows[:, :-1], shift_mask, np)), counts, seed)
        return {split: _with_shifts(swapped(found, shift_mask, np), shift_mask[0]) for split, found in splits.items()}

    def scene_ids(self, rows: np.ndarray) -> np.ndarray:
        """Number goals by what the agent is shown: renamed objects are other objects, and no other shift counts."""
        return 2 * sampling.scene_ids(rows[:, :-1]) + (rows[:, -1] & RENAMED > 0)

    def parse_goal(self, text: str) -> np.ndarray:
        """Parse Little-Zoo's notation and names, then any shifts: "Grasp door: door, water, cow, bed +renamed"."""
        goal, *shifts = text.split("+")
        return _with_shifts(notation.parse_goal(goal)[None], _shift_mask([shift.strip() for shift in shifts]))[0]

    def format_goal(self, goal: np.ndarray) -> str:
        *row, shift_mask = np.asarray(goal)
        if not 0 <= shift_mask < 1 << len(SHIFTS):
            raise ValueError(f"{shift_mask} is not a world of shifting-zoo")
        shifts = [f" +{name}" for bit, name in enumerate(SHIFTS) if shift_mask >> bit & 1]
        return notation.format_goal(np.array(row)) + "".join(shifts)


def _shift_mask(shifts: list[str]) -> int:
    for name in set(shifts) - set(SHIFTS):
        raise ValueError(f"there is no shift {name!r}; choose from {', '.join(SHIFTS)}")
    return sum(1 << SHIFTS.index(name) for name in set(shifts))


def _with_shifts(rows: np.ndarray, shift_mask: int) -> np.ndarray:
    return np.column_stack([rows, np.full(len(rows), shift_mask)]).astype(np.int32)
