"""JAX setup that must precede the first use of a device, and facts about the machine."""

import contextlib
import functools
import math
import os
import platform
import tempfile
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

MAX_AUTOMATIC_DEVICES = 2
MAX_CACHE_BYTES = 2 * 10**9
_QUICK_FLAGS = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
_PACKAGES = ("magellax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def start_runtime(devices: int | None = None, *, builtin: bool = True, kind: str = "auto") -> Sequence[jax.Device]:
    """Enable the compilation cache and return the devices to use: `devices` per host, all of one platform.

    A built-in model's matrices are too small for one CPU device to spread over cores, so each core gets a device.
    """
    enable_compilation_cache()
    automatic = min(usable_cores(), MAX_AUTOMATIC_DEVICES) if builtin else 1
    if jax.config.values["jax_num_cpu_devices"] < 0 and "device_count" not in os.environ.get("XLA_FLAGS", ""):
        with contextlib.suppress(RuntimeError):  # JAX has already started, and keeps its devices
            jax.config.update("jax_num_cpu_devices", devices or automatic)
    local = _local_devices(kind)
    if devices is None:
        devices = automatic if local[0].platform == "cpu" else len(local) if jax.process_count() > 1 else 1
    elif devices > len(local):
        raise ValueError(f"devices is {devices}, but JAX has only {describe_devices(local)}; ask for fewer")
    return [device for host in range(jax.process_count()) for device in jax.local_devices(host)[:devices]]


def _local_devices(kind: str) -> Sequence[jax.Device]:
    if kind == "cpu":
        jax.config.update("jax_platforms", "cpu")
    hint = (
        f"install magellax with the extra {'tpu' if kind == 'tpu' else 'cuda'}, and check the driver and JAX_PLATFORMS"
    )
    try:
        found = jax.local_devices()
    except (RuntimeError, AssertionError) as error:  # the latter when JAX_PLATFORMS names only absent hardware
        raise ValueError(
            f"JAX found no device to run on ({str(error) or 'none of the kind asked for'}); {hint}"
        ) from error
    if kind == "cpu" != found[0].platform:
        raise ValueError("platform is cpu, but JAX has already started on an accelerator; set JAX_PLATFORMS=cpu")
    if kind not in ("auto", found[0].platform):
        raise ValueError(f"platform is {kind}, but JAX has only {describe_devices(found)}; choose auto, or {hint}")
    return found


def enable_compilation_cache() -> None:
    """Cache compiled programs in the user's cache folder, unless JAX has another. An unwritable folder is skipped."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "magellax", "jax")
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError):
        return
    _trim_cache(folder)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    compilation_cache.reset_cache()  # an earlier compile in this process may have initialized it as disabled
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def _trim_cache(folder: Path) -> None:
    """Delete the least recently used entries beyond MAX_CACHE_BYTES.

    JAX's own limit needs a lock on the folder, and stops all caching once a kill leaves an entry with no access time.
    """
    with contextlib.suppress(OSError):  # another process may be trimming too
        entries, total = {path: path.stat() for path in folder.glob("*-cache")}, 0
        for path in sorted(entries, key=lambda path: entries[path].st_atime, reverse=True):
            if (total := total + entries[path].st_size) > MAX_CACHE_BYTES:
                path.unlink()


@contextlib.contextmanager
def quick_compiles() -> Iterator[None]:
    """Make child processes compile in a third of the time, into slower code that suits only very short runs."""
    before = os.environ.copy()
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "true"
    if jax.__version_info__ < (0, 11):  # later versions abort on these flags
        os.environ["XLA_FLAGS"] = f"{_QUICK_FLAGS} {before.get('XLA_FLAGS', '')}".strip()
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = _cgroup_limits("", "cpu.max") + _cgroup_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min([cores, *_slurm_limit("SLURM_CPUS_PER_TASK"), *(math.ceil(quota / period) for quota, period in quotas)])


def memory_limit(device: jax.Device) -> int | None:
    """Return an accelerator's memory in bytes, or the host's for a CPU, or None if the device does not report it."""
    if device.platform != "cpu":
        return (device.memory_stats() or {}).get("bytes_limit")
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    job = [
        *_slurm_limit("SLURM_MEM_PER_NODE"),
        *_slurm_limit("SLURM_MEM_PER_CPU", "SLURM_CPUS_ON_NODE"),
        *_slurm_limit("SLURM_MEM_PER_GPU", "SLURM_GPUS_ON_NODE"),
    ]
    cgroups = _cgroup_limits("", "memory.max") + _cgroup_limits("memory", "memory.limit_in_bytes")
    return min([physical, *(megabytes * 2**20 for megabytes in job), *(limit for (limit,) in cgroups)])


def describe_devices(devices: Sequence[jax.Device]) -> str:
    hosts = len({device.process_index for device in devices})
    words = f"{len(devices)} {devices[0].device_kind} device{'s' if len(devices) > 1 else ''}"
    return words if hosts == 1 else f"{words} of {hosts} hosts"


def idle_accelerators(used: Sequence[jax.Device], present: Sequence[jax.Device]) -> str | None:
    """Return a warning if a run leaves some of the accelerators `present` on this host idle, and otherwise None."""
    idle = sum(device not in used for device in present)
    if not idle or present[0].platform == "cpu":
        return None
    return (
        f"this run leaves {idle} of this host's {describe_devices(present)} idle; --devices {len(present)} shares it "
        "among them all, and `magellax sweep` trains several runs at once"
    )


def provenance(devices: Sequence[jax.Device]) -> dict[str, Any]:
    """Return the package versions and the hardware, for config.json."""
    return {"versions": dict(_versions()), "devices": [f"{device.device_kind}:{device.id}" for device in devices]}


@functools.cache
def _versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: metadata.version(name) for name in _PACKAGES}


def _slurm_limit(*variables: str) -> list[int]:
    """Return the product of these variables, or nothing if one is unset or 0."""
    values = [os.environ.get(variable, "") for variable in variables]
    return [math.prod(map(int, values))] if all(value.isdecimal() and int(value) for value in values) else []


def _cgroup_limits(controller: str, *files: str) -> list[list[int]]:
    """Read the numbers in `files` for this process's cgroup and each ancestor with a limit. Controller "" is v2."""
    limits = []
    for line in _OWN_CGROUPS.read_bytes().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, own = os.fsdecode(line).split(":", 2)
        for group in (Path(own), *Path(own).parents) if controller in controllers.split(",") else ():
            folder = _CGROUP_ROOT / controller / group.relative_to("/")
            with contextlib.suppress(OSError, ValueError):  # no such file, or the word "max"
                limits.append([int(word) for name in files for word in (folder / name).read_text().split()])
    return [numbers for numbers in limits if numbers[0] > 0]  # v1 writes -1 for no limit
