"""The frozen weights as a tree of Flax dataclasses, each with its arithmetic on rows of tokens."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

Lora = dict[str, jax.Array]  # "a": float32[rank, inputs] and "b": float32[outputs, rank], as PEFT lays them out

ACTIVATIONS: dict[str, Any] = {
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_new": partial(jax.nn.gelu, approximate=True),
}


def product(pattern: str, x: jax.Array, y: jax.Array, result: Any = None) -> jax.Array:
    """An einsum in the type of `y`. float32 means float32, though accelerators round it to fewer bits by default."""
    precision = "highest" if y.dtype == jnp.float32 else "default"
    return jnp.einsum(pattern, x.astype(y.dtype), y, precision=precision, preferred_element_type=result)


class Dense(struct.PyTreeNode):
    kernel: jax.Array  # [inputs, outputs], which a CPU multiplies by faster than the transpose
    bias: jax.Array | None

    def __call__(self, x: jax.Array, lora: Lora | None = None) -> jax.Array:
        y = product("ri,io->ro", x, self.kernel)
        if lora is not None:
            # Kept apart from the kernel: merged, its gradient would cost a whole kernel's, and bfloat16 would lose it.
            y += product("rk,ok->ro", product("ri,ki->rk", x, lora["a"].astype(y.dtype)), lora["b"].astype(y.dtype))
        return y if self.bias is None else y + self.bias

    def added_to(self, residual: jax.Array, x: jax.Array, *, fused: bool) -> jax.Array:
        """residual + self(x). If `fused`, the product comes out in float32, so that its own kernel can do the sum."""
        if not fused:
            return residual + self(x)
        residual, x = jax.lax.optimization_barrier((residual, x.astype(self.kernel.dtype)))
        y = residual + _float32_product(x, self.kernel)
        return y if self.bias is None else y + self.bias


@jax.custom_jvp
def _float32_product(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return product("ri,io->ro", x, kernel, jnp.float32)


# Left to JAX, the gradient would multiply in float32 too. The kernel is frozen.
_float32_product.defjvps(lambda x_dot, _, x, kernel: product("ri,io->ro", x_dot, kernel).astype(jnp.float32), None)


def project(x: jax.Array, layers: Sequence[Dense], loras: Sequence[Lora | None], *, fused: bool) -> list[jax.Array]:
    """Each layer applied to the same rows. `fused` gives the same values with less memory traffic on an accelerator."""
    if not fused:
        return [layer(x, lora) for layer, lora in zip(layers, loras, strict=True)]
    x = x.astype(layers[0].kernel.dtype)
    adapted = [lora for lora in loras if lora is not None]
    low = product("ri,ki->rk", x, jnp.concatenate([lora["a"] for lora in adapted]).astype(x.dtype)) if adapted else x
    wide, outputs, before = jnp.concatenate([x, low], axis=1), [], 0
    for layer, lora in zip(layers, loras, strict=True):
        # Without barriers XLA merges products that share an input, and then copies each result out of the merged one.
        if lora is None:
            x = jax.lax.optimization_barrier(x)
            outputs.append(layer(x))
            continue
        wide, rank = jax.lax.optimization_barrier(jax.lax.stop_gradient(wide)), len(lora["a"])
        up = jnp.pad(lora["b"].T.astype(x.dtype), ((before, low.shape[1] - before - rank), (0, 0)))
        y = _joined_product(wide, x, low, layer.kernel, up)
        outputs.append(y if layer.bias is None else y + layer.bias)
        before += rank
    return outputs


@jax.custom_jvp
def _joined_product(wide: jax.Array, x: jax.Array, low: jax.Array, kernel: jax.Array, up: jax.Array) -> jax.Array:
    """x kernel + low up as one product with wide = [x, low], which spares writing both terms out and adding them."""
    return product("ri,io->ro", wide, jnp.concatenate([kernel, up]))


@_joined_product.defjvp
def _joined_product_jvp(primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
    """The gradient of the joined matrix would cost a whole kernel's, and the kernel is frozen."""
    (_, _, low, kernel, up), (_, x_dot, low_dot, _, up_dot) = primals, tangents
    terms = (x_dot, kernel), (low_dot, up), (low, up_dot)
    first, second, third = (product("ri,io->ro", *term) for term in terms)
    return _joined_product(*primals), first + second + third


class Norm(struct.PyTreeNode):
    """Root-mean-square normalisation of the residual stream, which is always float32."""

    scale: jax.Array  # float32[width]
    epsilon: float = struct.field(pytree_node=False)

    def __call__(self, x: jax.Array) -> jax.Array:
        return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.epsilon) * self.scale


class Attention(struct.PyTreeNode):
    norm: Norm
    query: Dense
    key: Dense
    value: Dense
    output: Dense


class FeedForward(struct.PyTreeNode):
    norm: Norm
    gate: Dense | None
    up: Dense
    down: Dense
    activation: str = struct.field(pytree_node=False)

    def expand(self, x: jax.Array, *, fused: bool = False) -> tuple[jax.Array | None, jax.Array]:
        if self.gate is None:
            return None, self.up(self.norm(x))
        gate, up = project(self.norm(x), (self.gate, self.up), (None, None), fused=fused)
        return gate, up

    def contract(self, x: jax.Array, gate: jax.Array | None, up: jax.Array, *, fused: bool = False) -> jax.Array:
        """The residual stream `x` with the block's output added."""
        return self.down.added_to(x, (activate_fused if fused else activate)(self.activation, gate, up), fused=fused)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def activate_fused(activation: str, gate: jax.Array | None, up: jax.Array) -> jax.Array:
    """`activate` for an accelerator. With the gate's activation kept apart, the kernel of `up` does the product."""
    if gate is None:
        return activate(activation, gate, up)
    return jax.lax.optimization_barrier(activate(activation, None, gate)) * up


@activate_fused.defjvp
def _activate_fused_jvp(activation: str, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    """The gradient needs `up` itself. It recomputes the activation, which costs less than keeping its terms."""
    return jax.jvp(jax.checkpoint(partial(activate, activation)), primals, tangents)


def activate(activation: str, gate: jax.Array | None, up: jax.Array) -> jax.Array:
    function, wide = ACTIVATIONS[activation], up.astype(jnp.float32)
    return (function(wide) if gate is None else function(gate.astype(jnp.float32)) * wide).astype(up.dtype)


class Layer(struct.PyTreeNode):
    attention: Attention
    cross_attention: Attention | None
    feed_forward: FeedForward


class Stack(struct.PyTreeNode):
    layers: Layer  # every array has a leading axis of layers, for `scan`
    norm: Norm
    position_bias: jax.Array | None  # float32[buckets, heads]
    by_layer: tuple[Layer, ...] = ()  # a copy of `layers`, if it has been taken apart


def unstacked(tree: Any) -> tuple[Any, ...]:
    """One tree for each layer."""
    leaves, structure = jax.tree.flatten(tree)
    return tuple(jax.tree.unflatten(structure, layer) for layer in zip(*map(jnp.unstack, leaves), strict=True))


class Frozen(struct.PyTreeNode):
    embedding: jax.Array  # [vocabulary, width]
    head: jax.Array | None  # the same shape, or None when the embedding serves
    encoder: Stack | None
    decoder: Stack
