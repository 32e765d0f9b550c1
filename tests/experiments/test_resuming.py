"""A stored run continues with its stored settings, and then those that were given. Nothing here compiles."""

import dataclasses
from pathlib import Path

import pytest

from magellax.engine.learners import Rehearsal
from magellax.experiments import make_config, make_sweep, sweep_runs
from magellax.experiments.cli import main
from magellax.experiments.cli.train_flags import parse_train
from magellax.experiments.config.schema import RESUMABLE
from magellax.experiments.config.stored import continued, origin_of
from magellax.experiments.presets import PRESETS
from magellax.experiments.storage.folder import RunFolder
from magellax.experiments.sweep.folder import SweepFolder
from magellax.experiments.sweep.planning import plan_sweep
from magellax.experiments.sweep.tasks import missing_tasks
from tests.experiments.tiny import flags

STORED = {
    "episodes": 777,
    "wandb": "project",
    "agent.micro_batch": 4,
    "quick_compile": True,
    "checkpoint_seconds": 5.0,
    "keep_checkpoints": 10,
    "keep_every": 100,
    "keep_best": False,
    "platform": "cpu",
    "devices": 2,
    "frozen_shards": 2,
    "deterministic": True,
}
BOUNDS = {"curriculum.forbid": ("wolf",), "curriculum.autonomy_cap": 0.5}
PRESET = "self-regulated"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(*words, preset="smoke"):
    return parse_train(preset, list(words))[:2]


def accepted(config, out):
    return continued(config, Path(out))


def store(folder, settings, **more):
    Path(folder).mkdir(parents=True)
    RunFolder(Path(folder)).write_record({"settings": settings, **more})


def begin(config, out):
    preset, given = origin_of(config)
    store(out, config.settings(), preset=preset, given=sorted(given))
    return config


@pytest.fixture
def stored():
    return begin(make_config(PRESET, STORED | BOUNDS), "run")


def test_a_folder_alone_continues_its_run_and_takes_that_runs_flags():
    stored = begin(make_config(PRESET, {"seed": 3, "learner": "sac"}), "run")
    assert command("--out", "run", preset=None)[0] == command("--out", "run", preset=PRESET)[0] == stored
    changed = command("--out", "run", "--curriculum.max-review", "0.5", "--episodes", "2e5", preset=None)[0]
    assert changed.settings() == stored.settings() | {"curriculum.max_review": 0.5, "episodes": 200_000}


@pytest.mark.parametrize(
    ("preset", "words", "message"),
    [
        ("smoke", ["--seed", "0"], "seed is 3, not 0"),  # typed, though at its default
        (None, ["--curriculum", "uniform"], "curriculum is progress, not uniform"),
        ("wide", [], "rollout.envs is 128, not 4096"),
    ],
)
def test_a_flag_or_a_preset_that_describes_another_run_is_refused(preset, words, message):
    begin(make_config("smoke", {"seed": 3}), "run")
    with pytest.raises(ValueError, match=message):
        command("--out", "run", *words, preset=preset)


def test_from_python_a_config_must_repeat_what_began_the_run():
    stored = begin(make_config("smoke", {"seed": 3}), "run")
    for config in (make_config("smoke"), dataclasses.replace(stored, seed=0)):
        with pytest.raises(ValueError, match="seed is 3, not 0"):
            accepted(config, "run")


def test_a_run_outlasts_a_change_of_defaults_and_says_so(monkeypatch, capsys):
    stored = begin(make_config("smoke"), "run")
    monkeypatch.setitem(PRESETS["smoke"], "learner.gamma", 0.5)
    assert command("--out", "run")[0] == accepted(make_config("smoke"), "run") == stored
    assert f"learner.gamma is {Rehearsal().gamma}, not 0.5" in capsys.readouterr().err


def test_a_command_finds_its_run_under_another_hash_and_no_other_run():
    config, _ = command("--seed", "3")
    settings = {name: value for name, value in config.settings().items() if name != "estimator.max_gradient_norm"}
    store("runs/smoke-0123abcd", settings)
    assert command("--seed", "3") == (config, Path("runs/smoke-0123abcd"))
    for words in ([], ["--seed", "3", "--estimator.max-gradient-norm", "7"]):
        assert not command(*words)[1].exists()


def test_every_omitted_setting_is_kept(stored):
    assert STORED.keys() == RESUMABLE - {"env_steps"}  # it excludes episodes; see test_budget.py
    assert command("--out", "run", preset=PRESET)[0] == accepted(make_config(PRESET), "run") == stored
    by_hand = dataclasses.replace(make_config(PRESET), episodes=900)
    assert accepted(by_hand, "run") == dataclasses.replace(stored, episodes=900)


def test_a_given_setting_replaces_the_stored_one_even_at_its_default(stored, tmp_path):
    usual = make_config(PRESET).settings()
    for name in ("episodes", "keep_checkpoints", "wandb", "deterministic", *BOUNDS):
        given = {name: usual[name]}
        assert command(*flags(given), "--out", "run", preset=PRESET)[0].settings() == stored.settings() | given
        assert accepted(make_config(PRESET, given), "run").settings() == stored.settings() | given
    (tmp_path / "my.toml").write_text("keep_checkpoints = 2")
    assert command("--config", "my.toml", "--out", "run", preset=PRESET)[0].keep_checkpoints == 2


def test_a_dry_run_with_no_out_shows_the_kept_settings(tmp_path, capsys):
    config, out = command("--keep-checkpoints", "10")
    store(tmp_path / out, config.settings())
    assert main(["train", "smoke", "--dry-run"]) == 0
    assert '"keep_checkpoints" = 10\n' in capsys.readouterr().out


def test_a_sweeps_run_keeps_what_its_file_omits(tmp_path):
    def tasks(**base):
        SweepFolder(tmp_path).write_plan(plan_sweep(make_sweep({"seeds": 3, "base": base})), "runs")
        return missing_tasks(sweep_runs(tmp_path))

    first, second, _ = tasks()
    execution = {name: value for name, value in STORED.items() if name != "episodes"}
    store(tmp_path / "runs" / first.name, first.settings | execution)
    store(tmp_path / "runs" / second.name, second.settings | {"devices": 1, "platform": "gpu"})  # as Slurm's jobs do
    kept, usual, new = tasks()
    assert (kept.settings, usual.settings) == (first.settings | execution, second.settings)
    assert kept.group != usual.group == new.group  # it compiles another program
    assert tasks(keep_checkpoints=2)[0].settings == kept.settings | {"keep_checkpoints": 2}
