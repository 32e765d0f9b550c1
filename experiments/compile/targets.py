"""The GPUs that the step can be compiled for: XLA's description of each, and its rates in the roofline model."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
from jax.experimental import topologies

from magellax.experiments.suggestions import suggest
from magellax.models.cuda import has_cuda_compiler
from magellax.models.device import Device

_JAX_SHARE = 0.75  # the fraction of a GPU's memory that JAX takes by default


class Rates(NamedTuple):
    """Assumed rates per second, at about four fifths of what large matmuls and copies reach on the card."""

    bfloat16_flops: float
    float32_flops: float  # as TensorFloat-32
    bytes: float
    kernel_seconds: float = 2.5e-6  # the minimum time of any kernel
    wait_seconds: float = 15e-6  # one host sync on a predicate


@dataclass(frozen=True)
class Target:
    name: str
    capability: int
    memory: int  # bytes
    rates: Rates
    specification: Mapping[str, float]  # fields of XLA's GpuDeviceInfoProto

    @property
    def device(self) -> Device:
        share = float(os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION", _JAX_SHARE))
        return Device("gpu", int(share * self.memory), bfloat16=True, cudnn=True, attached=False)

    def absent_devices(self, count: int) -> Sequence[jax.Device]:
        """Return compile-only devices of one host."""
        fields = " ".join(f"{name}: {value}" for name, value in {**_EVERY_GPU, **self.specification}.items())
        description = (
            f"gpu_device_info {{ {fields} device_memory_size: {self.memory} "
            f"cuda_compute_capability {{ major: {self.capability} }} }} "
            f'platform_name: "CUDA" device_description_str: "{self.name}" '
            "dnn_version_info { major: 9 minor: 20 } runtime_version { major: 13 }"
        )
        return topologies.get_topology_desc(platform="cuda", target_config=description, topology=f"1x1x{count}").devices


_EVERY_GPU = {
    "threads_per_block_limit": 1024,
    "threads_per_warp": 32,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 48 * 1024,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}

TARGETS = {
    "h100": Target(
        "NVIDIA H100 80GB HBM3",
        capability=9,
        memory=84_929_347_584,
        rates=Rates(650e12, 300e12, 2.5e12),
        specification={
            "core_count": 132,
            "fpus_per_core": 128,
            "clock_rate_ghz": 1.98,
            "shared_memory_per_core": 228 * 1024,
            "shared_memory_per_block_optin": 227 * 1024,
            "l2_cache_size": 50 * 2**20,
            "memory_bandwidth": 3_352_320_000_000,
        },
    ),
    "a100": Target(
        "NVIDIA A100-SXM4-80GB",
        capability=8,
        memory=85_000_000_000,
        rates=Rates(220e12, 110e12, 1.5e12),
        specification={
            "core_count": 108,
            "fpus_per_core": 64,
            "clock_rate_ghz": 1.41,
            "shared_memory_per_core": 164 * 1024,
            "shared_memory_per_block_optin": 163 * 1024,
            "l2_cache_size": 40 * 2**20,
            "memory_bandwidth": 2_039_000_000_000,
        },
    ),
}


def find_target(name: str) -> Target:
    """Look up a target. Call it before JAX starts, so that JAX can load its CUDA compiler with no driver."""
    if name not in TARGETS:
        raise ValueError(f"unknown target {name!r}; {suggest(name, TARGETS)}")
    if not has_cuda_compiler():
        raise ValueError(
            'compiling for a GPU needs the extra cuda, on Linux; run `uv sync --extra cuda` or `pip install ".[cuda]"`'
        )
    os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")
    return TARGETS[name]
