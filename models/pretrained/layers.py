"""The transformer's basic Flax modules. They act on rows of tokens, [rows, features].

Frozen weights are in the collection "params", and adapters in "lora". `fused` asks for the same values in an
arrangement that moves fewer bytes on an accelerator.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

ACTIVATIONS: dict[str, Any] = {
    "relu": nn.relu,
    "silu": nn.silu,
    "gelu": partial(nn.gelu, approximate=False),
    "gelu_new": partial(nn.gelu, approximate=True),
    "gelu_pytorch_tanh": partial(nn.gelu, approximate=True),
}


def matmul(pattern: str, x: jax.Array, y: jax.Array, out_dtype: Any = None) -> jax.Array:
    """An einsum in the dtype of `y`. float32 runs at full precision, which is not an accelerator's default."""
    precision = "highest" if y.dtype == jnp.float32 else "default"
    return jnp.einsum(pattern, x.astype(y.dtype), y, precision=precision, preferred_element_type=out_dtype)


def param(module: nn.Module, name: str, init: Callable[..., jax.Array], *args: Any) -> jax.Array:
    """`module.param` without its shape check, which traces `init` at every use. Loading checks the shapes once."""
    return module.variable("params", name, lambda: init(module.make_rng("params"), *args)).value


def init_lora_a(key: jax.Array, shape: Sequence[int]) -> jax.Array:
    """PEFT's initializer for A[..., rank, inputs]: uniform within 1 / sqrt(inputs)."""
    return jax.random.uniform(key, shape, jnp.float32, -1, 1) * shape[-1] ** -0.5


class LoRADense(nn.Module):
    """A linear layer with a low-rank adapter, x (kernel + a.T b.T) + bias. With a rank of 0 it has no adapter."""

    in_features: int
    features: int
    use_bias: bool = False
    rank: int = 0
    dtype: Any = jnp.float32

    def setup(self) -> None:
        # [inputs, outputs], which a CPU multiplies by faster than the transpose.
        self.kernel = param(
            self, "kernel", nn.initializers.lecun_normal(), (self.in_features, self.features), self.dtype
        )
        self.bias = param(self, "bias", nn.initializers.zeros, (self.features,), self.dtype) if self.use_bias else None
        if self.rank:  # float32, in PEFT's layout
            a_shape = self.rank, self.in_features
            self.a = self.variable("lora", "a", lambda: init_lora_a(self.make_rng("params"), a_shape)).value
            self.b = self.variable("lora", "b", jnp.zeros, (self.features, self.rank)).value

    def __call__(self, x: jax.Array) -> jax.Array:
        y = matmul("ri,io->ro", x, self.kernel)
        if self.rank:
            # Not merged into the kernel: its gradient would cost a whole kernel's, and bfloat16 would round it away.
            y += matmul("rk,ok->ro", matmul("ri,ki->rk", x, self.a.astype(y.dtype)), self.b.astype(y.dtype))
        return y if self.bias is None else y + self.bias

    def add_to(self, residual: jax.Array, x: jax.Array, *, fused: bool) -> jax.Array:
        """Returns residual + self(x). If `fused`, the matmul outputs float32, so that XLA fuses the sum into it."""
        if not fused or self.rank:
            return residual + self(x)
        residual, x = jax.lax.optimization_barrier((residual, x.astype(self.kernel.dtype)))
        y = residual + _float32_matmul(x, self.kernel)
        return y if self.bias is None else y + self.bias


@jax.custom_jvp
def _float32_matmul(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return matmul("ri,io->ro", x, kernel, jnp.float32)


# JAX's own rule would multiply in float32 too. The kernel is frozen.
_float32_matmul.defjvps(lambda x_dot, _, x, kernel: matmul("ri,io->ro", x_dot, kernel).astype(jnp.float32), None)


def project(x: jax.Array, layers: Sequence[LoRADense], *, fused: bool) -> list[jax.Array]:
    """Applies each layer to the same rows. If `fused`, a layer and its adapter make one matmul."""
    if not fused:
        return [layer(x) for layer in layers]
    x = x.astype(layers[0].kernel.dtype)
    downs = [layer.a for layer in layers if layer.rank]
    low = matmul("ri,ki->rk", x, jnp.concatenate(downs).astype(x.dtype)) if downs else x
    wide, outputs, offset = jnp.concatenate([x, low], axis=1), [], 0
    for layer in layers:
        # Without barriers XLA merges matmuls that share an input, and then copies each result out of the merged one.
        if not layer.rank:
            x = jax.lax.optimization_barrier(x)
            outputs.append(layer(x))
            continue
        wide = jax.lax.optimization_barrier(jax.lax.stop_gradient(wide))
        up = jnp.pad(layer.b.T.astype(x.dtype), ((offset, low.shape[1] - offset - layer.rank), (0, 0)))
        y = _lora_matmul(wide, x, low, layer.kernel, up)
        outputs.append(y if layer.bias is None else y + layer.bias)
        offset += layer.rank
    return outputs


@jax.custom_jvp
def _lora_matmul(wide: jax.Array, x: jax.Array, low: jax.Array, kernel: jax.Array, up: jax.Array) -> jax.Array:
    """Computes x kernel + low up as one matmul of wide = [x, low], so that neither term is written to memory."""
    return matmul("ri,io->ro", wide, jnp.concatenate([kernel, up]))


@_lora_matmul.defjvp
def _lora_matmul_jvp(primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
    """Leaves out the frozen kernel's tangent, which the gradient of the concatenated matrix would pay for."""
    (_, _, low, kernel, up), (_, x_dot, low_dot, _, up_dot) = primals, tangents
    terms = (x_dot, kernel), (low_dot, up), (low, up_dot)
    first, second, third = (matmul("ri,io->ro", *term) for term in terms)
    return _lora_matmul(*primals), first + second + third


class RMSNorm(nn.Module):
    """Normalises the float32 residual stream. It scales last, as transformers does; `nn.RMSNorm` rounds differently."""

    epsilon: float

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        scale = param(self, "scale", nn.initializers.ones, x.shape[-1:])
        return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.epsilon) * scale


def activate(activation: str, gate: jax.Array | None, up: jax.Array) -> jax.Array:
    """Returns activation(gate) * up, or activation(up) if there is no gate. It computes in float32."""
    function, wide = ACTIVATIONS[activation], up.astype(jnp.float32)
    return (function(wide) if gate is None else function(gate.astype(jnp.float32)) * wide).astype(up.dtype)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def activate_fused(activation: str, gate: jax.Array | None, up: jax.Array) -> jax.Array:
    """`activate` for an accelerator. The barrier makes XLA fuse the gating into the matmul that computes `up`."""
    if gate is None:
        return activate(activation, gate, up)
    return jax.lax.optimization_barrier(activate(activation, None, gate)) * up


@activate_fused.defjvp
def _activate_fused_jvp(activation: str, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    """Recomputes the activation, which costs less than saving its intermediates."""
    return jax.jvp(jax.checkpoint(partial(activate, activation)), primals, tangents)
