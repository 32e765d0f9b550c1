"""Batches of an environment's text, as phrase ids."""

from typing import Any

import jax
import numpy as np

from magellax.envs import Environment, Text


def render(env: Environment, states: Any) -> Text:
    """A batch of text in the narrowest type that holds its ids, as replay stores a great deal of it."""
    dtype = np.min_scalar_type(len(env.phrases))
    return jax.tree.map(lambda ids: ids.astype(dtype), jax.vmap(env.render)(states))


def goal_prompts(env: Environment, rows: jax.Array) -> jax.Array:
    """A goal's text is its episode's first prompt: phrase ids [goals, slots]."""
    return render(env, jax.vmap(env.reset, in_axes=(0, None))(rows, jax.random.key(0))).prompt
