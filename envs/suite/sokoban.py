"""Sokoban with RAGEN's board and symbols, and one box. Nearly every level is solved by one push."""

import itertools
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from magellax.envs.core import Outcome
from magellax.envs.suite.base import ListedTask, outcome, spaced

SIDE = 6  # with the outer wall
SYMBOLS = "#_O√XPS"
WALL, FLOOR, TARGET, BOX_ON_TARGET, BOX, PLAYER, PLAYER_ON_TARGET = range(len(SYMBOLS))
MOVES = (-SIDE, SIDE, -1, 1)  # up, down, left and right, between cells that are numbered row by row
INNER_WALLS = 0.2  # the chance of one in each cell
LEVELS = {"trivial": (2000, (1,)), "medium": (12, (3,)), "hard": (12, (4, 5))}  # how many, and their shortest solutions


def _row_phrase(row: tuple[str, ...]) -> str:
    """A row between its walls. One with two targets, boxes or players never occurs, and needs no phrase."""
    occurs = all(sum(map(row.count, alike)) < 2 for alike in ("O√S", "√X", "PS"))
    return f"\n#{''.join(row)}#" * occurs


class State(NamedTuple):
    level: jax.Array
    box: jax.Array
    player: jax.Array
    steps: jax.Array


class Level(NamedTuple):
    """One level or, with a leading axis, all."""

    walls: Any  # bool[cells]
    target: Any
    box: Any
    player: Any


class Sokoban(ListedTask):
    """Push the box onto the target. A wall stops the player and the box, and the box cannot be pulled."""

    categories = tuple(LEVELS)
    ladders = (("medium",), ("hard",))
    actions = spaced(("Up", "Down", "Left", "Right"))
    max_steps = 10
    instructions = "You are P, or S when on the target. Push the box X onto the target O. # is a wall."
    goal_names = tuple(f"level {number}" for number in range(sum(count for count, _ in LEVELS.values())))
    slots = (
        ["Board:\n" + "#" * SIDE],
        *[list(map(_row_phrase, itertools.product(SYMBOLS, repeat=SIDE - 2)))] * (SIDE - 2),
        ["\n" + "#" * SIDE + "\nAction:"],
    )

    @cached_property
    def labels(self) -> np.ndarray:
        return self.generator().permutation(np.repeat(range(len(LEVELS)), [count for count, _ in LEVELS.values()]))

    @cached_property
    def levels(self) -> Level:
        generator = self.generator()
        levels = [_random_level(generator, LEVELS[self.categories[label]][1]) for label in self.labels]
        return Level(*map(np.array, zip(*levels, strict=True)))

    def choices(self, state: State) -> list[Any]:
        cell = np.arange(SIDE**2).reshape(SIDE, SIDE)[1:-1, 1:-1]
        on_target = cell == jnp.asarray(self.levels.target)[state.level]
        board = jnp.where(
            on_target, TARGET, jnp.asarray(np.where(self.levels.walls[:, cell], WALL, FLOOR))[state.level]
        )
        board = jnp.where(
            cell == state.box, BOX - on_target, jnp.where(cell == state.player, PLAYER + on_target, board)
        )
        return [0, *jnp.sum(board * len(SYMBOLS) ** np.arange(SIDE - 2)[::-1], axis=1), 0]

    def reset(self, goal: jax.Array, key: jax.Array) -> State:
        box, player = (jnp.asarray(cells)[goal[0]] for cells in (self.levels.box, self.levels.player))
        return State(goal[0], box, player, jnp.int32(0))

    def step(self, state: State, action: jax.Array, key: jax.Array) -> tuple[State, Outcome]:
        move = jnp.array(MOVES)[action]
        pushes = state.player + move == state.box
        move *= ~jnp.asarray(self.levels.walls)[state.level, state.player + (1 + pushes) * move]
        state = State(state.level, state.box + pushes * move, state.player + move, state.steps + 1)
        solved = state.box == jnp.asarray(self.levels.target)[state.level]
        return state, outcome(success=solved, timeout=state.steps >= self.max_steps)


def _random_level(generator: np.random.RandomState, lengths: tuple[int, ...]) -> Level:
    """Play a random room backwards from its solved positions, breadth first, so the shortest solution is known."""
    while True:
        walls = np.pad(generator.rand(SIDE - 2, SIDE - 2) < INNER_WALLS, 1, constant_values=True).ravel()
        free, length = set(np.flatnonzero(~walls).tolist()), generator.choice(lengths)
        target = int(generator.choice(sorted(free)))
        seen = front = {(target, player) for player in free - {target}}
        for _ in range(length):
            walks = [(box, player, move) for box, player in front for move in MOVES if box != player + move in free]
            pulls = {(player, player + move) for box, player, move in walks if box == player - move}
            front = ({(box, player + move) for box, player, move in walks} | pulls) - seen
            seen = seen | front
        if front:
            return Level(walls, target, *sorted(front)[generator.randint(len(front))])
