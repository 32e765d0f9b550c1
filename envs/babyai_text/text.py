"""GLAM's prompt and the six actions, as phrase ids.

The built-in model makes a token of up to five words, so sentences are cut for its sake: "You see a", then "red ball
1 step left," or else "red ball 1 step" and "left and 2 steps forward,". A thing in line with the agent then shares a
token with its whole place, and the mission's "red ball" is among that token's words.
"""

import functools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np

from magellax.envs.babyai_text.rules import ACTIONS, Scene, State, kind_at
from magellax.envs.babyai_text.things import (
    ANY_DOOR,
    CARRIED,
    FIRST_DOOR,
    KINDS,
    NOTHING,
    OPEN,
    PICKUP_THEN_GOTO,
    SIDE,
    SLOTS,
)
from magellax.envs.core import Text

MOST_HISTORY = 16
VIEW_AHEAD, VIEW_ASIDE = 6, 3

WORDINGS = (
    ("go to", ""),
    ("pick up", ""),
    ("open", ""),
    ("put", "next to"),
    ("pick up", "then go to"),
    ("go to", "after you pick up"),
)
"""The words before the first and the second thing that a mission names, by family + after."""

_table = [""]


def _add(phrases: Iterable[str]) -> range:
    """Append a run of phrases to the table, and give their ids."""
    first = len(_table)
    _table.extend(phrases)
    return range(first, len(_table))


def _steps(count: int) -> str:
    return "1 step" if count == 1 else f"{count} steps"


_SIDEWAYS = [_steps(count) for count in range(1, VIEW_ASIDE + 1)]
_ASIDE = [f"{distance} {side}" for side in ("left", "right") for distance in _SIDEWAYS]
_AHEAD = [f"{_steps(count)} forward" for count in range(1, VIEW_AHEAD + 1)]
_PLACES = [*(f"{place}," for place in _AHEAD + _ASIDE), *_SIDEWAYS]
_VERBS = list(dict.fromkeys(words for wording in WORDINGS for words in wording if words))

_HEADER = _add([f"Possible action of the agent: {', '.join(ACTIONS)} \n Goal of the agent:"])
_VERB = _add(f" {words} {article}" for words in _VERBS for article in ("a", "the"))
_NAME = _add(f" {kind}" for kind in KINDS)
_NAME_COMMA = _add(f" {kind}," for kind in KINDS[:FIRST_DOOR])
_CARRY = _add(f" You carry a {kind}," for kind in KINDS[:FIRST_DOOR])
_SEE = _add([" You see a", " You see a locked", " You see a open"])
_WALL = _add(f" wall {place}," for place in _AHEAD + _ASIDE)
_THING = _add(f" {kind} {place}" for kind in KINDS[:ANY_DOOR] for place in _PLACES)
_AND = _add(f" {side} and {place}," for side in ("left", "right") for place in _AHEAD)
_ACTION = _add(f" {action}" for action in ACTIONS)
_NUMBERED = len(_table)  # then two labels for each observation

# [wording, first or second]: the id of the words with the article "a", or 0
_VERB_IDS = np.array([[words and _VERB[2 * _VERBS.index(words)] or 0 for words in pair] for pair in WORDINGS], np.int32)


@functools.cache
def phrases(history: int) -> tuple[str, ...]:
    return (*_table, *(f" \n {label} {i}:" for i in range(history) for label in ("Observation", "Action")))


def render(state: State) -> Text:
    """A prompt of 4 + 38 * history slots, and six candidates of one slot."""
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
    """A description has at most two walls and ten things, of which one may be a door and one carried."""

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
    """int32[35]: what is carried, the wall ahead, the wall at one side, and the things in view."""

    def offsets(x: jax.Array | int, y: jax.Array | int) -> tuple[jax.Array, jax.Array]:
        """How far ahead of the agent, and how far to its right."""
        dx, dy = x - scene.agent % SIDE, y - scene.agent // SIDE
        sign = jnp.where(scene.direction < 2, 1, -1)
        along_x = scene.direction % 2 == 0
        return sign * jnp.where(along_x, dx, dy), sign * jnp.where(along_x, dy, -dx)

    ahead, aside = offsets(scene.cells % SIDE, scene.cells // SIDE)
    visible = (scene.cells >= 0) & (ahead >= 0) & (jnp.abs(aside) <= VIEW_ASIDE)  # no room is deeper than the view

    # The left and right walls are 7 cells apart, so exactly one is in view.
    (one_ahead, one_aside), (other_ahead, other_aside) = offsets(0, 0), offsets(SIDE - 1, SIDE - 1)
    wall_ahead = jnp.maximum(one_ahead, other_ahead)
    wall_aside = jnp.where(jnp.abs(one_aside) <= VIEW_ASIDE, one_aside, other_aside)
    clear_ahead = ~(visible & (aside == 0)).any()
    clear_aside = ~(visible & (ahead == 0) & (aside * wall_aside > 0)).any()

    held = kind_at(kinds, scene.cells, CARRIED)
    return jnp.hstack(
        [
            jnp.where(held == NOTHING, 0, _CARRY[0] + held),
            clear_ahead * jnp.hstack([_SEE[0], _WALL[0] + wall_ahead - 1]),
            clear_aside * jnp.hstack([_SEE[0], _WALL[len(_AHEAD)] + _side(wall_aside)]),
            _things_in_view(kinds, ahead, aside, visible, opened).ravel(),
        ]
    )


def _things_in_view(
    kinds: jax.Array, ahead: jax.Array, aside: jax.Array, visible: jax.Array, opened: jax.Array
) -> jax.Array:
    """int32[10, 3]: a sentence for each, leftmost first and then farthest first."""
    # One number holds a whole sentence and sorts into its place, so the ten are ordered with no sort and no gather.
    code = jnp.where(visible, (aside + VIEW_ASIDE) << 8 | (VIEW_AHEAD - ahead) << 5 | kinds, -1)
    rank = sum(visible[slot] & (code[slot] < code) for slot in range(SLOTS))
    listed = functools.reduce(jnp.maximum, (jnp.where(rank[i] == jnp.arange(SLOTS), code[i], -1) for i in range(SLOTS)))
    aside, ahead, kinds = (listed >> 8) - VIEW_ASIDE, VIEW_AHEAD - (listed >> 5 & 7), listed & 31

    both = (aside != 0) & (ahead != 0)
    sideways = jnp.where(both, len(_ASIDE) + jnp.abs(aside) - 1, _side(aside))
    place = jnp.where(aside == 0, ahead - 1, len(_AHEAD) + sideways)
    pieces = [
        _SEE[0] + (kinds >= FIRST_DOOR) * (1 + opened),
        _THING[0] + kinds * len(_PLACES) + place,
        both * (_AND[0] + (aside > 0) * len(_AHEAD) + ahead - 1),
    ]
    return jnp.where(listed[:, None] < 0, 0, jnp.stack(pieces, axis=-1))


def _side(aside: jax.Array) -> jax.Array:
    """An index into `_ASIDE`."""
    return jnp.abs(aside) - 1 + VIEW_ASIDE * (aside > 0)
