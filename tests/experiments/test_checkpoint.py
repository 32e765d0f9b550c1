import errno
import hashlib
import json
import os
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from magellax.engine.checkpoint import FORMAT, Checkpoints, state_digest
from magellax.experiments.storage import migration

MADE_WITH = {"frozen_weights": "abc", "environment_version": 1}
RECORD = "record/record.json"


class State(NamedTuple):
    weights: dict
    finite: np.ndarray
    empty: np.ndarray


class Renamed(NamedTuple):
    empty: np.ndarray
    weights: dict
    finite: np.ndarray


def state(seed, kind=State):
    weights = {"a.kernel": np.random.default_rng(seed).random(5000, np.float32)}
    return kind(weights=weights, finite=np.asarray(True), empty=np.zeros((3, 0), np.float32))


def restore(folder, example=None, made_with=MADE_WITH, warn=pytest.fail):
    mesh = jax.sharding.Mesh(jax.devices(), ("data",))
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    template = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), example or state(0))
    return Checkpoints(folder, made_with).restore(template, warn, migrate=migration.arrays)


@pytest.fixture
def saved(tmp_path):
    checkpoints = Checkpoints(tmp_path, MADE_WITH)
    for number in range(3):
        checkpoints.save(state(number), {"number": number})
    return checkpoints


def test_the_newest_comes_back_on_every_device_even_into_a_renamed_class(saved):
    restored = restore(saved.folder, state(0, Renamed))
    assert restored.notes == {"number": 2}
    assert state_digest(restored.state) == state_digest(state(2)) != state_digest(state(1))
    assert restored.state.finite.sharding.device_set == set(jax.devices())
    assert sorted(path.name for path in saved.folder.iterdir()) == ["00000001", "00000002"]


def test_the_digest_of_what_was_saved_or_restored_is_that_of_the_state(saved):
    again = Checkpoints(saved.folder, MADE_WITH)
    again.restore(jax.device_put(state(0)), pytest.fail)
    assert saved.digest == again.digest == state_digest(state(2))


def test_threads_can_save_different_runs_at_once(tmp_path):
    def save(number):
        Checkpoints(tmp_path / str(number), MADE_WITH).save(state(number), {})

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(save, range(8)))
    assert all(state_digest(restore(tmp_path / str(n)).state) == state_digest(state(n)) for n in range(8))


def flip_a_bit(path):
    largest = max((file for file in path.rglob("*") if file.is_file()), key=lambda file: file.stat().st_size)
    content = bytearray(largest.read_bytes())
    content[len(content) // 2] ^= 1
    largest.write_bytes(content)


def edit_the_notes(path):
    (path / RECORD).write_text((path / RECORD).read_text().replace('"number": 2', '"number": 3'))


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_bit,
        edit_the_notes,
        lambda path: shutil.rmtree(path / "state"),
        lambda path: (path / RECORD).write_text(""),
    ],
)
def test_a_damaged_newest_falls_back_with_a_warning(saved, damage):
    damage(saved.stored()[0])
    warnings = []
    assert state_digest(restore(saved.folder, warn=warnings.append).state) == state_digest(state(1))
    assert len(warnings) == 1
    assert "00000002 is damaged" in warnings[0]


def test_the_next_save_keeps_the_sound_checkpoint_and_not_the_damaged_one(saved):
    flip_a_bit(saved.stored()[0])
    checkpoints = Checkpoints(saved.folder, MADE_WITH)
    checkpoints.restore(jax.device_put(state(0)), lambda message: None)
    checkpoints.save(state(3), {})
    assert [path.name for path in checkpoints.stored()] == ["00000003", "00000001"]


@pytest.mark.parametrize("text", ["", '{"commit_timestamp_nsecs": "x"}'])
def test_damage_to_orbaxs_own_metadata_stops_neither_a_restore_nor_a_save(saved, text):
    (saved.stored()[1] / "_CHECKPOINT_METADATA").write_text(text)
    assert restore(saved.folder).notes == {"number": 2}
    saved.save(state(3), {})
    assert [path.name for path in saved.stored()] == ["00000003", "00000002"]


def test_a_restore_is_silent_and_leaves_a_save_in_progress_alone(saved, caplog):
    def files():
        return {path: path.stat().st_mtime_ns for path in [saved.folder, *saved.folder.rglob("*")]}

    shutil.copytree(saved.stored()[1], saved.folder / "00000003.orbax-checkpoint-tmp")
    before = files()
    assert restore(saved.folder).notes == {"number": 2}
    assert restore(saved.folder / "absent") is None
    assert files() == before
    saved.save(state(3), {})
    assert sorted(path.name for path in saved.folder.iterdir()) == ["00000002", "00000003"]
    assert not caplog.records


def test_arrays_and_record_are_synced_before_the_checkpoint_gets_its_number(saved, monkeypatch):
    synced, final = {}, saved.folder / "00000003"
    monkeypatch.setattr(os, "fsync", lambda file: synced.setdefault(os.fstat(file).st_ino, final.exists()))
    saved.save(state(3), {})
    assert {synced[path.stat().st_ino] for path in [final, final / RECORD, *(final / "state").rglob("*")]} == {False}
    assert synced[saved.folder.stat().st_ino]


def test_no_checkpoint_is_none_but_no_sound_one_is_an_error(saved):
    assert restore(saved.folder / "absent") is None
    for path in saved.stored():
        flip_a_bit(path)
    with pytest.raises(ValueError, match="every checkpoint"):
        restore(saved.folder, warn=lambda message: None)


@pytest.mark.parametrize("name", MADE_WITH)
def test_another_model_or_environment_is_refused(saved, name):
    with pytest.raises(ValueError, match=f"trained with {name.replace('_', ' ')}"):
        restore(saved.folder, made_with=MADE_WITH | {name: 2})


def test_another_shape_is_refused(saved):
    with pytest.raises(ValueError, match=r"starting at weights/a\.kernel"):
        restore(saved.folder, state(0)._replace(weights={"a.kernel": np.zeros(3, np.float32)}))


def test_a_write_that_fails_inside_orbax_keeps_the_last_good_checkpoint(saved):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    large = state(0)._replace(weights={"a": np.random.default_rng(0).random(2**21)})
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**23, limits[1]))
    try:
        with pytest.raises(OSError, match="could not be written"):
            saved.save(large, {})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert restore(saved.folder).notes == {"number": 2}
    assert sorted(path.name for path in saved.folder.iterdir()) == ["00000001", "00000002"]


def test_a_disk_that_fills_at_the_flush_leaves_no_draft(saved, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space left"):
        saved.save(state(3), {})
    assert sorted(path.name for path in saved.folder.iterdir()) == ["00000001", "00000002"]


def write_format_1(folder, tree):
    """Write a checkpoint as release 0.1.0 did, from a dict of dicts of arrays."""
    arrays = {"/".join(key.key for key in path): x for path, x in jax.tree.leaves_with_path(tree) if x.size}
    content = {"fingerprint": MADE_WITH, "notes": {"number": 0}}
    checksum = hashlib.sha256((state_digest(arrays) + json.dumps(content, sort_keys=True)).encode()).hexdigest()
    ocp.PyTreeCheckpointer().save(folder / "00000007" / "state", arrays)
    (folder / "00000007" / "record.json").write_text(json.dumps(content | {"checksum": checksum}))


def test_format_1_is_migrated_keeps_its_digest_and_continues(tmp_path):
    a, b, c, d = ({"x": np.float32([n])} for n in range(4))
    old = {"tally": a, "players": b, "curriculum": {"watch": c}, "learner": {"lead": d}}
    new = {"metrics": a, "collector": b, "curriculum": {"monitor": c}, "learner": {"online_offset": d}}
    old["empty"] = new["empty"] = np.zeros(0, np.int32)
    write_format_1(tmp_path, old)
    (tmp_path / "draft" / "state").mkdir(parents=True)
    checkpoints = Checkpoints(tmp_path, MADE_WITH)
    restored = checkpoints.restore(jax.device_put(new), pytest.fail, migrate=migration.arrays)
    assert state_digest(restored.state) == state_digest(new)
    assert checkpoints.digest == state_digest(old)

    checkpoints.save(restored.state, {})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["00000007", "00000008"]
    assert json.loads((tmp_path / "00000008" / RECORD).read_text())["format"] == FORMAT
    assert state_digest(restore(tmp_path, new).state) == checkpoints.digest == state_digest(new)


@pytest.mark.parametrize("fields", [["watch"], ["monitor"], ["watch", "monitor"]])
def test_a_users_own_fields_are_not_migrated(tmp_path, fields):
    own = {"curriculum": {name: {"x": np.float32([n])} for n, name in enumerate(fields)}}
    write_format_1(tmp_path, own)
    assert state_digest(restore(tmp_path, own).state) == state_digest(own)


def test_the_present_format_is_not_migrated(tmp_path):
    Checkpoints(tmp_path, MADE_WITH).save({"tally": {"x": np.ones(1)}}, {})
    with pytest.raises(ValueError, match="does not fit"):
        restore(tmp_path, {"metrics": {"x": np.ones(1)}})


def test_a_newer_format_is_refused_and_not_called_damaged(saved):
    (saved.stored()[0] / RECORD).write_text(json.dumps({"format": FORMAT + 1}))
    with pytest.raises(ValueError, match=f"has checkpoint format {FORMAT + 1}.*upgrade magellax"):
        restore(saved.folder)
