"""Drives the JAX Little-Zoo with strings, through the same `render` and `spell` that training uses."""

import jax
import numpy as np

from magellax.envs import LittleZoo, Text, spell

ENV = LittleZoo()
KEY = jax.random.key(0)

reset = jax.jit(lambda goal: ENV.reset(goal, KEY))
step = jax.jit(lambda state, action: ENV.step(state, action, KEY))
render = jax.jit(ENV.render)
category = jax.jit(ENV.category)


def read(state):
    return strings(Text(*map(np.asarray, render(state))))


def strings(text):
    """The prompt, with its final space, and the candidates. Little-Zoo puts padding last, so a position is a row."""
    actions = [spell(ENV.phrases, row).removeprefix(" ") for row in text.candidates[text.offered]]
    return spell(ENV.phrases, text.prompt) + " ", actions


def play(goal, script=""):
    """The state and the last outcome after the actions in `script`, which has semicolons between them."""
    state, outcome = reset(ENV.parse_goal(goal)), None
    for action in filter(None, script.split("; ")):
        state, outcome = step(state, read(state)[1].index(action))
    return state, jax.device_get(outcome)


def category_names(rows):
    return np.array(ENV.categories)[np.asarray(category(rows))]
