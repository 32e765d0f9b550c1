"""Data sets as they are published: chats, sources, long problems, and files in many layouts."""

import itertools
import json
import shutil
from unittest import mock

import datasets
import huggingface_hub.constants
import pytest

from magellax.experiments import make_config
from magellax.experiments.goals import read_goals, sources
from magellax.experiments.goals.data_sets import training_files
from magellax.experiments.goals.goal_set import keep_copy
from magellax.experiments.run.goal_files import file_environment, run_goals
from magellax.experiments.storage.folder import RunFolder
from tests.experiments.goals.files import written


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
    assert run_goals(make_config("simulated", {"goals": path}), tmp_path).groups == {"all": ["a", "b"]}


def test_a_new_run_notices_groups_that_its_file_gains(tmp_path):
    config = make_config("simulated", {"goals": written(tmp_path, [{"text": "a"}])})
    keep_copy(file_environment(config), RunFolder(tmp_path))
    written(tmp_path, [{"text": "a", "data_source": "x"}])
    with pytest.raises(ValueError, match="has changed since"):
        run_goals(config, tmp_path)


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


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Writes the repository someone/sums as a folder, which `datasets` reads by the hub's rules. It stays offline."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    for module in (datasets.config, huggingface_hub.constants):
        monkeypatch.setattr(module, "HF_HUB_OFFLINE", True)

    def publish(subsets, default=None):
        (home := tmp_path / "someone" / "sums").mkdir(parents=True)
        configs = []
        for subset, splits in subsets.items():
            files = [{"split": split, "path": f"{subset}-{split}-*.jsonl"} for split in splits]
            configs.append({"config_name": subset, "data_files": files, "default": subset == default})
            for split, shard in itertools.product(splits, "01"):
                row = {"context": subset, "question": f"{split} {shard}", "answer": shard}
                (home / f"{subset}-{split}-{shard}.jsonl").write_text(json.dumps(row))
        (home / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")

    return publish


def from_hub(source, warn=pytest.fail):
    with mock.patch.object(sources, "is_local", return_value=False):  # though `publish` has made it a folder
        return read_goals(source, warn=warn).texts


@pytest.mark.parametrize(
    ("default", "source", "subset", "split"),
    [
        (None, "someone/sums", "main", "train"),
        ("hard", "someone/sums", "hard", "auxiliary_train"),
        (None, "someone/sums:hard:dev", "hard", "dev"),
    ],
)
def test_every_shard_of_one_subset_and_split_is_read_from_the_hub(publish, default, source, subset, split):
    publish({"hard": ["dev", "auxiliary_train"], "main": ["test", "train"]}, default)
    assert from_hub(source) == [f"{subset}\n\n{split} {shard}" for shard in "01"]


def test_a_doubtful_subset_or_split_is_never_chosen_silently(publish):
    publish({"algebra": ["test"], "geometry": ["test", "dev"]})
    assert len(from_hub("someone/sums:algebra", (warnings := []).append)) == 2 and "no training split" in warnings[0]
    for source, message in [
        ("someone/sums", "has the subsets algebra, geometry"),
        ("someone/sums:geometry", "has the splits test, dev"),
        ("someone/sums:algebra:train", "has the splits test;"),
    ]:
        with pytest.raises(ValueError, match=message):
            from_hub(source)


def test_the_cache_gives_only_the_subset_that_is_asked_for(publish, tmp_path):
    publish({"main": ["train"], "socratic": ["train"]})
    wanted = from_hub("someone/sums:socratic")
    shutil.rmtree(tmp_path / "someone")
    (tmp_path / "cache" / "sums").rename(tmp_path / "cache" / "someone___sums")  # where a download would be
    assert read_goals("someone/sums:socratic").texts == wanted
    for source in ("someone/sums", "someone/sums:main"):
        with pytest.raises(ValueError, match=r"could not be had from the Hugging Face hub(?s:.*)someone/sums:SUBSET"):
            read_goals(source)
