"""Auto-reset: a finished episode is replaced by a new one in the same step."""

from typing import Any

import jax
import jax.numpy as jnp

from magellax.envs.core import Environment, Outcome
from magellax.envs.sparse import where_needed


def step_and_reset(
    env: Environment, state: Any, action: jax.Array, next_goal: jax.Array, key: jax.Array
) -> tuple[Any, Outcome, Any]:
    """Step one episode and reset it if it ends. Returns (state, outcome, final_state).

    `state` starts `next_goal` if the episode ended. `final_state` is what the action led to, before any reset, so
    the last observation is never lost.
    """
    step_key, reset_key = jax.random.split(key)
    final_state, outcome = env.step(state, action, step_key)
    if getattr(env, "costly_reset", False):
        return where_needed(outcome.done, env.reset, (next_goal, reset_key), final_state), outcome, final_state
    fresh = env.reset(next_goal, reset_key)
    return jax.tree.map(lambda new, old: jnp.where(outcome.done, new, old), fresh, final_state), outcome, final_state
