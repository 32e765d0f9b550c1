"""Status, the table and the page, on a sweep whose runs' files are made up."""

import csv
import json
import re
import subprocess
import sys

import pytest

from magellax.envs.town import Zombies
from magellax.experiments import load_results, make_sweep, sweep_runs
from magellax.experiments.cli import main
from magellax.experiments.scenarios import MAX_PEOPLE
from magellax.experiments.storage.folder import AUDIT, METRICS, SUMMARY, RunFolder
from magellax.experiments.sweep import status
from magellax.experiments.sweep.folder import SweepFolder, is_done
from magellax.experiments.sweep.planning import plan_sweep
from magellax.experiments.sweep.results import _parts
from magellax.experiments.sweep.tasks import missing_tasks

HOSTILE = '=cmd|"<blink>",\n'


@pytest.fixture
def sweep(tmp_path):
    """The first variant masters `a` on seeds 0 and 1, and fails on 2. The second never does, and has yet to run 2."""
    entries = [{"name": HOSTILE, "curriculum": "magellan"}, {"curriculum": "uniform"}]
    content = {"seeds": 3, "base": {"episodes": 400, "evaluation.every": 100}, "list": entries}
    folder = SweepFolder(tmp_path)
    folder.write_plan(plan_sweep(make_sweep(content)), "runs")
    runs = sweep_runs(tmp_path)
    curves = [[1, 1, 1, 1], [0, 1, 1, 1], [0], [0, 0, 0, 0.5], [0, 0, 0, 0.25]]
    for run, successes in zip(runs, curves, strict=False):
        run.folder.mkdir(parents=True)
        lines = [
            {"episodes": 100 * number + run.seed, "success/train/a": success, "brier/train": 0.5, "loss/actor": -1.0}
            for number, success in enumerate(successes, 1)
        ]
        RunFolder(run.folder).write(METRICS, [json.dumps(line) + "\n" for line in lines])
        if len(lines) == 4:
            RunFolder(run.folder).write_json(SUMMARY, lines[-1])
    folder.record_failure(runs[2].name, "<blink>diverged")
    return tmp_path


def test_status_shows_each_state_without_loading_jax(sweep):
    script = (
        "import sys; from magellax.experiments.cli import main; main(sys.argv[1:]); assert 'jax' not in sys.modules"
    )
    with RunFolder(sweep_runs(sweep)[-1].folder).claimed():
        shown = subprocess.run([sys.executable, "-c", script, "status", sweep], capture_output=True, check=True)
    assert b"6 runs: 4 done, 1 running, 1 failed, 0 pending" in shown.stdout
    assert b"(102/400 episodes; <blink>diverged)" in shown.stdout
    assert len(shown.stdout.splitlines()) == 7


@pytest.mark.parametrize(("queue", "state"), [({"7_1": "PENDING"}, "pending"), (None, "pending"), ({}, "failed")])
def test_a_run_fails_only_when_slurm_says_that_its_job_is_gone(sweep, monkeypatch, capsys, queue, state):
    SweepFolder(sweep).record_jobs({run.name: "7_1" for run in sweep_runs(sweep)})
    (sweep / "slurm" / "7_1_0_log.out").write_text("starting\nslurmstepd: error: oom-kill\nsubmitit INFO: Exiting\n\n")
    monkeypatch.setattr(status, "slurm_queue", lambda: queue)
    assert main(["status", str(sweep), "--json"]) == 0
    first, *_, last = json.loads(capsys.readouterr().out)
    assert (first["state"], last["state"], "oom-kill" in last["cause"]) == ("done", state, state == "failed")


def test_the_csv_is_the_python_table_and_drops_no_run(sweep):
    assert main(["report", str(sweep)]) == 0
    table = load_results(sweep)
    with (sweep / "results.csv").open(newline="") as file:
        stored = list(csv.DictReader(file))
    as_text = {None: "", HOSTILE: f"'{HOSTILE}"}
    assert stored == [{name: as_text.get(value, str(value)) for name, value in row.items()} for row in table]
    assert list(table[0].values())[1:] == [HOSTILE, "magellan", 0, "done", 100, "success", "train", "a", 1]
    assert {(row["metric"], row["split"]) for row in table[1:3]} == {("brier", "train"), ("loss/actor", None)}
    assert [row["value"] for row in table if row["metric"] == "mastered_at"] == [100, 201, None, None, None]
    assert (table[-1]["state"], table[-1]["metric"]) == ("pending", None)


def test_the_page_has_bands_scores_mastery_and_pairs_and_escapes_its_text(sweep, capsys):
    assert main(["report", str(sweep), "--baseline", "curriculum=uniform"]) == 0
    page = (sweep / "report.html").read_text()
    assert "<blink" not in page and not re.search(r"src=|href=\"[a-z]+:|url\(|@import|\bnan\b", page)
    assert page.count('class="band"') == 6  # two variants, on two charts of success and one of a loss
    for cells in (
        "2 of 3</td><td>0.875 [0.000, 1.000]",
        "201 (2 of 3)",
        "- (0 of 2)",
        "+0.625 [-0.963, +1.000]</td><td>2 of 2</td><td>0.500",  # 0.625 ± 12.706 * 0.125, and at most 1
        "&lt;blink&gt;diverged",
    ):
        assert cells in page
    assert main(["report", str(sweep), "--baseline", "curriculum=unifrom"]) == 2
    assert "did you mean curriculum=uniform" in capsys.readouterr().err


def test_damage_to_one_run_costs_the_others_nothing(sweep):
    runs = sweep_runs(sweep)
    (runs[0].folder / METRICS).write_text("{\n")
    (sweep / "failures" / f"{runs[2].name}.json").write_text("")
    assert main(["report", str(sweep)]) == 0
    page = (sweep / "report.html").read_text()
    assert (
        "metrics.jsonl is damaged" in page
        and "cause is damaged" in page
        and re.search("1 of 3</td>(<td>[^<]*</td>){2}<td>2<", page)
    )


@pytest.mark.parametrize(("wanted", "done"), [(300, True), (250, False)])
def test_a_run_that_was_sent_further_counts_only_if_it_was_evaluated_there(sweep, wanted, done):
    folder = RunFolder(sweep_runs(sweep)[1].folder)
    folder.write_json("config.json", {"settings": {"episodes": 9000}})
    (folder.path / SUMMARY).unlink()
    assert is_done(folder.path, {"episodes": wanted, "rollout.envs": 8, "rollout.steps": 1}.get) == done


def test_seeds_that_had_other_weights_or_text_are_pointed_out(sweep):
    for digests, warned in (("aa", False), ("ab", True)):
        for run, digest in zip(sweep_runs(sweep), digests, strict=False):
            record = {"settings": run.settings, "frozen_weights": digest, "environment_version": 1}
            RunFolder(run.folder).write_record(record)
        assert main(["report", str(sweep)]) == 0
        assert ("not alike" in (sweep / "report.html").read_text()) == warned


def test_true_error_is_tidy_and_reported(sweep):
    folder = RunFolder(sweep_runs(sweep)[0].folder)
    folder.write_json(METRICS, {"episodes": 400, "true_error/train/a": 0.125}, indent=None)
    assert [load_results(sweep)[0][name] for name in ("metric", "split", "category")] == ["true_error", "train", "a"]
    assert main(["report", str(sweep)]) == 0
    assert "True error" in (sweep / "report.html").read_text()


def test_a_large_sweep_with_few_results_has_a_report(tmp_path):
    content = {"base": {"episodes": 100}, "grid": {"learner.gamma": [n / 300 for n in range(300)]}}
    SweepFolder(tmp_path).write_plan(plan_sweep(make_sweep(content)), "runs")
    assert main(["report", str(tmp_path)]) == 0
    last = sweep_runs(tmp_path)[-1]
    last.folder.mkdir(parents=True)
    for name in (METRICS, SUMMARY):
        RunFolder(last.folder).write_json(name, {"episodes": 100, "success/train/a": 0.125}, indent=None)
    assert main(["report", str(tmp_path)]) == 0
    assert f"{last.variant.label}</td><td>1 of 1</td><td>0.125</td>" in (tmp_path / "report.html").read_text()


def test_a_run_of_the_fullest_town_is_done_one_update_past_its_length(tmp_path):
    with pytest.raises(ValueError, match=f"between 1 and {MAX_PEOPLE}"):
        Zombies(people=MAX_PEOPLE + 1)
    (tmp_path / SUMMARY).write_text(json.dumps({"episodes": 2 * 64}))
    assert is_done(tmp_path, {"env": "zombies,people=64", "episodes": 1, "rollout.envs": 2}.get)


@pytest.mark.parametrize("log", [METRICS, AUDIT])
def test_a_finished_run_with_a_damaged_log_is_not_done_until_it_is_restored(sweep, capsys, log):
    run = sweep_runs(sweep)[0]
    whole = (run.folder / METRICS).read_text()
    (run.folder / log).write_text("{\n" + whole)
    assert main(["status", str(sweep)]) == 0
    shown = capsys.readouterr().out
    assert f"its {log} is damaged" in shown and "3 done, 0 running, 2 failed" in shown
    assert run.name not in [task.name for task in missing_tasks(sweep_runs(sweep))]  # training cannot mend it
    (run.folder / log).write_text(whole)
    assert sweep_runs(sweep)[0].state == "done"


@pytest.mark.parametrize(
    ("records", "warned"),
    [
        ([{}, {}], False),
        ([{"corrected": {"parts": ["evaluation"]}}] * 2, False),
        ([{"corrected": {"parts": ["evaluation"]}}, {}], True),
        ([{"corrected": {"parts": ["evaluation"], "episodes": 100}}], True),
    ],
)
def test_results_from_both_sides_of_the_corrections_are_pointed_out(sweep, records, warned):
    for run, record in zip(sweep_runs(sweep), records, strict=False):
        RunFolder(run.folder).write_record({"settings": run.settings} | record)
    assert main(["report", str(sweep)]) == 0
    assert ("before a correction" in (sweep / "report.html").read_text()) == warned


def test_a_rewards_split_has_a_column_of_its_own():
    assert [_parts("reward/test"), _parts("reward")] == [("reward", "test", None), ("reward", None, None)]
