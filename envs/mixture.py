"""Several environments as one, in which each goal belongs to one of them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from magellax.envs.core import Environment, Outcome, Text, ladders_of, splits_of
from magellax.envs.draws import draw_splits, grouped, shuffled, stream
from magellax.envs.goals import GoalList, GoalSpace, rows_of

_SHARED = "impossible"  # the one category that the parts have in common, as reports leave it out of their means


class GoalUnion(struct.PyTreeNode):
    """The goals of several spaces, one space after another, as rows of the mixture."""

    spaces: dict[int, GoalSpace]  # by part
    width: int = struct.field(pytree_node=False)

    @property
    def capacity(self) -> int:
        return sum(space.capacity for space in self.spaces.values())

    @property
    def size(self) -> jax.Array:
        return jnp.int32(self.capacity)

    def at(self, index: jax.Array) -> jax.Array:
        rows = jnp.zeros((*jnp.shape(index), self.width), jnp.int32)
        for part, space in sorted(self.spaces.items()):
            own = _tagged(part, space.at(jnp.clip(index, 0, space.capacity - 1)), self.width)
            rows, index = jnp.where(jnp.expand_dims(index >= 0, -1), own, rows), index - space.capacity
        return rows


class State(NamedTuple):
    part: jax.Array
    states: tuple[Any, ...]  # of every part. Those of the others play their first goal, unseen


@dataclass(frozen=True)
class Mixture:
    """A goal is the number of its part, then the part's row, padded with zeros. Every part is stepped at each step."""

    names: tuple[str, ...]
    parts: tuple[Environment, ...]

    @property
    def version(self) -> int:
        return sum(part.version for part in self.parts)

    @property
    def max_steps(self) -> int:
        return max(part.max_steps for part in self.parts)

    @property
    def costly_reset(self) -> bool:
        return any(getattr(part, "costly_reset", False) for part in self.parts)

    @property
    def instructions(self) -> str:
        return "\n".join(filter(None, (getattr(part, "instructions", "") for part in self.parts)))

    @property
    def splits(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(split for part in self.parts for split in splits_of(part)))

    @cached_property
    def phrases(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(phrase for part in self.parts for phrase in part.phrases))

    @cached_property
    def categories(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for renamed in self._renamed for name in renamed.values()))

    @property
    def ladders(self) -> tuple[tuple[str, ...], ...]:
        pairs = zip(self.parts, self._renamed, strict=True)
        return tuple(tuple(renamed[name] for name in ladder) for part, renamed in pairs for ladder in ladders_of(part))

    def reset(self, goal: jax.Array, key: jax.Array) -> State:
        return State(
            goal[0], tuple(part.reset(row, key) for part, row in zip(self.parts, self._rows(goal), strict=True))
        )

    def step(self, state: State, action: jax.Array, key: jax.Array) -> tuple[State, Outcome]:
        pairs = enumerate(zip(self.parts, state.states, strict=True))
        stepped = [part.step(own, action * (state.part == number), key) for number, (part, own) in pairs]
        states, outcomes = zip(*stepped, strict=True)
        return State(state.part, states), _selected(state.part, outcomes)

    def render(self, state: State) -> Text:
        texts = [
            Text(*(jnp.asarray(ids)[text] for text in part.render(own)))
            for part, own, ids in zip(self.parts, state.states, self._phrase_ids, strict=True)
        ]
        return _selected(state.part, texts)

    def category(self, goal: jax.Array) -> jax.Array:
        each = zip(self.parts, self._rows(goal), self._renamed, strict=True)
        found = [jnp.array([*map(self.categories.index, new.values())])[part.category(row)] for part, row, new in each]
        return _selected(goal[0], found)

    def longest_text(self, phrase_lengths: np.ndarray) -> tuple[int, int]:
        bounds = [
            part.longest_text(phrase_lengths[ids]) for part, ids in zip(self.parts, self._phrase_ids, strict=True)
        ]
        prompt, candidate = np.max(bounds, axis=0)
        return int(prompt), int(candidate)

    def goal_space(self, name: str | None = None, seed: int = 0) -> GoalSpace:
        """Return every part's default goals, or those named as in `PART+PART/SET`."""
        spaces = {}
        for term in self.names if name is None else name.split("+"):
            part, _, own = term.partition("/")
            if (number := self._number(part)) in spaces:
                raise ValueError(f"{name} names {part} twice; give each part one set")
            spaces[number] = self.parts[number].goal_space(own or None, seed)
        union = GoalUnion(spaces, self._width)
        if union.capacity >= 2**31:
            raise ValueError(f"a goal space holds under 2**31 goals, and these have {union.capacity:,}; choose fewer")
        return GoalList.of(rows_of(union)) if all(isinstance(one, GoalList) for one in spaces.values()) else union

    def evaluation_goals(self, goals: GoalSpace, counts: Mapping[str, int], seed: int = 0) -> dict[str, np.ndarray]:
        if isinstance(goals, GoalUnion):
            spaces = goals.spaces
        else:
            by_part = grouped(rows := rows_of(goals), rows[:, 0])
            spaces = {own[0, 0]: GoalList.of(own[:, 1 : 1 + len(self._firsts[own[0, 0]])]) for own in by_part}

        def by_category(split: str, count: int) -> list[np.ndarray]:
            drawn = [
                _tagged(part, rows, self._width)
                for part, space in spaces.items()
                if split in splits_of(self.parts[part])
                for rows in self.parts[part].evaluation_goals(space, {split: count}, seed).values()
            ]
            rows = shuffled(np.concatenate([np.zeros((0, self._width), np.int32), *drawn]), stream(seed, split))
            return grouped(rows, np.asarray(jax.vmap(self.category)(jnp.asarray(rows))))

        return draw_splits(counts, by_category, self.splits)

    def parse_goal(self, text: str) -> np.ndarray:
        name, _, own = text.partition("/")
        return np.asarray(_tagged(part := self._number(name), self.parts[part].parse_goal(own), self._width))

    def format_goal(self, goal: np.ndarray) -> str:
        part = int(goal[0])
        return f"{self.names[part]}/{self.parts[part].format_goal(goal[1 : 1 + len(self._firsts[part])])}"

    def _number(self, name: str) -> int:
        if name.strip() not in self.names:
            raise ValueError(
                f"{name[:60]!r} is no part of the mixture; begin with one of {', '.join(self.names)}, then /"
            )
        return self.names.index(name.strip())

    def _rows(self, goal: jax.Array) -> list[jax.Array]:
        """The goal as each part reads it."""
        return [jnp.where(goal[0] == part, goal[1 : 1 + len(first)], first) for part, first in enumerate(self._firsts)]

    @cached_property
    def _firsts(self) -> list[np.ndarray]:
        with jax.ensure_compile_time_eval():
            return [np.asarray(part.goal_space().at(jnp.int32(0))) for part in self.parts]

    @property
    def _width(self) -> int:
        return 1 + max(map(len, self._firsts))

    @cached_property
    def _phrase_ids(self) -> list[np.ndarray]:
        number = {phrase: number for number, phrase in enumerate(self.phrases)}
        return [np.array([number[phrase] for phrase in part.phrases], np.int32) for part in self.parts]

    @cached_property
    def _renamed(self) -> list[dict[str, str]]:
        """The name of each part's categories here. One that several parts have is prefixed by its part's."""
        uses = Counter(name for part in self.parts for name in part.categories if name != _SHARED)
        pairs = zip(self.names, self.parts, strict=True)
        return [{name: f"{own}.{name}" if uses[name] > 1 else name for name in part.categories} for own, part in pairs]


def _tagged(part: int, rows: Any, width: int) -> jax.Array:
    """Turn a part's goals [..., own width] into the mixture's."""
    return (
        jnp.zeros((*rows.shape[:-1], width), jnp.int32).at[..., 0].set(part).at[..., 1 : 1 + rows.shape[-1]].set(rows)
    )


def _selected(part: jax.Array, trees: Sequence[Any]) -> Any:
    """One of several trees, with its arrays padded by zeros to the largest."""

    def select(*arrays: jax.Array) -> jax.Array:
        shape = np.max([x.shape for x in arrays], axis=0)
        return jnp.stack([jnp.pad(x, [(0, more) for more in shape - x.shape]) if x.ndim else x for x in arrays])[part]

    return jax.tree.map(select, *trees)
