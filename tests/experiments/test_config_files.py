"""`train --config` and `--dry-run`."""

import codecs
import dataclasses

import pytest

from magellax.experiments import make_config
from magellax.experiments.cli import main
from magellax.experiments.cli.train_flags import parse_train
from magellax.experiments.formatting import as_toml
from magellax.experiments.presets import PRESETS
from magellax.experiments.storage.folder import RunFolder

FILE = """preset = "smoke"
seed = 3
curriculum = "magellan"
"curriculum.pool-size" = "None"

[learner]
gamma = 0.5
learning_rate = 1e-4
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def config(text, *flags):
        (tmp_path / "a.toml").write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
        return parse_train(None, ["--config", "a.toml", *flags]).config

    return config


def test_flags_override_the_file_which_overrides_its_preset(read):
    given = {"seed": 3, "curriculum": "magellan", "curriculum.pool_size": None, "learner.learning_rate": 1e-4}
    assert read(FILE) == make_config("smoke", given | {"learner.gamma": 0.5})
    assert read(FILE, "--learner.gamma", "0.8", "--seed", "0") == make_config("smoke", given | {"seed": 0})


def test_a_replaced_part_loses_the_files_settings_but_a_part_that_only_a_flag_names_gets_them(read):
    assert read(FILE, "--curriculum", "uniform").settings()["curriculum"] == "uniform"
    assert read('"curriculum.epsilon_end" = 0.5', "--curriculum", "magellan").curriculum.epsilon_end == 0.5
    with pytest.raises(ValueError, match=r"uniform has no setting curriculum\.epsilon_end"):
        read('"curriculum.epsilon_end" = 0.5', "--curriculum", "uniform")


def test_a_width_scales_what_the_file_leaves_alone(read):
    expected = make_config("default", {"rollout.envs": 512, "learner.batch_size": 64})
    assert read("learner.batch_size = 64", "--rollout.envs", "512") == expected


@pytest.mark.parametrize("preset", PRESETS)
def test_printed_settings_read_back(read, preset):
    assert read(as_toml(make_config(preset).settings())) == make_config(preset)


def test_a_runs_config_gives_its_settings(tmp_path):
    config = make_config("babyai", {"watch": ["online-alp"], "watch.online-alp.window": 4})
    RunFolder(tmp_path).write_record({"settings": config.settings()})
    for path in (tmp_path, tmp_path / "config.json"):
        assert parse_train(None, ["--config", str(path), "--seed", "7"]).config == dataclasses.replace(config, seed=7)


@pytest.mark.parametrize(
    ("text", "words"),
    [("seeds = 3", "as a sweep does"), ("episode = 3", "did you mean episodes"), ("a = ", "not valid TOML")],
)
def test_a_bad_file_is_refused(read, text, words):
    with pytest.raises(ValueError, match=words):
        read(text)


def test_a_files_preset_names_the_folder_and_a_complete_file_takes_none(read):
    read('preset = "smoke"')
    assert parse_train(None, ["--config", "a.toml"]).out == parse_train("smoke", []).out
    read(as_toml(make_config().settings()))
    with pytest.raises(ValueError, match="would change nothing"):
        parse_train("paper", ["--config", "a.toml"])


def test_a_dry_run_prints_a_file_with_its_estimates_and_writes_nothing(read, tmp_path, capsys):
    assert main(["train", "--dry-run", "smoke", "--goals", "grasp"]) == 0
    assert not list(tmp_path.iterdir())
    shown = capsys.readouterr().out
    assert "# estimated time: roughly" in shown and "# estimated memory: " in shown
    assert read(shown) == make_config("smoke", {"goals": "grasp"})
