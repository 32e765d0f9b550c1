import os
import struct
import subprocess
import sys

import pytest
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import RecordWriter

from magellax.experiments.run.log import MetricsLog
from magellax.experiments.storage.folder import RunFolder
from magellax.experiments.storage.metrics import mastered_at, read_lines
from tests.experiments.tiny import contents

HOLD = """
import pathlib, sys
from magellax.experiments.storage.folder import RunFolder
with RunFolder(pathlib.Path(sys.argv[1])).claimed():
    print("held", flush=True)
    sys.stdin.read()
"""


def test_a_second_process_is_refused_and_a_dead_ones_lock_does_not_block(tmp_path):
    with subprocess.Popen(
        [sys.executable, "-c", HOLD, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        assert other.stdout.readline() == b"held\n"
        with pytest.raises(ValueError, match="another process"), RunFolder(tmp_path).claimed():
            pass
        other.kill()
    assert (tmp_path / ".lock").exists()
    with RunFolder(tmp_path).claimed():
        pass


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("thesis.tex", "", "not empty and is not a run"),
        ("config.json", '{"model_type": "t5"}', "is not a run"),
        ("config.json", '{"format": 99, "settings": {}}', "has format 99"),
        ("config.json", "{", "not valid JSON"),
    ],
)
def test_a_folder_that_is_not_our_run_is_left_alone(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=message), RunFolder(tmp_path).claimed():
        pass
    assert contents(tmp_path) == before


def test_a_folder_that_cannot_be_made_is_a_usage_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="cannot be written"), RunFolder(tmp_path / "file" / "run").claimed():
        pass


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    RunFolder(tmp_path).write("summary.json", "old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        RunFolder(tmp_path).write("summary.json", "new")
    assert list(contents(tmp_path).values()) == [b"old"]


def test_the_log_reopens_at_a_checkpoints_line_in_both_formats(tmp_path):
    folder = RunFolder(tmp_path)
    log = MetricsLog(folder, 0)
    for episodes in (1, 2, 3):
        log.add({"episodes": episodes, "loss": 0.5})
    folder.append("metrics.jsonl", '{"episodes": 4, "lo')
    assert len(list(read_lines(folder))) == 3
    MetricsLog(folder, 2).add({"episodes": 3, "loss": 0.25})
    assert [line["loss"] for line in read_lines(folder)] == [0.5, 0.5, 0.25]

    (path,) = (tmp_path / "tensorboard").iterdir()
    rest, events, oracle = path.read_bytes(), [], RecordWriter(str(tmp_path / "oracle"))
    while rest:
        (size,) = struct.unpack("<Q", rest[:8])
        oracle.write(rest[12 : 12 + size])
        events.append(Event.FromString(rest[12 : 12 + size]))
        rest = rest[16 + size :]
    oracle.close()
    assert (tmp_path / "oracle").read_bytes() == path.read_bytes()
    assert [(event.step, event.summary.value[1].simple_value) for event in events[1:]] == [
        (1, 0.5),
        (2, 0.5),
        (3, 0.25),
    ]


@pytest.mark.parametrize(
    ("successes", "episodes_each", "expected"),
    [
        ([0.95, 0.95, 0.9, 0.91, 1, 0.92, 0.1, 1, 1, 1], 256, 40),
        ([0.1, 1, 1], 256, None),
        ([1, 1, 1], 255, None),
    ],
)
def test_mastery_is_the_first_of_three_evaluations_in_a_row_above_the_bar(successes, episodes_each, expected):
    lines = [{"episodes": 10 * number, "success/train/a": value} for number, value in enumerate(successes, 1)]
    assert mastered_at(lines, ["a", "absent"], episodes_each, 10) == {"a": expected, "absent": None}


def test_a_closing_line_is_not_one_of_the_three():
    lines = [{"episodes": count, "success/train/a": 1} for count in (4, 10, 21, 22, 30)]
    assert [mastered_at(lines[:count], ["a"], 256, 10)["a"] for count in (4, 5)] == [None, 10]
