"""The start-up check of cuDNN's attention, the one kernel that no test can run without a GPU."""

import warnings
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np

from magellax.models.attention import MASKED, Mask, attend
from magellax.models.device import Device, Kernel
from magellax.models.pretrained.architecture import Architecture

_TOLERANCE = 0.05  # of the largest value; bfloat16 itself errs by about 0.01
_GROUPS, _QUERIES, _KEYS, _STATES = 3, 136, 200, 4  # lengths past one tile of the kernel, and short of two


@cache
def checked_kernel(arch: Architecture, device: Device, dtype: str) -> Kernel:
    """Chooses the attention kernel. If cuDNN's fails or differs from the plain one, it warns and chooses XLA's."""
    kernel = device.attention(dtype, arch.head_width)
    if kernel != "cudnn" or not device.attached:
        return kernel
    try:
        error = kernel_error(arch, kernel)
        fault = None if error <= _TOLERANCE else f"differs from the plain one by {error:.0%}"  # NaN differs too
    except Exception as failure:  # JAX, XLA and cuDNN each refuse in their own way
        fault = f"failed ({str(failure).partition(chr(10))[0][:200]})"
    if fault is None:
        return kernel
    warnings.warn(f"cuDNN's attention {fault}, so XLA's slower one is used", stacklevel=2)
    return "xla"


def kernel_error(arch: Architecture, kernel: Kernel) -> float:
    """Measures the maximum relative error from the plain kernel, in the output and gradients, on random input.

    It tries a bias, as bins need, and a causal mask, as written text does.
    """
    generator = np.random.default_rng(0)

    def noise(tokens: int, heads: int, scale: float = 1.0) -> np.ndarray:
        return (scale * generator.standard_normal((_GROUPS, tokens, heads, arch.head_width))).astype("bfloat16")

    unit_logits = arch.head_width**-0.5 / arch.attention_scale
    operands = noise(_QUERIES, arch.heads, unit_logits), noise(_KEYS, arch.key_heads), noise(_KEYS, arch.key_heads)
    same_state = np.arange(_QUERIES)[:, None] * _STATES // _QUERIES == np.arange(_KEYS) * _STATES // _KEYS
    bias = generator.standard_normal((_GROUPS, 1 if arch.buckets is None else arch.heads, _QUERIES, _KEYS))
    mask = Mask(jnp.asarray(np.where(same_state, bias, MASKED).astype("bfloat16")))
    cotangent = noise(_QUERIES, arch.heads)

    @partial(jax.jit, static_argnums=0)
    def outputs(kernel: Kernel, mask: Mask, operands: tuple[jax.Array, ...], cotangent: jax.Array) -> list[jax.Array]:
        output, pull_back = jax.vjp(partial(attend, mask=mask, scale=arch.attention_scale, kernel=kernel), *operands)
        return [x.astype(np.float32) for x in (output, *pull_back(cotangent))]

    def error(operands: tuple[np.ndarray, ...], tested: Mask, plain: Mask) -> float:
        found = jax.device_get([outputs(*one, operands, cotangent) for one in ((kernel, tested), ("plain", plain))])
        return np.max([np.abs(x - y).max() / np.abs(y).max() for x, y in zip(*found, strict=True)])

    causal = Mask(jnp.where(np.tri(_QUERIES, dtype=bool), 0, MASKED)[None, None])
    square = tuple(x[:, :_QUERIES] for x in operands)
    return float(np.max([error(operands, mask, mask), error(square, Mask(None), causal)]))
