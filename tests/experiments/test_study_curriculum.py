"""`study --curriculum`. Training is made up."""

import dataclasses
import json
from pathlib import Path

import pytest

from magellax.experiments import run_study
from magellax.experiments.cli import main
from magellax.experiments.studies import launch
from magellax.experiments.studies.catalogue import STUDIES
from magellax.experiments.studies.prompts import study as prompts
from magellax.experiments.studies.study import Arm, Options
from tests.experiments import made_up
from tests.experiments.tiny import contents

MINE, POOL = "examples.paint_shop:Hardest", {"curriculum.pool_size": 64}
ADDED = {
    "curricula": ["Hardest"],
    "generalization": ["Hardest"],
    "adaptation": [f"Hardest from {point},000" for point in (50, 100, 150)],
    "mastery": ["Hardest"],
    "reasoning": ["Hardest"],
    "prompts": [f"{name}: Hardest" for name in prompts.SETS],
    "self-regulation": ["life: Hardest"],
    "retention": ["all so far, Hardest"],
}


@pytest.fixture
def trainer(monkeypatch, tmp_path):
    monkeypatch.setattr(launch, "run_plan", trainer := made_up.Trainer())
    monkeypatch.setattr(launch, "_draw_figures", lambda *_: None)  # it takes a second
    monkeypatch.chdir(tmp_path)
    return trainer


def study(name, curriculum, base=None):
    return run_study(name, "out", curriculum=curriculum, settings={"base": base or {}}, seeds=1, quick=True, quiet=True)


def labels(results):
    return [arm["label"] for arm in results["arms"]]


@pytest.mark.parametrize("name", ADDED)
def test_a_comparison_gains_arms_and_keeps_its_own_as_they_are(name):
    usual, arms = STUDIES[name].arms_under(Options()), STUDIES[name].arms_under(Options(POOL, curriculum=MINE))
    assert arms[: len(usual)] == usual and [arm.label for arm in arms[len(usual) :]] == ADDED[name]
    assert all(arm.settings.items() >= (POOL | {"curriculum": MINE}).items() for arm in arms[len(usual) :])


@pytest.mark.parametrize("name", ["curricula", "generalization", "adaptation", "mastery", "self-regulation"])
def test_the_users_arm_is_in_the_tables(trainer, name):
    results = study(name, MINE, POOL)
    assert results["missing_runs"] == 0 and any(row[0] == "Hardest" for one in results["tables"] for row in one["rows"])
    assert name == "generalization" or "</i>Hardest</li>" in Path("out/report.html").read_text()  # a chart's legend


def test_prompts_hands_the_curriculum_and_its_settings_to_the_sampler(trainer, monkeypatch):
    made, real = [], prompts.GoalSampler

    def sampler(goals, name, groups, seed, settings):
        made.append((name, settings, groups is not None))
        return real(goals, "greso", seed=seed)

    monkeypatch.setattr(prompts, "GoalSampler", sampler)
    options = {"curriculum": MINE, "settings": {"base": POOL}, "only": ["repeated: Hardest"]}
    results = run_study("prompts", "out", seeds=1, quick=True, quiet=True, **options)
    assert made == [(MINE, POOL, False)] and results["tables"][0]["rows"][0][0] == "repeated: Hardest"


@pytest.mark.parametrize("name", ["adapters", "scaling"])
def test_a_study_with_one_curriculum_runs_under_the_users(name):
    arms = STUDIES[name].arms_under(Options(POOL, curriculum=MINE))
    assert {(arm.settings["curriculum"], arm.settings["curriculum.pool_size"]) for arm in arms} == {(MINE, 64)}


def test_a_function_of_the_base_sees_the_curriculum_and_its_settings(trainer, monkeypatch):
    def arms(base):
        name = base.get("curriculum", "uniform")
        yield Arm(f"zoo: {name}, {base.get('curriculum.pool_size')}", {"curriculum": name})

    monkeypatch.setitem(STUDIES, "curricula", dataclasses.replace(STUDIES["curricula"], arms=arms, rival=""))
    assert labels(study("curricula", MINE, POOL)) == [f"zoo: {MINE}, 64"]
    for other in ("plr", None):
        with pytest.raises(ValueError, match=f"curriculum is {MINE}, not"):
            study("curricula", other)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        *(
            (f"{name} --curriculum plr", "takes no other curriculum, as")
            for name in STUDIES
            if STUDIES[name].no_curriculum
        ),
        ("adaptation --curriculum plrr", "did you mean plr"),
        ("scaling --curriculum nowhere:Mine", "cannot be imported"),
        ("adaptation --curriculum uniform --settings pool.toml", "pool_size"),
    ],
)
def test_what_cannot_run_is_refused_before_anything_trains(trainer, capsys, flags, message):
    Path("pool.toml").write_text('[base]\n"curriculum.pool_size" = 64')
    assert main(["study", *flags.split(), "--out", "out"]) == 2
    assert message in capsys.readouterr().err and not trainer.trained and not Path("out").exists()


def test_a_folder_gathers_curricula_and_never_mixes_them(trainer, tmp_path):
    study("curricula", None)
    study("curricula", MINE, POOL)
    results = study("curricula", "magellan", POOL)
    assert labels(results) == ["magellan", "uniform", "magellan (yours)", "Hardest"] and len(trainer.trained) == 4
    assert study("curricula", None)["runs"] == results["runs"]
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=r"the arm Hardest has .*64.*another --out"):
        study("curricula", MINE)
    assert contents(tmp_path) == before


def test_a_curriculum_that_gave_no_result_gives_way(trainer):
    trainer.failing = ("Hardest",)
    assert study("curricula", MINE)["missing_runs"] == study("curricula", MINE, POOL)["missing_runs"] == 1
    assert labels(study("curricula", "plr")) == ["magellan", "uniform", "plr (yours)"]


def test_curricula_get_folders_of_their_own_and_share_the_other_arms_runs(trainer):
    for name in (MINE, "frontier"):
        assert main(["study", "curricula", "--curriculum", name, "--quick", "--seeds", "1"]) == 0
    found = [json.loads(path.read_text()) for path in sorted(Path("runs/studies").glob("*/results.json"))]
    assert [labels(one)[2:] for one in found] == [["Hardest"], ["frontier"]] and len(trainer.trained) == 4
