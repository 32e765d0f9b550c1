"""GLAM's prompt and the six actions, as phrase ids.

The built-in model makes a token of up to five words, so sentences are cut for its sake: "You see a", then "red ball
1 step left," or else "red ball 1 step" and "left and 2 steps forward,". A thing in line with the agent then shares a
token with its whole place, and the mission's "red ball" is among that token's words.
"""

import functools
import itertools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np

from magellax.envs.babyai_text.rules import ACTIONS, Scene, State, kind_at
from magellax.envs.babyai_text.things import (
    ANY_DOOR,
    CARRIED,
    COLOURS,
    FIRST_DOOR,
    KINDS,
    NOTHING,
    OPEN,
    PICKUP_THEN_GOTO,
    SIDE,
    SLOTS,
)
from magellax.envs.core import Text

MAX_HISTORY = 16

# (steps to the right, steps ahead), in the order of a description: leftmost first, then farthest first
_VIEW = [(aside, ahead) for aside in range(-3, 4) for ahead in range(6, -1, -1) if aside or ahead]
_HIDES_AHEAD, _HIDES_ASIDE = 1, 2
_KIND_CODES = 32

WORDINGS = (
    ("go to", ""),
    ("pick up", ""),
    ("open", ""),
    ("put", "next to"),
    ("pick up", "then go to"),
    ("go to", "after you pick up"),
)
"""The words before the first and the second object of a mission, indexed by family + after."""

_table = [""]


def _add(phrases: Iterable[str]) -> range:
    """Append phrases to the table, and return their ids."""
    first = len(_table)
    _table.extend(phrases)
    return range(first, len(_table))


def _steps(count: int) -> str:
    return "1 step" if count == 1 else f"{count} steps"


def _where(aside: int, ahead: int) -> tuple[str, str]:
    """Word a position as two parts: one that shares a phrase with the object's name, and the phrase after it."""
    side = "left" if aside < 0 else "right"
    if aside and ahead:
        return _steps(abs(aside)), f" {side} and {_steps(ahead)} forward,"
    return f"{_steps(abs(aside))} {side}," if aside else f"{_steps(ahead)} forward,", ""


_PLACES = sorted({_where(*spot)[0] for spot in _VIEW})
_VERBS = list(dict.fromkeys(words for wording in WORDINGS for words in wording if words))

_HEADER = _add([f"Possible action of the agent: {', '.join(ACTIONS)} \n Goal of the agent:"])
_VERB = _add(f" {words} {article}" for words in _VERBS for article in ("a", "the"))
_NAME = _add(f" {kind}" for kind in KINDS)
_NAME_COMMA = _add(f" {kind}," for kind in KINDS[:FIRST_DOOR])
_CARRY = _add(f" You carry a {kind}," for kind in KINDS[:FIRST_DOOR])
_SEE = _add([" You see a", " You see a locked", " You see a open"])
_WALL = _add(f" wall {place}" for place in _PLACES if place.endswith(","))
_THING = _add(f" {kind} {place}" for kind in KINDS[:ANY_DOOR] for place in _PLACES)
_AND = _add(sorted({_where(*spot)[1] for spot in _VIEW} - {""}))
_ACTION = _add(f" {action}" for action in ACTIONS)
_NUMBERED = len(_table)  # ids from here on are the numbered labels, two per observation

# [wording, first or second]: the id of the words with the article "a". The next id has "the".
_VERB_IDS = np.array([[_table.index(f" {words} a") if words else 0 for words in pair] for pair in WORDINGS], np.int32)


@functools.cache
def phrases(history: int) -> tuple[str, ...]:
    return (*_table, *(f" \n {label} {i}:" for i in range(history) for label in ("Observation", "Action")))


def render(state: State) -> Text:
    """Render a prompt of 4 + 38 * history slots, and six candidates of one slot."""
    history = len(state.actions)
    newest = jnp.arange(history) == history - 1
    number = jnp.arange(history) - jnp.maximum(history - 1 - state.steps, 0)  # negative before the episode began
    opened = newest & state.solved & (state.goal.family == OPEN)
    sentences = jax.vmap(_describe, in_axes=(None, 0, 0))(state.kinds, state.scenes, opened)
    label = (_NUMBERED + 2 * number)[:, None]
    turns = jnp.hstack([_ACTION[0] + state.actions[:, None], label, sentences, label + 1])
    turns = jnp.where(number[:, None] >= (jnp.arange(turns.shape[1]) == 0), turns, 0)  # no action led to the first
    prompt = jnp.hstack([_HEADER[0], *_mission(state), turns.ravel()[1:]])
    return Text(prompt, jnp.array(_ACTION, jnp.int32)[:, None])


def longest_text(lengths: np.ndarray, history: int) -> tuple[int, int]:
    """Bound the text's length. A description has at most two walls and ten things, one a door and one carried."""

    def longest(*runs: range) -> int:
        return max(lengths[run].max() for run in runs)

    doors = FIRST_DOOR * len(_PLACES)
    seen = lengths[_SEE[0]] + longest(_THING[:doors]) + longest(_AND)
    door = longest(_SEE[1:]) + longest(_THING[doors:]) + longest(_AND)
    things = (SLOTS - 2) * seen + max(seen, door) + max(seen, longest(_CARRY))
    description = things + 2 * (lengths[_SEE[0]] + longest(_WALL))
    mission = 2 * (longest(_VERB) + longest(_NAME, _NAME_COMMA))
    turns = lengths[_NUMBERED:].sum() + history * description + (history - 1) * longest(_ACTION)
    return int(longest(_HEADER) + mission + turns), int(longest(_ACTION))


def _mission(state: State) -> list[jax.Array]:
    goal = state.goal
    first, second = jnp.where(goal.after, goal.b, goal.a), jnp.where(goal.after, goal.a, goal.b)
    verbs = jnp.asarray(_VERB_IDS)[goal.family + goal.after]
    # `kinds` still lists what has been carried off or destroyed, so the article never changes.
    unique = [(state.kinds == kind).sum() <= 1 for kind in (first, second)]
    comma = (goal.family == PICKUP_THEN_GOTO) & (goal.after == 0)
    ending = [jnp.where(second == NOTHING, 0, phrase) for phrase in (verbs[1] + unique[1], _NAME[0] + second)]
    return [verbs[0] + unique[0], first + jnp.where(comma, _NAME_COMMA[0], _NAME[0]), *ending]


def _describe(kinds: jax.Array, scene: Scene, opened: jax.Array) -> jax.Array:
    """Describe a scene as int32[35]: the carried object, the walls ahead and aside, and each thing in view."""
    sights, walls, sentences = map(jnp.asarray, _tables())
    pose = scene.agent * 4 + scene.direction
    sight = sights[pose, jnp.maximum(scene.cells, 0)]
    clear = [~(sight & line).any() for line in (_HIDES_AHEAD, _HIDES_ASIDE)]

    # Each code identifies a sentence and is also its sort key, so ten comparisons per thing replace a sort.
    code = (sight >> 2) * _KIND_CODES + jnp.maximum(kinds, 0) + (opened & (kinds >= FIRST_DOOR)) * len(COLOURS)
    rank = (code[:, None] < code).sum(axis=0)
    sorted_codes = jnp.where(rank[:, None] == jnp.arange(SLOTS), code[:, None], len(sentences) - 1).min(axis=0)

    held = kind_at(kinds, scene.cells, CARRIED)
    carried = jnp.where(held == NOTHING, 0, _CARRY[0] + held)
    seen_walls = [clear[line] * phrase for line in range(2) for phrase in (_SEE[0], walls[pose, line])]
    return jnp.hstack([carried, *seen_walls, sentences[sorted_codes].ravel()])


@functools.cache
def _tables() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Precompute on the host what is visible from each pose, which is 4 * cell + direction.

    sights[pose, cell] is 4 * the cell's place in `_VIEW`, plus a flag if a thing there hides a wall.
    walls[pose] is the phrases for the walls ahead and aside; the side walls are 7 apart, so just one is in view.
    sentences[place * 32 + kind] is three phrases, with the open doors following the locked ones.
    """
    ids = {phrase: number for number, phrase in enumerate(_table)}
    sights, walls = np.full((4 * SIDE**2, SIDE**2), 4 * len(_VIEW), np.int32), np.zeros((4 * SIDE**2, 2), np.int32)
    floor = range(1, SIDE - 1)
    for x, y, (direction, (dx, dy)) in itertools.product(floor, floor, enumerate([(1, 0), (0, 1), (-1, 0), (0, -1)])):
        pose = 4 * (x + SIDE * y) + direction
        view = {(aside, ahead): (x + ahead * dx - aside * dy, y + ahead * dy + aside * dx) for aside, ahead in _VIEW}
        inside = {spot: cell for spot, cell in view.items() if min(cell) >= 0 and max(cell) < SIDE and any(cell)}
        in_line = [spot for spot, cell in inside.items() if 0 in spot and {0, SIDE - 1} & set(cell)]
        wall_ahead, wall_aside = sorted(in_line, key=lambda spot: abs(spot[0]))
        walls[pose] = [ids[f" wall {''.join(_where(*spot))}"] for spot in (wall_ahead, wall_aside)]
        for (aside, ahead), (there_x, there_y) in inside.items():
            hides = _HIDES_AHEAD * (aside == 0) + _HIDES_ASIDE * (ahead == 0 and aside * wall_aside[0] > 0)
            sights[pose, there_x + SIDE * there_y] = 4 * _VIEW.index((aside, ahead)) + hides

    sentences = np.zeros((len(_VIEW) + 1, _KIND_CODES, 3), np.int32)  # the last place is out of view
    things = [(_SEE[kind >= FIRST_DOOR], KINDS[kind]) for kind in range(ANY_DOOR)]
    things += [(_SEE[2], name) for name in KINDS[FIRST_DOOR:ANY_DOOR]]
    for row, (where, rest) in zip(sentences, itertools.starmap(_where, _VIEW), strict=False):
        row[: len(things)] = [(see, ids[f" {name} {where}"], ids[rest]) for see, name in things]
    return sights, walls, sentences.reshape(-1, 3)
