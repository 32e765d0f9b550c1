"""Several runs in one program. Most tests have a fake step, under which a batch must equal its runs alone exactly."""

import json
import logging
import shutil
import signal

import jax
import pytest

from magellax.envs import GoalList
from magellax.experiments import Interrupted, load_run, train
from magellax.experiments.run.display import Display
from magellax.experiments.run.log import MetricsLog
from magellax.experiments.run.programs import Programs
from magellax.experiments.run.slots import Stack
from magellax.experiments.run.training import train_batch
from magellax.experiments.storage.folder import FIRST_EVALUATION, LAST_EVALUATION, RunFolder
from tests.engine.toy import KNOWN
from tests.experiments.doors import Dawdling, doors_config, record
from tests.experiments.fake import FakePrograms, faked

DIVERGING = {"estimator.learning_rate": 1e38}


@pytest.fixture
def fake():
    with faked():
        yield


def batch(home, configs, programs=None):
    """Train runs in the folders 0, 1 and so on, and return their errors in that order."""
    runs = [(config, home / str(slot)) for slot, config in enumerate(configs)]
    endings = dict(train_batch(programs or FakePrograms(configs[0], 3), runs, quiet=True))
    return [endings[folder] for _, folder in runs]


def shown(folder):
    found = RunFolder(folder).read_json(LAST_EVALUATION)
    return found["episodes"], found["transcripts"]


def test_runs_are_evaluated_together_and_each_ends_as_it_would_alone(fake, tmp_path, monkeypatch):
    changes = [{"episodes": 650}, {"seed": 1, "evaluation.every": 70}, {"seed": 2, "evaluation.every": 3}]
    configs = [doors_config(**{"episodes": 300, "goal_changes": ["200:replace:a"]} | one) for one in changes]
    together, real = [], Stack.flush
    monkeypatch.setattr(Stack, "flush", lambda self: (together.append(len(self.waiting)), real(self)))
    assert batch(tmp_path, configs) == [None] * 3 and max(together[1:]) > 1
    for slot, config in enumerate(configs):
        ours, theirs = tmp_path / str(slot), tmp_path / f"alone-{slot}"
        train(config, theirs, quiet=True)
        assert record(ours) == record(theirs) and shown(ours) == shown(theirs)
        assert (ours / FIRST_EVALUATION).read_text() == (theirs / FIRST_EVALUATION).read_text()


def test_runs_that_finish_at_different_updates_share_their_last_evaluation(fake, tmp_path, monkeypatch):
    together, real = [], Stack.flush
    monkeypatch.setattr(Stack, "flush", lambda self: (together.append(len(self.waiting)), real(self)))
    assert batch(tmp_path, [doors_config(seed=seed, **{"evaluation.every": 999}) for seed in range(3)]) == [None] * 3
    assert together == [3, 3]  # before training, and after it


def test_a_batch_resumes_exactly_from_checkpoints_of_different_ages(fake, tmp_path, monkeypatch):
    configs = [doors_config(seed=seed, keep_every=200) for seed in range(3)]
    assert batch(tmp_path / "straight", configs) == [None] * 3
    with monkeypatch.context() as patch:
        patch.setattr(Display, "advanced", lambda _, episodes, steps: episodes > 350 and signal.raise_signal(15))
        assert all(isinstance(error, Interrupted) for error in batch(tmp_path / "cut", configs))
    shutil.rmtree(tmp_path / "cut" / "0")
    shutil.rmtree(max((tmp_path / "cut" / "1" / "checkpoints").iterdir()))
    assert batch(tmp_path / "cut", configs) == [None] * 3
    for slot in "012":
        assert record(tmp_path / "cut" / slot) == record(tmp_path / "straight" / slot)
        kept = (load_run(tmp_path / "cut" / slot, checkpoint=at).state.episodes for at in (200, 400))
        assert [int(episodes) // 10 for episodes in kept] == [20, 40]


def test_a_run_that_diverges_or_cannot_write_ends_alone(fake, tmp_path, monkeypatch):
    def add(log, line, real=MetricsLog.add):
        if log.folder.path.name == "1" and log.lines == 2:
            raise OSError("No space left on device")
        real(log, line)

    configs = [doors_config(), doors_config(seed=1, keep_every=100), doors_config(**DIVERGING)]
    with monkeypatch.context() as patch:
        patch.setattr(MetricsLog, "add", add)
        sound, full, diverged = batch(tmp_path, configs)
    assert sound is None and f"{tmp_path / '1'} stopped: No space left on device" in str(full)
    assert isinstance(diverged, FloatingPointError) and load_run(tmp_path / "2").state.finite
    counted = [
        json.loads(path.read_text())["notes"]["lines"] for path in tmp_path.glob("1/checkpoints/*/*/record.json")
    ]
    assert max(counted) == len(load_run(tmp_path / "1").metrics()) == 2
    assert batch(tmp_path, configs[:2]) == [None, None] and len(load_run(tmp_path / "1").metrics()) == 6


def test_a_batch_refuses_to_keep_the_best(tmp_path):
    with pytest.raises(ValueError, match="use a batch of 1"):
        batch(tmp_path, [doors_config(keep_best=True)])


@pytest.mark.slow
def test_a_real_batch_changes_goals_matches_a_run_alone_and_compiles_once(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(Dawdling, "goal_space", lambda self, name=None: GoalList.of(KNOWN[:4] if name else KNOWN, 16))
    monkeypatch.setattr(Dawdling, "evaluation_goals", lambda self, goals, *_: {"train": goals.rows[: goals.size]})
    changes = [{"seed": 1}, DIVERGING, {"seed": 2}]
    configs = [doors_config(episodes=400, goal_changes=["210:replace:impossible"], **one) for one in changes]
    programs = Programs(configs[0], 3)
    assert list(map(type, batch(tmp_path, configs, programs))) == [type(None), FloatingPointError, type(None)]
    for slot in "02":
        lines = load_run(tmp_path / slot).metrics()
        assert ["success/train/easy" in line for line in lines] == [True, True, False, False]
        assert lines[1]["share/impossible"] < 1 == lines[3]["share/impossible"]

    with caplog.at_level(logging.DEBUG, "jax._src.dispatch"):
        assert batch(tmp_path / "again", configs[:1], programs) == [None]
        jax.jit(lambda x: x)(0)
    assert len([message for message in caplog.messages if "XLA compilation" in message]) == 1

    train(configs[0], tmp_path / "alone", quiet=True)
    assert record(tmp_path / "0")[:-1] == [pytest.approx(line, abs=1e-3) for line in record(tmp_path / "alone")[:-1]]
    assert shown(tmp_path / "0") == shown(tmp_path / "alone")
