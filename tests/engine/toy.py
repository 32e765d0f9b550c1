"""An environment of the kind a user writes, and engines on it that compile in seconds."""

import functools
import itertools
import re
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from magellax.engine import AgentSettings, Engine, Estimator, RolloutSettings, advance, init_state
from magellax.engine.curricula import CURRICULA, Magellan
from magellax.engine.learners import SAC
from magellax.engine.testing import TableBackbone
from magellax.envs import GoalList, Outcome, Text

COLOURS = ("red", "green", "blue", "pink", "grey", "black")
ROWS = np.array(list(itertools.product(range(3), range(len(COLOURS)))), np.int32)
KNOWN, UNSEEN = ROWS[ROWS[:, 1] < 4], ROWS[ROWS[:, 1] >= 4]
GOALS = GoalList.of(KNOWN, capacity=16)


@dataclass(frozen=True)
class Doors:
    """The goal (depth, colour) is to pass `depth` doors, on the left for an even colour. A wrong door ends it.

    Depth 0 is impossible, and runs to the step limit. The state is (depth, colour, steps).
    """

    version = 1
    phrases = ("", "never", "once", "twice", *(f" {colour}" for colour in COLOURS), " again", " left", " right")
    categories = ("impossible", "easy", "hard")
    max_steps = 3

    def reset(self, goal, key):
        return jnp.append(goal, 0)

    def step(self, state, action, key):
        depth, colour, steps = state = state + jnp.array([0, 0, 1])
        wrong = (depth > 0) & (action != 2 * (colour % 2))
        success = ~wrong & (steps == depth)
        return state, Outcome(success.astype(jnp.float32), success, success | wrong, (depth == 0) & (steps == 3))

    def render(self, state):
        return Text(jnp.array([1 + state[0], 4 + state[1], 10 * (state[2] > 0)]), jnp.array([[11], [0], [12]]))

    def category(self, goal):
        return goal[0]

    def longest_text(self, lengths):
        return lengths[1:4].max() + lengths[4:10].max() + lengths[10], lengths[11:].max()

    def goal_space(self, name=None, seed=0):
        return GOALS

    def evaluation_goals(self, goals, counts, seed=0):
        splits = {"train": KNOWN, "unseen_objects": UNSEEN}
        return {
            split: np.concatenate([np.resize(rows[rows[:, 0] == depth], (counts[split], 2)) for depth in range(3)])
            for split, rows in splits.items()
            if split in counts
        }

    def parse_goal(self, text):
        depth, colour = text.split()
        return np.int32([int(depth), COLOURS.index(colour)])

    def format_goal(self, goal):
        if goal.tolist() not in ROWS.tolist():
            raise ValueError(f"{goal.tolist()} is not a goal of Doors")
        return f"{goal[0]} {COLOURS[goal[1]]}"


ENV = Doors()
BACKBONE, FROZEN = TableBackbone.load(ENV.phrases)


def build(**parts):
    defaults = {
        "agent": AgentSettings(critic_layers=(16,), competence_layers=(16,)),
        "rollout": RolloutSettings(envs=8, steps=2),
        "learner": SAC(batch_size=16, replay_size=256, learning_rate=0.02, actor_start=2),
        "estimator": Estimator(batch_size=16, memory=128, refresh_every=4, learning_rate=0.01),
        "curriculum": Magellan(epsilon_decay=10.0),
    }
    return Engine.build(ENV, BACKBONE, FROZEN, **defaults | parts)


PLAIN = build()
WATCHED = build(
    watchers={
        "online-alp": CURRICULA["online-alp"](),
        "ek-online-alp": CURRICULA["ek-online-alp"](),
        "ek-eval-alp": CURRICULA["ek-eval-alp"](evaluate_every=200, evaluation_size=32),
    }
)


def run(engine, updates, state=None, seed=0):
    """The state after `updates` more steps. A given state is consumed."""
    return advance(engine, init_state(engine, GOALS, seed) if state is None else state, 10**9, updates)


@functools.cache
def trained():
    """A state of `WATCHED` that has mastered what can be. Tests share it, so none may consume it."""
    return run(WATCHED, 150)


def host_calls(function, *arguments):
    """Lower a jitted function for CUDA and TPU, and list the custom calls in it that go back to Python."""
    lowered = jax.export.export(function, platforms=["cuda", "tpu"])(*arguments)
    return re.findall(r"custom_call @(\w*callback\w*)", lowered.mlir_module())


def same(first, second):
    leaves, others = jax.tree.leaves(first), jax.tree.leaves(second)
    return len(leaves) == len(others) and all(map(np.array_equal, leaves, others))
