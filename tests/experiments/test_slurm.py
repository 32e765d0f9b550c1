"""The Slurm launcher. The slow tests need the cluster that `.ci/slurm start` makes, and never use any other."""

import os
import subprocess

import pytest
import submitit  # noqa: F401  # its first import closes logging's streams, which under capsys would be pytest's own

from magellax.experiments import make_sweep, run_sweep, sweep_runs, train
from magellax.experiments.cli import main
from magellax.experiments.sweep import launch, slurm
from magellax.experiments.sweep.folder import SweepFolder, Task
from tests.experiments.doors import DOORS, ROOT, doors_config, record, sweep_file, wait_until


@pytest.fixture
def cluster(monkeypatch):
    if not os.environ.get("MAGELLAX_SLURM"):
        pytest.skip('needs the test cluster: eval "$(.ci/slurm start)"')
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setattr(launch, "_POLL_SECONDS", 1)
    yield
    subprocess.run(["scancel", "--partition=test"], check=True)


@pytest.mark.slow
def test_a_job_that_times_out_is_requeued_and_finishes_as_if_it_had_not(cluster, tmp_path, monkeypatch):
    train(doors_config(episodes=3000), tmp_path / "straight", quiet=True)
    monkeypatch.setenv("DAWDLE", "1")  # 30 evaluations then take over 90 s
    limits = {"partition": "test", "minutes": 2, "signal_seconds": 45, "cpus": 1}
    sweep = make_sweep({"base": DOORS | {"episodes": 3000}, "slurm": limits})
    (run,) = run_sweep(sweep, tmp_path / "out", launcher="slurm", quiet=True)
    (job_log,) = (tmp_path / "out" / "slurm").glob("*_log.out")
    assert run.state == "done", run.cause
    assert "Requeued job" in job_log.read_text()
    assert "resuming at" in (tmp_path / "out" / "logs" / f"{run.name}.log").read_text()
    assert record(run.folder) == record(tmp_path / "straight")


@pytest.mark.slow
def test_arrays_split_under_the_limit_and_a_cancelled_job_is_submitted_again(cluster, tmp_path, capsys):
    out, marker = tmp_path / "o u't; $(touch injected) #", tmp_path / "injected"
    options = f'options = {{ hold = true, comment = "\'; touch {marker}; $(touch {marker})" }}'
    text = f'seeds = 5\n[slurm]\nminutes = 9\ncpus = 1\nruns_per_job = 2\nsetup = ["cd {tmp_path}"]\n{options}'
    command = ["sweep", sweep_file(tmp_path / "sweep.toml", text), "--out", str(out), "--launcher", "slurm"]
    assert main(command) == 0
    runs = sweep_runs(out)
    jobs = list(dict.fromkeys(run.job for run in runs))
    assert [[run.job for run in runs].count(job) for job in jobs] == [2, 2, 1]
    assert len({job.partition("_")[0] for job in jobs}) == 2  # the cluster allows two to an array
    assert main(command) == 0
    assert [run.job for run in sweep_runs(out)] == [run.job for run in runs]  # nothing is queued twice

    subprocess.run(["scancel", jobs[2]], check=True)
    assert main(["status", str(out)]) == 0
    assert f"its Slurm job {jobs[2]} ended first" in capsys.readouterr().out
    assert main(command) == 0
    subprocess.run(["scontrol", "release", ",".join({run.job for run in sweep_runs(out)})], check=True)
    assert main([*command, "--wait"]) == 0
    assert [run.state for run in sweep_runs(out)] == ["done"] * 5
    assert (out / "results.csv").exists() and not marker.exists()


@pytest.mark.slow
def test_a_preempted_job_saves_and_is_requeued_but_a_cancelled_one_is_not(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("DAWDLE", "0.5")
    sweep = make_sweep(
        {"seeds": 2, "base": DOORS, "slurm": {"partition": "test", "minutes": 9, "cpus": 1, "runs_per_job": 1}}
    )
    preempted, cancelled = run_sweep(sweep, tmp_path, launcher="slurm", wait=False, quiet=True)
    for run, options in ((preempted, ["--signal=TERM"]), (cancelled, [])):
        wait_until(lambda run=run: run.episodes)
        subprocess.run(["scancel", *options, run.job], check=True)
    wait_until(lambda: [run.state for run in sweep_runs(tmp_path)] == ["done", "failed"])
    assert "saved" in (tmp_path / "slurm" / f"{cancelled.job}_0_log.out").read_text()
    assert "resuming at" in (tmp_path / "logs" / f"{preempted.name}.log").read_text()


@pytest.mark.slow
def test_a_job_that_can_never_start_says_why(cluster, tmp_path):
    run_sweep(make_sweep({"base": DOORS, "slurm": {"minutes": 61}}), tmp_path, launcher="slurm", wait=False, quiet=True)
    wait_until(lambda: sweep_runs(tmp_path)[0].cause == "PartitionTimeLimit", 60)


@pytest.mark.slow
def test_a_refusal_by_slurm_is_passed_on(cluster, tmp_path):
    with pytest.raises(ValueError, match=r"(?i)invalid partition"):
        run_sweep(make_sweep({"base": DOORS, "slurm": {"partition": "absent"}}), tmp_path, launcher="slurm", quiet=True)
    assert [run.state for run in sweep_runs(tmp_path)] == ["pending"]


def test_a_job_submitted_from_a_job_inherits_the_users_settings_but_not_the_allocation(tmp_path, monkeypatch):
    (tmp_path / "sbatch").write_text(f'#!/bin/sh\nexport -p > "{tmp_path}/seen"\necho Submitted batch job 7\n')
    (tmp_path / "sbatch").chmod(0o755)
    (tmp_path / "srun").symlink_to("sbatch")
    kept, hidden = ("SLURM_CONF", "SBATCH_ACCOUNT"), ("SLURM_MEM_PER_CPU", "SLURM_CPU_BIND", "SLURM_CLUSTER_NAME")
    for name, value in {"PATH": str(tmp_path), **dict.fromkeys(kept + hidden, "1")}.items():
        monkeypatch.setenv(name, value)
    (folder := SweepFolder(tmp_path / "out")).path.mkdir()
    slurm.submit(folder, [Task("run", "", 0, {})], make_sweep({}).slurm, {}, print)
    assert tuple(name for name in kept + hidden if f"{name}=" in (tmp_path / "seen").read_text()) == kept
    assert all(name in os.environ for name in hidden)


def test_jobs_keep_a_groups_runs_together():
    tasks = [Task(str(number), "", number % 2, {}) for number in range(5)]
    assert ["".join(task.name for task in job) for job in slurm.split_jobs(tasks, 3)] == ["024", "13"]


@pytest.mark.parametrize(("name", "message"), [("a\nb", "line break"), ("100%j", "pattern"), ("out", "not on PATH")])
def test_what_slurm_cannot_take_is_refused_with_nothing_written(tmp_path, monkeypatch, name, message):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ValueError, match=message):
        run_sweep(make_sweep({}), tmp_path / name, launcher="slurm")
    assert not any(tmp_path.iterdir())
