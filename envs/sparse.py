"""A conditional that stays sparse under `vmap`, where `lax.cond` would compute both branches for every element."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

Result = TypeVar("Result")

_NUM_CHUNKS = 64  # a batch is processed in chunks of 1/64 of its size
_MIN_CHUNK_SIZE = 8


def where_needed(needed: jax.Array, function: Callable[..., Result], arguments: tuple[Any, ...], old: Result) -> Result:
    """Return `function(*arguments) if needed else old`. Under `vmap`, the cost scales with the elements that need it.

    `function` must take every traced value as an argument.
    """

    @jax.custom_batching.custom_vmap
    def cond(needed: jax.Array, arguments: tuple[Any, ...], old: Result) -> Result:
        return jax.lax.cond(needed, lambda: function(*arguments), lambda: old)

    @cond.def_vmap
    def batched_cond(size: int, batched: list[Any], *operands: Any) -> tuple[Result, Any]:
        needed, arguments, old = jax.tree.map(
            lambda x, has_axis: x if has_axis else jnp.broadcast_to(x, (size, *x.shape)), list(operands), list(batched)
        )
        chunk_size = min(size, max(size // _NUM_CHUNKS, _MIN_CHUNK_SIZE))
        rank = jnp.cumsum(needed)

        def run_chunk(i: jax.Array, results: Result) -> Result:
            rows = jnp.searchsorted(rank, i * chunk_size + jnp.arange(1, chunk_size + 1))  # `size` once none is left
            new = jax.vmap(function)(*jax.tree.map(lambda x: x[jnp.minimum(rows, size - 1)], arguments))
            return jax.tree.map(lambda x, values: x.at[rows].set(values, mode="drop"), results, new)

        return jax.lax.fori_loop(0, -(-rank[-1] // chunk_size), run_chunk, old), jax.tree.map(lambda _: True, old)

    return cond(needed, arguments, old)
