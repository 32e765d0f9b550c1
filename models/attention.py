"""The attention function of every model, and the kernels that it dispatches to."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from magellax.models.device import Kernel, precision_of

# The logit of a masked key. It is finite, so that a fully masked query gives no NaN, and it is no larger because cuDNN
# gives NaN for the difference of two huge values.
MASKED = -1e9


class Mask(NamedTuple):
    """An additive bias for the attention logits, and a padding mask for the keys. Either may be None."""

    bias: jax.Array | None  # [batch or 1, heads or 1, queries, keys]; 1 for heads if they share key heads
    valid: jax.Array | None = None  # bool[batch, keys]; only the plain kernel takes it


def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, *, scale: float, kernel: Kernel = "plain"
) -> jax.Array:
    """Grouped-query attention of q[batch, queries, heads, head_width] on k and v [batch, keys, key heads, head_width].

    A fused kernel with no bias is causal.
    """
    (batch, _, heads, head_width), key_heads, dtype = q.shape, k.shape[2], v.dtype
    if kernel != "plain":
        assert mask.valid is None
        if kernel != "elementwise":
            causal = mask.bias is None
            fused = partial(jax.nn.dot_product_attention, scale=scale, is_causal=causal, implementation=kernel)
            return _vmap_safe(fused)(q, k, v, mask.bias)
        assert mask.bias is not None
        # Sums of products need no transposes, which cost more than the products of a few tokens do.
        q, k, v = (x.astype(jnp.float32) for x in (q[:, :, None], k[:, None], v[:, None]))
        weights = jax.nn.softmax((q * k).sum(axis=-1) * scale + jnp.moveaxis(mask.bias, 1, -1), axis=2)
        return (weights[..., None] * v).sum(axis=2).astype(dtype)

    # Heads that share a key head are concatenated along the query axis.
    q, k, v = (x.swapaxes(1, 2).reshape(batch, key_heads, -1, head_width) for x in (q, k, v))
    if mask.bias is not None and heads > key_heads:
        mask = mask._replace(bias=jnp.tile(mask.bias, (1, 1, heads // key_heads, 1)))
    einsum = partial(jnp.einsum, precision=precision_of(dtype))
    weights = masked_softmax(einsum("bhqd,bhkd->bhqk", q, k, preferred_element_type=jnp.float32) * scale, mask)
    return einsum("bhqk,bhkd->bhqd", weights.astype(dtype), v).reshape(batch, heads, -1, head_width).swapaxes(1, 2)


def masked_softmax(logits: jax.Array, mask: Mask) -> jax.Array:
    """The attention weights for logits[batch, heads, queries, keys]."""
    if mask.bias is not None:
        logits += mask.bias
    return jax.nn.softmax(logits if mask.valid is None else jnp.where(mask.valid[:, None, None], logits, MASKED))


def _vmap_safe(fused: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Wraps `fused(q, k, v, bias)` for `vmap`, where cuDNN's own rule fails unless every operand is mapped alike."""

    def linearized(q: jax.Array, k: jax.Array, v: jax.Array, bias: jax.Array) -> Any:
        return jax.vjp(partial(fused, bias=bias), q, k, v)

    # Both halves make the same forward call, so the compiler runs it once unless a loop lies between them.
    forward = _vmap_into_batch(lambda *operands: linearized(*operands)[0])
    backward = _vmap_into_batch(lambda cotangent, *operands: linearized(*operands)[1](cotangent))
    function = jax.custom_vjp(_vmap_into_batch(fused))
    function.defvjp(
        lambda *operands: (forward(*operands), operands),
        lambda operands, cotangent: (*backward(cotangent, *operands), None),
    )
    return function


def _vmap_into_batch(function: Callable[..., Any]) -> Callable[..., Any]:
    """Gives a function of arrays [batch, ...] a `vmap` rule that merges the mapped axis into the batch axis."""
    mapped = jax.custom_batching.custom_vmap(lambda *arrays: function(*arrays))

    @mapped.def_vmap
    def rule(size: int, batched: Sequence[bool], *arrays: jax.Array) -> tuple[Any, Any]:
        whole = jax.tree.map(lambda x, has: x if has else jnp.broadcast_to(x, (size, *x.shape)), [*arrays], [*batched])
        outputs = mapped(*jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), whole))
        return jax.tree.map(lambda x: x.reshape(size, -1, *x.shape[1:]), outputs), jax.tree.map(lambda _: True, outputs)

    return lambda *arrays: mapped(*arrays)
