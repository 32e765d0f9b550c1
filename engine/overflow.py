"""Passes through a backbone whose buffers are sized for typical text, made exact by a second pass.

The first pass computes the rows that have room. The second runs only if some have none, on those rows alone and with
room for the longest text. Both lie outside the model's layers, so an accelerator waits for its host once.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from magellax.engine.batching import Batching, Result
from magellax.models import Backbone
from magellax.models.backbone import Weights

OVERFLOW = "overflow"  # names the second pass in a profile
_SECOND_BATCH = 32  # rows; few ever overflow

Loss = Callable[[Backbone, Weights, Any], tuple[jax.Array, Any]]


class Sparse(NamedTuple):
    """Says that a batch's other rows need no pass, and that it seldom has more than `typical` wanted ones."""

    wanted: jax.Array  # bool[rows]
    typical: int


def map_exactly(
    batching: Batching,
    packed: Any,
    padded: Backbone,
    function: Callable[[Backbone, Any], Result],
    batch: Any,
    sparse: Sparse | None = None,
) -> Result:
    """`batching.map`, for a `function` of a backbone and rows. Unwanted rows get finite values with no meaning."""
    first_pass = partial(batching.map, partial(_tracked, packed, function))
    if sparse is None or sparse.typical >= len(sparse.wanted):
        found, served = first_pass(batch)
    else:
        found, served = _on_wanted(first_pass, sparse, batch)
    if served is None:
        return found

    def completed() -> Result:
        rest = _small(batching).map_some(partial(function, padded), batch, ~served)
        return _merged(served, found, rest)

    with jax.named_scope(OVERFLOW):
        return jax.lax.cond(served.all(), lambda: found, completed)


def mean_gradient_exactly(
    batching: Batching, packed: Any, padded: Backbone, loss: Loss, weights: Weights, batch: Any
) -> tuple[jax.Array, Weights, Any]:
    """`batching.mean_gradient`, for a `loss` that takes a backbone first."""

    def served_loss(weights: Weights, rows: Any) -> tuple[jax.Array, Any]:
        (losses, extras), served = _tracked(packed, lambda backbone, rows: loss(backbone, weights, rows), rows)
        return losses if served is None else jnp.where(served, losses, 0), (extras, served)

    value, gradient, (extras, served) = batching.mean_gradient(served_loss, weights, batch)
    if served is None:
        return value, gradient, extras

    def completed() -> tuple[jax.Array, Weights, Any]:
        *rest, more = _small(batching).mean_gradient_of_some(partial(loss, padded), weights, batch, ~served)
        return *jax.tree.map(jnp.add, [value, gradient], rest), _merged(served, extras, more)

    with jax.named_scope(OVERFLOW):
        return jax.lax.cond(served.all(), lambda: (value, gradient, extras), completed)


class _Tracker:
    """A backbone that notes which rows had room in each of its calls, so that no caller can forget one."""

    def __init__(self, packed: Any) -> None:
        self._packed = packed
        self.had_room: list[jax.Array] = []

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._packed, name)
        if name not in ("score", "score_only", "embed"):
            return member

        def call(frozen: Weights, adapters: Weights, *tokens: jax.Array) -> Any:
            if (had_room := self._packed.has_room(name, *tokens)) is not None:
                self.had_room.append(had_room)
            return member(frozen, adapters, *tokens)

        return call


def _tracked(packed: Any, function: Callable[[Any, Any], Result], rows: Any) -> tuple[Result, jax.Array | None]:
    """The function's result, and the rows in which it holds: bool[rows], or None if that must be all."""
    count = len(jax.tree.leaves(rows)[0])
    tracker = _Tracker(packed.for_batch(count))
    found = function(tracker, rows)
    # A row may have made several texts, such as one for each candidate. They follow one another.
    each = [had_room.reshape(count, -1) for had_room in tracker.had_room]
    return found, jnp.concatenate(each, axis=1).all(axis=1) if each else None


def _on_wanted(first_pass: Callable[[Any], Any], sparse: Sparse, batch: Any) -> tuple[Any, jax.Array]:
    """The first pass, on as many of the wanted rows as are typical."""
    wanted, size = sparse
    rank = jnp.where(wanted, jnp.cumsum(wanted) - 1, size)
    # Spare places repeat rows that are not wanted, whose text is usually blank.
    chosen = jnp.full(size, jnp.argmin(wanted)).at[rank].set(jnp.arange(len(wanted)), mode="drop")
    found, served = first_pass(jax.tree.map(lambda x: x[chosen], batch))
    served = jnp.ones(size, bool) if served is None else served
    found, served = jax.tree.map(lambda x: x.at[rank].get(mode="fill", fill_value=0), (found, served))
    return found, served | ~wanted


def _small(batching: Batching) -> Batching:
    return replace(batching, micro_batch=min(batching.micro_batch, _SECOND_BATCH))


def _merged(served: jax.Array, first: Result, second: Result) -> Result:
    return jax.tree.map(lambda *pair: jax.vmap(jnp.where)(served, *pair), first, second)
