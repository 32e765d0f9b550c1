"""Attention within each state, between packed rows."""

import jax
import jax.numpy as jnp

from magellax.models.pretrained.architecture import Architecture
from magellax.models.pretrained.layers import Attention, Lora, product
from magellax.models.pretrained.packing import Packing

HIDDEN = -1e30  # added to a logit to hide its key. Finite, so that a query that sees nothing gives no NaN


def attend(
    arch: Architecture,
    query: jax.Array,
    key_value: tuple[jax.Array, jax.Array],
    bias: jax.Array | None,
    *,
    queries: Packing,
    keys: Packing,
) -> jax.Array:
    """[query rows, heads * head_width]. Every state shares bias[1 or heads, query slots, key slots]."""
    batch, slots = queries.row.shape

    def by_head(packing: Packing, rows: jax.Array) -> jax.Array:
        """[batch, key heads, slots, head_width], with the queries of heads that share a key head one after another."""
        heads = packing.to_slots(rows.reshape(len(rows), -1, arch.head_width)).swapaxes(1, 2)
        return heads.reshape(batch, arch.key_heads, -1, arch.head_width)

    q, k, v = by_head(queries, query), *(by_head(keys, rows) for rows in key_value)
    logits = product("bhqd,bhkd->bhqk", q, k, jnp.float32) * arch.attention_scale
    if bias is not None:
        logits += jnp.tile(bias, (1, arch.heads // arch.key_heads, 1))
    weights = jax.nn.softmax(jnp.where(keys.filled[:, None, None], logits, HIDDEN))
    mixed = product("bhqk,bhkd->bhqd", weights, v).reshape(batch, arch.heads, slots, arch.head_width)
    return queries.to_rows(mixed.swapaxes(1, 2)).reshape(query.shape)


def attend_folded(
    arch: Architecture, block: Attention, lora: Lora, query: jax.Array, memory: jax.Array, filled: jax.Array
) -> jax.Array:
    """T5's cross-attention for one query[batch, heads * head_width] on memory[batch, slots, width].

    The key kernel is folded into the query, and the value kernel applied to the weighted mean, so each meets one vector
    for a state instead of one for every token of its prompt.
    """

    def by_head(kernel: jax.Array) -> jax.Array:
        return kernel.reshape(-1, arch.heads, arch.head_width).astype(query.dtype)

    folded = product("bhd,whd->bhw", query.reshape(len(query), arch.heads, -1), by_head(block.key.kernel))
    logits = product("bhw,bkw->bhk", folded, memory, jnp.float32)
    mean = product("bhk,bkw->bhw", jax.nn.softmax(jnp.where(filled[:, None], logits, HIDDEN)), memory)
    low_rank = product("bhw,rw->bhr", mean, lora["a"].astype(query.dtype))
    value = product("bhw,whd->bhd", mean, by_head(block.value.kernel))
    return (value + product("bhr,rhd->bhd", low_rank, by_head(lora["b"].T))).reshape(query.shape)
