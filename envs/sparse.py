"""Work that only a few members of a batch need. Under `vmap`, a `cond` would do it for all of them."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

Result = TypeVar("Result")

_PIECES = 64  # a batch is served this share at a time
_SMALLEST_PIECE = 8


def where_needed(needed: jax.Array, function: Callable[..., Result], arguments: tuple[Any, ...], old: Result) -> Result:
    """`function(*arguments) if needed else old`. Under `vmap`, the cost follows the number of members that need it.

    `function` must take every traced value as an argument.
    """

    @jax.custom_batching.custom_vmap
    def choose(needed: jax.Array, arguments: tuple[Any, ...], old: Result) -> Result:
        return jax.lax.cond(needed, lambda: function(*arguments), lambda: old)

    @choose.def_vmap
    def choose_for_batch(size: int, batched: list[Any], *given: Any) -> tuple[Result, Any]:
        needed, arguments, old = jax.tree.map(
            lambda x, has_axis: x if has_axis else jnp.broadcast_to(x, (size, *x.shape)), list(given), list(batched)
        )
        piece = min(size, max(size // _PIECES, _SMALLEST_PIECE))
        rank = jnp.cumsum(needed)

        def serve(number: jax.Array, results: Result) -> Result:
            rows = jnp.searchsorted(rank, number * piece + jnp.arange(1, piece + 1))  # `size` once none is left
            new = jax.vmap(function)(*jax.tree.map(lambda x: x[jnp.minimum(rows, size - 1)], arguments))
            return jax.tree.map(lambda x, values: x.at[rows].set(values, mode="drop"), results, new)

        return jax.lax.fori_loop(0, -(-rank[-1] // piece), serve, old), jax.tree.map(lambda _: True, old)

    return choose(needed, arguments, old)
