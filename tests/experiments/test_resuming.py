"""A resumable setting that a command omits keeps its stored value. Nothing here compiles."""

import dataclasses

import pytest

from magellax.experiments import make_config, make_sweep, sweep_runs
from magellax.experiments.cli import main
from magellax.experiments.config.releases import EARLIER, PRESENT
from magellax.experiments.config.resolve import resolve
from magellax.experiments.config.schema import RESUMABLE
from magellax.experiments.run import wandb_log
from magellax.experiments.storage.folder import RunFolder
from magellax.experiments.sweep.folder import SweepFolder
from magellax.experiments.sweep.launch import missing_tasks
from magellax.experiments.sweep.planning import plan_sweep
from tests.compat.test_defaults import accepted, command, in_empty_folder  # noqa: F401  # it stops runs early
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
def without_wandb(monkeypatch):
    monkeypatch.setattr(wandb_log, "require_wandb", lambda: None)


def store(folder, settings, release=PRESENT):
    folder.mkdir(parents=True)
    RunFolder(folder).write_record({"settings": settings, "release": release.number})


@pytest.fixture(params=[EARLIER[-1], PRESENT], ids=["earlier", "present"])
def stored(request, tmp_path):
    config = resolve(PRESET, None, STORED | BOUNDS, request.param)
    store(tmp_path / "run", config.settings(), request.param)
    return config


def test_every_omitted_setting_is_kept(stored):
    assert STORED.keys() == RESUMABLE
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
