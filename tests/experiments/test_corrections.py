"""A run that an earlier release began says that it takes the corrected evaluation and reward."""

import json

from magellax.experiments import make_config, make_sweep, train
from magellax.experiments.cli import main
from magellax.experiments.run.corrections import correction, with_best_score
from magellax.experiments.run.loop import Progress
from magellax.experiments.storage.folder import RunFolder
from magellax.experiments.sweep.planning import plan_sweep
from tests.experiments.doors import doors_config


def test_only_the_default_reward_is_corrected_and_the_earliest_episode_counts():
    matched, own = make_config("problems"), make_config("problems", {"reward": "mine:reward"})
    assert correction({}, matched, 9) == {"parts": ["evaluation", "reward"], "episodes": 9}
    record = {"release": 2, "corrected": correction({"release": 2}, own, 9)}
    assert correction(record, own, 20) == {"parts": ["evaluation"], "episodes": 9}
    assert correction(record, own, 4)["episodes"] == 4  # it went back to an earlier checkpoint
    assert correction({"release": 3}, matched, 9) is None


def test_an_earlier_best_checkpoint_is_scored_by_its_reward():
    lines, progress = (
        [{"episodes": 5, "reward/train": -2.0}, {"episodes": 9, "reward/train": -3.0}],
        Progress(best_at=5),
    )
    assert with_best_score(progress, {"best_success": 0.0}, lines).best_score == -2
    assert with_best_score(progress, {"best_success": -1.0}, lines).best_score is None


def test_an_earlier_sweep_says_so():
    assert ["corrected" in " ".join(plan_sweep(make_sweep({}), begun).notes()) for begun in (2, None)] == [True, False]


def test_an_earlier_run_says_so_and_records_from_when(tmp_path, capsys):
    first, folder = train(doors_config(episodes=100), tmp_path, quiet=True)["episodes"], RunFolder(tmp_path)
    assert main(["eval", str(tmp_path)]) == 0 and "corrected" not in capsys.readouterr().err
    folder.write_record(folder.read_record() | {"release": 2})
    assert main(["eval", str(tmp_path), "--json"]) == 0
    printed, said = capsys.readouterr()
    assert json.loads(printed) and said.count("it takes the corrected evaluation, so") == 1
    assert "corrected" not in folder.read_record()
    for episodes in (200, 300):
        train(doors_config(episodes=episodes), tmp_path, quiet=True)
        assert capsys.readouterr().err.count(f"corrected evaluation, from {first} episodes on") == 1
        assert folder.read_record()["corrected"] == {"parts": ["evaluation"], "episodes": first}
    assert f"from {first} episodes on" in (tmp_path / "report.html").read_text()
