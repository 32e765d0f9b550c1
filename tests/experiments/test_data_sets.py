"""Data sets as they are published: chats, sources, long problems, and files in many layouts."""

import json

import huggingface_hub
import pytest

from magellax.experiments import make_config
from magellax.experiments.goals import read_goals
from magellax.experiments.goals.data_sets import training_files
from magellax.experiments.run.goal_copy import check_copy


def written(folder, rows):
    (folder / "goals.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "goals.jsonl"


def test_messages_and_data_source_serve_where_no_other_column_does(tmp_path):
    parts = [{"type": "text", "text": "Add "}, {"type": "image"}, {"type": "text", "text": "9" * 5000}]
    messages = [{"role": "user", "content": parts}, {"role": "assistant", "content": "No."}]
    row = {"messages": messages, "data_source": "sums"}
    assert read_goals(written(tmp_path, [row])) == (["Add " + "9" * 5000], ["sums"])
    assert read_goals(written(tmp_path, [row | {"problem": "Why?", "topic": "logic"}])) == (["Why?"], ["logic"])


def test_sources_may_overlap_or_be_missing(tmp_path):
    rows = [{"text": text, "data_source": source} for text, source in (("a", "x"), ("a", "y"), ("b", None))]
    assert read_goals(written(tmp_path, rows)) == (["a", "b"], ["x", "other"])


def test_a_run_that_began_before_data_source_was_a_group_keeps_its_one_group(tmp_path):
    path = written(tmp_path, [{"text": "a", "data_source": "x"}, {"text": "b", "data_source": "y"}])
    (tmp_path / "goals.json").write_text(json.dumps({"format": 1, "source": str(path), "groups": {"all": ["a", "b"]}}))
    assert check_copy(make_config("default", {"goals": path}), tmp_path).groups == {"all": ["a", "b"]}


@pytest.mark.parametrize(
    ("names", "wanted"),
    [
        ("main/test-0.parquet main/train-0.parquet socratic/train-0.parquet", "main/train-0.parquet"),
        ("README.md dataset_infos.json test.jsonl train.jsonl", "train.jsonl"),
        ("constraints.json valid.json .cache/x.json", "constraints.json"),
        ("default/train/0.parquet default/train/1.parquet raw.csv", "default/train/0.parquet default/train/1.parquet"),
        ("test.jsonl.gz", "test.jsonl.gz"),
        ("Train.csv test.parquet croissant.json", "Train.csv"),
        ("problems.jsonl eval.jsonl testing.jsonl", "problems.jsonl"),
        ("README.md", ""),
    ],
)
def test_the_training_files_are_chosen(names, wanted):
    assert training_files("a/b", names.split()) == wanted.split()


def test_equal_subsets_are_named():
    with pytest.raises(ValueError, match="has the subsets algebra, geometry"):
        training_files("a/b", ["algebra/train.csv", "geometry/train.csv"])


def test_a_data_set_on_the_hub_downloads_only_its_training_files(tmp_path, monkeypatch):
    files = {"test.jsonl": "b", "train.jsonl": "a"}

    def download(name, repo_type, allow_patterns):
        for file in files.keys() & set(allow_patterns):
            (tmp_path / file).write_text(json.dumps({"problem": files[file]}))
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda name, repo_type: list(files))
    assert read_goals("someone/sums").texts == ["a"] and not (tmp_path / "test.jsonl").exists()
