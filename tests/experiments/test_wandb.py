"""The Weights & Biases logger, offline."""

import json
import struct
import sys
from unittest import mock

import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

from magellax.experiments import load_run, train
from magellax.experiments.cli import main
from magellax.experiments.run import wandb_log
from magellax.experiments.storage.folder import RunFolder
from tests.experiments.doors import doors_config
from tests.experiments.fake import faked

BLOCK = 32768


@pytest.fixture
def offline(monkeypatch, tmp_path):
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    yield
    wandb.teardown()


def records(path):
    """A .wandb file is a LevelDB log: after a header, pieces of records that never cross a block's end."""
    data, place, pieces = path.read_bytes(), 7, b""
    while place < len(data):
        size, kind = struct.unpack_from("<HB", data, place + 4)
        pieces, place = pieces + data[place + 7 : place + 7 + size], place + 7 + size
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(pieces)
            pieces = b""
        if -place % BLOCK < 7:
            place += -place % BLOCK


@pytest.mark.slow
@faked()
def test_every_line_reaches_wandb_under_one_id_even_if_it_was_turned_on_late(offline, tmp_path):
    out = tmp_path / "run"
    for episodes, project in ((100, None), (200, "doors"), (300, "doors")):
        train(doors_config(episodes=episodes, wandb=project), out, quiet=True)
    first, second = (list(records(path)) for path in sorted(out.glob("wandb/offline-run-*/*.wandb")))
    (run,) = {(one.run.project, one.run.run_id) for one in first + second if one.HasField("run")}
    assert run == ("doors", json.loads((out / "config.json").read_text())["wandb_id"])
    history = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in one.history.item}
        for one in second
        if one.HasField("history")
    ]
    lines = load_run(out).metrics()
    assert len(history) == len(lines) == 3
    for sent, line in zip(history, lines, strict=True):
        assert sent.items() >= (line | {"_step": line["episodes"]}).items()


@pytest.mark.parametrize("error", [wandb.errors.CommError("HTTP 503\n<html>"), TimeoutError("HTTP 503")])
def test_an_outage_at_the_start_only_warns(tmp_path, monkeypatch, error):
    monkeypatch.setattr(wandb, "init", mock.Mock(side_effect=error))
    warnings = []
    with wandb_log.mirror(doors_config(wandb="doors"), RunFolder(tmp_path), "id", warnings.append) as send:
        send({"episodes": 100})
    (warning,) = warnings
    assert warning.startswith("training without Weights & Biases (HTTP 503);")


def test_a_missing_login_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(wandb, "init", mock.Mock(side_effect=wandb.errors.UsageError("No API key configured")))
    mirror = wandb_log.mirror(doors_config(wandb="doors"), RunFolder(tmp_path), "id", pytest.fail)
    with pytest.raises(ValueError, match="wandb login"), mirror:
        pass


def test_without_the_package_the_run_is_refused_with_nothing_written(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert main(["train", "--wandb", "doors", "--out", str(tmp_path / "run")]) == 2
    assert "the extra wandb" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())
