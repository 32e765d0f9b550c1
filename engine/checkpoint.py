"""Checkpoints of a whole state. Arrays are stored under their paths in the tree, so no class name is ever stored."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils

from magellax.engine.state import Engine, TrainState
from magellax.engine.step import initial_state
from magellax.envs import GoalSpace

FORMAT = 2
"""The format of new checkpoints. One that names no format has format 1."""

MIGRATIONS = {
    2: {
        "tally/": "metrics/",
        "players/": "collector/",
        "curriculum/watch/": "curriculum/monitor/",
        "learner/lead/": "learner/online_offset/",
    },
}
"""For each format, the array paths that it renamed: each old prefix, and the prefix that replaced it."""

_DRAFT = "draft"


class Restored(NamedTuple):
    state: Any
    notes: dict[str, Any]


def state_digest(state: Any) -> str:
    """A hash of every array's path, type, shape and bytes."""
    return _digest(_hashes(_flat(state).items()))


def fingerprint(engine: Engine) -> dict[str, Any]:
    """What a state depends on and a checkpoint does not hold."""
    # Rounded, so that a run may move between a CPU, which loads float32, and an accelerator, which loads bfloat16.
    rounded = (
        (path, _gathered(leaf).astype(jnp.bfloat16) if jnp.issubdtype(leaf.dtype, jnp.floating) else _gathered(leaf))
        for path, leaf in _flat((engine.agent.frozen, engine.agent.lexicon.tokens)).items()
    )
    return {"frozen_weights": _digest(_hashes(rounded)), "environment_version": engine.env.version}


def state_template(engine: Engine, goals: GoalSpace) -> TrainState:
    """The shapes, types and placement of a state, with nothing allocated."""
    batching = engine.agent.batching
    shapes = jax.eval_shape(initial_state, engine, *batching.place((goals, np.uint32(0))))
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=batching.sharding), shapes)


class Checkpoints:
    """Numbered checkpoints in one folder. Each appears whole or not at all, and the last good one before it stays."""

    def __init__(self, folder: Path, fingerprint: Mapping[str, Any]) -> None:
        self.folder, self.fingerprint = folder, dict(fingerprint)
        self.digest: str | None = None  # the `state_digest` that the last state saved or restored had when saved
        self._good: Path | None = None

    def stored(self) -> list[Path]:
        """Newest first."""
        return sorted(self.folder.glob("[0-9]" * 8), reverse=True)

    def save(self, state: Any, notes: Mapping[str, Any]) -> None:
        """Store `state` with `notes`, which must suit JSON. A failure is an OSError, and harms nothing stored."""
        older = self.stored()
        draft, final = self.folder / _DRAFT, self.folder / f"{int(older[0].name) + 1 if older else 0:08d}"
        leaves = jax.device_get(_flat(state))
        arrays = {path: np.asarray(leaf) for path, leaf in leaves.items() if leaf.size}  # Orbax refuses size 0
        hashes = _hashes(arrays.items())
        content = {"format": FORMAT, "fingerprint": self.fingerprint, "notes": dict(notes)}
        try:
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
            _checkpointer().save((draft / "state").resolve(), arrays)
            record = json.dumps(content | {"checksum": _checksum(hashes, content)}, indent=2)
            (draft / "record.json").write_text(record, encoding="utf-8")
            _flush([*draft.rglob("*"), draft])
            draft.rename(final)
            _flush([self.folder])
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
            shutil.rmtree(draft, ignore_errors=True)
            raise OSError(f"a checkpoint could not be written in {self.folder} ({_brief(error)})") from error
        for path in older:
            if path != self._good:
                path.rename(draft)  # so that a kill never leaves half a checkpoint under a number
                shutil.rmtree(draft, ignore_errors=True)
        self._good, self.digest = final, _digest(hashes + _empty_hashes(leaves))

    def restore(self, template: Any, warn: Callable[[str], None]) -> Restored | None:
        """The newest sound checkpoint, placed as `template` says, or None if none was ever stored. Writes nothing."""
        stored = self.stored()
        for path in stored:
            try:
                content = json.loads((path / "record.json").read_bytes())
                if (version := content.get("format", 1)) <= FORMAT:
                    arrays, hashes = _read(path, content)
            except Exception as error:  # damage surfaces as almost any error, from JSON, Orbax or TensorStore
                warn(f"the checkpoint {path} is damaged ({_brief(error)}); looking for an earlier one")
                continue
            if version > FORMAT:
                raise ValueError(
                    f"{path} has checkpoint format {version}, and this version of magellax reads formats up to "
                    f"{FORMAT}; upgrade magellax, or start another run"
                )
            for name, expected in self.fingerprint.items():
                if (found := content["fingerprint"].get(name)) != expected:
                    raise ValueError(
                        f"{path} was trained with {name.replace('_', ' ')} {found}, and this is {expected}; "
                        "use the model files and the version of magellax that made it, or start another run"
                    )
            leaves = _flat(template)
            wanted = {_stored_path(name, version, leaves, arrays): leaf for name, leaf in leaves.items()}
            state = jax.tree.unflatten(jax.tree.structure(template), _placed(wanted, arrays, path))
            self._good, self.digest = path, _digest(hashes + _empty_hashes(wanted))
            return Restored(state, content["notes"])
        if stored:
            raise ValueError(f"every checkpoint in {self.folder} is damaged; restore one, or start another run")
        return None


def _checkpointer() -> ocp.Checkpointer:
    """Every host holds the whole state, so one saves or restores it without waiting for the others."""
    host = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(multiprocessing_options=alone), multiprocessing_options=alone)


def _gathered(leaf: jax.Array | np.ndarray) -> np.ndarray:
    if isinstance(leaf, np.ndarray) or leaf.is_fully_addressable or leaf.is_fully_replicated:
        return np.asarray(leaf)
    return multihost_utils.process_allgather(leaf, tiled=True)


def _flat(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


def _hashes(arrays: Iterable[tuple[str, Any]]) -> list[str]:
    parts = []
    for path, leaf in arrays:
        array = np.asarray(leaf)
        content = np.ravel(array).view(np.uint8).data  # no copy, and hashlib lets other threads run
        parts.append(f"{path} {array.dtype} {array.shape} {hashlib.sha256(content).hexdigest()}")
    return parts


def _empty_hashes(leaves: Mapping[str, Any]) -> list[str]:
    """Arrays of size 0 are not stored, but count in a state's digest."""
    return _hashes((path, np.zeros(leaf.shape, leaf.dtype)) for path, leaf in leaves.items() if not leaf.size)


def _digest(hashes: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(sorted(hashes)).encode()).hexdigest()


def _checksum(hashes: Iterable[str], content: Mapping[str, Any]) -> str:
    return hashlib.sha256((_digest(hashes) + json.dumps(content, sort_keys=True)).encode()).hexdigest()


def _read(path: Path, content: dict[str, Any]) -> tuple[dict[str, np.ndarray], list[str]]:
    arrays = _checkpointer().restore((path / "state").resolve())
    hashes = _hashes(arrays.items())
    if content.pop("checksum") != _checksum(hashes, content):
        raise ValueError("its checksum does not match")
    return arrays, hashes


def _stored_path(path: str, version: int, template: Collection[str], stored: Collection[str]) -> str:
    """The name under which format `version` stored an array. A user's class may have either name, and keeps it."""
    for step in range(FORMAT, version, -1):
        for old, new in MIGRATIONS[step].items():
            earlier = old + path.removeprefix(new)
            if path.startswith(new) and path not in stored and earlier not in template:
                path = earlier
    return path


def _placed(wanted: Mapping[str, Any], arrays: Mapping[str, np.ndarray], path: Path) -> list[jax.Array]:
    expected = {name: (leaf.shape, leaf.dtype) for name, leaf in wanted.items() if leaf.size}
    found = {name: (array.shape, array.dtype) for name, array in arrays.items()}
    if misfits := sorted({name for name, _ in expected.items() ^ found.items()}):
        raise ValueError(
            f"{path} does not fit these settings, starting at {misfits[0]}; "
            "use the version of magellax that made it, or start another run"
        )
    return [
        jax.device_put(arrays[name] if leaf.size else np.zeros(leaf.shape, leaf.dtype), leaf.sharding, may_alias=False)
        for name, leaf in wanted.items()
    ]


def _flush(paths: Iterable[Path]) -> None:
    """A rename must not reach the disk before the data does."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _brief(error: Exception) -> str:
    return str(error).partition("\n")[0].partition(" [source locations")[0][:400] or type(error).__name__
