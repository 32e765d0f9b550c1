"""A custom text environment and a custom curriculum, in one file.

PYTHONPATH=examples magellax train --env paint_shop:PaintShop --curriculum paint_shop:Hardest --episodes 20000
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from magellax.engine.curricula import Shortlisting
from magellax.envs import GoalList, GoalSpace, Outcome, Text

THINGS = ("door", "fence", "boat", "chair", "shed", "gate", "bench", "kite")
UNSEEN_THINGS = 2  # the last ones, which training never shows
PAINTS = ("red", "yellow", "blue")
COLOURS = ("bare", "red", "yellow", "orange", "blue", "purple", "green", "brown", "gold")  # by paint bit mask
GOLD = COLOURS.index("gold")  # no mixture gives it

# Each phrase but a prompt's first starts with whitespace, and none ends with it.
PHRASES = (
    "",
    "Goal:",
    "\nIt is:",
    "\nAction:",
    *(f" {word}" for word in THINGS + COLOURS),
    *(f" Add {paint}" for paint in PAINTS),
)
GOAL, IT_IS, ACTION, FIRST_THING = 1, 2, 3, 4
FIRST_COLOUR = FIRST_THING + len(THINGS)
FIRST_PAINT = FIRST_COLOUR + len(COLOURS)

ROWS = np.array(list(itertools.product(range(len(THINGS)), range(1, len(COLOURS)))), np.int32)
KNOWN = ROWS[:, 0] < len(THINGS) - UNSEEN_THINGS


class State(NamedTuple):
    thing: jax.Array
    wanted: jax.Array
    colour: jax.Array
    steps: jax.Array


@dataclass(frozen=True)
class PaintShop:
    """Mix a colour on a thing, a paint at a time. A goal is the row (thing, colour)."""

    version = 1
    phrases = PHRASES
    categories = ("impossible", "primary", "mixed")
    max_steps = 3

    # The rules: pure JAX functions of one episode.

    def reset(self, goal: jax.Array, key: jax.Array) -> State:
        return State(goal[0], goal[1], jnp.int32(0), jnp.int32(0))

    def step(self, state: State, action: jax.Array, key: jax.Array) -> tuple[State, Outcome]:
        state = state._replace(colour=state.colour | (1 << action), steps=state.steps + 1)
        success = state.colour == state.wanted
        spoiled = (state.colour & ~state.wanted) != 0
        terminated = success | spoiled
        truncated = ~terminated & (state.steps == self.max_steps)
        return state, Outcome(success.astype(jnp.float32), success, terminated, truncated)

    def render(self, state: State) -> Text:
        goal = [GOAL, FIRST_COLOUR + state.wanted, FIRST_THING + state.thing]
        prompt = jnp.array([*goal, IT_IS, FIRST_COLOUR + state.colour, ACTION])
        return Text(prompt, FIRST_PAINT + jnp.arange(len(PAINTS))[:, None])

    def category(self, goal: jax.Array) -> jax.Array:
        return jnp.where(goal[1] == GOLD, 0, jnp.minimum(jnp.bitwise_count(goal[1]), 2))

    # The rest runs on the host, when a run is built.

    def longest_text(self, phrase_lengths: np.ndarray) -> tuple[int, int]:
        fixed, things, colours, paints = np.split(phrase_lengths, [FIRST_THING, FIRST_COLOUR, FIRST_PAINT])
        return fixed.sum() + things.max() + 2 * colours.max(), paints.max()

    def goal_space(self, name: str | None = None, seed: int = 0) -> GoalSpace:
        if name is not None:
            raise ValueError(f"there is no goal set {name!r}; leave --goals out")
        return GoalList.of(ROWS[KNOWN])

    def evaluation_goals(self, goals: GoalSpace, counts: Mapping[str, int], seed: int = 0) -> dict[str, np.ndarray]:
        category, generator = np.asarray(jax.vmap(self.category)(ROWS)), np.random.default_rng(seed)
        return {
            split: np.concatenate([generator.choice(ROWS[members & (category == c)], counts[split]) for c in range(3)])
            for split, members in (("train", KNOWN), ("unseen_objects", ~KNOWN))
            if split in counts
        }

    def parse_goal(self, text: str) -> np.ndarray:
        colour, _, thing = text.strip().lower().partition(" ")
        if colour not in COLOURS[1:] or thing not in THINGS:
            raise ValueError(f"{text!r} is not a goal; write a colour and a thing, such as 'green door'")
        return np.array([THINGS.index(thing), COLOURS.index(colour)], np.int32)

    def format_goal(self, goal: np.ndarray) -> str:
        return f"{COLOURS[goal[1]]} {THINGS[goal[0]]}"


class Hardest(Shortlisting):
    """A curriculum that shortlists the goals with the lowest predicted competence."""

    def score(self, competence: jax.Array) -> jax.Array:
        return 1 - competence
