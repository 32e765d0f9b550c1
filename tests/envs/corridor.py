"""A tiny environment of the kind a user writes. It compiles fast, and has padding between its candidates."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from magellax.envs import GoalList, Outcome, Text


@dataclass(frozen=True)
class Corridor:
    """Walk to the door numbered in the goal, within three steps. The state is (door, position, steps)."""

    version = 1
    phrases = ("", "Door", " ahead", " wait", " walk")
    categories = ("impossible", "near")
    max_steps = 3

    def reset(self, goal, key):
        return jnp.array([goal[0], 0, 0])

    def step(self, state, action, key):
        state += jnp.array([0, action == 2, 1])
        success = state[0] == state[1]
        return state, Outcome(success.astype(jnp.float32), success, success, ~success & (state[2] == 3))

    def render(self, state):
        return Text(jnp.array([1, 2 * (state[0] != state[1])]), jnp.array([[3], [0], [4]]))

    def category(self, goal):
        return (goal[0] <= 3).astype(jnp.int32)

    def longest_text(self, phrase_lengths):
        return phrase_lengths[1:3].sum(), phrase_lengths[3:].max()

    def goal_space(self, name=None, seed=0):
        if name is not None:
            raise ValueError("there is only the default goal set")
        return GoalList.of(np.array([[1], [2], [4], [5]]))

    def evaluation_goals(self, goals, counts, seed=0):
        doors = {"train": [[1], [4]], "unseen_scenes": [[3], [6]]}
        return {split: np.int32(rows).repeat(counts[split], axis=0) for split, rows in doors.items()}

    def parse_goal(self, text):
        return np.int32([int(text)])

    def format_goal(self, goal):
        return str(goal[0])
