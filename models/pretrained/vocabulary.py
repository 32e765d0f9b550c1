"""The softmax's normaliser over a frozen head, computed in blocks of rows, so that few logits exist at a time."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from magellax.models.attention import MASKED
from magellax.models.pretrained.blocks import map_rows
from magellax.models.pretrained.layers import matmul
from magellax.models.pretrained.packing import Packing

MAX_ROWS = 2048  # in one product with the head, which is then long enough to fill an accelerator


def masked_logits(rows: jax.Array, head: jax.Array, known: Any) -> jax.Array:
    """Returns float32[rows, vocabulary]. Tokens outside known[vocabulary], if it is given, get no chance."""
    logits = matmul("rw,vw->rv", rows, head, jnp.float32)
    return logits if known is None else jnp.where(known, logits, MASKED)


@jax.custom_vjp
def log_normalisers(rows: jax.Array, head: jax.Array, known: Any, packing: Packing) -> jax.Array:
    """Returns float32[rows], the log-sum-exp of each row's logits. Only `rows` gets a gradient."""
    return _in_blocks(lambda logits, _: jax.nn.logsumexp(logits, axis=-1), rows, head, known, packing)


def _with_gradient(logits: jax.Array, head: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The gradient is the head's mean row under the softmax. Found now, it needs no logits kept or recomputed."""
    top = logits.max(axis=-1, keepdims=True)
    # Summed in short runs first, which a GPU does in the pass that writes the weights.
    weights = jnp.exp(logits - top).reshape(len(logits), -1, math.gcd(len(head), 128))
    rounded, sums = jax.lax.optimization_barrier((weights.astype(head.dtype), weights.sum(axis=-1)))
    total = sums.sum(axis=-1, keepdims=True)
    return (top + jnp.log(total))[:, 0], matmul("rv,vw->rw", rounded.reshape(logits.shape), head, jnp.float32) / total


def _in_blocks(function: Callable[..., Any], rows: jax.Array, head: jax.Array, known: Any, packing: Packing) -> Any:
    def stage(rows: jax.Array, table: tuple[jax.Array, Any], _: None) -> Any:
        return function(masked_logits(rows, *table), table[0])

    if packing.block <= MAX_ROWS:
        return map_rows([stage], rows, (head, known), None, packing=packing)
    blocks = -(-len(rows) // MAX_ROWS)
    padded = jnp.pad(rows, ((0, -len(rows) % (8 * blocks)), (0, 0))).reshape(blocks, -1, rows.shape[-1])
    found = jax.lax.map(partial(stage, table=(head, known), _=None), padded)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[: len(rows)], found)


log_normalisers.defvjp(
    partial(_in_blocks, _with_gradient),
    lambda gradient, cotangent: (cotangent[:, None] * gradient, None, None, None),
)
