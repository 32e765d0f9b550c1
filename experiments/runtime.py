"""What must be settled before JAX first touches a device, and facts about the machine."""

import contextlib
import math
import os
import platform
import tempfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

MOST_AUTOMATIC_DEVICES = 2
_PACKAGES = ("magellax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


def start_runtime(devices: int | None = None, *, builtin: bool = True) -> Sequence[jax.Device]:
    """Turn the compilation cache on, and give the devices to compute on.

    A built-in model's matrices are too small for one CPU device to spread over cores, so each core gets a device.
    """
    enable_compilation_cache()
    automatic = min(usable_cores(), MOST_AUTOMATIC_DEVICES) if builtin else 1
    if jax.config.values["jax_num_cpu_devices"] < 0 and "device_count" not in os.environ.get("XLA_FLAGS", ""):
        with contextlib.suppress(RuntimeError):  # JAX has started already, and keeps the devices that it has
            jax.config.update("jax_num_cpu_devices", devices or automatic)
    found = jax.devices()
    if devices is None:
        return found[: automatic if found[0].platform == "cpu" else 1]
    if devices > len(found):
        raise ValueError(f"devices is {devices}, but JAX has only {describe_devices(found)}; ask for fewer")
    return found[:devices]


def enable_compilation_cache() -> None:
    """Keep compiled programs in the user's cache folder, unless JAX has been given another. It is only a saving."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "magellax", "jax")
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError):
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    compilation_cache.reset_cache()  # an earlier compile in this process may have settled on having none
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    match _container_limit("cpu.max"):
        case [quota, period]:
            return min(cores, math.ceil(quota / period))
    return cores


def memory_limit(device: jax.Device) -> int | None:
    """The bytes of an accelerator, or of the host for a CPU. None if the device does not say."""
    if device.platform != "cpu":
        return (device.memory_stats() or {}).get("bytes_limit")
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *_container_limit("memory.max"), *_container_limit("memory/memory.limit_in_bytes")])


def describe_devices(devices: Sequence[jax.Device]) -> str:
    return f"{len(devices)} {devices[0].device_kind} device{'s' if len(devices) > 1 else ''}"


def provenance(devices: Sequence[jax.Device]) -> dict[str, Any]:
    """The versions and the hardware, for config.json."""
    versions = {"python": platform.python_version()} | {name: metadata.version(name) for name in _PACKAGES}
    return {"versions": versions, "devices": [f"{device.device_kind}:{device.id}" for device in devices]}


def _container_limit(name: str) -> list[int]:
    try:
        return [int(word) for word in Path("/sys/fs/cgroup", name).read_text().split()]
    except (OSError, ValueError):  # no such limit, or the word "max"
        return []
