"""Real sweeps, with real worker processes."""

import csv
import json
import logging
import shutil
import signal
import subprocess

import jax
import pytest

from magellax.envs import GoalList
from magellax.experiments import Interrupted, load_run, make_sweep, run_sweep, sweep_runs, train
from magellax.experiments.cli import main
from magellax.experiments.run.batch import train_batch
from magellax.experiments.run.compiled_run import CompiledRun
from magellax.experiments.run.display import Display
from magellax.experiments.run.evaluators import BatchEvaluator
from magellax.experiments.run.log import MetricsLog
from magellax.experiments.run.training import train_with
from magellax.experiments.storage.folder import LAST_EVALUATION
from tests.engine.toy import KNOWN
from tests.experiments.doors import DOORS, MAGELLAX, Dawdling, doors_config, environment, record, sweep_file, wait_until
from tests.experiments.tiny import contents

pytestmark = pytest.mark.slow

RATE = "estimator.learning_rate"


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """Seed 1, by `train`."""
    folder = tmp_path_factory.mktemp("alone")
    train(doors_config(seed=1), folder, quiet=True)
    return folder


@pytest.fixture(scope="module")
def compiled():
    return CompiledRun(doors_config(), batch=3)


def test_a_sweep_survives_its_failures_and_then_does_only_what_is_missing(alone, tmp_path, capsys):
    out, entries = tmp_path / "out", f'[[list]]\n[[list]]\n"{RATE}" = 1e38\n'
    fatal = '[[list]]\nenv = "tests.experiments.doors:Fatal"\n'
    assert main(["sweep", sweep_file(tmp_path / "a.toml", f"seeds = [1]\n{entries}{fatal}"), "--out", str(out)]) == 1
    assert "2 of 3 runs did not finish" in capsys.readouterr().err
    good, diverged, killed = sweep_runs(out)
    assert record(good.folder) == record(alone)
    assert (diverged.state, killed.state) == ("failed", "failed")
    assert "stopped being finite" in diverged.cause
    assert "SIGKILL" in killed.cause and "about to die" in killed.cause
    assert "stopped being finite" in (out / "report.html").read_text()

    before = contents(good.folder)
    grown = sweep_file(tmp_path / "b.toml", f'seeds = [1, 2]\n[grid]\n"{RATE}" = [1e-3, 2e-3]')
    assert main(["sweep", grown, "--out", str(out), "--workers", "1"]) == 0
    assert "4 runs; 1 done" in capsys.readouterr().out
    assert contents(good.folder) == before
    summaries = [load_run(run.folder).summary() for run in sweep_runs(out)]
    assert len({summary["state_digest"] for summary in summaries}) == 4
    assert [summary["compile_seconds"] > 0 for summary in summaries[1:]] == [True, False, False]
    with (out / "results.csv").open(newline="") as file:
        assert {(row[RATE], row["seed"]) for row in csv.DictReader(file)} == {
            (rate, seed) for rate in ("0.001", "0.002") for seed in "12"
        }

    # Another sweep finds the run in the same store, and is content with less of it.
    shorter = make_sweep({"seeds": [1], "base": DOORS | {"episodes": 300}})
    (shared,) = run_sweep(shorter, tmp_path / "other", store=out / "runs", quiet=True)
    assert (shared.state, len(shared.metrics())) == ("done", 3)
    assert contents(good.folder) == before


def test_a_sweep_that_is_stopped_or_killed_continues_to_the_same_end(alone, tmp_path, capsys):
    out = tmp_path / "out"
    command = ["sweep", sweep_file(tmp_path / "sweep.toml", "seeds = [1]"), "--out", str(out)]
    for number, status in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
        reached = sweep_runs(out)[0].episodes if out.exists() else 0
        with subprocess.Popen([*MAGELLAX, *command], env=environment(DAWDLE="0.2")) as process:
            wait_until(lambda reached=reached: (out / "sweep.json").exists() and sweep_runs(out)[0].episodes > reached)
            assert sweep_runs(out)[0].state == "running"
            assert main(command) == 2
            process.send_signal(number)
        assert process.returncode == status
        wait_until(lambda: sweep_runs(out)[0].state == "pending", 30)  # an orphaned worker saves and leaves
    assert "another process is running the sweep" in capsys.readouterr().err
    assert main(command) == 0
    assert record(sweep_runs(out)[0].folder) == record(alone)


def test_a_batch_matches_its_runs_alone_and_outlives_one_that_diverges(alone, compiled, tmp_path):
    runs = [doors_config(seed=1), doors_config(**{RATE: 1e38}), doors_config(seed=2, episodes=300)]
    endings = dict(train_batch(compiled, [(config, tmp_path / str(slot)) for slot, config in enumerate(runs)]))
    assert [type(endings[tmp_path / slot]) for slot in "012"] == [type(None), FloatingPointError, type(None)]
    assert record(tmp_path / "0")[0] == pytest.approx(record(alone)[0], abs=1e-3)
    assert [len(load_run(tmp_path / slot).metrics()) for slot in "012"] == [6, 0, 3]
    assert load_run(tmp_path / "1").state.finite


def test_a_batch_resumes_exactly_from_checkpoints_of_different_ages(compiled, tmp_path, monkeypatch):
    def batch(name):
        return [(doors_config(seed=seed, checkpoint_seconds=0), tmp_path / name / str(seed)) for seed in range(3)]

    assert not any(dict(train_batch(compiled, batch("straight"))).values())
    with monkeypatch.context() as patch:
        patch.setattr(Display, "advanced", lambda _, episodes, steps: episodes > 250 and signal.raise_signal(15))
        assert all(isinstance(error, Interrupted) for _, error in train_batch(compiled, batch("cut")))
    shutil.rmtree(tmp_path / "cut" / "0")
    shutil.rmtree(max((tmp_path / "cut" / "1" / "checkpoints").iterdir()))
    assert not any(dict(train_batch(compiled, batch("cut"))).values())
    for seed in "012":
        assert record(tmp_path / "cut" / seed) == record(tmp_path / "straight" / seed)


def test_a_batch_evaluates_its_runs_together_each_at_the_state_at_which_it_would_be_alone(
    compiled, tmp_path, monkeypatch
):
    changes = [{"seed": 1, "episodes": 650}, {"seed": 2, "evaluation.every": 70}, {"seed": 3, "evaluation.every": 3}]
    configs, lone = [doors_config(**{"episodes": 300} | one) for one in changes], CompiledRun(doors_config())
    together, real = [], BatchEvaluator.flush
    monkeypatch.setattr(BatchEvaluator, "flush", lambda self: (together.append(len(self.waiting)), real(self)))
    assert not any(dict(train_batch(compiled, [(one, tmp_path / str(one.seed)) for one in configs])).values())
    assert max(together) > 1
    for config in configs:
        ours, theirs = tmp_path / str(config.seed), tmp_path / f"alone-{config.seed}"
        train_with(lone, config, theirs, quiet=True)
        assert record(ours)[:-1] == [pytest.approx(line, abs=1e-3) for line in record(theirs)[:-1]]
        shown = [json.loads((folder / LAST_EVALUATION).read_text()) for folder in (ours, theirs)]
        assert len({(one["episodes"], json.dumps(one["transcripts"])) for one in shown}) == 1


def test_each_run_of_a_batch_changes_its_goals_at_its_own_update(tmp_path, monkeypatch):
    monkeypatch.setattr(Dawdling, "goal_space", lambda self, name=None: GoalList.of(KNOWN[:4] if name else KNOWN, 16))
    monkeypatch.setattr(Dawdling, "evaluation_goals", lambda self, goals, *_: {"train": goals.rows[: goals.size]})
    configs = [doors_config(seed=seed, episodes=400, goal_changes=["210:replace:impossible"]) for seed in range(2)]
    assert not any(
        dict(train_batch(CompiledRun(configs[0], 2), [(one, tmp_path / str(one.seed)) for one in configs])).values()
    )
    for seed in "01":
        lines = load_run(tmp_path / seed).metrics()
        assert ["success/train/easy" in line for line in lines] == [True, True, False, False]
        assert lines[1]["share/impossible"] < 1 == lines[3]["share/impossible"]


def test_a_failed_write_ends_only_its_run_and_a_second_batch_compiles_nothing(compiled, tmp_path, monkeypatch, caplog):
    def add(log, line, real=MetricsLog.add):
        if log.folder.path.name == "1" and log.lines == 2:
            raise OSError("No space left on device")
        real(log, line)

    runs = [(doors_config(seed=seed, checkpoint_seconds=0), tmp_path / str(seed)) for seed in range(3)]
    with monkeypatch.context() as patch:
        patch.setattr(MetricsLog, "add", add)
        endings = dict(train_batch(compiled, runs))
    assert [endings[folder] is None for _, folder in runs] == [True, False, True]
    assert f"{tmp_path / '1'} stopped: No space left on device" in str(endings[tmp_path / "1"])
    counted = [json.loads(path.read_text())["notes"]["lines"] for path in tmp_path.glob("1/checkpoints/*/record.json")]
    # It may have none, if its last save replaced the first before a writer had come to that.
    assert max(counted, default=0) <= len(load_run(tmp_path / "1").metrics()) == 2

    with caplog.at_level(logging.DEBUG, "jax._src.dispatch"):
        assert not any(dict(train_batch(compiled, runs)).values())
        jax.jit(lambda x: x)(0)
    assert len([message for message in caplog.messages if "XLA compilation" in message]) == 1
    assert len(load_run(tmp_path / "1").metrics()) == 6


def test_a_sweep_batches_on_request_and_splits_a_batch_over_devices(alone, tmp_path):
    runs = run_sweep(make_sweep({"seeds": 2, "base": DOORS | {"devices": 2}}), tmp_path, batch=2, quiet=True)
    assert [run.state for run in runs] == ["done", "done"]
    stored = json.loads((runs[1].folder / "config.json").read_text())
    assert (stored["batch"], stored["mesh"]) == (2, {"runs": 2, "data": 1})
    assert record(runs[1].folder)[0] == pytest.approx(record(alone)[0], abs=1e-3)
