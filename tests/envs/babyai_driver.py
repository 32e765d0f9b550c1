"""Moves levels between the JAX BabyAI-Text and the form in which episodes are recorded."""

import functools
import gzip
import json
import os
from pathlib import Path

import jax
import numpy as np

from magellax.envs import BabyAIText
from magellax.envs.babyai_text import layouts, rules
from magellax.envs.babyai_text.things import FAMILIES, KINDS, Goal
from tests.envs.babyai_oracle import ACTIONS

ENV = BabyAIText()
KEY = jax.random.key(0)

# These programs run for moments, so optimizing their machine code would cost more than it saves.
jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


@functools.cache
def traces():
    """The episodes recorded from the original. A test that uses them is marked `traces`."""
    with gzip.open(Path(os.environ["MAGELLAX_TRACES"]) / "babyai-text.jsonl.gz", "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def replay(levels, scripts, history=3):
    """For [episodes, 129 steps]: the text before each action, the outcome, and the scene after it."""
    goals = [Goal(*layouts.read_goal(level)) for level in levels]
    starts = [(goal, *layouts.read_layout(level, goal)) for level, goal in zip(levels, goals, strict=True)]
    actions = np.zeros((len(levels), ENV.max_steps + 1), np.int32)
    for row, script in zip(actions, scripts, strict=True):
        row[: len(script)] = [ACTIONS.index(action) for action in script]
    return jax.device_get(_replay(jax.tree.map(lambda *x: np.stack(x), *starts), actions, history))


@functools.partial(jit, static_argnums=2)
def _replay(starts, actions, history):
    def turn(state, action):
        after, outcome = ENV.step(state, action, KEY)
        return after, (ENV.render(state), outcome, after.scene)

    return jax.vmap(lambda start, row: jax.lax.scan(turn, rules.start(*start, history), row)[1])(starts, actions)


BATCH = 2048
_reset = jit(lambda rows, seed: jax.vmap(ENV.reset)(rows, jax.random.split(jax.random.key(seed), BATCH)))


def generated(rows, seed=0):
    """The level that `reset` gives for each goal."""
    batches = np.resize(rows, (-(-len(rows) // BATCH), BATCH, rows.shape[1]))
    states = [jax.device_get(_reset(batch, 1000 * seed + i)) for i, batch in enumerate(batches)]
    columns = [np.concatenate(x).tolist() for x in zip(*((s.kinds, *s.scenes, s.limit) for s in states), strict=True)]
    return [_level(Goal(*row), *rest) for row, *rest in zip(rows.tolist(), *columns, strict=False)]


def thing(name, *cell):
    colour, _, shape = name.rpartition(" ")
    return {"type": shape, "color": colour or None, **dict(zip("xy", cell, strict=False))}


def _level(goal, kinds, agents, directions, cells, limit):
    family = FAMILIES[goal.family]
    west = 7 if family == "open" and cells[-1][-1] % 8 == 0 else 0
    things = [thing(KINDS[k], west + c % 8, c // 8) for k, c in zip(kinds, cells[-1], strict=True) if k >= 0]
    doors = [{"color": x["color"], "x": x["x"], "y": x["y"], "state": "locked"} for x in things if x["type"] == "door"]
    form = ["then", "after"][goal.after] if family == "pickup_then_goto" else None
    return {
        "family": family,
        "width": 15 if doors else 8,
        "height": 8,
        "agent": [west + agents[-1] % 8, agents[-1] // 8, directions[-1]],
        "objects": [x for x in things if x["type"] != "door"],
        "doors": doors,
        "goal": {"a": thing(KINDS[goal.a]), "b": thing(KINDS[goal.b]) if goal.b >= 0 else None, "form": form},
        "max_steps": limit,
    }
