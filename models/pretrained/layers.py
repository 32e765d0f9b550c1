"""The transformer's basic Flax modules. They act on rows of tokens, [rows, features].

Frozen weights are in the collection "params", and adapters in "lora". `fused` asks for the same values in an
arrangement that moves fewer bytes on an accelerator.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.scipy.linalg import block_diag

from magellax.models.device import precision_of

ACTIVATIONS: dict[str, Any] = {
    "relu": nn.relu,
    "silu": nn.silu,
    "gelu": partial(nn.gelu, approximate=False),
    "gelu_new": partial(nn.gelu, approximate=True),
    "gelu_pytorch_tanh": partial(nn.gelu, approximate=True),
}


def matmul(pattern: str, x: jax.Array, y: jax.Array, out_dtype: Any = None) -> jax.Array:
    """An einsum in the dtype of `y`."""
    return jnp.einsum(pattern, x.astype(y.dtype), y, precision=precision_of(y.dtype), preferred_element_type=out_dtype)


def param(module: nn.Module, name: str, init: Callable[..., jax.Array], *args: Any) -> jax.Array:
    """`module.param` without its shape check, which traces `init` at every use. Loading checks the shapes once."""
    return module.variable("params", name, lambda: init(module.make_rng("params"), *args)).value


def init_lora_a(key: jax.Array, shape: Sequence[int]) -> jax.Array:
    """PEFT's initializer for A[..., rank, inputs]: uniform within 1 / sqrt(inputs)."""
    return jax.random.uniform(key, shape, jnp.float32, -1, 1) * shape[-1] ** -0.5


class LoRADense(nn.Module):
    """A linear layer with a low-rank adapter, x (kernel + a.T b.T) + bias.

    The adapter is the one that trains, if `rank` is above 0, joined to a frozen one in "start", if the params have it.
    It is never merged into the kernel: its gradient would cost a whole kernel's, and bfloat16 would round it away.
    """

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
        start: Any = self.get_variable("params", "start")
        pairs = [(start["a"], start["b"])] if start else []
        if self.rank:  # float32, in PEFT's layout
            a = self.variable("lora", "a", lambda: init_lora_a(self.make_rng("params"), (self.rank, self.in_features)))
            pairs.append((a.value, self.variable("lora", "b", jnp.zeros, (self.features, self.rank)).value))
        self.adapted, self.has_start = bool(pairs), bool(start)
        if pairs:
            self.a, self.b = jnp.concatenate([a for a, _ in pairs]), jnp.concatenate([b for _, b in pairs], axis=1)

    def __call__(self, x: jax.Array) -> jax.Array:
        """A starting adapter's share is added in float32: it may be under the steps of an output in bfloat16."""
        y = self.unrounded(x) if self.has_start else self._with_adapter(matmul("ri,io->ro", x, self.kernel), x)
        return y.astype(self.kernel.dtype)

    def unrounded(self, x: jax.Array) -> jax.Array:
        return self._with_adapter(_float32_matmul(x.astype(self.kernel.dtype), self.kernel), x)

    def _with_adapter(self, y: jax.Array, x: jax.Array) -> jax.Array:
        if self.adapted:
            dtype = self.kernel.dtype
            y += matmul("rk,ok->ro", matmul("ri,ki->rk", x, self.a.astype(dtype)), self.b.astype(dtype))
        return self.with_bias(y)

    def with_bias(self, y: jax.Array) -> jax.Array:
        return y if self.bias is None else y + self.bias

    def add_to(self, residual: jax.Array, x: jax.Array, *, fused: bool) -> jax.Array:
        """Returns residual + self(x). If `fused`, the matmul outputs float32, so that XLA fuses the sum into it."""
        if not fused:
            return residual + self(x)
        residual, x = jax.lax.optimization_barrier((residual, x.astype(self.kernel.dtype)))
        return residual + self.unrounded(x)


class Joined(NamedTuple):
    """Layers of one input as one matmul, of that input and its adapters' projections. It copies their kernels."""

    down: jax.Array | None  # [inputs, ranks]
    kernel: jax.Array  # [inputs + ranks, outputs]
    bias: jax.Array | None

    @classmethod
    def of(cls, layers: Sequence[LoRADense]) -> "Joined":
        kernel = jnp.concatenate([layer.kernel for layer in layers], axis=1)
        biases = [layer.bias for layer in layers if layer.bias is not None]  # of all the layers, or of none
        bias = jnp.concatenate(biases) if biases else None
        if not (downs := [layer.a for layer in layers if layer.adapted]):
            return cls(None, kernel, bias)
        up = block_diag(*(layer.b.T if layer.adapted else jnp.zeros((0, layer.features)) for layer in layers))
        down, up = jnp.concatenate(downs).T.astype(kernel.dtype), up.astype(kernel.dtype)
        return cls(down, jnp.concatenate([kernel, up]), bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.astype(self.kernel.dtype)
        wide = x if self.down is None else jnp.concatenate([x, matmul("ri,ik->rk", x, self.down)], axis=1)
        y = matmul("ri,io->ro", wide, self.kernel)
        return y if self.bias is None else (y + self.bias).astype(y.dtype)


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
    downs = [layer.a for layer in layers if layer.adapted]
    low = matmul("ri,ki->rk", x, jnp.concatenate(downs).astype(x.dtype)) if downs else x
    wide, outputs, offset = jnp.concatenate([x, low], axis=1), [], 0
    for layer in layers:
        # Without barriers XLA merges matmuls that share an input, and then copies each result out of the merged one.
        if not layer.adapted:
            x = jax.lax.optimization_barrier(x)
            outputs.append(layer(x))
            continue
        wide = jax.lax.optimization_barrier(jax.lax.stop_gradient(wide))
        up = jnp.pad(layer.b.T.astype(x.dtype), ((offset, low.shape[1] - offset - len(layer.a)), (0, 0)))
        outputs.append(layer.with_bias(_lora_matmul(wide, x, low, layer.kernel, up)).astype(x.dtype))
        offset += len(layer.a)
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
    width: int

    def setup(self) -> None:
        self.scale = param(self, "scale", nn.initializers.ones, (self.width,))

    def __call__(self, x: jax.Array) -> jax.Array:
        return x * inverse_rms(x, self.epsilon) * self.scale


def inverse_rms(x: jax.Array, epsilon: float) -> jax.Array:
    return jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon)


def activate(activation: str, gate: jax.Array | None, up: jax.Array) -> jax.Array:
    """Returns activation(gate) * up, or activation(up) if there is no gate. It computes in float32."""
    function, wide = ACTIVATIONS[activation], up.astype(jnp.float32)
    return (function(wide) if gate is None else function(gate.astype(jnp.float32)) * wide).astype(up.dtype)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def activate_fused(activation: str, unrolled: bool, gate: jax.Array | None, up: jax.Array) -> jax.Array:
    """`activate` for an accelerator. The barrier makes XLA fuse the gating into the matmul that computes `up`."""
    if gate is None:
        return activate(activation, gate, up)
    return jax.lax.optimization_barrier(activate(activation, None, gate)) * up


@activate_fused.defjvp
def _activate_fused_jvp(activation: str, unrolled: bool, primals: Any, tangents: Any) -> tuple[Any, Any]:
    """Recomputes the activation, which costs less than saving its intermediates. A loop of layers needs no barrier."""
    return jax.jvp(jax.checkpoint(partial(activate, activation), prevent_cse=unrolled), primals, tangents)
