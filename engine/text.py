"""Batches of an environment's text, as phrase ids."""

from typing import Any

import jax
import numpy as np

from magellax.envs import Environment, Text


def render(env: Environment, states: Any) -> Text:
    """Render a batch of states, in the smallest dtype that holds the ids, to save replay memory."""
    dtype = np.min_scalar_type(len(env.phrases))
    return jax.tree.map(lambda ids: ids.astype(dtype), jax.vmap(env.render)(states))


def first_text(env: Environment, rows: jax.Array) -> Text:
    """Render the start of an episode on each goal."""
    return render(env, jax.vmap(env.reset, in_axes=(0, None))(rows, jax.random.key(0)))


def goal_prompts(env: Environment, rows: jax.Array) -> jax.Array:
    """Return each goal's first prompt, as phrase ids [goals, slots]."""
    return first_text(env, rows).prompt
