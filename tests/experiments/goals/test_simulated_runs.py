"""A simulated learner on a user's file, through the command line."""

import json
import shutil
from pathlib import Path

import pytest

from magellax.experiments import branch_config, load_run, make_config, train
from magellax.experiments.cli import main
from magellax.experiments.goals.goal_set import keep_copy
from magellax.experiments.run.goal_files import file_environment
from magellax.experiments.storage.folder import RunFolder
from tests.experiments.tiny import contents, flags

CONTENT = "Prompt;Topic\n" + "".join(f"add {n} and 1;Sums\nprove lemma {n};<Proofs>\n" for n in range(20))
SETTINGS = {
    "curriculum": "magellan",
    "watch": ("online-alp",),
    "devices": 1,
    "learner.onset": (0, 100_000),
    "learner.speed": (10.0,),
    "text.held_out": 0.2,
    "rollout.envs": 16,
    "rollout.steps": 1,
    "estimator.batch_size": 16,
    "evaluation.every": 800,
    "evaluation.train": 8,
    "evaluation.held_out": 4,
}


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "goals.csv").write_text(CONTENT)
    return tmp_path / "goals.csv"


def test_a_file_of_goals_is_stored_by_its_absolute_path(file):
    config = make_config("paper", {"goals": "goals.csv", "env": "simulated", "learner": "simulated"})
    assert (config.env, config.settings()["learner"], config.goals) == ("simulated", "simulated", str(file))
    assert make_config("simulated", {"goals": Path("goals.csv")}).goals == str(file)
    assert make_config("simulated-maths", {"goals": "open-r1/OpenR1-Math-220k"}).goals == "open-r1/OpenR1-Math-220k"
    assert make_config("default", {"env": "mine:Env", "goals": "goals.csv"}).env == "mine:Env"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("simulated --goals missing.csv", "missing.csv cannot be read"),
        ("simulated --goals goals.csv --learner sac", "only work together"),
        ("--goals goals.csv", "a file needs --env problems"),
        ("--learner simulated", "only work together"),
        ("--text.longest 5", "little-zoo does not read"),
        ("simulated --goals goals.csv --text.longest 5", "line 2 is the first of 40 goals over 5"),
        ("simulated --goals goals.csv --learner.ceiling 0.1 0.2 0.3", "3 values for the groups Sums, <Proofs>"),
        ("--env simulated --learner.ceiling 2", "learner.ceiling must be between 0 and 1"),
    ],
)
def test_a_usage_error_exits_2_and_leaves_no_files(capsys, file, command, message):
    assert main(["train", *command.split()]) == 2
    assert message in capsys.readouterr().err
    assert list(contents(file.parent)) == [Path(file.name)]


def test_a_run_notices_a_changed_file_and_outlasts_it(capsys, file, tmp_path):
    config = make_config("simulated", {"goals": "goals.csv", "text.groups": ("<Proofs>", "Sums")})
    env = file_environment(config, tmp_path)
    assert env.categories == ("<Proofs>", "Sums")
    keep_copy(env, RunFolder(tmp_path))

    file.write_bytes(CONTENT.replace(";", ",").encode("utf-16"))  # only saved again
    assert file_environment(config, tmp_path) == env
    assert not capsys.readouterr().err

    file.write_text(CONTENT + "one more;Sums")
    with pytest.raises(ValueError, match=r"has changed .*added: 1, removed: 0"):
        file_environment(config, tmp_path)
    assert file_environment(config, tmp_path, training=False) == env
    assert "has changed" in capsys.readouterr().err
    with pytest.raises(ValueError, match="has changed"):
        keep_copy(file_environment(config), RunFolder(tmp_path))

    file.unlink()
    assert file_environment(config, tmp_path) == env
    assert "has gone" in capsys.readouterr().err


@pytest.mark.slow
def test_train_resume_predict_and_branch(capsys, file, tmp_path):
    def command(out, episodes):
        return main(
            ["train", "simulated", "--goals", "goals.csv", "--out", out, "--episodes", str(episodes), *flags(SETTINGS)]
        )

    assert command("straight", 1600) == command("resumed", 800) == 0
    file.write_text(CONTENT.replace("add 3", "add 33"))
    before = contents(tmp_path / "resumed")
    assert command("resumed", 1600) == 2
    assert "has changed" in capsys.readouterr().err and contents(tmp_path / "resumed") == before
    file.unlink()
    assert command("resumed", 1600) == 0
    summary = load_run("resumed").summary()
    assert summary["state_digest"] == load_run("straight").summary()["state_digest"]
    assert summary["true_competence/train/Sums"] == pytest.approx(0.95)
    assert summary["true_error/test/Sums"] < 0.2 < summary["watch/online-alp/true_error/test/Sums"]
    report = (tmp_path / "resumed" / "report.html").read_text()
    assert "&lt;Proofs&gt;" in report and "<Proofs>" not in report

    shutil.move("resumed", "moved")
    (tmp_path / "asked.csv").write_text("id,Aufgabe\n1,add 1 and 1\n2,Add 345 and 1 🐄\n3,prove lemma 77")
    capsys.readouterr()
    assert main(["predict", "moved", "asked.csv", "--text.column", "Aufgabe", "--json"]) == 0
    seen, unseen, hopeless = json.loads(capsys.readouterr().out)
    assert unseen["goal"] == "Add 345 and 1 🐄"
    assert min(seen["competence"], unseen["competence"]) > 0.7 and hopeless["competence"] < 0.2

    branched = train(branch_config("moved", {"seed": 1, "episodes": 2400}), "branch", quiet=True)
    assert branched["true_competence/train/Sums"] == pytest.approx(0.95) and branched["episodes"] == 2400
