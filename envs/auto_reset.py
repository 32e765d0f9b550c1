"""Auto-reset: a finished episode is replaced by a new one in the same step."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from magellax.envs.core import Environment, Outcome

_NUM_CHUNKS = 64  # a batch is processed in chunks of 1/64 of its size
_MIN_CHUNK_SIZE = 8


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


def where_needed(needed: jax.Array, function: Callable[..., Any], arguments: tuple[Any, ...], old: Any) -> Any:
    """Return `function(*arguments) if needed else old`. Under `vmap`, the cost scales with the elements that need it.

    `lax.cond` would compute both branches for every element. `function` must take every traced value as an argument.
    """

    @jax.custom_batching.custom_vmap
    def cond(needed: jax.Array, arguments: tuple[Any, ...], old: Any) -> Any:
        return jax.lax.cond(needed, lambda: function(*arguments), lambda: old)

    @cond.def_vmap
    def batched_cond(size: int, batched: list[Any], *operands: Any) -> tuple[Any, Any]:
        needed, arguments, old = jax.tree.map(
            lambda x, has_axis: x if has_axis else jnp.broadcast_to(x, (size, *x.shape)), list(operands), list(batched)
        )
        chunk_size = min(size, max(size // _NUM_CHUNKS, _MIN_CHUNK_SIZE))
        rank = jnp.cumsum(needed)

        def run_chunk(i: jax.Array, results: Any) -> Any:
            rows = jnp.searchsorted(rank, i * chunk_size + jnp.arange(1, chunk_size + 1))  # `size` once none is left
            new = jax.vmap(function)(*jax.tree.map(lambda x: x[jnp.minimum(rows, size - 1)], arguments))
            return jax.tree.map(lambda x, values: x.at[rows].set(values, mode="drop"), results, new)

        return jax.lax.fori_loop(0, -(-rank[-1] // chunk_size), run_chunk, old), jax.tree.map(lambda _: True, old)

    return cond(needed, arguments, old)
