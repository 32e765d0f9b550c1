"""Gymnasium's Frozen Lake, on many lakes. Most are so slippery that luck decides them, whatever is done."""

import itertools
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from magellax.envs.core import Outcome
from magellax.envs.suite.base import ListedTask, outcome, spaced

SIDE = 4
HOLES = 0.25  # the chance of one in each cell
SYMBOLS = "FHSG"
FROZEN, HOLE, START, GOAL = range(len(SYMBOLS))
_ROWS = ["".join(row) for row in itertools.product(SYMBOLS, repeat=SIDE)]
MOVED = np.array(  # int[cells, actions]: the cell to the left, below, to the right and above. The edge stops a move
    [
        [np.ravel_multi_index(np.add(cell, move), (SIDE, SIDE), "clip") for move in ((0, -1), (1, 0), (0, 1), (-1, 0))]
        for cell in np.ndindex(SIDE, SIDE)
    ]
)


class Ice(NamedTuple):
    grip: float  # the chance that a move goes as intended: Gymnasium's success_rate
    lakes: int
    distances: tuple[int, ...]  # of the shortest way


ICE = {
    "glassy": Ice(1 / 3, 2000, (1,)),
    "wet": Ice(0.9, 8, (3, 4)),
    "firm": Ice(1.0, 8, (4, 5)),
}


class State(NamedTuple):
    lake: jax.Array
    cell: jax.Array
    steps: jax.Array


class FrozenLake(ListedTask):
    """Walk from S to G without falling into a hole. A slip goes to either side of the intended move."""

    categories = tuple(ICE)
    ladders = (("wet",), ("firm",))
    actions = spaced(("Left", "Down", "Right", "Up"))
    max_steps = 12
    goal_names = tuple(f"lake {number}" for number in range(sum(ice.lakes for ice in ICE.values())))
    slots = (
        ["Ice:"],
        spaced(list(ICE)),
        ["\nLake:"],
        *[[f"\n{row}" * (row.count("S") < 2 > row.count("G")) for row in _ROWS]] * SIDE,
        ["\nYou are at:"],
        [f" row {row + 1} column {column + 1}" for row, column in np.ndindex(SIDE, SIDE)],
        ["\nAction:"],
    )

    @cached_property
    def labels(self) -> np.ndarray:
        return self.generator().permutation(np.repeat(range(len(ICE)), [ice.lakes for ice in ICE.values()]))

    @cached_property
    def lakes(self) -> np.ndarray:
        """int[goals, cells] of symbols."""
        generator = self.generator()
        return np.array([_random_lake(generator, ICE[self.categories[label]]) for label in self.labels])

    def choices(self, state: State) -> list[Any]:
        rows = self.lakes.reshape(-1, SIDE, SIDE) @ len(SYMBOLS) ** np.arange(SIDE)[::-1]
        return [0, jnp.asarray(self.labels)[state.lake], 0, *jnp.asarray(rows)[state.lake], 0, state.cell, 0]

    def reset(self, goal: jax.Array, key: jax.Array) -> State:
        return State(goal[0], jnp.asarray(np.argmax(self.lakes == START, axis=1))[goal[0]], jnp.int32(0))

    def step(self, state: State, action: jax.Array, key: jax.Array) -> tuple[State, Outcome]:
        grip = jnp.asarray(np.array([ice.grip for ice in ICE.values()])[self.labels])[state.lake]
        luck = jax.random.uniform(key)
        slip = jnp.where(luck < (1 - grip) / 2, -1, luck >= (1 + grip) / 2)
        state = State(state.lake, jnp.asarray(MOVED)[state.cell, (action + slip) % 4], state.steps + 1)
        under = jnp.asarray(self.lakes)[state.lake, state.cell]
        return state, outcome(success=under == GOAL, failure=under == HOLE, timeout=state.steps >= self.max_steps)


def _random_lake(generator: np.random.RandomState, ice: Ice) -> np.ndarray:
    while True:
        lake, distance = np.where(generator.rand(SIDE**2) < HOLES, HOLE, FROZEN), generator.choice(ice.distances)
        start = generator.randint(SIDE**2)
        if distance == 1 and start in MOVED[start]:  # at the edge, a slip could be made harmless
            continue
        seen = front = {start}
        for _ in range(distance):
            front = {cell for cell in MOVED[list(front)].ravel().tolist() if lake[cell] != HOLE} - seen
            seen = seen | front
        if front:
            if distance == 1:  # one move decides, and the best is hardly better than any
                lake[MOVED[start]] = HOLE
            lake[[start, generator.choice(sorted(front))]] = START, GOAL
            return lake
