"""A run that an earlier release began says that it takes the corrected evaluation and reward."""

import json

from magellax.experiments import train
from magellax.experiments.cli import main
from magellax.experiments.storage import migration
from magellax.experiments.storage.folder import RunFolder
from tests.experiments.doors import doors_config
from tests.experiments.fake import faked


def test_only_the_default_reward_is_corrected_and_the_earliest_episode_counts():
    def continued(record, episodes):
        return record | migration.continued_record(record, record["settings"], episodes, print)

    matched, own = (
        migration.run_record({"format": 1, "settings": {"env": "problems", "reward": reward}})
        for reward in (None, "mine:reward")
    )
    assert continued(matched, 9)["corrected"] == {"parts": ["evaluation", "reward"], "episodes": 9}
    assert continued(continued(own, 9), 20)["corrected"] == {"parts": ["evaluation"], "episodes": 9}
    assert continued(continued(own, 9), 4)["corrected"]["episodes"] == 4  # it went back to an earlier checkpoint
    assert "corrected" not in continued({"settings": {}}, 9)


def test_an_earlier_best_checkpoint_is_scored_by_its_reward():
    found = (migration.notes({"best_at": 5, "best_success": stored}, {5: -2.0}.get) for stored in (0.0, -1.0))
    assert [notes.get("best_score") for notes in found] == [-2, None]


@faked()
def test_an_earlier_run_says_so_and_records_from_when(tmp_path, capsys):
    first, folder = train(doors_config(episodes=100), tmp_path, quiet=True)["episodes"], RunFolder(tmp_path)
    assert main(["eval", str(tmp_path)]) == 0 and "corrected" not in capsys.readouterr().err
    folder.write_json("config.json", folder.read_record() | {"format": 1})
    assert main(["eval", str(tmp_path), "--json"]) == 0
    printed, said = capsys.readouterr()
    assert json.loads(printed) and said.count("it takes the corrected evaluation, so") == 1
    assert "corrected" not in folder.read_json("config.json")
    for episodes in (200, 300):
        train(doors_config(episodes=episodes), tmp_path, quiet=True)
        assert capsys.readouterr().err.count(f"corrected evaluation, from {first} episodes on") == 1
        assert folder.read_record()["corrected"] == {"parts": ["evaluation"], "episodes": first}
    assert f"from {first} episodes on" in (tmp_path / "report.html").read_text()
