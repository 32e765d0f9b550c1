"""Hangups, lost or limited output, and warnings of exploded losses."""

import io
import os
import pty
import signal
import subprocess
import sys

import pytest

from magellax.experiments.cli import main
from magellax.experiments.run.display import Display, plain_console
from magellax.experiments.run.signals import deferred_signals
from magellax.experiments.storage.budget import Budget
from magellax.experiments.storage.folder import SUMMARY, RunFolder
from magellax.experiments.storage.metrics import read_lines
from magellax.experiments.sweep import worker
from magellax.experiments.sweep.folder import Task
from tests.experiments.doors import DOORS, environment, wait_until
from tests.experiments.fake import FAKE_MAGELLAX
from tests.experiments.tiny import flags


@pytest.mark.parametrize(("before", "seen"), [(lambda *_: None, signal.SIGHUP), (signal.SIG_IGN, None)])
def test_a_hangup_asks_for_a_stop_except_under_nohup(before, seen):
    original = signal.signal(signal.SIGHUP, before)
    try:
        with deferred_signals() as stop_signal:
            signal.raise_signal(signal.SIGHUP)
            assert stop_signal() == seen
    finally:
        signal.signal(signal.SIGHUP, original)


@pytest.mark.parametrize("make", [os.pipe, pty.openpty])
def test_progress_and_warnings_outlive_their_reader(monkeypatch, make):
    reader, writer = make()
    with os.fdopen(writer, "w") as stream:  # closing it flushes, and would raise on anything left in its buffer
        monkeypatch.setattr(sys, "stdout", stream)
        monkeypatch.setattr(sys, "stderr", stream)
        display = Display(Budget("episodes", 10), plain_console())
        with display.training(0, 0):
            os.close(reader)
            display.warn("a warning")
            display.evaluated({"episodes": 5})
        display.note("a note")


def test_characters_that_the_encoding_lacks_are_escaped(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    Display(Budget("episodes", 10), plain_console()).note("runs/é")
    monkeypatch.setattr("magellax.experiments.report.write_report", lambda run, baseline, **_: run)
    assert main(["report", "runs/ü"]) == 0
    assert stream.buffer.getvalue() == b"runs/\\xe9\nruns/\\xfc\n"


@pytest.mark.slow
def test_a_run_whose_terminal_is_lost_trains_on_and_saves_at_the_hangup(tmp_path):
    def lines():
        assert process.poll() is None
        return len(list(read_lines(RunFolder(tmp_path / "é"))))

    reader, terminal = pty.openpty()
    command = [
        *FAKE_MAGELLAX,
        "train",
        "--out",
        tmp_path / "é",
        *flags(DOORS | {"episodes": 100_000, "keep_best": False}),
    ]
    variables = environment(PYTHONIOENCODING="ascii", TERM="xterm", DAWDLE="0.05")
    with subprocess.Popen(command, env=variables, stdout=terminal, stderr=terminal) as process:
        try:
            os.close(terminal)
            wait_until(lines)
            os.close(reader)
            before = lines()
            wait_until(lambda: lines() > before + 1)
        finally:
            process.send_signal(signal.SIGHUP)
    assert process.returncode == 128 + signal.SIGHUP
    assert len(list((tmp_path / "é" / "checkpoints").iterdir())) == 2  # the first state's, and the hangup's


def test_a_worker_finishes_its_batch_after_its_sweep_has_gone():
    script = """
import sys
from magellax.experiments.sweep import worker
from magellax.experiments.storage.budget import Budget

def batch(request, compiled_runs):
    yield {"run": "first"}
    sys.exit(7)  # the other runs would save here

worker._train = batch
worker.main([])
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.close()
        os.write(process.stdin.fileno(), b"{}\n")
        assert process.wait() == 7


def test_an_exploded_loss_is_warned_of_once(capsys):
    display = Display(Budget("episodes", 300), plain_console(quiet=True))
    with display.training(0, 0):
        for episodes, competence, actor in [(100, 0.7, -400.0), (200, 5e3, 0.1), (300, 3e30, -1e9)]:
            display.evaluated({"episodes": episodes, "alpha": 1e9, "loss/competence": competence, "loss/actor": actor})
    first, second = capsys.readouterr().err.splitlines()
    assert "loss/competence is 5.0e+03 at 200 episodes" in first and "--estimator.learning-rate" in first
    assert "loss/actor is -1.0e+09 at 300 episodes" in second and "--learner.learning-rate" in second


def test_a_sweep_names_a_run_that_ended_with_an_exploded_loss(tmp_path):
    RunFolder(tmp_path).write_json(SUMMARY, {"episodes": 100, "loss/competence": 2e30})
    reply = worker._reply(Task("run", str(tmp_path), 0, {}), None)
    assert reply["outcome"] == "done" and "diverged" in reply["cause"]
