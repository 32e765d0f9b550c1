"""Multi-host runs with `jax.distributed`. All hosts take the same steps, and only the first writes.

With one host, nothing here communicates.
"""

import contextlib
import re
from collections.abc import Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils

from magellax.experiments.run.signals import HostLost, Interrupted

_FAILED = -1


class OtherHostFailed(OSError):
    pass


def join_hosts(hosts: int, host_id: int | None = None, coordinator: str | None = None) -> None:
    """Connect to all `hosts` processes, before JAX's first use. Arguments left None are detected from the cluster."""
    if hosts < 1 or not 0 <= (host_id or 0) < hosts:
        raise ValueError(f"hosts must be at least 1 and host_id from 0 to hosts - 1, but got {hosts} and {host_id}")
    address = re.fullmatch(r"(.+):(\d{1,5})", coordinator or "")
    if coordinator is not None and not (address and 0 < int(address[2]) < 2**16):
        raise ValueError(f"the coordinator must be HOST:PORT, but got {coordinator!r}")
    if hosts == 1:
        return
    # JAX would listen on every interface, even for a coordinator on loopback.
    loopback = address is not None and address[1] in ("127.0.0.1", "localhost", "[::1]")
    jax.config.update("jax_enable_preemption_service", False)  # it would take over SIGTERM
    try:
        jax.distributed.initialize(
            coordinator,
            hosts,
            host_id,
            coordinator_bind_address=coordinator if loopback else None,
            cluster_detection_method=None if None in (host_id, coordinator) else "deactivate",
        )
    except ValueError as error:
        raise ValueError(f"the other hosts were not found ({error}); give --coordinator and --host-id") from error


def several() -> bool:
    return jax.distributed.is_initialized()


def is_first() -> bool:
    return not several() or jax.process_index() == 0


def gather(value: int) -> list[int]:
    """Gather every host's non-negative value. Raise `OtherHostFailed` if another host reports a failure instead."""
    values = _exchange(value) if several() else [value]
    if _FAILED in values:
        raise OtherHostFailed(f"host {values.index(_FAILED)} stopped with an error; its output names the cause")
    return values


def agree(value: int = 0) -> int:
    """Return the maximum of the hosts' values."""
    return max(gather(value))


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Propagate an error on one host to the others at their next `agree`, where they would otherwise hang."""
    try:
        yield
    except OtherHostFailed:
        raise
    except (ValueError, OSError, FloatingPointError, Interrupted, jax.errors.JaxRuntimeError) as error:
        if several() and re.search("Gloo|NCCL", str(error)):
            cause = str(error).partition("\n")[0][:200]
            raise HostLost(f"another host has died or is out of reach ({cause}); the same command continues") from error
        if several():
            with contextlib.suppress(jax.errors.JaxRuntimeError, ValueError):  # the others may be gone
                _exchange(_FAILED)
        raise
    agree()


def _exchange(value: int) -> list[int]:
    return multihost_utils.process_allgather(np.int32(value)).tolist()
