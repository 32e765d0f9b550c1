"""Handing runs to workers, with a worker that only plays the part."""

import sys

import pytest

from magellax.experiments import Interrupted
from magellax.experiments.sweep import local
from magellax.experiments.sweep.folder import SweepFolder, Task
from magellax.experiments.sweep.layout import Layout, Machine

WORKER = """
import json, os, signal, sys
for line in sys.stdin:
    request = json.loads(line)
    names, sys.stderr = [task[0] for task in request["tasks"]], open(request["log"], "a")
    if "crash" in names:
        sys.exit("out of luck")
    if "signal" in names:
        os.kill(os.getppid(), signal.SIGUSR2)
        sys.stdin.read()
    for name in names:
        outcome = {"bad": "failed", "signal": "stopped"}.get(name, "done")
        print(json.dumps({"run": name, "outcome": outcome, "cause": f"{os.getpid()} {len(names)}"}), flush=True)
"""


@pytest.fixture
def work(tmp_path, monkeypatch):
    """Gives, for each run that ended, its outcome, its worker and the size of its batch."""
    monkeypatch.setattr(local.Worker, "command", (sys.executable, "-S", "-c", WORKER))

    def work(groups, workers=1, batch=1, notes=None):
        notes = [] if notes is None else notes
        tasks = [Task(name, "", group, {}) for group, names in enumerate(groups) for name in names]
        layout = Layout(workers, 1, dict.fromkeys(range(len(groups)), batch))
        local.train_tasks(SweepFolder(tmp_path), tasks, Machine("cpu", "cpu", 1, 2, None), layout, notes.append)
        ended = [note.split() for note in notes if note.startswith("[")]
        return {words[2].rstrip(":"): (words[1], *words[3:5]) for words in ended}

    return work


def test_a_worker_serves_one_group_and_every_run_is_tried_once(work, tmp_path):
    ended = work([["a", "bad", "c"], ["d", "e"]])
    assert [ended[name][0] for name in ("a", "bad", "c", "d", "e")] == ["done", "failed", "done", "done", "done"]
    assert ended["a"][1] == ended["c"][1] != ended["d"][1] == ended["e"][1]
    assert list(SweepFolder(tmp_path).failures()) == ["bad"]


def test_workers_share_a_group(work):
    assert len({worker for _, worker, _ in work([list("abcd")], workers=2).values()}) == 2


def test_the_runs_of_a_batch_that_died_are_tried_alone(work, tmp_path):
    ended = work([["a", "crash", "c", "d"]], batch=2)
    assert [(ended[name][0], ended[name][2]) for name in "acd"] == [("done", "1"), ("done", "2"), ("done", "2")]
    ((name, (cause, _)),) = SweepFolder(tmp_path).failures().items()
    assert name == "crash" and "status 1" in cause and cause.endswith("out of luck")


def test_a_large_batch_that_died_is_halved(work):
    ended = work([[*"abcdefg", "crash"]], batch=8)
    assert [ended[name][2] for name in "abcdefg"] == list("4444221") and ended["crash"][0] == "failed"


def test_a_signal_waits_for_the_workers_and_starts_nothing_more(work, tmp_path):
    notes = []
    with pytest.raises(Interrupted, match="SIGUSR2"):
        work([["a", "signal", "c"]], notes=notes)
    assert [note.split()[1] for note in notes] == ["done", "stopped"]
    assert not SweepFolder(tmp_path).failures()
