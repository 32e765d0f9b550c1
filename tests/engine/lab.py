"""The toy environment with the hooks that the self-regulated agent uses, and failures to plant."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from magellax.envs import GoalList
from tests.engine.toy import COLOURS, ROWS, Doors

WORLDS = {"mirrored": 1, "farmable": 2}


@dataclass(frozen=True)
class Lab(Doors):
    """A goal is (depth, colour, world). Mirrored, the other door is right. Farmable, the wrong one pays as well."""

    def reset(self, goal, key):
        return jnp.array([goal[0], goal[1], 0, goal[2]])

    def step(self, state, action, key):
        world = state[3]
        following, outcome = super().step(state[:3], jnp.where(world == 1, 2 - action, action), key)
        reward = jnp.where(world == 2, 0.9 * outcome.done + 0.1 * outcome.success, outcome.reward)
        return jnp.append(following, world), outcome._replace(reward=reward)

    def mutate(self, goal, key):
        return goal.at[:2].set(jax.random.randint(key, (2,), 0, jnp.array([3, len(COLOURS)])))

    def shift(self, rows, name):
        return np.column_stack([rows[:, :2], np.full(len(rows), WORLDS[name])]).astype(np.int32)

    def goal_space(self, name=None, seed=0):
        return GoalList.of(np.pad(ROWS[ROWS[:, 1] < 3], [(0, 0), (0, 1)]))

    def evaluation_goals(self, goals, counts, seed=0):
        splits = super().evaluation_goals(goals, counts, seed)
        return {split: np.insert(rows, 2, int(goals.rows[0, 2]), axis=1) for split, rows in splits.items()}

    def parse_goal(self, text):
        return np.append(super().parse_goal(text), np.int32(0))

    def format_goal(self, goal):
        return super().format_goal(goal[:2])
