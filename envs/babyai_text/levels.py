"""Level generation for a given mission, with the original's distribution conditioned on that mission.

The original scatters objects, names one of them, and retries if that breaks the split. Planting the named objects among
random ones gives the same levels with no such retries, so the test split costs no more than the training one.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from magellax.envs.babyai_text.boards import FLOOR, Board
from magellax.envs.babyai_text.rules import Level, Scene
from magellax.envs.babyai_text.things import (
    AHEAD,
    ANY_DOOR,
    FIRST_DOOR,
    GONE,
    KINDS,
    NOTHING,
    OPEN,
    PUTNEXT,
    RESERVED,
    SIDE,
    SLOTS,
    Goal,
)
from magellax.envs.draws import mix

_TRAIN_DOORS = np.setdiff1d(np.arange(FIRST_DOOR, ANY_DOOR), RESERVED).astype(np.int32)
_EAST_CENTRE = 4 + 4 * SIDE  # the original keeps objects away from here, wherever the agent will stand

# Counter offsets of the random draws in one attempt. _KIND and _CELL each start a range of one draw per slot.
_AGENT, _DIRECTION, _POSE, _DOOR_ROW, _DOOR_COLOUR, _ROOM, _KEEP, _KIND = range(8)
_CELL = _KIND + SLOTS
_DRAWS = _CELL + SLOTS


class _CounterRng(NamedTuple):
    """A counter-based generator. It is cheaper than `jax.random`, and keeps fixed levels stable across JAX versions."""

    seed: tuple[jax.Array, jax.Array]  # two uint32
    attempt: jax.Array  # uint32

    def below(self, count: jax.Array | int, draw: jax.Array | int) -> jax.Array:
        """Draw an int32 uniformly from 0 to `count` - 1, for a count up to 256."""
        counter = self.attempt * _DRAWS + jnp.asarray(draw, jnp.uint32)
        word = mix(mix(self.seed[0] + counter * np.uint32(0x9E3779B9)) ^ self.seed[1])
        return ((word >> 8) * jnp.asarray(count, jnp.uint32) >> 24).astype(jnp.int32)


def generate(goal: Goal, key: jax.Array) -> Level:
    mission = ((goal.family * len(KINDS) + goal.a) * len(KINDS) + goal.b) * 2 + goal.after
    fixed = mix(goal.level.astype(jnp.uint32)), mix(mission.astype(jnp.uint32))
    drawn = jax.random.bits(key, (2,), jnp.uint32)
    seed = jnp.where(goal.level > 0, fixed[0], drawn[0]), jnp.where(goal.level > 0, fixed[1], drawn[1])

    def retry(carry: tuple[jax.Array, Level, jax.Array]) -> tuple[jax.Array, Level, jax.Array]:
        return carry[0] + 1, *_attempt(goal, _CounterRng(seed, carry[0]))

    blank = Level(jnp.zeros(SLOTS, jnp.int32), Scene(jnp.int32(0), jnp.int32(0), jnp.zeros(SLOTS, jnp.int32)))
    return jax.lax.while_loop(lambda carry: ~carry[2], retry, (jnp.uint32(0), blank, jnp.bool(False)))[1]


def _attempt(goal: Goal, rng: _CounterRng) -> tuple[Level, jax.Array]:
    """Propose a level for rejection sampling, and return it with whether it is accepted."""
    kinds, has_door = _kinds(goal, rng), goal.family == OPEN
    agent, direction = FLOOR.cell(rng.below((SIDE - 2) ** 2, _AGENT)), rng.below(4, _DIRECTION)
    in_east = rng.below(2, _ROOM) == 1
    door = jnp.where(in_east, 0, SIDE - 1) + SIDE * (1 + rng.below(SIDE - 2, _DOOR_ROW))

    cells = _scatter(jnp.where(has_door, jnp.where(in_east, _EAST_CENTRE, GONE), agent), rng)
    cells = jnp.where(kinds == NOTHING, GONE, jnp.where(kinds >= FIRST_DOOR, door, cells))
    things = Board.of(cells)
    agent, direction = jax.tree.map(lambda *x: jnp.where(has_door, *x), _pose(things, rng), (agent, direction))

    in_reach = (things - Board.of(agent).flooded(FLOOR - things).grown()).is_empty
    a, b = (Board.of(jnp.where(kinds == kind, cells, GONE)) for kind in (goal.a, goal.b))
    solved_already = (goal.family == PUTNEXT) & (goal.a != goal.b) & ~(a.grown() & b).is_empty
    accepted = (goal.b == NOTHING) | _accept_pair(goal, a.size, rng)
    return Level(kinds, Scene(agent, direction, cells)), in_reach & ~solved_already & accepted


def _kinds(goal: Goal, rng: _CounterRng) -> jax.Array:
    """Draw each slot's kind. Slot 0 holds A or the key, and the last holds B, the door or nothing."""
    slot = jnp.arange(SLOTS)
    any_door = jnp.asarray(_TRAIN_DOORS)[rng.below(len(_TRAIN_DOORS), _DOOR_COLOUR)]
    a, has_door = jnp.where(goal.a == ANY_DOOR, any_door, goal.a), goal.family == OPEN
    first, last = jnp.where(has_door, a - FIRST_DOOR, a), jnp.where(has_door, a, goal.b)
    return jnp.where(slot == 0, first, jnp.where(slot == SLOTS - 1, last, rng.below(FIRST_DOOR, _KIND + slot)))


def _accept_pair(goal: Goal, copies: jax.Array, rng: _CounterRng) -> jax.Array:
    """Accept or reject a room: planting picks two distinct objects, but the original may pick the same one twice.

    That weights a room with n > 1 copies of A by 9/10 if A and B differ, and by n / (n - 1), at most 2, if not.
    """
    same = goal.a == goal.b
    draw = rng.below(jnp.where(same, 2 * (copies - 1), SLOTS), _KEEP)
    return jnp.where(same, draw < copies, (copies == 1) | (draw > 0))


def _scatter(centre: jax.Array, rng: _CounterRng) -> jax.Array:
    """Draw int32[10] distinct floor cells, none on `centre` or beside it."""

    def place(free: Board, slot: jax.Array) -> tuple[Board, jax.Array]:
        cell = free.cell(rng.below(free.size, _CELL + slot))
        return free - Board.of(cell), cell

    return jax.lax.scan(place, FLOOR - Board.of(centre).grown(), jnp.arange(SLOTS))[1]


def _pose(things: Board, rng: _CounterRng) -> tuple[jax.Array, jax.Array]:
    """Draw a free cell and a direction, uniformly over the pairs that face no object."""
    boards = [FLOOR - things - things.moved(-step) for step in AHEAD.tolist()]
    rank = rng.below(sum(board.size for board in boards), _POSE)
    chosen, direction = boards[0], jnp.int32(0)
    for board in boards[1:]:
        beyond = rank >= chosen.size
        rank, direction = rank - beyond * chosen.size, direction + beyond
        chosen = Board(jnp.where(beyond, board.north, chosen.north), jnp.where(beyond, board.south, chosen.south))
    return chosen.cell(rank), direction
