"""The sampler in the real `GRPOTrainer`, in two processes, with a kill and a resume."""

import json
import os
import socket
import subprocess
from importlib import metadata
from pathlib import Path

import pytest

from magellax.experiments import GoalSampler
from magellax.experiments.trl import use_sampler
from tests.models.pretrained.fixtures import TINY_LLAMA
from tests.models.pretrained.test_peers import PEER_PYTHON, needs_peer

HERE = Path(__file__).parent


def test_another_version_of_trl_is_refused(monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda name: "1.2.0")
    with pytest.raises(ValueError, match=r"needs TRL 1\.20, .* and 1\.2\.0 is installed"):
        use_sampler(object())


def two_processes(tmp_path, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    shared = os.environ | place | {"PYTHONPATH": str(tmp_path), "OMP_NUM_THREADS": "1", "LOCAL_WORLD_SIZE": "2"}
    command = [PEER_PYTHON, "-P", HERE / "trl_run.py", TINY_LLAMA, tmp_path / "out", *arguments]
    started = [subprocess.Popen(command, env=shared | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
    try:
        return [process.wait(600) for process in started]
    finally:
        for process in started:
            process.kill()


@needs_peer
@pytest.mark.slow
def test_two_processes_agree_and_resume_with_the_draws_that_the_kill_lost(tmp_path):
    (tmp_path / "magellax").mkdir()  # the peer's Python has no JAX, and the default sampler needs none
    (tmp_path / "magellax" / "experiments").symlink_to(HERE.parents[1] / "experiments")
    assert 0 not in two_processes(tmp_path, "3")
    assert two_processes(tmp_path) == [0, 0]

    logs = [list(map(json.loads, (tmp_path / f"out.{rank}.jsonl").read_text().splitlines())) for rank in "01"]
    assert [step for step, _ in logs[0]] == [0, 1, 2, 2, 3, 4, 5]
    alone = GoalSampler([f"{kind} {n}" for kind in ("easy", "mixed", "unjudged") for n in range(20)], seed=42)
    rewards, drawn = {"easy": [1, 1], "mixed": [0, 1], "unjudged": [None, None]}, []
    for _ in range(6):
        drawn.append(alone.sample(8, distinct=True))
        alone.update(drawn[-1], [rewards[prompt.split()[0]] for prompt in drawn[-1]])
    for (step, first), (_, second) in zip(*logs, strict=True):
        assert first + second == [prompt for prompt in drawn[step] for _ in range(2)]
    first, second = (GoalSampler.load(tmp_path / f"out.{rank}.npz").probabilities() for rank in "01")
    assert first == pytest.approx(second, rel=1e-6)
    assert first == pytest.approx(alone.probabilities(), rel=1e-2)  # the peer has its own NumPy, on one thread
    history = json.loads((tmp_path / "out" / "checkpoint-6" / "trainer_state.json").read_text())["log_history"]
    assert history[-1]["sampler/coverage"] == pytest.approx(alone.diagnostics()["coverage"])
