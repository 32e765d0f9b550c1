"""A counting task with three levels, and goals that are out of reach.

PYTHONPATH=examples magellax train --env counting:Counting --episodes 10000 --evaluation.every 1000
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from magellax.envs import GoalList, GoalSpace, Outcome, Text

THINGS = ("beans", "buttons", "coins", "keys", "marbles", "nails", "nuts", "pebbles", "seeds", "shells")
ROOM = 12  # the jar holds no more
LARGEST = {"near": 15, "far": 60}  # by goal set: a fifth of the first is impossible, and four fifths of the second
NUMBERS = max(LARGEST.values()) + 1
ADD, TAKE, STOP = range(3)

PHRASES = (
    "",
    "Goal:",
    "\nThe jar has:",
    "\nAction:",
    *(f" {word}" for word in ("Add", "Take", "Stop", *THINGS, *range(NUMBERS))),
)
GOAL, JAR, ACTION, FIRST_ACTION, FIRST_THING = 1, 2, 3, 4, 7
FIRST_NUMBER = FIRST_THING + len(THINGS)


class State(NamedTuple):
    thing: jax.Array
    wanted: jax.Array
    held: jax.Array
    steps: jax.Array


@dataclass(frozen=True)
class Counting:
    """Fill a jar one thing at a time, and stop at the right number. A goal is the row (thing, number)."""

    version = 1
    phrases = PHRASES
    categories = ("impossible", "few", "some", "many")
    max_steps = ROOM + 3

    def reset(self, goal: jax.Array, key: jax.Array) -> State:
        return State(goal[0], goal[1], jnp.int32(0), jnp.int32(0))

    def step(self, state: State, action: jax.Array, key: jax.Array) -> tuple[State, Outcome]:
        held = jnp.clip(state.held + (action == ADD) - (action == TAKE), 0, ROOM)
        state, stopped = state._replace(held=held, steps=state.steps + 1), action == STOP
        success = stopped & (held == state.wanted)
        return state, Outcome(success.astype(jnp.float32), success, stopped, ~stopped & (state.steps == self.max_steps))

    def render(self, state: State) -> Text:
        prompt = [GOAL, FIRST_NUMBER + state.wanted, FIRST_THING + state.thing, JAR, FIRST_NUMBER + state.held, ACTION]
        return Text(jnp.array(prompt), FIRST_ACTION + jnp.arange(3)[:, None])

    def category(self, goal: jax.Array) -> jax.Array:
        return jnp.where(goal[1] > ROOM, 0, 1 + (goal[1] - 1) // (ROOM // 3))

    def longest_text(self, phrase_lengths: np.ndarray) -> tuple[int, int]:
        fixed, actions, things, numbers = np.split(phrase_lengths, [FIRST_ACTION, FIRST_THING, FIRST_NUMBER])
        return fixed.sum() + things.max() + 2 * numbers.max(), actions.max()

    def goal_space(self, name: str | None = None, seed: int = 0) -> GoalSpace:
        if name not in (None, *LARGEST):
            raise ValueError(f"there is no goal set {name!r}; choose {' or '.join(LARGEST)}")
        return GoalList.of(np.array(list(itertools.product(range(len(THINGS)), range(1, LARGEST[name or "near"] + 1)))))

    def evaluation_goals(self, goals: GoalSpace, counts: Mapping[str, int], seed: int = 0) -> dict[str, np.ndarray]:
        rows, generator = np.asarray(goals.at(jnp.arange(int(goals.size)))), np.random.default_rng(seed)
        category = np.asarray(jax.vmap(self.category)(rows))
        if not counts.get("train"):
            return {}
        drawn = [generator.choice(rows[category == one], counts["train"]) for one in np.unique(category)]
        return {"train": np.concatenate(drawn)}

    def parse_goal(self, text: str) -> np.ndarray:
        number, _, thing = text.strip().lower().partition(" ")
        if number not in map(str, range(1, NUMBERS)) or thing not in THINGS:
            raise ValueError(f"{text!r} is not a goal; write a number from 1 to 60 and a thing, such as '7 beans'")
        return np.array([THINGS.index(thing), int(number)], np.int32)

    def format_goal(self, goal: np.ndarray) -> str:
        return f"{goal[1]} {THINGS[goal[0]]}"
