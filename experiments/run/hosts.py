"""Multi-host runs with `jax.distributed`. All hosts take the same steps, and only the first writes.

With one host, nothing here communicates.
"""

import contextlib
import os
import re
import socket
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from magellax.experiments.run.signals import HostLost, Interrupted

_FAILED = -1
_SECONDS_TO_JOIN = 300  # JAX's default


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
    if detected := None in (host_id, coordinator):  # as JAX would detect them, but in time to choose where to listen
        from jax._src import clusters  # private, so that only runs on several hosts depend on it

        coordinator, _, host_id, _ = clusters.ClusterEnv.auto_detect_unset_distributed_params(
            coordinator or os.environ.get("JAX_COORDINATOR_ADDRESS"), hosts, host_id, None, None, _SECONDS_TO_JOIN
        )
    if coordinator is None or host_id is None:
        raise ValueError("the other hosts were not found; give --coordinator and --host-id")
    listening = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS") or coordinator  # JAX's default is every interface
    if host_id == 0:
        _check_free(listening)
    jax.config.update("jax_enable_preemption_service", False)  # it would take over SIGTERM
    jax.distributed.initialize(
        coordinator,
        hosts,
        host_id,
        coordinator_bind_address=listening,
        cluster_detection_method=None if detected else "deactivate",
    )
    host = coordinator.rpartition(":")[0].strip("[]")
    loopback = re.fullmatch(r"localhost|127[.\d]+|::1", host)
    if loopback and jax.config.values["jax_cpu_collectives_implementation"] == "gloo":
        _serve_collectives_at(host)


def _check_free(address: str) -> None:
    """JAX crashes where it cannot listen."""
    host, _, port = address.rpartition(":")
    try:
        *others, last = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        for family, *_, place in others:  # one of a name's addresses is enough
            with contextlib.suppress(OSError):
                return socket.create_server(place, family=family).close()
        socket.create_server(last[-1], family=last[0]).close()
    except OSError as error:
        raise ValueError(
            f"host 0 cannot listen on {address} ({error}); give --coordinator an address of that host and a free "
            "port or, behind a proxy, set JAX_COORDINATOR_BIND_ADDRESS"
        ) from error


def _serve_collectives_at(host: str) -> None:
    """Gloo, which joins CPUs, would listen at the address of the machine's name, even in a run on loopback."""
    from jax._src import distributed, xla_bridge  # JAX has no public way to choose the address
    from jaxlib import _jax

    def client() -> Any:
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(distributed.global_state.client, host))

    xla_bridge.register_backend_factory("cpu", client, fail_quietly=False)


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
