"""The study `suite`: its scores on made-up records, and the baselines that come with it."""

import json
import shutil
from pathlib import Path

import pytest

from magellax.experiments import make_config, run_study
from magellax.experiments.cli import main
from magellax.experiments.config.choices import environment
from magellax.experiments.pages.parts import Section, Table
from magellax.experiments.studies import launch, suite
from magellax.experiments.studies.findings import Results
from magellax.experiments.studies.study import Options
from tests.experiments import made_up

ROOT = Path(__file__).parents[2]


def tables(areas):
    """The claims and the tables for arms whose three seeds have these areas, and 0.01 more and less."""
    records = {
        label: {seed: {"env_steps": [5, 10, 5], "success": {"a": [area + seed / 100] * 2}} for seed in (-1, 0, 1)}
        for label, area in areas.items()
    }
    found = list(
        suite.analyse(
            Results({label: {"curriculum": "oracle"} if "oracle" in label else {} for label in areas}, records)
        )
    )
    parts = ((one.title, part) for one in found if isinstance(one, Section) for part in one.parts)
    rows = {title: {row[0]: row[1:] for row in part.rows} for title, part in parts if isinstance(part, Table)}
    return [one for one in found if not isinstance(one, Section)], rows


def test_a_score_is_the_share_of_the_oracles_gain_and_only_admitted_tasks_count():
    areas = {
        "chain": (0.1, 0.5, 0.4),
        "sokoban": (0.2, 0.8, 0.35),
        "programs": (0.1, 0.25, 0.9),
        "flashcards": (0.6, 0.6, 0.5),
    }
    (claim,), found = tables(
        {
            f"{task}: {name}": x
            for task in areas
            for name, x in zip(("uniform", "oracle", "Mine"), areas[task], strict=True)
        }
    )
    assert [cell.mean for cell in found["On each task"]["Mine"]] == pytest.approx([0.75, 0.25])
    # The middle four of 0.233, 0.25, 0.267, 0.725, 0.75 and 0.775.
    assert found["Over all tasks"]["Mine"][1].mean == pytest.approx((0.25 + 0.8 / 3 + 0.725 + 0.75) / 4)
    assert {name: row[0].mean for name, row in found["Probability of improvement"].items()} == {
        "oracle (told the categories)": 0,
        "uniform": 1,
    }
    assert [row[1] for row in found["Tasks"].values()] == ["for tuning", "held out: never tune on it", "not admitted"]
    assert claim.verdict == "not reproduced" and found["flashcards"]["Mine"][1].mean == pytest.approx(-0.1)


@pytest.mark.parametrize(("with_ppo", "share"), [(0.3, 0.5), (0.9, 0.25)])
def test_the_gain_is_that_of_the_oracle_under_the_better_learner(with_ppo, share):
    areas = {"uniform": 0.1, "oracle": 0.5, "oracle with PPO": with_ppo, "Mine": 0.3}
    _, found = tables({f"chain: {name}": area for name, area in areas.items()})
    assert found["On each task"]["Mine"][0].mean == pytest.approx(share) and len(found["On each task"]) == 3


def test_each_task_scores_categories_that_it_has():
    for name, task in suite.TASKS.items():
        assert set(task.scored) <= set(environment(name).categories)
    assert [name for name, task in suite.TASKS.items() if task.held_out] == ["crafting", "sokoban"]


def test_arms_of_a_task_differ_only_in_their_curriculum():
    arms = suite.STUDY.arms_under(Options(curriculum="frontier"))
    for name in suite.TASKS:
        own = [dict(arm.settings) for arm in arms if arm.label.startswith(f"{name}: ") and "PPO" not in arm.label]
        each = [make_config(one.pop("preset", "default"), one).settings() for one in own]
        rest = [{key: x for key, x in one.items() if not key.startswith("curriculum")} for one in each]
        assert len(rest) == 10 and all(one == rest[0] for one in rest)


@pytest.mark.parametrize(
    ("flags", "left"),
    [
        ([], "0 of 440"),
        (["--curriculum", "frontier"], "45 of 485"),
        (["--curriculum", "frontier", "--seeds", "6"], "118 of 522"),
        (["--retrain", "--only", "chain", "sokoban: magellan"], "60 of 440"),
        (["--retrain"], "440 of 440"),
        (["--first-seed", "1"], "440 of 440"),
        (["--curriculum", "frontier", "--quick"], "6 of 6"),
    ],
)
def test_only_what_the_stored_baselines_lack_is_trained(flags, left, tmp_path, capsys):
    assert main(["study", "suite", "--out", str(tmp_path / "suite"), "--dry-run", *flags]) == 0
    assert f"{left} runs to train" in capsys.readouterr().out


def test_baselines_of_other_settings_are_never_taken(tmp_path, capsys):
    run_study("suite", tmp_path, settings={"base": {"estimator.batch_size": 8}}, dry_run=True)
    assert "440 of 440 runs to train" in capsys.readouterr().out


def test_retraining_gives_back_the_baselines_that_a_folder_took(tmp_path, capsys):
    shutil.copy(suite.STUDY.baselines, tmp_path / "results.json")
    run_study("suite", tmp_path, retrain=True, dry_run=True)
    assert "440 of 440 runs to train" in capsys.readouterr().out


def test_the_baselines_were_trained_under_todays_defaults():
    """If this fails, train them again as BUILD.md says, and correct the values in this test's file."""
    trained = json.loads(Path(__file__).with_name("suite_settings.json").read_text())
    for arm in suite.STUDY.arms_under(Options()):
        task, own = arm.label.partition(": ")[0], dict(arm.settings)
        now = json.loads(make_config(own.pop("preset", "default"), own).to_json())
        then = trained["tasks"][task] | trained["curricula"][now["curriculum"]] | own
        if "PPO" in arm.label:
            then = {name: x for name, x in then.items() if not name.startswith("learner")} | trained["ppo"]
        assert then.items() <= now.items(), arm.label
        assert environment(task).version == trained["versions"][task]
        assert not arm.label.endswith("default") or now["curriculum"] == trained["defaults"][task]


def test_runs_of_a_curriculum_that_was_edited_since_are_refused(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(launch, "run_plan", made_up.Trainer())
    monkeypatch.setattr(launch, "_draw_figures", lambda *_: None)
    source = "from magellax.engine.curricula import Uniform\nclass Edited(Uniform):\n    share = 1\n"
    options = {
        "curriculum": "edited:Edited",
        "seeds": 1,
        "only": ["Edited"],
        "store": tmp_path / "store",
        "quiet": True,
    }
    for text in (source, source + "# a comment"):
        (tmp_path / "edited.py").write_text(text)
        assert run_study("curricula", tmp_path / "first", **options)["runs"]
    (tmp_path / "edited.py").write_text(source.replace("1", "2"))
    with pytest.raises(ValueError, match="edited:Edited has been edited since it trained"):
        run_study("curricula", tmp_path / "second", **options)


def test_the_stored_findings_follow_from_the_stored_records_and_admit_the_tasks(tmp_path, monkeypatch):
    monkeypatch.setattr(launch, "run_plan", lambda *_: pytest.fail("a baseline is not stored"))
    results = run_study("suite", tmp_path, quiet=True)
    stored = json.loads(suite.STUDY.baselines.read_text())
    assert sorted(results.pop("runs"), key=repr) == sorted(stored.pop("runs"), key=repr) and results == stored
    (tasks,) = (table for table in results["tables"] if table["title"] == "Tasks")
    assert len(tasks["rows"]) == 7 and all(gain["mean"] > 0.2 for _, gain, _ in tasks["rows"])


def test_a_folder_of_the_study_environments_reports_whole(tmp_path):
    shutil.copytree(ROOT / "tests/compat/23a04eb/environments", folder := tmp_path / "environments")
    before = json.loads((folder / "results.json").read_text())
    assert main(["report", str(folder)]) == 0
    after = json.loads((folder / "results.json").read_text())
    assert after["runs"] == before["runs"] and json.loads((folder / "results.environments.json").read_text()) == before
    (counting,) = (table for table in after["tables"] if table["title"] == "counting, near")
    assert [round(cell["mean"], 2) for cell in counting["rows"][0][1:3]] == [0.47, -0.06]
