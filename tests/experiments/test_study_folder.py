"""How a study's folder continues, and what it refuses. Training is made up."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest

from magellax.experiments import make_config
from magellax.experiments.cli import main
from magellax.experiments.studies.catalogue import STUDIES
from magellax.experiments.studies.folder import StudyFolder
from magellax.experiments.studies.study import Arm
from tests.experiments import made_up
from tests.experiments.studying import made_up_trainer, rows, study
from tests.experiments.tiny import contents

trainer = pytest.fixture(made_up_trainer, name="trainer")


def test_results_json_alone_continues_a_study(trainer, tmp_path):
    trainer.failing = ("other rules",)
    assert main(["study", "calibration", "--seeds", "1", "--out", str(tmp_path / "first")]) == 1
    (tmp_path / "calibration").mkdir()
    shutil.copy(tmp_path / "first" / "results.json", tmp_path / "calibration")
    assert main(["report", str(tmp_path / "calibration")]) == 0
    assert "Unfinished: 9 of 10 runs" in (tmp_path / "calibration" / "report.html").read_text()

    trainer.trained, trainer.failing = [], ()
    results = study("calibration", tmp_path, seeds=1)
    assert [label for label, *_ in trainer.trained] == ["trunk", "other rules"]  # a branch needs its parent again
    detected = rows(results, "Detectors")["a reward to farm"]
    assert list(detected.values())[1:] == ["proxy", {"number": 1, "of": 1}, 18_253]


def begun_under(monkeypatch, folder, arms, **options):
    """Train the study adapters while the catalogue has other arms for it."""
    with monkeypatch.context() as patch:
        patch.setitem(STUDIES, "adapters", dataclasses.replace(STUDIES["adapters"], arms=arms))
        return study("adapters", folder, **options)


def test_a_stored_arm_that_the_catalogue_lacks_goes_on_beside_those_that_it_adds(trainer, tmp_path, monkeypatch):
    arms = [STUDIES["adapters"].arms[0], Arm("gone", {"curriculum": "plr"}, range(2))]
    begun_under(monkeypatch, tmp_path, arms, only=["A: separate"])
    results = study("adapters", tmp_path)
    assert [label[0] for label in rows(results, "Success")] == list("ABCDg") and len(trainer.trained) == 4 * 3 + 2


def test_arms_that_the_catalogue_has_changed_go_on_as_stored(trainer, tmp_path, monkeypatch, capsys):
    arms = [Arm("A: separate", {"curriculum": "plr"}, range(1))]
    before = begun_under(monkeypatch, tmp_path, arms, episodes=10_000)
    assert study("adapters", tmp_path, episodes=10_000) == before
    assert "continues with its stored arms" in capsys.readouterr().err
    (arm,) = study("adapters", tmp_path, episodes=10_000, seeds=2)["arms"]
    assert (arm["settings"]["curriculum"], arm["seeds"], len(trainer.trained)) == ("plr", [201, 202], 2)
    with pytest.raises(ValueError, match="episodes is 10000, not unset"):
        study("adapters", tmp_path)


def test_a_study_with_no_results_yet_takes_other_options(trainer, tmp_path):
    trainer.failing = ("A: separate", "D: frozen")
    assert study("adapters", tmp_path, quick=True, model="small")["missing_runs"] == 4
    assert {arm["settings"]["model"] for arm in study("adapters", tmp_path, quick=True)["arms"]} == {"tiny"}


def test_results_in_an_earlier_form_keep_their_arms_and_their_budgets(trainer, tmp_path):
    settings = {
        "preset": "default",
        "model": "tiny",
        "evaluation.train": 256,
        "sampler": "frontier",
        "rollout.envs": 512,
    }
    record = {"steps_per_second": 1, "step_bytes": 1, "mastered": {"grasp": None}, "trained": 200_000}
    stored = {"format": 1, "release": 2, "study": "scaling", "quick": False, "machines": []}
    stored["arms"] = [{"label": "512 envs", "settings": settings, "seeds": [201, 202], "parent": None, "stretch": None}]
    stored["runs"] = [{"arm": "512 envs", "seed": 201, "record": record}]
    (tmp_path / "scaling").mkdir()
    (tmp_path / "scaling/results.json").write_text(json.dumps(stored))
    with pytest.raises(ValueError, match="model is tiny, not small"):
        study("scaling", tmp_path, model="small")
    results = study("scaling", tmp_path, model="tiny")
    assert trainer.trained == [("512 envs", 202, 200_000)] and results["runs"][0] == stored["runs"][0]
    assert [arm["settings"]["curriculum"] for arm in results["arms"]] == ["frontier"]


def test_no_branch_starts_from_a_parent_that_has_trained_further(trainer, tmp_path):
    study("calibration", tmp_path, quick=True, seeds=1, only=["trunk"])
    (trunk,) = (tmp_path / "store").iterdir()
    made_up.write_run(trunk, json.loads((trunk / "config.json").read_text())["settings"] | {"episodes": 200})
    with pytest.raises(ValueError, match="trained past the point"):
        study("calibration", tmp_path, quick=True, seeds=1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("adapters --seeds 1 --model small", "model is tiny, not small"),
        ("adapters --quick", "quick is False, not True"),
        ("domains --episodes 10", "cannot take another episodes"),
        ("prompts --model small", "cannot take another model"),
        ("curricula", "holds the study adapters"),
        ("adaptors", "did you mean adapters"),
        ("adapters --seeds 0", "seeds must be at least 1"),
        ("curricula --settings curriculum.toml", "sets curriculum itself"),
        ("adapters --curriculum plr", "has {'curriculum': 'magellan'}, not {'curriculum': 'plr'}"),
        ("adapters --settings curriculum.toml", "not {'curriculum': 'plr'}"),
        ("adapters --settings grid.toml", "leave grid out"),
    ],
)
def test_other_options_never_mix_with_stored_results(trainer, tmp_path, monkeypatch, capsys, flags, message):
    study("adapters", tmp_path, seeds=1)
    monkeypatch.chdir(tmp_path)
    Path("curriculum.toml").write_text('[base]\ncurriculum = "plr"')
    Path("grid.toml").write_text('[grid]\ncurriculum = ["plr"]')
    before = contents(tmp_path)
    assert main(["study", *flags.split(), "--out", "adapters"]) == 2
    assert message in capsys.readouterr().err and contents(tmp_path) == before


@pytest.mark.parametrize(
    ("base", "message"),
    [
        ({"evaluation.every": 0}, "at least 1"),
        ({"evaluation.every": "x"}, "a whole number"),
        ({"evaluation.held_out": 0}, "held_out must be at least 1"),
        ({"env": "little-zoo"}, "cannot take another env"),
        ({"curriculum.stop_on": ["proxy"]}, "must reach their end"),
    ],
)
def test_settings_that_a_study_cannot_use_are_refused_before_it_trains(trainer, tmp_path, base, message):
    with pytest.raises(ValueError, match=message):
        study("calibration", tmp_path, settings={"base": base})
    assert not trainer.trained


@pytest.mark.parametrize(("old", "new"), [('"groups":{', '"groups":3,"x":{'), ('"machines": [', '"machines": [1,')])
def test_a_damaged_record_is_named_and_left_as_it_is(trainer, tmp_path, capsys, old, new):
    study("calibration", tmp_path, seeds=1)
    (tmp_path / "results.json").write_text(
        text := (tmp_path / "calibration/results.json").read_text().replace(old, new)
    )
    assert main(["report", str(tmp_path)]) == 2
    assert "results.json cannot be read" in capsys.readouterr().err and (tmp_path / "results.json").read_text() == text


def test_the_papers_full_size_is_the_same_command(trainer, tmp_path):
    results = study("adapters", tmp_path, preset="paper", seeds=1, episodes=10_000)
    settings = json.loads(next((tmp_path / "store").glob("*/config.json")).read_text())["settings"]
    assert (settings["model"], settings["learner"], settings["evaluation.train"]) == ("google/flan-t5-base", "sac", 256)
    assert results["missing_runs"] == 0


@pytest.mark.parametrize(
    ("name", "wanted"), [("mastery", ("rehearsal", "balanced", 128)), ("reasoning", ("grpo", "spread", 32))]
)
def test_results_of_format_1_go_on_under_the_defaults_of_their_time(tmp_path, name, wanted):
    arm = {"label": wanted[1], "settings": {"preset": name.replace("mastery", "default")}, "seeds": [201]}
    stored = {"format": 1, "study": name, "quick": False, "given": {}, "machines": [], "arms": [arm], "runs": []}
    (tmp_path / "results.json").write_text(json.dumps(stored))
    (settings,) = (dict(arm.settings) for arm in StudyFolder(tmp_path).read().arms)
    found = make_config(settings.pop("preset"), settings).settings()
    assert (found["learner"], found["curriculum"], found["rollout.envs"]) == wanted
