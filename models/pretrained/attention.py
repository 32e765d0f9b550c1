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
    group = arch.heads // arch.key_heads
    q = queries.to_slots(query).reshape(batch, slots, arch.key_heads, group, arch.head_width)
    k, v = (keys.to_slots(x).reshape(batch, -1, arch.key_heads, arch.head_width) for x in key_value)
    logits = product("bqhgd,bkhd->bhgqk", q, k, jnp.float32) * arch.attention_scale
    if bias is not None:
        logits += bias.reshape(-1, group if len(bias) > 1 else 1, *bias.shape[1:])
    weights = jax.nn.softmax(jnp.where(keys.filled[:, None, None, None], logits, HIDDEN))
    return queries.to_rows(product("bhgqk,bkhd->bqhgd", weights, v).reshape(batch, slots, -1))


def attend_folded(
    arch: Architecture, block: Attention, lora: Lora, query: jax.Array, memory: jax.Array, filled: jax.Array
) -> jax.Array:
    """T5's cross-attention for one query[batch, heads * head_width] on memory[batch, slots, width].

    The key kernel is folded into the query, and the value kernel applied to the weighted mean, so each meets one vector
    for a state instead of one for every token of its prompt.
    """

    def by_head(kernel: jax.Array) -> jax.Array:
        return kernel.reshape(arch.heads, arch.head_width, -1).astype(query.dtype)

    folded = product("bhd,hdw->bhw", query.reshape(len(query), arch.heads, -1), by_head(block.key.kernel))
    logits = product("bhw,bkw->bhk", folded, memory, jnp.float32)
    mean = product("bhk,bkw->bhw", jax.nn.softmax(jnp.where(filled[:, None], logits, HIDDEN)), memory)
    low_rank = product("bhw,rw->bhr", mean, lora["a"].astype(query.dtype))
    value = product("bhw,hdw->bhd", mean, by_head(block.value.kernel))
    return (value + product("bhr,hdr->bhd", low_rank, by_head(lora["b"]))).reshape(query.shape)
