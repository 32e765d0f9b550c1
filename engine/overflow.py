"""Exact results from a packed backbone, whose buffers are sized for typical text.

The first pass computes the rows that fit. A second pass runs only if some overflow, on those rows alone and padded to
the longest text. Both are outside the model's layers, so an accelerator synchronizes with its host only once.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from magellax.engine.batching import Batching, Result
from magellax.engine.buffers import where_rows
from magellax.models import Backbone
from magellax.models.backbone import Weights

OVERFLOW = "overflow"  # the second pass's named scope in a profile
_SECOND_BATCH = 32  # its micro-batch size, small because few rows overflow

Loss = Callable[[Backbone, Weights, Any], tuple[jax.Array, Any]]


class Sparse(NamedTuple):
    """Marks the rows of a batch that need computing. There are seldom more than `typical` of them."""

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
    """Run `batching.map` on `function(backbone, rows)`. Unwanted rows get arbitrary finite values."""
    first_pass = partial(batching.map, partial(_tracked, packed, function))
    if sparse is None or sparse.typical >= len(sparse.wanted):
        result, valid = first_pass(batch)
    else:
        result, valid = _on_wanted(first_pass, sparse, batch)
    if valid is None:
        return result

    def second_pass() -> Result:
        rest = _second_batching(batching).map_some(partial(function, padded), batch, ~valid)
        return where_rows(valid, result, rest)

    with jax.named_scope(OVERFLOW):
        return jax.lax.cond(valid.all(), lambda: result, second_pass)


def mean_gradient_exactly(
    batching: Batching, packed: Any, padded: Backbone, loss: Loss, weights: Weights, batch: Any
) -> tuple[jax.Array, Weights, Any]:
    """Run `batching.mean_gradient` on a `loss` whose first argument is a backbone."""

    def masked_loss(weights: Weights, rows: Any) -> tuple[jax.Array, Any]:
        (losses, extras), valid = _tracked(packed, lambda backbone, rows: loss(backbone, weights, rows), rows)
        return losses if valid is None else jnp.where(valid, losses, 0), (extras, valid)

    value, gradient, (extras, valid) = batching.mean_gradient(masked_loss, weights, batch)
    if valid is None:
        return value, gradient, extras

    def second_pass() -> tuple[jax.Array, Weights, Any]:
        *rest, more = _second_batching(batching).mean_gradient_of_some(partial(loss, padded), weights, batch, ~valid)
        return *jax.tree.map(jnp.add, [value, gradient], rest), where_rows(valid, extras, more)

    with jax.named_scope(OVERFLOW):
        return jax.lax.cond(valid.all(), lambda: (value, gradient, extras), second_pass)


class _Tracker:
    """Wraps a packed backbone and records which rows fit in each call, so that no caller can miss an overflow."""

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
    """Return the function's result and the rows where it is valid: bool[rows], or None if none can overflow."""
    count = len(jax.tree.leaves(rows)[0])
    tracker = _Tracker(packed.for_batch(count))
    result = function(tracker, rows)
    # A row may give several consecutive texts, such as one per candidate.
    fits = [had_room.reshape(count, -1) for had_room in tracker.had_room]
    return result, jnp.concatenate(fits, axis=1).all(axis=1) if fits else None


def _on_wanted(first_pass: Callable[[Any], Any], sparse: Sparse, batch: Any) -> tuple[Any, jax.Array]:
    """Run the first pass on at most `typical` of the wanted rows."""
    wanted, size = sparse
    rank = jnp.where(wanted, jnp.cumsum(wanted) - 1, size)
    # Unused slots repeat an unwanted row, whose text is usually blank.
    chosen = jnp.full(size, jnp.argmin(wanted)).at[rank].set(jnp.arange(len(wanted)), mode="drop")
    result, valid = first_pass(jax.tree.map(lambda x: x[chosen], batch))
    valid = jnp.ones(size, bool) if valid is None else valid
    result, valid = jax.tree.map(lambda x: x.at[rank].get(mode="fill", fill_value=0), (result, valid))
    return result, valid | ~wanted


def _second_batching(batching: Batching) -> Batching:
    return replace(batching, micro_batch=min(batching.micro_batch, _SECOND_BATCH))
