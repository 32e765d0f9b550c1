"""What JAX's CUDA plugin needs before it starts."""

import importlib.util
import os

import jax

_CUBLAS_ONLY = "--xla_gpu_enable_triton_gemm=false"


def has_cuda_compiler() -> bool:
    return any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (13, 12))


def avoid_triton_matmuls() -> None:
    """Leaves matmuls to cuBLAS before JAX 0.12, which cannot compile some that it has fused a reshape into.

    Which ones depends on their shapes. XLA reads its flags once, so this runs on import; a user's own flag comes later
    and wins.
    """
    flags = os.environ.get("XLA_FLAGS", "")
    if jax.__version_info__ < (0, 12) and has_cuda_compiler() and _CUBLAS_ONLY not in flags:
        os.environ["XLA_FLAGS"] = f"{_CUBLAS_ONLY} {flags}".strip()
