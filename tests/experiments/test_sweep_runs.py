"""Sweeps from launch to report. One is real; the others train with the fake step."""

import csv
import json
import signal
import subprocess
import sys
from unittest import mock

import pytest

from magellax.experiments import load_run, make_sweep, run_sweep, sweep_runs, train
from magellax.experiments.cli import main
from magellax.experiments.run import programs
from magellax.experiments.sweep import launch, local, worker
from magellax.experiments.sweep.layout import Cost, Machine, Preflight
from tests.experiments.doors import DOORS, doors_config, environment, record, sweep_file, wait_until
from tests.experiments.fake import FakePrograms, faked
from tests.experiments.tiny import contents

RATE = "estimator.learning_rate"


def preflight(tasks, *_):
    return Preflight(Machine("cpu", "cpu", 1, 1, None), {tasks[0].group: Cost(0, 0, 0, True)})


def train_here(folder, tasks, machine, layout, note):
    """Do what the pool and its workers would, in this process."""
    pool, named = local._Pool(folder, tasks, machine, layout, note), {task.name: task for task in tasks}
    for (_, batch), waiting in pool.waiting.items():
        kept = []
        for first in range(0, len(waiting), batch):
            for reply in worker._train(
                {"tasks": list(waiting)[first : first + batch], "batch": batch, "log": ""}, kept
            ):
                pool._end(named[reply["run"]], reply["outcome"], reply["cause"])


@pytest.fixture
def here():
    with (
        faked(),
        mock.patch.object(programs, "Programs", FakePrograms),
        mock.patch.object(worker, "_log_to"),
        mock.patch.multiple(launch, preflight_in_subprocess=preflight, train_tasks=train_here),
    ):
        yield


@pytest.mark.slow
def test_a_real_sweep_equals_train_compiles_once_and_survives_its_failures(tmp_path, capsys):
    entries = f'[[list]]\n[[list]]\n"{RATE}" = 1e38\n[[list]]\n"{RATE}" = 3e-3\n'
    file = sweep_file(tmp_path / "a.toml", f'seeds = [1]\n{entries}[[list]]\nenv = "tests.experiments.doors:Fatal"\n')
    assert main(["sweep", file, "--out", str(tmp_path / "out"), "--workers", "1"]) == 1
    assert "2 of 4 runs did not finish" in capsys.readouterr().err
    first, diverged, second, killed = runs = sweep_runs(tmp_path / "out")
    assert [run.state for run in runs] == ["done", "failed", "done", "failed"]
    assert diverged.diverged and "stopped being finite" in (tmp_path / "out" / "report.html").read_text()
    assert "SIGKILL" in killed.cause and "about to die" in killed.cause and not killed.diverged
    assert [load_run(run.folder).summary()["compile_seconds"] > 0 for run in (first, second)] == [True, False]
    train(doors_config(seed=1), tmp_path / "alone", quiet=True)
    assert record(first.folder) == record(tmp_path / "alone") != record(second.folder)


def test_a_sweep_trains_only_what_it_or_its_store_lacks(here, tmp_path, capsys):
    out = tmp_path / "out"
    assert main(["sweep", sweep_file(tmp_path / "a.toml", "seeds = [1]"), "--out", str(out)]) == 0
    before = contents(first := sweep_runs(out)[0].folder)
    grown = sweep_file(tmp_path / "b.toml", f'seeds = [1, 2]\n[grid]\n"{RATE}" = [1e-3, 2e-3]')
    assert main(["sweep", grown, "--out", str(out)]) == 0
    assert "4 runs; 1 done" in capsys.readouterr().out
    with (out / "results.csv").open(newline="") as file:
        rows = {(row[RATE], row["seed"]) for row in csv.DictReader(file)}
    assert rows == {(rate, seed) for rate in ("0.001", "0.002") for seed in "12"}

    shorter = make_sweep({"seeds": [1], "base": DOORS | {"episodes": 300}})
    (shared,) = run_sweep(shorter, tmp_path / "other", store=out / "runs", quiet=True)
    assert (shared.folder, shared.state, len(shared.metrics())) == (first, "done", 3)
    assert contents(first) == before


@pytest.mark.parametrize(("table", "status"), [("", 1), ("[halving]\nfirst = 100", 0)])
def test_a_diverged_run_is_an_error_except_in_a_search(here, tmp_path, table, status):
    file = sweep_file(tmp_path / "a.toml", f'[grid]\n"{RATE}" = [1e-3, 1e38]\n{table}', episodes=200)
    assert main(["sweep", file, "--out", str(tmp_path / "out")]) == status
    assert [run.diverged for run in sweep_runs(tmp_path / "out")] == [False, True]


def test_a_sweep_batches_on_request_and_splits_a_batch_over_devices(here, tmp_path):
    runs = run_sweep(make_sweep({"seeds": 2, "base": DOORS | {"devices": 2}}), tmp_path, batch=2, quiet=True)
    assert [run.state for run in runs] == ["done", "done"]
    stored = json.loads((runs[1].folder / "config.json").read_text())
    assert (stored["batch"], stored["mesh"]) == (2, {"runs": 2, "data": 1})


@pytest.mark.slow
def test_a_sweep_that_is_stopped_or_killed_continues_to_the_same_end(here, tmp_path, capsys):
    out = tmp_path / "out"
    command = ["sweep", sweep_file(tmp_path / "sweep.toml", "seeds = [1]"), "--out", str(out)]
    for number, status in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
        reached = sweep_runs(out)[0].episodes if out.exists() else 0
        with subprocess.Popen([sys.executable, "-m", __name__, *command], env=environment(DAWDLE="0.2")) as process:
            wait_until(lambda reached=reached: (out / "sweep.json").exists() and sweep_runs(out)[0].episodes > reached)
            assert sweep_runs(out)[0].state == "running"
            assert main(command) == 2
            process.send_signal(number)
        assert process.returncode == status
        wait_until(lambda: sweep_runs(out)[0].state == "pending", 30)  # an orphaned worker saves and leaves
    assert "another process is running the sweep" in capsys.readouterr().err
    assert main(command) == 0
    train(doors_config(seed=1), tmp_path / "alone", quiet=True)
    assert record(sweep_runs(out)[0].folder) == record(tmp_path / "alone")


if __name__ == "__main__":  # the command, or one of its workers, with the fake step
    if sys.argv[1] == "worker":
        programs.Programs = FakePrograms
        worker.main([])
    else:
        launch.preflight_in_subprocess = preflight
        local.Worker.command = (sys.executable, "-m", __spec__.name, "worker")
        sys.exit(main())
