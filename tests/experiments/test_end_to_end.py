"""Real runs of one tiny config, which has a watcher and both kinds of goal change."""

import json
import shutil
import signal
from unittest import mock

import numpy as np
import pytest

from magellax.engine.checkpoint import Checkpoints, state_digest
from magellax.experiments import branch_config, load_run, train
from magellax.experiments.cli import main
from magellax.experiments.run.assembly import goal_stages
from magellax.experiments.run.display import Display
from magellax.experiments.run.programs import Programs
from magellax.experiments.storage.folder import FORMAT
from tests.experiments.fake import sharing
from tests.experiments.tiny import TINY, contents, flags, tiny_config, untimed


@pytest.fixture(scope="module")
def programs():
    return Programs(tiny_config())


@pytest.fixture(scope="module")
def run(programs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("straight")
    with sharing(programs):
        train(tiny_config(), folder, quiet=True)
    return load_run(folder)


@pytest.fixture
def shared(programs):
    with sharing(programs):
        yield


def command(folder, **changes):
    return ["train", "--out", str(folder), *flags(TINY | changes)]


def assert_same_run(folder, run):
    assert untimed([load_run(folder).summary()]) == untimed([run.summary()])
    assert untimed(load_run(folder).metrics()) == untimed(run.metrics())


def test_the_folder_holds_what_the_docs_promise(run):
    lines, summary = run.metrics(), run.summary()
    assert [line["episodes"] // 100 for line in lines] == [2, 4, 6, 7]
    assert summary.items() >= lines[-1].items()
    assert summary["state_digest"] == state_digest(run.state)
    assert summary["env_steps"] == 32 * int(run.state.updates)
    assert sum(summary[f"share/{name}"] for name in run.engine.env.categories) == pytest.approx(1)
    for category in run.engine.env.categories:
        assert summary[f"mastered_at/{category}"] is None
        for name in ("success/train", "competence/unseen_scenes", "alp/train", "watch/online-alp/competence/train"):
            assert 0 <= summary[f"{name}/{category}"] <= 1
    record = json.loads((run.folder / "config.json").read_text())
    assert (record["format"], run.config) == (FORMAT, tiny_config())
    assert record["versions"]["jax"]
    assert "Goal embeddings" in (run.folder / "report.html").read_text()


def test_goals_change_and_evaluation_follows_them(run):
    first, second, *_ = run.metrics()
    assert (first["share/grasp"], "success/train/impossible" in first) == (1, False)
    assert min(second["share/impossible"], second["competence/train/impossible"]) > 0
    np.testing.assert_array_equal(run.state.goals.rows, goal_stages(run.engine.env, run.config)[-1].rows)


def test_a_signal_and_a_damaged_checkpoint_change_nothing(run, shared, tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(
            Display, "advanced", lambda self, episodes, steps: episodes > 420 and signal.raise_signal(signal.SIGUSR2)
        )
        assert main(command(tmp_path, checkpoint_seconds=0)) == 128 + signal.SIGUSR2
    assert "stopped by SIGUSR2 and saved" in capsys.readouterr().err
    assert load_run(tmp_path).summary() is None
    assert "Unfinished" in (tmp_path / "report.html").read_text()

    shutil.rmtree(max((tmp_path / "checkpoints").iterdir()) / "state")
    assert main(command(tmp_path)) == 0
    shown = capsys.readouterr()
    assert "is damaged" in shown.err
    assert "resuming at 4" in shown.out
    assert_same_run(tmp_path, run)


def test_an_extended_run_ends_as_a_straight_one(run, shared, tmp_path):
    short = train(tiny_config(episodes=500), tmp_path, quiet=True)
    assert train(tiny_config(), tmp_path, quiet=True)["state_digest"] == run.summary()["state_digest"]
    lines = [line for line in load_run(tmp_path).metrics() if line["episodes"] != short["episodes"]]
    assert untimed(lines) == untimed(run.metrics())


def test_a_finished_run_is_left_as_it_is(run, shared, capsys):
    before = contents(run.folder)
    assert main(command(run.folder)) == 0
    assert main(command(run.folder, episodes=500)) == 2
    shown = capsys.readouterr()
    assert "has finished" in shown.out
    assert "already has 7" in shown.err
    assert contents(run.folder) == before


def test_an_extension_given_up_while_it_compiles_leaves_the_run_as_it_was(run, shared, monkeypatch):
    before = contents(run.folder)
    monkeypatch.setattr(Programs, "compiling", mock.Mock(side_effect=KeyboardInterrupt))
    assert main(command(run.folder, episodes=5000)) == 128 + signal.SIGINT
    assert contents(run.folder) == before


def test_a_diverged_state_is_never_saved(run, shared, tmp_path, capsys):
    assert main(command(tmp_path, checkpoint_seconds=0, **{"estimator.learning_rate": 1e38})) == 1
    assert "stopped being finite" in capsys.readouterr().err
    saved = Checkpoints(tmp_path / "checkpoints", {}).restore(run.state, pytest.fail)
    assert saved.state.finite


def test_eval_repeats_the_last_line(run, capsys):
    assert main(["eval", str(run.folder), "--json"]) == 0
    line = json.loads(capsys.readouterr().out)
    assert "success/unseen_scenes/grasp" in line
    assert line == pytest.approx({name: run.summary()[name] for name in line})


def test_predict_gives_each_goal_its_own_numbers(run, capsys):
    goals = ["Grasp door: door, water, cow, carrot", "Grow cow: water, carrot, cow, door"]
    assert main(["predict", str(run.folder), goals[0].upper(), goals[1], "--json"]) == 0
    first, second = json.loads(capsys.readouterr().out)
    assert [first["goal"], second["goal"]] == goals
    assert first["competence"] != second["competence"]
    assert second == pytest.approx(run.predict(goals[1:])[0]._asdict())


def test_sample_episodes_replay_what_was_played(run):
    episodes = json.loads((run.folder / "diagnostics" / "last_evaluation.json").read_text())["transcripts"]
    summary = run.summary()
    reached = {name for name in run.engine.env.categories if summary[f"success/train/{name}"] > 0}
    assert {episode["category"] for episode in episodes if episode["success"]} == reached != set()
    for episode in episodes:
        assert episode["steps"][0]["prompt"].startswith(f"Goal: {episode['goal'].partition(':')[0]}\n")
        assert all(step["action"] in step["candidates"] for step in episode["steps"])


@pytest.mark.slow
def test_a_branch_continues_its_parent_and_leaves_it_alone(run, shared, tmp_path, capsys):
    before, parent = contents(run.folder), run.summary()
    branch = ["train", "--branch-from", str(run.folder), "--out", str(tmp_path), "--curriculum.review", "0.9"]
    assert main(branch) == 2
    assert "counts its parent's" in capsys.readouterr().err
    assert main([*branch, "--episodes", "900", "--learner.learning-rate", "1e-4"]) == 0
    assert load_run(tmp_path).metrics()[0]["seconds"] > parent["seconds"]  # its steps count the parent's too
    assert [line["episodes"] // 100 for line in load_run(tmp_path).metrics()] == [8, 9]
    origin = json.loads((tmp_path / "config.json").read_text())["parent"]
    assert origin == {"folder": str(run.folder), "episodes": parent["episodes"], "state_digest": parent["state_digest"]}
    assert contents(run.folder) == before


@pytest.mark.slow
def test_a_branch_takes_another_sampler_and_goal_set_and_can_be_watched(run, tmp_path, capsys):
    changes = {"curriculum": "uniform", "watch": [], "goals": "grasp", "seed": 1, "episodes": 1000}
    summary = train(branch_config(run.folder, changes), tmp_path, quiet=True)
    assert summary["share/grasp"] == 1
    assert summary["updates"] > run.summary()["updates"]
    assert main(["play", str(tmp_path), "--seed", "0"]) == 0
    assert "=== Grasp" in capsys.readouterr().out
