"""Warnings of settings that are idle or harmful together."""

import pytest

from magellax.experiments import make_config
from magellax.experiments.cli import main
from magellax.experiments.run.cautions import mind_cautions, regulation_cautions
from magellax.experiments.studies.catalogue import STUDIES
from magellax.experiments.studies.study import Options


def cautions(preset, settings):
    config = make_config(preset, settings)
    if config.mind:
        return list(mind_cautions(config.mind, config.learner))
    return (
        list(regulation_cautions(config.curriculum, config.learner))
        if config.settings()["curriculum"] == "self-regulated"
        else []
    )


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ({"reflection": False, "rate_high": 2.0}, "rate_high has no effect"),
        ({"reflection": False, "rate_high": 1.0, "change_evidence": 1.0}, "change_evidence has no effect"),
        ({"rehearsal_high": 10.0}, "keep it under"),
        ({"reflection": False, "max_review": 0.5}, "max_review has no effect"),
        ({"syllabus": ["0:Grasp", "20000:Grow"]}, "syllabus gets no draws"),
    ],
)
def test_an_idle_or_harmful_bound_is_named(bounds, message):
    (caution,) = cautions("self-regulated", {f"curriculum.{name}": value for name, value in bounds.items()})
    assert message in caution


@pytest.mark.parametrize(
    ("preset", "settings", "message"),
    [
        ("self-regulated", {"learner": "ppo", "curriculum.rehearsal_high": 3.0}, "does not rehearse"),
        ("self-regulated", {"learner": "sac", "curriculum.entropy_high": 3.0}, "no entropy bonus"),
        ("zombies", {"learner": "sac"}, "learner.gamma is 0.99"),
        ("zombies", {"mind.memory": False, "mind.informing": 0.5}, "informing has no effect"),
    ],
)
def test_a_setting_that_another_part_defeats_is_named(preset, settings, message):
    (caution,) = cautions(preset, settings)
    assert message in caution


@pytest.mark.parametrize("name", ["self-regulation", "introspection"])
def test_no_arm_of_a_study_is_cautioned(name):
    for arm in STUDIES[name].arms_under(Options()):
        settings = dict(arm.settings)
        assert not cautions(settings.pop("preset"), settings), arm.label


def test_a_dry_run_warns_and_a_typed_faculty_is_not_dropped_with_memory(tmp_path, capsys):
    command = ["train", "zombies", "--dry-run", "--out", str(tmp_path), "--mind.memory", "False"]
    assert main([*command, "--learner.gamma", "0.9"]) == 0
    assert capsys.readouterr().err.count("warning: learner.gamma is 0.9,") == 1
    assert main([*command, "--mind.introspection", "True"]) == 2
    assert "with mind.memory off" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("simulated --agent.critic-layers 8", "this agent has no critic"),
        ("zombies --evaluation.held-out 64", "zombies holds no goals out"),
        ("--goals babyai", "or --env simulated"),
        ("--learner.onset 5", "simulated, with --env simulated"),
        ("--curriculum.window 3 --sampler online-alp", "it is named curriculum"),
    ],
)
def test_a_flag_that_cannot_take_effect_is_explained(flags, words, tmp_path, capsys):
    main(["train", *flags.split(), "--dry-run", "--out", str(tmp_path)])
    assert words in capsys.readouterr().err
