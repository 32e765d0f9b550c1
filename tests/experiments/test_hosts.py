"""One run on two real processes, joined over loopback."""

import json
import signal
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

from magellax.engine.checkpoint import state_digest
from magellax.experiments import join_hosts, load_run, train
from magellax.experiments.cli import main
from magellax.experiments.storage.folder import RunFolder
from magellax.experiments.storage.metrics import read_lines
from tests.experiments.doors import DOORS, MAGELLAX, doors_config, environment, wait_until
from tests.experiments.tiny import flags


@pytest.fixture
def start():
    """Start both processes, each with its own --out."""
    processes = []

    def start(outs, settings, **variables):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
        for host, out in enumerate(outs):
            launch = {"out": out, "hosts": 2, "host_id": host, "coordinator": coordinator}
            command = [*MAGELLAX, "train", *flags(DOORS | settings | launch)]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            processes.append(subprocess.Popen(command, env=environment(JAX_PLATFORMS="cpu", **variables), **pipes))
        return processes[-2:]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def finish(processes):
    shown = [process.communicate(timeout=400) for process in processes]
    return [process.returncode for process in processes], shown


@pytest.mark.slow
def test_two_hosts_take_the_gradient_of_one_device_and_only_the_first_writes(start, tmp_path):
    # After one update, Adam's first moment is the gradient times 0.1.
    settings = {"episodes": 1, "learner.horizon": 0, "learner.n_step": 1}
    codes, shown = finish(start([tmp_path / "first", tmp_path / "second"], settings))
    assert codes == [0, 0], shown
    assert not (tmp_path / "second").exists()
    assert "on 2 cpu devices of 2 hosts" in shown[0][0] and "episodes" not in shown[1][0]

    train(doors_config(**settings), tmp_path / "one", quiet=True)
    ours, theirs = load_run(tmp_path / "first").state, load_run(tmp_path / "one").state
    assert ours.updates == 1
    assert state_digest(ours) == load_run(tmp_path / "first").summary()["state_digest"]
    for part in ("learner", "estimator"):
        found, expected = (np.concatenate(leaves(getattr(state, part).adam.mu)) for state in (ours, theirs))
        assert np.abs(expected).max() > 1e-4
        np.testing.assert_allclose(found, expected, atol=1e-5 * np.abs(expected).max())


def leaves(tree):
    return [np.ravel(leaf) for leaf in jax.tree.leaves(tree)]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_an_error_or_a_signal_on_one_host_stops_both_and_the_run_continues(start, tmp_path):
    out, settings = tmp_path / "run", {"frozen_shards": 2}
    with RunFolder(out).claimed():
        codes, shown = finish(start([out, out], settings))
    assert codes == [2, 1]
    assert "another process is training" in shown[0][1] and "host 0 stopped with an error" in shown[1][1]

    processes = start([out, out], settings, DAWDLE="0.2")
    wait_until(lambda: any(p.poll() is not None for p in processes) or any(read_lines(RunFolder(out))))
    processes[1].send_signal(signal.SIGTERM)
    codes, shown = finish(processes)
    assert codes == [128 + signal.SIGTERM] * 2, shown
    assert json.loads((out / "config.json").read_text())["mesh"] == {"data": 1, "model": 2}

    codes, shown = finish(start([out, out], settings))
    assert codes == [0, 0] and "resuming at" in shown[0][0], shown
    assert [line["episodes"] // 100 for line in load_run(out).metrics()] == [1, 2, 3, 4, 5, 6]


@pytest.mark.slow
def test_a_host_that_dies_ends_the_other_with_a_message(start, tmp_path):
    processes = start([tmp_path, tmp_path], {}, DAWDLE="0.2")
    wait_until(lambda: any(p.poll() is not None for p in processes) or any(read_lines(RunFolder(tmp_path))))
    processes[1].kill()
    codes, shown = finish(processes)
    assert codes[0] == 1 and "another host has died" in shown[0][1], shown


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--host-id 1", "need --hosts"),
        ("--hosts 2 --host-id 2", "host_id from 0"),
        ("--hosts 2 --host-id 0 --coordinator 127.0.0.1", "must be HOST:PORT"),
    ],
)
def test_a_bad_launch_is_refused_before_any_connection(capsys, arguments, message):
    assert main(["train", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


LISTENING = """
import os, socket, stat, sys
from magellax.experiments.run.hosts import gather, join_hosts
join_hosts(2, *([int(sys.argv[1]), sys.argv[2]] if sys.argv[1:] else []))
assert gather(3) == [3, 3]
for name in os.listdir("/proc/self/fd"):
    if os.path.exists(path := f"/proc/self/fd/{name}") and stat.S_ISSOCK(os.stat(path).st_mode):
        with socket.socket(fileno=os.dup(int(name))) as one:
            if one.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                print("listens at", one.getsockname()[0].removeprefix("::ffff:"))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and a second loopback address")
def test_every_socket_listens_only_at_the_address_given():
    """Host 0 finds its place as under Slurm, and host 1 is told. No machine's name stands for 127.0.0.2."""
    with socket.create_server(("127.0.0.2", 0)) as probe:
        port = str(probe.getsockname()[1])
    slurm = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "127.0.0.2", "SLURM_NTASKS": "2", "JAX_COORDINATOR_PORT": port}
    variables = environment(JAX_PLATFORMS="cpu", SLURM_PROCID="0", SLURM_LOCALID="0", **slurm)
    processes = [
        subprocess.Popen([sys.executable, "-c", LISTENING, *told], env=variables, stdout=subprocess.PIPE, text=True)
        for told in ([], ["1", f"127.0.0.2:{port}"])
    ]
    try:
        codes, shown = finish(processes)
    finally:
        for process in processes:
            process.kill()
    found = [[line.split()[-1] for line in out.splitlines() if line.startswith("listens at")] for out, _ in shown]
    assert codes == [0, 0] and found == [["127.0.0.2"] * 2, ["127.0.0.2"]]  # the coordinator, and each host's Gloo


def test_a_port_in_use_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(ValueError, match="host 0 cannot listen on"):
        join_hosts(2, 0, f"127.0.0.1:{taken.getsockname()[1]}")
