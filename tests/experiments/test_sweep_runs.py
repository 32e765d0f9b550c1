"""Real sweeps, with real worker processes."""

import csv
import json
import signal
import subprocess

import pytest

from magellax.experiments import load_run, make_sweep, run_sweep, sweep_runs, train
from magellax.experiments.cli import main
from tests.experiments.doors import DOORS, MAGELLAX, doors_config, environment, record, sweep_file, wait_until
from tests.experiments.tiny import contents

pytestmark = pytest.mark.slow

RATE = "estimator.learning_rate"


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """Seed 1, by `train`."""
    folder = tmp_path_factory.mktemp("alone")
    train(doors_config(seed=1), folder, quiet=True)
    return folder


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


def test_a_sweep_batches_on_request_and_splits_a_batch_over_devices(alone, tmp_path):
    runs = run_sweep(make_sweep({"seeds": 2, "base": DOORS | {"devices": 2}}), tmp_path, batch=2, quiet=True)
    assert [run.state for run in runs] == ["done", "done"]
    stored = json.loads((runs[1].folder / "config.json").read_text())
    assert (stored["batch"], stored["mesh"]) == (2, {"runs": 2, "data": 1})
    assert record(runs[1].folder)[0] == pytest.approx(record(alone)[0], abs=1e-3)
