"""Attention within each group of packed rows: by plain products, or by a fused kernel on an accelerator."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from magellax.models.device import Kernel
from magellax.models.pretrained.architecture import Architecture
from magellax.models.pretrained.layers import Attention, Lora, product
from magellax.models.pretrained.packing import HIDDEN, Mask


def attend(arch: Architecture, kernel: Kernel, q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask) -> jax.Array:
    """What q[groups, queries, heads, head_width] reads in k and v [groups, keys, key heads, head_width]."""
    if kernel != "plain":
        assert mask.bias is not None and mask.filled is None
        fused = partial(jax.nn.dot_product_attention, scale=arch.attention_scale, implementation=kernel)
        return _mappable(fused)(q, k, v, mask.bias)

    def by_key_head(x: jax.Array) -> jax.Array:
        """The queries of heads that share a key head stand one after another."""
        return x.swapaxes(1, 2).reshape(len(x), arch.key_heads, -1, arch.head_width)

    logits = product("bhqd,bhkd->bhqk", by_key_head(q), by_key_head(k), jnp.float32) * arch.attention_scale
    if mask.bias is not None:
        mask = mask._replace(bias=jnp.tile(mask.bias, (1, 1, arch.heads // arch.key_heads, 1)))
    mixed = product("bhqk,bhkd->bhqd", _weights(logits, mask), by_key_head(v))
    return mixed.reshape(len(q), arch.heads, -1, arch.head_width).swapaxes(1, 2)


def attend_folded(
    arch: Architecture, block: Attention, lora: Lora, q: jax.Array, memory: jax.Array, mask: Mask
) -> jax.Array:
    """T5's cross-attention for one query a state: q[groups, states, heads, head_width] on memory[groups, keys, width].

    The key kernel is folded into the query, and the value kernel applied to the weighted mean, so each meets one vector
    for a state instead of one for every token of its prompt.
    """

    def by_head(kernel: jax.Array) -> jax.Array:
        return kernel.reshape(-1, arch.heads, arch.head_width).astype(q.dtype)

    folded = product("bqhd,whd->hbqw", q, by_head(block.key.kernel))
    weights = _weights(product("hbqw,bkw->bhqk", folded, memory, jnp.float32), mask)
    mean = product("bhqk,bkw->bhqw", weights, memory)
    low_rank = product("bhqw,rw->bhqr", mean, lora["a"].astype(q.dtype))
    value = product("bhqw,whd->bqhd", mean, by_head(block.value.kernel))
    return value + product("bhqr,rhd->bqhd", low_rank, by_head(lora["b"].T))


def _weights(logits: jax.Array, mask: Mask) -> jax.Array:
    if mask.bias is not None:
        logits += mask.bias
    return jax.nn.softmax(logits if mask.filled is None else jnp.where(mask.filled[:, None, None], logits, HIDDEN))


def _mappable(fused: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """`fused(q, k, v, bias)`, safe under `vmap`, where cuDNN's own rule fails unless every operand is mapped alike."""

    def linearized(q: jax.Array, k: jax.Array, v: jax.Array, bias: jax.Array) -> Any:
        return jax.vjp(partial(fused, bias=bias), q, k, v)

    # Both halves make the same forward call, so the compiler runs it once unless a loop lies between them.
    forward = _as_more_groups(lambda *operands: linearized(*operands)[0])
    backward = _as_more_groups(lambda cotangent, *operands: linearized(*operands)[1](cotangent))
    function = jax.custom_vjp(_as_more_groups(fused))
    function.defvjp(
        lambda *operands: (forward(*operands), operands),
        lambda operands, cotangent: (*backward(cotangent, *operands), None),
    )
    return function


def _as_more_groups(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function of arrays [groups, ...] that treats each group by itself: `vmap` gives it more groups."""
    mapped = jax.custom_batching.custom_vmap(lambda *arrays: function(*arrays))

    @mapped.def_vmap
    def rule(size: int, batched: Sequence[bool], *arrays: jax.Array) -> tuple[Any, Any]:
        whole = (x if has else jnp.broadcast_to(x, (size, *x.shape)) for x, has in zip(arrays, batched, strict=True))
        found = mapped(*(x.reshape(-1, *x.shape[2:]) for x in whole))
        return jax.tree.map(lambda x: x.reshape(size, -1, *x.shape[1:]), found), jax.tree.map(lambda _: True, found)

    return lambda *arrays: mapped(*arrays)
