"""A command keeps its meaning when defaults change. Each test begins something, changes a default, and repeats it."""

import copy
import dataclasses
import json
from pathlib import Path

import pytest

from magellax.engine import AgentSettings
from magellax.engine.curricula import Magellan
from magellax.engine.learners import Rehearsal
from magellax.experiments import RunConfig, branch_config, make_config, make_sweep, train
from magellax.experiments.cli.train_flags import parse_train
from magellax.experiments.config import releases
from magellax.experiments.config.releases import ADDED, EARLIER, PRESENT, stored_config
from magellax.experiments.config.resolve import resolve
from magellax.experiments.config.schema import RESUMABLE
from magellax.experiments.goal_sampler.configuration import as_stored
from magellax.experiments.presets import PRESETS, PRETRAINED_LIMITS
from magellax.experiments.run.session import Session
from magellax.experiments.storage.folder import RunFolder
from magellax.experiments.studies.catalogue import find_study
from magellax.experiments.studies.findings import Findings
from magellax.experiments.studies.folder import StudyFolder
from magellax.experiments.studies.protocol import Options
from magellax.experiments.studies.staging import stage
from magellax.experiments.sweep.folder import SweepFolder
from magellax.experiments.sweep.planning import plan_sweep
from magellax.models.builtin import BuiltinSettings
from tests.compat.record_defaults import class_defaults, settings_classes

FIRST = EARLIER[0]


class Mine(Magellan):
    """A user's sampler, which inherits every default."""


class Accepted(Exception):
    """The run passed every check of its folder, and would now compile."""


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    def prepare(session):
        raise Accepted(session.config)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Session, "prepare", prepare)


def change_default(monkeypatch, kind, name, value):
    names = [field.name for field in dataclasses.fields(kind)]
    defaults = dict(zip(names, kind.__init__.__defaults__, strict=True)) | {name: value}
    monkeypatch.setattr(kind.__init__, "__defaults__", tuple(defaults.values()))


@pytest.fixture
def later(monkeypatch):
    """Changes of every kind. The first release is made to lack `base_seed`, which then stands for a new setting."""
    change_default(monkeypatch, Rehearsal, "gamma", 0.5)
    change_default(monkeypatch, AgentSettings, "micro_batch", 7)
    change_default(monkeypatch, BuiltinSettings, "base_seed", 9)
    monkeypatch.setitem(PRESETS["smoke"], "evaluation.train", 48)
    monkeypatch.setitem(PRESETS["smoke"], "episodes", 5000)
    monkeypatch.setitem(PRETRAINED_LIMITS, "estimator.learning_rate", 1e-5)
    monkeypatch.delitem(FIRST.classes["BuiltinSettings"], "base_seed")
    monkeypatch.setitem(ADDED, "BuiltinSettings", ADDED.get("BuiltinSettings", {}) | {"base_seed": 0})


def begin(out, preset="smoke", overrides=None, lacking=("backbone.base_seed",)):
    """Leave the record that the first release would have, and give its settings."""
    config = resolve(preset, None, overrides or {}, FIRST)
    Path(out).mkdir(parents=True)
    settings = {name: value for name, value in config.settings().items() if name not in lacking}
    RunFolder(Path(out)).write_record({"settings": settings})
    return config


def accepted(config, out):
    with pytest.raises(Accepted) as stop:
        train(config, out, quiet=True)
    return stop.value.args[0]


def command(*flags, preset="smoke"):
    config, out, *_ = parse_train(preset, list(flags))
    return accepted(config, out), str(out)


def test_every_new_setting_says_what_the_releases_did():
    """Add the setting to ADDED in config/releases.py. After renaming a class, rename it in releases.json too."""
    present, resumable = class_defaults(), {name.rpartition(".")[2] for name in RESUMABLE}
    kinds = {kind.__name__: kind for kind in settings_classes()}
    for release in EARLIER:
        for name, known in release.classes.items():
            bases = [base.__name__ for base in kinds.get(name, RunConfig).__mro__]
            added = {field for base in bases for field in ADDED.get(base, ())}
            assert present[name].keys() - known.keys() - added - resumable == set(), name
    assert all(fields.keys() <= present[name].keys() for name, fields in ADDED.items())


def test_a_release_reads_a_command_as_it_did(later):
    old, new = resolve("smoke", None, {}, FIRST), make_config("smoke")
    found = [(one.learner.gamma, one.evaluation.train, one.episodes, one.backbone.base_seed) for one in (old, new)]
    assert found == [(FIRST.classes["Rehearsal"]["gamma"], 64, 10_000, 0), (0.5, 48, 5000, 9)]
    pretrained = resolve("default", None, {"model": "some/model"}, FIRST)
    assert (pretrained.agent.micro_batch, pretrained.estimator.learning_rate) == (32, 3e-4)


def test_a_run_continues_in_its_out(later):
    begun = begin("run", overrides={"seed": 3})
    assert command("--seed", "3", "--out", "run")[0] == begun
    assert accepted(make_config("smoke", {"seed": 3}), "run") == begun
    assert accepted(copy.deepcopy(make_config("smoke", {"seed": 3})), "run") == begun
    longer = dataclasses.replace(begun, episodes=20_000)
    assert command("--seed", "3", "--episodes", "20000", "--out", "run")[0] == longer
    assert accepted(longer, "run") == longer


def test_a_value_that_has_since_become_the_default_still_counts_as_given(later):
    begun = begin("run", overrides={"learner.gamma": 0.5})
    assert command("--learner.gamma", "0.5", "--out", "run")[0] == begun
    assert accepted(make_config("smoke", {"learner.gamma": 0.5}), "run") == begun


def test_a_setting_that_only_the_first_default_curriculum_has_chooses_it():
    assert command("--curriculum.goal-share", "0.04")[0].sampler == "frontier"
    assert make_config("wide", {"curriculum.solved-size": 9}).curriculum.solved_size == 9
    (variant,) = plan_sweep(make_sweep({"base": {"curriculum.goal_share": 0.1}})).variants
    assert variant.value("sampler") == "frontier"
    assert make_config("paper", {"curriculum.alp_floor": 0.2}).sampler == "magellan"
    assert command("--curriculum.pool-size", "64")[0].sampler == "balanced"
    with pytest.raises(ValueError, match="balanced has no setting"):
        command("--curriculum", "balanced", "--curriculum.goal-share", "0.1")


def test_a_config_made_by_hand_continues(later):
    begun = begin("replaced", overrides={"seed": 3})
    assert accepted(dataclasses.replace(make_config("smoke"), seed=3), "replaced") == begun
    begun = begin("built", "default", {"model": "tiny"})
    assert accepted(RunConfig(model="tiny"), "built") == begun
    with pytest.raises(ValueError, match="seed is 0, not 1"):
        train(RunConfig(model="tiny", seed=1), "built")


def test_a_preset_may_change_its_sampler(monkeypatch):
    begun = begin("run", lacking=())
    monkeypatch.setitem(PRESETS, "smoke", {"model": "base", "sampler": "uniform"})
    assert command("--out", "run")[0] == accepted(make_config("smoke"), "run") == begun


def test_a_users_subclass_keeps_the_defaults_that_it_inherited(monkeypatch):
    overrides = {"sampler": f"{__name__}:Mine"}
    begun = begin("run", overrides=overrides, lacking=())
    change_default(monkeypatch, Mine, "epsilon_end", 0.77)
    assert make_config("smoke", overrides).curriculum.epsilon_end == 0.77
    assert accepted(make_config("smoke", overrides), "run") == begun


@pytest.mark.parametrize(("name", "value"), [("seed", 1), ("learner.gamma", 0.5), ("backbone.base_seed", 9)])
def test_another_command_is_refused_even_if_it_names_the_new_default(later, name, value):
    begin("run")
    message = rf"other settings: {name} is [\d.]+, not {value}\. Repeat"
    with pytest.raises(ValueError, match=message):
        train(make_config("smoke", {name: value}), "run")
    with pytest.raises(ValueError, match=message):
        train(*parse_train("smoke", [f"--{name}", str(value), "--out", "run"])[:2])


def test_a_run_of_the_present_release_is_never_read_with_earlier_defaults(later):
    folder, earlier = RunFolder(Path("run")), begin("run")
    folder.write_record({"settings": earlier.settings(), "release": PRESENT.number})
    with pytest.raises(ValueError, match=r"learner\.gamma is [\d.]+, not 0\.5"):
        train(make_config("smoke"), "run")


def test_a_run_is_found_with_no_out(later, monkeypatch):
    monkeypatch.setitem(FIRST.classes["BuiltinSettings"], "base_seed", 0)  # the released name counted this setting
    released = "runs/smoke-9b0e58c4"  # where 0.1.0 put `magellax train smoke`
    begun = begin(released, lacking=())
    Path("runs/smoke-damaged").mkdir()
    Path("runs/smoke-damaged/config.json").write_text("{")
    assert command() == (begun, released)
    config, out = command("--seed", "1")
    assert config == make_config("smoke", {"seed": 1}) and out != released


def test_a_new_setting_moves_no_folder_unless_it_is_given(later):
    released = "runs/smoke-678e3e7a"  # the same, had 0.1.0 no base_seed
    begun = begin(released)
    assert command() == (begun, released)
    assert command("--backbone.base-seed", "4")[1] != released


def test_a_branch_takes_its_parents_earlier_behaviour(later):
    parent = begin("parent")
    config = branch_config("parent", {"seed": 1})
    assert (config.backbone, config.learner) == (parent.backbone, parent.learner)
    assert accepted(config, "branch") == config


def described(plan):
    return [(name, variant.settings) for name, variant, _ in plan.runs()]


def test_a_sweep_keeps_its_names_and_settings(later, monkeypatch):
    monkeypatch.delitem(FIRST.classes["Estimator"], "memory")  # as if it were added later, and resumable
    monkeypatch.setattr(releases, "RESUMABLE", RESUMABLE | {"estimator.memory"})
    sweep = make_sweep({"preset": "smoke", "seeds": 2, "grid": {"sampler": ["uniform", "magellan"]}})
    folder, old = SweepFolder(Path()), plan_sweep(sweep, FIRST.number)
    assert folder.release() is None
    folder.write_plan(old, "runs")
    change_default(monkeypatch, BuiltinSettings, "base_seed", 10)
    change_default(monkeypatch, Rehearsal, "gamma", 0.6)
    assert described(plan_sweep(sweep, folder.release())) == described(old)
    assert {variant.value("backbone.base_seed") for variant in old.variants} == {0}
    assert not dict(described(plan_sweep(sweep))).keys() & dict(described(old)).keys()

    grown = make_sweep({"preset": "smoke", "base": {"sampler": "uniform"}, "grid": {"backbone.base_seed": [0, 1]}})
    same, other = plan_sweep(grown, folder.release()).variants
    assert same.name == old.variants[0].name != other.name
    resumed = make_sweep({"preset": "smoke", "base": {"sampler": "uniform", "estimator.memory": 77}})
    assert plan_sweep(resumed, folder.release()).variants[0].name == same.name


def test_a_study_keeps_its_names_and_settings(monkeypatch):
    def staged():
        stored = folder.continued("curricula", arms, quick=True)
        folder.write_results(stored, "", Findings())
        return [(run.folder, run.variant.settings) for run in stage(stored, Path("store"))]

    folder, arms = StudyFolder(Path("study")), find_study("curricula").arms(Options(quick=True))
    folder.path.mkdir()
    staged()
    content = folder.read_json("results.json")
    assert content.pop("release") == PRESENT.number
    folder.write("results.json", json.dumps(content))
    before = staged()
    change_default(monkeypatch, Rehearsal, "gamma", 0.5)
    monkeypatch.setitem(PRESETS["mastery"], "estimator.memory", 77)
    assert staged() == staged() == before


def test_stored_settings_take_the_earlier_behaviour_of_those_that_they_lack(later):
    assert stored_config({"model": "tiny"}).backbone.base_seed == 0
    assert stored_config({"model": "tiny", "backbone.base_seed": 4}).backbone.base_seed == 4
    settings = as_stored("magellan", "tiny", {"backbone.lora_rank": 2})
    assert (settings["backbone.lora_rank"], settings["backbone.base_seed"]) == (2, 0)
