"""A sweep that has begun keeps its runs and its defaults, whatever has been renamed, added or changed since."""

import json
import shutil
import tarfile
import tomllib
from pathlib import Path

import pytest

from magellax.experiments import load_results, make_config, make_sweep, run_sweep, sweep_runs
from magellax.experiments.presets import PRESETS
from magellax.experiments.storage.folder import RunFolder
from magellax.experiments.sweep import launch
from magellax.experiments.sweep.folder import SweepFolder
from magellax.experiments.sweep.planning import plan_sweep
from magellax.experiments.sweep.stored import StoredSweep
from tests.experiments.doors import ROOT
from tests.experiments.invented import invent_run, inventing

RATE, GAMMA = "estimator.learning_rate", "learner.gamma"


def planned(content, out=None, store=None):
    folder = out and SweepFolder(out)
    return plan_sweep(make_sweep(content), StoredSweep(folder, store or out / "runs"))


def begin(content, out):
    SweepFolder(out).write_plan(plan := planned(content, out), "runs")
    return plan


def names(plan):
    return [variant.name for variant in plan.variants]


@pytest.fixture(scope="module", params=["00f9ce1", "23a04eb"])
def unpacked(request, tmp_path_factory):
    with tarfile.open(ROOT / "tests" / "compat" / request.param / "stored.tar.xz", "r|xz") as archive:
        wanted = (entry for entry in archive if "rates" in entry.name and "checkpoints" not in entry.name)
        archive.extractall(folder := tmp_path_factory.mktemp("release"), wanted, filter="data")
    return folder


@pytest.fixture
def old(unpacked, tmp_path):
    """A release's sweep over three rates, with one run done and one begun, and its file under today's names."""
    shutil.copytree(unpacked, tmp_path, dirs_exist_ok=True)
    text = (tmp_path / "rates.toml").read_text().replace("sampler =", "curriculum =")
    return tomllib.loads(text), tmp_path / "runs" / "rates"


def test_an_old_sweep_keeps_its_names_and_settings_and_says_which(old):
    content, out = old
    before = sweep_runs(out)
    for _ in range(2):  # the second time, from the manifest that the first wrote
        plan = begin(content, out)
        assert [(run.name, run.state) for run in sweep_runs(out)] == [(run.name, run.state) for run in before]
        assert all(
            old.settings.items() <= new.settings.items() for old, new in zip(before, sweep_runs(out), strict=True)
        )
        assert "text.verbatim is True, not False" in plan.notes()[0] and "rollout.envs" not in plan.notes()[0]
    assert json.loads((out / "sweep.json").read_text())["format"] == 2


def test_new_points_of_an_old_sweep_get_its_defaults(old):
    content, out = old
    first = planned(content, out).variants[0]
    del content["base"]["curriculum"]
    grown = planned(content | {"grid": {"curriculum": ["uniform", "magellan"], RATE: [0.001, 0.5]}}, out).variants
    assert grown[0].name == first.name and grown[1].settings == first.settings | {RATE: 0.5}
    assert first.settings.items() - grown[2].settings.items() == {("curriculum", "uniform")}


def test_an_edit_of_an_old_sweeps_file_takes_effect(old):
    content, out = old
    content["base"] |= {"rollout.envs": 4, "backbone.lora_rank": 3}
    del content["base"]["estimator.memory"]
    variant = planned(content, out).variants[0]
    assert [variant.value(name) for name in ("rollout.envs", "backbone.lora_rank", "estimator.memory")] == [4, 3, 1000]
    assert variant.name not in names(SweepFolder(out).read_plan()[0])


def test_an_old_sweep_is_halved_and_confirmed(old, monkeypatch):
    content, out = old
    assert {row["state"] for row in load_results(out)} == {"done", "pending"}
    before = [run.name for run in sweep_runs(out)]
    for name in before:  # made-up runs take their place
        shutil.rmtree(out / "runs" / name, ignore_errors=True)
    monkeypatch.setattr(launch, "run_plan", inventing(lambda run, _: run.settings[RATE], trained := []))
    runs = run_sweep(make_sweep(content | {"halving": {"first": 40}}), out, confirm=1, quiet=True)
    assert [run.name for run in runs] == [*before, before[0].replace("-s0", "-s1"), before[2].replace("-s0", "-s1")]
    assert [episodes for *_, episodes in trained] == [40, 40, 40, 120, 120, 120]


def test_old_runs_are_found_in_a_shared_store_by_their_settings(old, tmp_path):
    content, out = old
    own = planned(content, out)
    assert not {*names(planned(content, store=out / "runs"))} & {*names(own)}  # today's defaults differ
    content["base"] = {name: value for name, value in own.variants[0].settings.items() if name != "seed"}
    assert names(planned(content, tmp_path / "new", out / "runs"))[:2] == names(own)[:2]  # the third has not begun


def test_a_failure_that_was_stored_as_text_is_known_as_divergence(old):
    _, out = old
    (out / "failures").mkdir()
    for run, cause in zip(sweep_runs(out)[1:], ("loss/critic stopped being finite", "No space left"), strict=True):
        (out / "failures" / f"{run.name}.json").write_text(json.dumps({"format": 1, "cause": cause}))
    assert [run.diverged for run in sweep_runs(out)] == [False, True, False]


def test_a_changed_default_reaches_only_new_sweeps_and_removed_lines(tmp_path, monkeypatch):
    content = {"preset": "smoke", "base": {"model": "base"}, "list": [{}, {"curriculum": "uniform"}]}
    first = begin(content, tmp_path)
    assert not first.remarks
    monkeypatch.setitem(PRESETS, "smoke", PRESETS["smoke"] | {"curriculum": "magellan", GAMMA: 0.25, "episodes": 77})
    begin(content | {"list": [{"curriculum": "uniform"}]}, tmp_path)
    again = planned(content, tmp_path)
    assert [one.settings for one in again.variants] == [one.settings for one in first.variants]
    assert f"{GAMMA} is {first.variants[0].value(GAMMA)}, not 0.25" in again.remarks[0]

    removed = planned({"preset": "smoke", "list": [{}, {"learner": "sac"}]}, tmp_path).variants
    assert removed[0].value("model") == make_config("smoke").model != "base"
    assert removed[0].value(GAMMA) == first.variants[0].value(GAMMA)
    assert removed[1].value(GAMMA) == make_config("smoke", {"learner": "sac"}).learner.gamma
    assert planned(content, tmp_path / "new").variants[0].value(GAMMA) == 0.25


def store_run(store, name, settings):
    """Store a run as it was before `reward` was a setting, when its name was another."""
    invent_run(store / f"{name}-s0", {key: value for key, value in settings.items() if key != "reward"}, lambda _: 0)


def test_runs_that_lack_an_added_setting_are_found_each_for_its_length(tmp_path):
    content = {"base": {"episodes": 300, "evaluation.every": 100}, "list": [{}, {"episodes": 100}, {"episodes": 200}]}
    for name, variant in zip("cab", planned(content, store=tmp_path).variants, strict=True):
        store_run(tmp_path, name, variant.settings)
    (tmp_path / "broken-s0").mkdir()
    RunFolder(tmp_path / "broken-s0").write("config.json", "{")
    assert names(planned(content, store=tmp_path)) == ["c", "a", "b"]


def test_a_branchs_parent_is_not_taken_to_train_on(tmp_path):
    base = {"episodes": 100, "evaluation.every": 100}
    (variant,) = planned({"base": base}, store=tmp_path).variants
    store_run(tmp_path, "parent", variant.settings)
    assert names(planned({"base": base | {"episodes": 900}}, store=tmp_path)) == ["parent"]
    store_run(tmp_path, "branch", variant.settings | {"branch_from": str(Path("anywhere", "parent-s0"))})
    assert names(planned({"base": base | {"episodes": 900}}, store=tmp_path)) == [variant.name]


def test_a_search_draws_what_it_did_before_a_setting_was_renamed():
    table = {"count": 6, "curriculum": {"choice": ["uniform", "magellan", "plr"]}}
    assert [point.settings["curriculum"][0] for point in make_sweep({"random": table}).axes[0]] == list("mmmuup")
