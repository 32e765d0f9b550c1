"""Checkpoints of a whole state. Arrays are stored under their paths in the tree, so no class name is ever stored."""

import contextlib
import functools
import hashlib
import json
import logging
import os
import shutil
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils
from orbax.checkpoint._src.serialization import tensorstore_utils
from orbax.checkpoint.checkpoint_managers import AnyPreservationPolicy, CustomSteps, LatestN

from magellax.engine.state import Engine, TrainState
from magellax.engine.step import untaught_state
from magellax.envs import GoalSpace
from magellax.models.pretrained import Pretrained
from magellax.models.pretrained.loading import merged_weights

FORMAT = 3
"""The format of new checkpoints. One that names no format has format 1."""

_TRASH = "draft"  # old checkpoints move here before deletion, so that a kill never leaves half of one under a number


Notes = dict[str, Any]
Retention = Callable[[Mapping[int, Notes]], Collection[int]]
"""Chooses the checkpoints to keep, from the notes of each by its number, oldest first."""
Migration = Callable[[Mapping[str, Any], int, Mapping[str, Any]], dict[str, Any]]
"""From stored arrays by path, their format, and the template's shapes by path, to the arrays of the current format."""


class Restored(NamedTuple):
    state: Any
    notes: Notes


def newest_two(notes: Mapping[int, Notes]) -> Collection[int]:
    return list(notes)[-2:]


def state_digest(state: Any) -> str:
    """Hash every array's path, type, shape and bytes."""
    return _digest(_hashes(_flat(state).items()))


def fingerprint(engine: Engine) -> dict[str, Any]:
    """Identify what a state depends on and no setting names: frozen weights, rules, and a user's own collector."""
    backbone, frozen = engine.agent.backbone, engine.agent.frozen
    frozen = merged_weights(backbone, frozen) if isinstance(backbone, Pretrained) else frozen
    # Rounded, so that a run may move between a CPU, which loads float32, and an accelerator, which loads bfloat16.
    rounded = (
        (path, _gathered(leaf).astype(jnp.bfloat16) if jnp.issubdtype(leaf.dtype, jnp.floating) else _gathered(leaf))
        for path, leaf in _flat((frozen, engine.agent.lexicon.tokens)).items()
    )
    found = {"frozen_weights": _digest(_hashes(rounded)), "environment_version": engine.env.version}
    if not (kind := type(engine.collector)).__module__.startswith("magellax."):
        fields = {name: value for name, value in vars(engine.collector).items() if isinstance(value, int | float | str)}
        found["collector"] = f"{kind.__name__}{fields}"
    return found


def state_template(engine: Engine, goals: GoalSpace) -> TrainState:
    """Give the shapes, types and placement of a state, with nothing allocated."""
    batching = engine.agent.batching
    shapes = jax.eval_shape(untaught_state, engine, *batching.place((goals, np.uint32(0))))
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=batching.sharding), shapes)


class Checkpoints:
    """Orbax's `CheckpointManager`, plus checksums, fsync, a fingerprint, and a fallback past damaged checkpoints."""

    def __init__(self, folder: Path, fingerprint: Mapping[str, Any], retention: Retention = newest_two) -> None:
        self.folder, self.fingerprint, self.retention = folder, dict(fingerprint), retention
        self.digest: str | None = None  # the `state_digest` that the last state saved or restored had when saved
        self._good_step = -1  # of that state. The next save deletes any later steps, as they are damaged

    def stored(self) -> list[Path]:
        """List the checkpoints, newest first."""
        return sorted((path for path in self.folder.glob("*") if path.name.isdigit()), reverse=True)

    def notes(self) -> dict[int, Notes]:
        """The notes of each checkpoint by its number, oldest first. One whose record is unreadable is left out."""
        found = {}
        for path in reversed(self.stored()):
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                found[int(path.name)] = dict(_read_record(path)["notes"])
        return found

    def save(self, state: Any, notes: Mapping[str, Any]) -> None:
        """Store `state` with `notes`, which must suit JSON. A failure is an OSError, and harms nothing stored."""
        leaves = jax.device_get(_flat(state))
        arrays = {path: np.asarray(leaf) for path, leaf in leaves.items() if leaf.size}  # Orbax refuses size 0
        hashes = _hashes(arrays.items())
        record = {"format": FORMAT, "fingerprint": self.fingerprint, "notes": dict(notes)}
        record["checksum"] = _checksum(hashes, record)
        items = ocp.args.Composite(state=ocp.args.PyTreeSave(arrays), record=ocp.args.JsonSave(record))
        _configure_orbax()
        self._remove_leftovers()
        step = max((int(path.name) for path in self.stored()), default=-1) + 1
        sound = {number: own for number, own in self.notes().items() if number <= self._good_step}
        try:
            with self._manager(self.retention(sound | {step: dict(notes)})) as manager:
                manager.save(step, args=items, force=True)
        except (OSError, ValueError, NotImplementedError) as error:  # TensorStore raises the last two for disk errors
            raise OSError(f"a checkpoint could not be written in {self.folder} ({_brief(error)})") from error
        finally:
            self._remove_leftovers()
        self._good_step, self.digest = step, _digest(hashes + _empty_hashes(leaves))

    def restore(
        self, template: Any, warn: Callable[[str], None], step: int | None = None, migrate: Migration | None = None
    ) -> Restored | None:
        """Load checkpoint `step`, or the newest undamaged one, onto the template's devices. It writes nothing."""
        stored = [path for path in self.stored() if step in (None, int(path.name))]
        for path in stored:
            try:
                record = _read_record(path)
                if (version := record.get("format", 1)) <= FORMAT:
                    with self._manager() as manager:
                        items = manager.restore(int(path.name), args=ocp.args.Composite(state=ocp.args.PyTreeRestore()))
                    hashes = _hashes(items.state.items())
                    if record.pop("checksum") != _checksum(hashes, record):
                        raise ValueError("its checksum does not match")
            except Exception as error:  # damage surfaces as almost any error, from JSON, Orbax or TensorStore
                if step is not None:
                    raise ValueError(f"the checkpoint {path} is damaged ({_brief(error)}); choose another") from error
                warn(f"the checkpoint {path} is damaged ({_brief(error)}); looking for an earlier one")
                continue
            if version > FORMAT:
                raise ValueError(
                    f"{path} has checkpoint format {version}, and this version of magellax reads formats up to "
                    f"{FORMAT}; upgrade magellax, or start another run"
                )
            for name, expected in self.fingerprint.items():
                if (found := record["fingerprint"].get(name)) != expected:
                    raise ValueError(
                        f"{path} was trained with {name.replace('_', ' ')} {found}, and this is {expected}; "
                        "use the model files, code and version of magellax that made it, or start another run"
                    )
            wanted = _flat(template)
            arrays = migrate(items.state, version, wanted) if migrate else items.state
            state = jax.tree.unflatten(jax.tree.structure(template), _placed(wanted, arrays, path))
            self._good_step, self.digest = int(path.name), _digest(hashes + _empty_hashes(wanted))
            return Restored(state, record["notes"])
        if stored:
            raise ValueError(f"every checkpoint in {self.folder} is damaged; restore one, or start another run")
        return None

    def _remove_leftovers(self) -> None:
        for path in [self.folder / _TRASH, *self.folder.glob(f"*{ocp.path.step.TMP_DIR_SUFFIX}*")]:
            shutil.rmtree(path, ignore_errors=True)

    def _manager(self, kept: Collection[int] = ()) -> ocp.CheckpointManager:
        """Open a manager for this host alone. Every host holds the whole state, so none waits for the others."""
        host = jax.process_index()
        alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
        options = ocp.CheckpointManagerOptions(
            step_format_fixed_length=8,
            preservation_policy=AnyPreservationPolicy([LatestN(1), CustomSteps(list(kept))]),
            todelete_subdir=_TRASH,
            temporary_path_class=_SyncedTemporaryPath,
            multiprocessing_options=alone,
            enable_async_checkpointing=False,
            create=False,  # only a save makes the folder
            lightweight_initialize=True,  # or one checkpoint's damaged metadata would make all unreadable
        )
        handlers = {
            "state": ocp.PyTreeCheckpointHandler(multiprocessing_options=alone),
            "record": ocp.JsonCheckpointHandler("record.json", multiprocessing_options=alone),
        }
        return ocp.CheckpointManager(self.folder.resolve(), options=options, item_handlers=handlers)


class _SyncedTemporaryPath(ocp.path.atomicity.AtomicRenameTemporaryPath):
    """Adds fsync to Orbax's atomic rename, which must not reach the disk before the data does."""

    async def finalize(self) -> None:
        temporary, final = Path(self.get()), Path(self.get_final())
        is_step = final.name.isdigit()  # and not one of a step's items, which are synced with it
        _fsync([*temporary.rglob("*"), temporary] if is_step else [])
        await super().finalize()
        _fsync([final.parent] if is_step else [])


@functools.cache
def _configure_orbax() -> None:
    """Set two things that Orbax has no option for: how files are locked, and the logging of a failed write."""
    # TensorStore's default is fcntl locks, which Lustre and many NFS mounts lack. Lock files need only O_EXCL.
    tensorstore_utils._DEFAULT_OCDBT_TS_CONTEXT["file_io_locking"] = {"mode": "lockfile"}

    # A failed write is raised by `save`. But each Orbax thread also logs it, and each write still in flight prints a
    # traceback when it fails too, or finds its event loop closed.
    logging.getLogger("absl").addFilter(lambda record: "_SignalingThread.run() raised" not in str(record.msg))
    logging.getLogger("asyncio").addFilter(lambda record: "orbax" not in str(record.msg))
    previous = sys.unraisablehook

    def hook(unraisable: Any) -> None:
        if unraisable.object is not None or str(unraisable.exc_value) != "Event loop is closed":
            previous(unraisable)

    sys.unraisablehook = hook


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


def _checksum(hashes: Iterable[str], record: Mapping[str, Any]) -> str:
    return hashlib.sha256((_digest(hashes) + json.dumps(record, sort_keys=True)).encode()).hexdigest()


def _read_record(path: Path) -> dict[str, Any]:
    return json.loads(min(path.rglob("record.json"), default=path / "record" / "record.json").read_bytes())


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


def _fsync(paths: Iterable[Path]) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _brief(error: Exception) -> str:
    """TensorStore's messages end with the cause, which long details in brackets follow."""
    return str(error).partition("\n")[0].partition(" [")[0][-400:] or type(error).__name__
