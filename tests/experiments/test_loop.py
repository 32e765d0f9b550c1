"""The driver's schedule, with a fake step, a fake clock, and checkpoints in memory."""

import contextlib
import io
import itertools
import signal
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import pytest
from rich.console import Console

from magellax.engine.checkpoint import Restored
from magellax.experiments import Interrupted, train
from magellax.experiments.run import files, signals, training, training_run
from magellax.experiments.run.diagnostics import EpisodicHook
from magellax.experiments.storage.folder import RunFolder
from magellax.experiments.storage.metrics import read_lines
from tests.experiments.doors import doors_config
from tests.experiments.fake import FakePrograms, faked
from tests.experiments.tiny import untimed

SETTINGS = {
    "evaluation.every": 200,
    "checkpoint_seconds": 6,
    "goal_changes": ["300:replace:a", "301:replace:b", "400:replace:c"],
}


class Killed(BaseException):
    pass


class Machine:
    """It stands in for a run's clock and checkpoints, and counts the calls of its programs and its saves."""

    digest = ""

    def __init__(self, folder, pace=0.1):
        self.folder, self.pace = folder, pace
        self.now, self.chunks, self.saves = 0.0, [], []

    def run(self, episodes=1000, *, kill_at=None, signal_at=None, **settings):
        """Continue from the last save. A kill or a signal comes at that call."""
        self.calls, self.kill_at, self.signal_at = 0, kill_at, signal_at
        clock, real = SimpleNamespace(monotonic=lambda: self.now), FakePrograms.program
        with (
            faked(),
            mock.patch.object(FakePrograms, "program", lambda programs, name: self.timed(name, real(programs, name))),
            mock.patch.multiple(files, Checkpoints=lambda *_: self, write_run_report=mock.Mock()),
            mock.patch.object(training, "time", clock),
            mock.patch.object(training_run, "time", clock),
            mock.patch("os.fsync"),
        ):
            train(doors_config(episodes=episodes, **SETTINGS | settings), self.folder)
        return int(self.saves[-1].state.policy), untimed(read_lines(RunFolder(self.folder)))

    def timed(self, name, program):
        def call(engine, state, *rest):
            self.count()
            if name != "advance":
                return program(engine, state, *rest)
            before, state = int(state.updates), program(engine, state, *rest)
            self.updates = int(state.updates)
            self.chunks.append((self.updates - before) * self.pace)
            self.now += self.chunks[-1]
            return state

        return program if name == "initial" else call

    def count(self):
        if self.calls == self.kill_at:
            raise Killed
        if self.calls == self.signal_at:
            signal.raise_signal(signal.SIGTERM)
        self.calls += 1

    def save(self, state, notes):
        self.count()
        self.saves.append(SimpleNamespace(state=jax.tree.map(np.array, state), notes=notes, time=self.now))

    def restore(self, template, *_, **__):
        if not self.saves:
            return None
        state = jax.tree.map(lambda x, like: jax.device_put(x.copy(), like.sharding), self.saves[-1].state, template)
        return Restored(state, self.saves[-1].notes)

    def noted(self, *names):
        return [tuple(save.notes[name] for name in names) for save in self.saves]


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    machine = Machine(tmp_path_factory.mktemp("straight"))
    machine.result = machine.run()
    return machine


def test_events_fall_at_fixed_episodes_whatever_the_pace(tmp_path, straight, capsys):
    assert [line["episodes"] for line in straight.result[1]] == [203, 406, 602, 805, 1001]
    for pace in (1e-6, 0.7):
        assert Machine(tmp_path / str(pace), pace).run() == straight.result
        changed = [line.split()[3] for line in capsys.readouterr().out.splitlines() if line.startswith("goals changed")]
        assert changed == ["301", "301", "406"]


@pytest.mark.parametrize(("schedule", "warnings"), [("cosine", 1), ("linear", 1), ("inverse-sqrt", 0)])
def test_a_rate_that_has_decayed_to_zero_is_warned_of_once(tmp_path, capsys, schedule, warnings):
    settings = {"learner.schedule": schedule, "learner.warmup_updates": 20, "learner.decay_updates": 50}
    Machine(tmp_path).run(**settings)
    shown = capsys.readouterr().err
    assert shown.count("decayed to 0") == shown.count("the learner's learning rate has decayed to 0 by update 86")
    assert shown.count("decayed to 0") == warnings


def test_kept_checkpoints_fall_at_fixed_episodes_and_change_nothing(tmp_path, straight):
    for moment in (None, *range(0, straight.calls, 5)):
        machine = Machine(tmp_path / str(moment))
        with contextlib.suppress(Killed):
            machine.run(kill_at=moment, keep_every=300)
        assert machine.run(keep_every=300) == straight.result
        milestones = {pair for pair in machine.noted("milestone", "episodes") if pair[0]}
        assert milestones == {(300, 301), (600, 602), (900, 903)}
        assert machine.noted("best_at", "length")[-1] == (602, 1000)


@pytest.mark.parametrize(("keep_best", "saved"), [(None, [(0, 0), (602, 3), (1001, 5)]), (False, [(0, 0), (1001, 5)])])
def test_only_the_last_best_on_the_present_goals_is_saved_with_its_lines(tmp_path, keep_best, saved):
    (machine := Machine(tmp_path)).run(keep_best=keep_best, checkpoint_seconds=100)
    assert machine.noted("episodes", "lines") == saved  # success was higher at 203, on other goals


def test_the_best_under_a_graded_reward_is_that_of_the_highest_reward(tmp_path, monkeypatch):
    rewards = iter([0, -9, -8, -7, -5, -6])
    monkeypatch.setattr(EpisodicHook, "metrics", lambda *_: {"reward/train": next(rewards)})
    (machine := Machine(tmp_path)).run()
    assert machine.noted("best_at", "best_score")[-1] == (805, -5)


def test_chunks_and_saves_follow_the_clock(straight):
    assert 0.8 < max(straight.chunks) < 1.01
    *times, _ = dict.fromkeys(save.time for save in straight.saves)
    assert len(times) > 2 and all(6 <= later - earlier < 7.01 for earlier, later in itertools.pairwise(times))


def test_a_kill_at_any_moment_loses_and_repeats_nothing(tmp_path, straight):
    for moment in range(straight.calls):
        machine = Machine(tmp_path / str(moment))
        with pytest.raises(Killed):
            machine.run(kill_at=moment)
        assert machine.run() == straight.result


def test_a_signal_at_any_moment_saves_all_that_was_done(tmp_path, straight):
    for moment in range(2, straight.calls - 2):
        machine = Machine(tmp_path / str(moment))
        with pytest.raises(Interrupted, match="SIGTERM"):
            machine.run(signal_at=moment)
        assert machine.saves[-1].state.updates == machine.updates
        assert machine.run() == straight.result


@pytest.mark.parametrize(("first", "extra"), [(600, []), (500, [504])])
def test_an_extended_run_equals_a_straight_one(tmp_path, straight, first, extra):
    machine = Machine(tmp_path)
    machine.run(first)
    policy, lines = machine.run()
    assert (policy, [line for line in lines if line["episodes"] not in extra]) == straight.result
    assert len(lines) == 5 + len(extra)


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_is_a_panel_only_on_a_terminal(tmp_path, monkeypatch, terminal):
    console = Console(file=io.StringIO(), force_terminal=terminal, _environ={"TERM": "xterm"})
    monkeypatch.setattr(training, "plain_console", lambda **_: console)
    Machine(tmp_path).run()
    assert all(words in console.file.getvalue() for words in ("805", "steps/s", "left", "easy", "0.75"))
    assert ("\x1b[" in console.file.getvalue()) == terminal


@pytest.mark.parametrize("number", signals.STOP_SIGNALS)
def test_a_signal_is_noted_and_its_handler_put_back(number):
    before = signal.getsignal(number)
    with signals.deferred_signals() as stop_signal:
        assert stop_signal() is None
        signal.raise_signal(number)
        signal.raise_signal(number)
        assert stop_signal() == number
    assert signal.getsignal(number) is before


def test_a_later_second_ctrl_c_stops_at_once(monkeypatch):
    monkeypatch.setattr(signals.time, "monotonic", itertools.count(step=5).__next__)
    with signals.deferred_signals():
        signal.raise_signal(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
