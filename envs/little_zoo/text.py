"""The prompt and the candidate actions, as phrase ids."""

import jax
import jax.numpy as jnp
import numpy as np

from magellax.envs.core import Text
from magellax.envs.little_zoo.objects import LABELS, NAMES
from magellax.envs.little_zoo.rules import GROUND, HANDS, HELD, NO_SLOT, SLOTS, VERBS, State, first, listing, pick

PHRASES = (
    "",
    *(f"Goal: {verb}" for verb in VERBS),
    "\nYou see:",
    "\nYou are standing on:",
    " \nYou are standing on:",  # after an empty ground list, whose line keeps its trailing space
    f"\nInventory (0/{HANDS}): empty",
    *(f"\nInventory ({held}/{HANDS}):" for held in range(1, HANDS + 1)),
    "\nAction:",
    " nothing",
    " Grasp",
    " Go to",
    " Release",
    *(f" {label}" for label in LABELS),
    *(f" {label}," for label in LABELS),
)

# For a range of phrases the constant is the first id: add the verb, the number held or the label.
_GOAL = PHRASES.index("Goal: Grasp")
_SEE = PHRASES.index("\nYou see:")
_STANDING = PHRASES.index("\nYou are standing on:")
_STANDING_ALONE = PHRASES.index(" \nYou are standing on:")
_INVENTORY = PHRASES.index(f"\nInventory (0/{HANDS}): empty")
_ACTION = PHRASES.index("\nAction:")
_NOTHING = PHRASES.index(" nothing")
_GRASP = PHRASES.index(" Grasp")
_GO_TO = PHRASES.index(" Go to")
_RELEASE = PHRASES.index(" Release")
_ITEM = PHRASES.index(f" {LABELS[0]}")
_ITEM_COMMA = PHRASES.index(f" {LABELS[0]},")


def render(state: State) -> Text:
    """Render a prompt of 11 slots, and 5 candidates of 2 slots with any padding last."""
    labels, positions = state.labels, listing(state)
    listed = jnp.stack([pick(labels, first(positions == i)) for i in range(SLOTS)])  # labels, then -1
    ground, held = (state.location == GROUND).sum(), (state.location == HELD).sum()
    underfoot = jnp.where(state.underfoot == NO_SLOT, _NOTHING, _ITEM + pick(labels, state.underfoot))
    return Text(_prompt(state.goal, listed, ground, held, underfoot), _candidates(listed, ground))


def longest_text(lengths: np.ndarray) -> tuple[int, int]:
    """Bound the prompt's length over every split of four objects between ground and hands, and a candidate's."""
    item, item_comma = (lengths[start : start + len(LABELS)].max() for start in (_ITEM, _ITEM_COMMA))

    def items(count: int) -> int:
        return (count - 1) * item_comma + item if count else 0

    def scene(ground: int, held: int) -> int:
        standing = lengths[_STANDING] + max(item, lengths[_NOTHING])
        alone = lengths[_STANDING_ALONE] + lengths[_NOTHING]
        return items(ground) + (standing if ground else alone) + lengths[_INVENTORY + held] + items(held)

    goal = lengths[_GOAL : _GOAL + len(VERBS)].max() + lengths[_ITEM : _ITEM + len(NAMES)].max()
    longest_scene = max(scene(ground, held) for held in range(HANDS + 1) for ground in range(SLOTS - held + 1))
    candidate = max(lengths[_GRASP], lengths[[_GO_TO, _RELEASE]].max() + item)
    return int(goal + lengths[_SEE] + longest_scene + lengths[_ACTION]), int(candidate)


def _prompt(goal: jax.Array, listed: jax.Array, ground: jax.Array, held: jax.Array, underfoot: jax.Array) -> jax.Array:
    # Ground and inventory share four slots: the three phrases between the two lists move with the end of the first.
    between = [jnp.where(ground == 0, _STANDING_ALONE, _STANDING), underfoot, _INVENTORY + held]
    slot = jnp.arange(SLOTS + len(between))
    scene = jnp.zeros_like(slot)
    for offset, phrase in enumerate(between):
        scene = jnp.where(slot == ground + offset, phrase, scene)
    for i in range(SLOTS):
        ends_list = (i == ground - 1) | (i == ground + held - 1)
        item = jnp.where(listed[i] < 0, 0, listed[i] + jnp.where(ends_list, _ITEM, _ITEM_COMMA))
        scene = jnp.where(slot == jnp.where(i < ground, i, i + len(between)), item, scene)
    return jnp.hstack([_GOAL + goal[0], _ITEM + goal[1], _SEE, scene, _ACTION])


def _candidates(listed: jax.Array, ground: jax.Array) -> jax.Array:
    verbs = jnp.where(jnp.arange(SLOTS) < ground, _GO_TO, _RELEASE)
    rows = jnp.where(listed[:, None] < 0, 0, jnp.stack([verbs, _ITEM + listed], axis=-1))
    return jnp.concatenate([jnp.array([[_GRASP, 0]], jnp.int32), rows])
