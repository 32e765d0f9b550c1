"""The host loop, driving a trainee that is plain arithmetic."""

import io
import itertools
import signal

import pytest
from rich.console import Console

from magellax.experiments import Interrupted, make_config
from magellax.experiments.run import signals
from magellax.experiments.run.display import Display
from magellax.experiments.run.log import MetricsLog
from magellax.experiments.run.loop import Progress, run_loop
from magellax.experiments.storage.folder import RunFolder
from magellax.experiments.storage.metrics import read_lines
from tests.experiments.tiny import untimed


class Killed(BaseException):
    pass


class Counter:
    """Its `value` depends on the order of everything done to it. An update ends 7 episodes."""

    def __init__(self, folder, pace=0.1):
        self.folder, self.pace = RunFolder(folder), pace
        self.stored = (0, 1, Progress())
        self.now, self.chunks, self.saves = 0.0, [], []
        self.held, self.milestones = [], {}
        folder.mkdir(exist_ok=True)

    def run(self, episodes=1000, *, kill_at=None, signal_at=None, console=None, **settings):
        """Continue from what is stored. A kill or a signal comes at that call of the loop's."""
        self.updates, self.value, progress = self.stored
        self.calls, self.kill_at = 0, kill_at
        settings |= {"episodes": episodes, "evaluation.every": 200, "checkpoint_seconds": 3}
        config = make_config("default", settings | {"goal_changes": ["300:replace:a", "301:extend:b", "400:extend:c"]})
        display = Display(episodes, console or Console(quiet=True))

        def stop_signal():
            return signal.SIGTERM if signal_at is not None and self.calls > signal_at else None

        with display.training(self.episodes, 0):
            log = MetricsLog(self.folder, progress.lines)
            run_loop(config, self, progress, log, display, stop_signal, lambda: self.now)
        return self.stored[:2], untimed(read_lines(self.folder))

    @property
    def episodes(self):
        return 7 * self.updates

    def call(self):
        if self.calls == self.kill_at:
            raise Killed
        self.calls += 1

    def review(self):
        return None

    def advance(self, episodes, max_updates):
        self.call()
        count = min(max_updates, -((self.episodes - episodes) // 7))
        self.updates, self.value = self.updates + count, self.value + count
        self.now += count * self.pace
        self.chunks.append(count * self.pace)

    def evaluate(self, changes, *, scheduled):
        self.call()
        self.value *= 2 if scheduled else 1
        scores = {
            "success/train/<a>": {203: 0.9, 602: 0.5}.get(self.episodes, 0.25),
            "competence/train/<a>": 0.5,
            "share/<a>": 1,
        }
        return ({"value": self.value, "changes": changes} | scores).copy

    def change_goals(self, number):
        self.call()
        self.value *= 2 + number

    def hold(self, progress):
        self.held.append(progress)

    def save(self, progress):
        self.call()
        self.stored = (self.updates, self.value, progress)
        self.saves.append(self.now)
        self.milestones |= {progress.milestone: progress.episodes} if progress.milestone else {}


@pytest.fixture
def straight(tmp_path):
    counter = Counter(tmp_path / "straight")
    return counter.run(), counter.calls


def test_events_fall_at_fixed_episodes_whatever_the_pace(tmp_path, straight):
    (_, lines), _ = straight
    assert [(line["episodes"], line["changes"]) for line in lines] == [
        (203, 0),
        (406, 2),
        (602, 3),
        (805, 3),
        (1001, 3),
    ]
    for pace in (1e-6, 5):
        assert Counter(tmp_path / str(pace), pace).run() == straight[0]


@pytest.mark.parametrize(("schedule", "warnings"), [("cosine", 1), ("linear", 1), ("inverse-sqrt", 0)])
def test_a_rate_that_has_decayed_to_zero_is_warned_of_once(tmp_path, capsys, schedule, warnings):
    settings = {"learner.schedule": schedule, "learner.warmup_updates": 20, "learner.decay_updates": 50}
    Counter(tmp_path).run(**settings)
    shown = capsys.readouterr().err
    assert shown.count("decayed to 0") == shown.count("the learner's learning rate has decayed to 0 by update 86")
    assert shown.count("decayed to 0") == warnings


def test_kept_checkpoints_fall_at_fixed_episodes_and_change_nothing(tmp_path, straight):
    for moment in (None, *range(0, straight[1], 3)):
        counter = Counter(tmp_path / str(moment))
        if moment is not None:
            with pytest.raises(Killed):
                counter.run(kill_at=moment, keep_every=300)
        assert counter.run(keep_every=300) == straight[0]
        assert counter.milestones == {300: 301, 600: 602, 900: 903}
        assert (counter.stored[2].best_at, counter.stored[2].length) == (602, 1000)


@pytest.mark.parametrize(("keep_best", "held"), [(None, [(203, 1), (406, 2), (602, 3)]), (False, [])])
def test_each_new_best_on_the_present_goals_is_held_with_its_lines(tmp_path, keep_best, held):
    counter = Counter(tmp_path)
    counter.run(keep_best=keep_best)
    assert [(progress.episodes, progress.lines) for progress in counter.held] == held


def test_chunks_and_saves_follow_the_clock(tmp_path):
    counter = Counter(tmp_path)
    counter.run()
    assert 0.8 < max(counter.chunks) < 1.01
    assert len(counter.saves) > 3
    assert all(3 <= later - earlier < 4.01 for earlier, later in itertools.pairwise([0, *counter.saves[:-1]]))


def test_a_kill_at_any_moment_loses_and_repeats_nothing(tmp_path, straight):
    expected, calls = straight
    for moment in range(calls):
        counter = Counter(tmp_path / str(moment))
        with pytest.raises(Killed):
            counter.run(kill_at=moment)
        assert counter.run() == expected


def test_a_signal_at_any_moment_saves_all_that_was_done(tmp_path, straight):
    expected, calls = straight
    for moment in range(calls - 2):
        counter = Counter(tmp_path / str(moment))
        with pytest.raises(Interrupted, match="SIGTERM"):
            counter.run(signal_at=moment)
        assert counter.stored[:2] == (counter.updates, counter.value)
        assert counter.run() == expected


@pytest.mark.parametrize(("first", "extra"), [(600, []), (500, [504])])
def test_an_extended_run_equals_a_straight_one(tmp_path, straight, first, extra):
    counter = Counter(tmp_path / "extended")
    counter.run(first)
    state, lines = counter.run()
    assert (state, [line for line in lines if line["episodes"] not in extra]) == straight[0]
    assert len(lines) == 5 + len(extra)


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_is_a_panel_only_on_a_terminal(tmp_path, terminal):
    shown = io.StringIO()
    Counter(tmp_path).run(console=Console(file=shown, force_terminal=terminal, _environ={"TERM": "xterm"}))
    assert all(words in shown.getvalue() for words in ("805", "steps/s", "left", "<a>", "0.25"))
    assert ("\x1b[" in shown.getvalue()) == terminal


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


def test_the_best_under_a_graded_reward_is_that_of_the_highest_reward(tmp_path):
    class Graded(Counter):
        def evaluate(self, changes, *, scheduled):
            return (
                super().evaluate(changes, scheduled=scheduled)() | {"reward/train": -5 - abs(self.episodes - 805)}
            ).copy

    (counter := Graded(tmp_path)).run()
    assert (counter.stored[2].best_at, counter.stored[2].best_score) == (805, -5)
