"""The frozen weights as a tree of Flax dataclasses, each with its arithmetic on rows of tokens."""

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

    def expand(self, x: jax.Array) -> tuple[jax.Array | None, jax.Array]:
        x = self.norm(x)
        return None if self.gate is None else self.gate(x), self.up(x)

    def contract(self, gate: jax.Array | None, up: jax.Array) -> jax.Array:
        activate = ACTIVATIONS[self.activation]
        up = up.astype(jnp.float32)
        return self.down(activate(up) if gate is None else activate(gate.astype(jnp.float32)) * up)


class Layer(struct.PyTreeNode):
    attention: Attention
    cross_attention: Attention | None
    feed_forward: FeedForward


class Stack(struct.PyTreeNode):
    layers: Layer  # every array has a leading axis of layers, for `scan`
    norm: Norm
    position_bias: jax.Array | None  # float32[buckets, heads]


class Frozen(struct.PyTreeNode):
    embedding: jax.Array  # [vocabulary, width]
    head: jax.Array | None  # the same shape, or None when the embedding serves
    encoder: Stack | None
    decoder: Stack
