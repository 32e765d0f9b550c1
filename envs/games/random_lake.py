"""Frozen Lake as RAGEN plays it, but with no slip: a random map with a random start and goal, shown at every turn."""

import itertools
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from magellax.envs.core import Outcome
from magellax.envs.draws import draw_splits, shuffled, stream
from magellax.envs.goals import GoalList, GoalSpace, rows_of
from magellax.envs.suite.base import Task, outcome
from magellax.envs.suite.frozen_lake import MOVED, SIDE, FrozenLake

SYMBOLS = "FHGP"
FROZEN, HOLE, GOAL, PLAYER = range(len(SYMBOLS))
HOLES = 0.2  # the chance of one in each cell, as in Gymnasium
MAPS = {"train": 20_000, "test": 2_000}
_ROWS = ["".join(row) for row in itertools.product(SYMBOLS, repeat=SIDE)]


class State(NamedTuple):
    holes: jax.Array  # a bit for each cell
    cell: jax.Array
    goal: jax.Array
    steps: jax.Array


class RandomLake(Task):
    """A goal is the row (holes, start, goal). Every map of a goal set can be solved within the limit."""

    categories = ("lake",)
    splits = tuple(MAPS)
    max_steps = 8
    actions = FrozenLake.actions
    instructions = "You are P on a frozen lake. Walk to G over the ice F, and avoid the holes H."
    slots = [[f"\n{row}" * (row.count("P") < 2 > row.count("G")) for row in _ROWS]] * SIDE

    def choices(self, state: State) -> list[Any]:
        return list(_cells(*state[:3]).reshape(SIDE, SIDE) @ len(SYMBOLS) ** np.arange(SIDE)[::-1])

    def reset(self, goal: jax.Array, key: jax.Array) -> State:
        return State(goal[0], goal[1], goal[2], jnp.int32(0))

    def step(self, state: State, action: jax.Array, key: jax.Array) -> tuple[State, Outcome]:
        state = state._replace(cell=jnp.asarray(MOVED, jnp.int32)[state.cell, action], steps=state.steps + 1)
        fell, late = state.holes >> state.cell & 1 == 1, state.steps >= self.max_steps
        return state, outcome(success=state.cell == state.goal, failure=fell, timeout=late)

    def category(self, goal: jax.Array) -> jax.Array:
        return jnp.int32(0)

    def goal_space(self, name: str | None = None, seed: int = 0) -> GoalSpace:
        if (name or "train") not in MAPS:
            raise ValueError(f"there is no goal set {name!r}; choose train or test")
        return GoalList.of(self._maps[name or "train"])

    def evaluation_goals(self, goals: GoalSpace, counts: Mapping[str, int], seed: int = 0) -> dict[str, np.ndarray]:
        trained = rows_of(goals)
        known = set(map(tuple, trained.tolist()))
        pools = {
            "train": trained,
            "test": self._maps["test"][[tuple(x) not in known for x in self._maps["test"].tolist()]],
        }
        return draw_splits(counts, lambda split, count: [shuffled(pools[split], stream(seed, split))], self.splits)

    def parse_goal(self, text: str) -> np.ndarray:
        cells = "".join(text.upper().split())
        if len(cells) != SIDE**2 or set(cells) - set(SYMBOLS) or not cells.count("P") == cells.count("G") == 1:
            raise ValueError(f"{text[:60]!r} is not a map such as 'PFFF FHFH FFFH HFFG', with one P and one G")
        holes = sum(1 << cell for cell, symbol in enumerate(cells) if symbol == "H")
        return np.array([holes, cells.index("P"), cells.index("G")], np.int32)

    def format_goal(self, goal: np.ndarray) -> str:
        return " ".join("".join(SYMBOLS[cell] for cell in row) for row in np.reshape(_cells(*goal), (SIDE, SIDE)))

    @cached_property
    def _maps(self) -> dict[str, np.ndarray]:
        generator, drawn, cells = self.generator(), 2 * sum(MAPS.values()), np.arange(SIDE**2)
        start = generator.randint(SIDE**2, size=(drawn, 1))
        goal = (start + generator.randint(1, SIDE**2, size=(drawn, 1))) % SIDE**2
        holes, reached = (generator.rand(drawn, SIDE**2) < HOLES) & (cells != start) & (cells != goal), cells == start
        for _ in range(self.max_steps):
            reached |= reached[:, MOVED].any(axis=-1) & ~holes
        rows = np.hstack([holes @ (1 << cells[:, None]), start, goal])[(reached & (cells == goal)).any(axis=1)]
        rows = generator.permutation(np.unique(rows, axis=0)).astype(np.int32)
        return {"train": rows[: MAPS["train"]], "test": rows[MAPS["train"] :][: MAPS["test"]]}


def _cells(holes: Any, player: Any, goal: Any) -> Any:
    """The symbol of each cell, for NumPy or JAX."""
    cell = np.arange(SIDE**2)
    under = HOLE * (holes >> cell & 1) + GOAL * (goal == cell)
    return under + (player == cell) * (PLAYER - under)
