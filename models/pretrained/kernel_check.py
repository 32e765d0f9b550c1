"""The start-up check of cuDNN's attention, the one kernel that no test can run without a GPU."""

import warnings
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np

from magellax.models.device import Device, Kernel
from magellax.models.pretrained.architecture import Architecture
from magellax.models.pretrained.attention import attend
from magellax.models.pretrained.packing import HIDDEN, Mask

_TOLERANCE = 0.05  # of the largest value; bfloat16 itself errs by about 0.01
_GROUPS, _QUERIES, _KEYS, _STATES = 3, 136, 200, 4  # lengths past one tile of the kernel, and short of two


@cache
def checked_kernel(arch: Architecture, device: Device, dtype: str) -> Kernel:
    """The device's attention kernel. cuDNN's gives way to XLA's, with a warning, unless it matches the plain one."""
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
    """The largest relative gap to the plain kernel, in the output and the three gradients, on packed random input."""
    generator = np.random.default_rng(0)

    def noise(tokens: int, heads: int, scale: float = 1.0) -> np.ndarray:
        return (scale * generator.standard_normal((_GROUPS, tokens, heads, arch.head_width))).astype("bfloat16")

    unit_logits = arch.head_width**-0.5 / arch.attention_scale
    operands = noise(_QUERIES, arch.heads, unit_logits), noise(_KEYS, arch.key_heads), noise(_KEYS, arch.key_heads)
    same_state = np.arange(_QUERIES)[:, None] * _STATES // _QUERIES == np.arange(_KEYS) * _STATES // _KEYS
    bias = generator.standard_normal((_GROUPS, 1 if arch.buckets is None else arch.heads, _QUERIES, _KEYS))
    mask, cotangent = (
        Mask(jnp.asarray(np.where(same_state, bias, HIDDEN).astype("bfloat16")), None),
        noise(_QUERIES, arch.heads),
    )

    @partial(jax.jit, static_argnums=0)
    def outputs(kernel: Kernel, operands: tuple[jax.Array, ...], mask: Mask, cotangent: jax.Array) -> list[jax.Array]:
        output, pull_back = jax.vjp(lambda q, k, v: attend(arch, kernel, q, k, v, mask), *operands)
        return [x.astype(np.float32) for x in (output, *pull_back(cotangent))]

    found, wanted = jax.device_get([outputs(one, operands, mask, cotangent) for one in (kernel, "plain")])
    return float(np.max([np.abs(x - y).max() / np.abs(y).max() for x, y in zip(found, wanted, strict=True)]))
