"""One file for a sampler: a JSON record and arrays, in NumPy's zip format, with no pickle."""

import json
import os
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from magellax.experiments.config.releases import stored_config
from magellax.experiments.goal_sampler.setup import stored_settings

FORMAT = 1
_RECORD = "record"


def write_archive(path: Path, record: Mapping[str, Any], state: Any) -> None:
    """The file appears whole or not at all."""
    text = json.dumps({"format": FORMAT, **record}).encode()
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with draft.open("wb") as file:
            np.savez(file, allow_pickle=False, **{_RECORD: np.frombuffer(text, np.uint8)}, **_named(state))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_archive(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The record, with any settings that were added since it was written, and the arrays."""
    with path.open("rb") as file:
        try:
            arrays = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
            record = json.loads(arrays.pop(_RECORD).tobytes())
            found = record["format"]
        except (ValueError, KeyError, TypeError, EOFError, OSError, zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(f"{path} is damaged, or is not a file that GoalSampler.save wrote; restore it") from error
    if found != FORMAT:
        raise ValueError(f"{path} has format {found}, and this version of magellax reads format {FORMAT}")
    config = stored_config({"sampler": record["sampler"], "model": record["model"], **record["settings"]})
    return record | {"settings": stored_settings(config)}, arrays


def filled(template: Any, arrays: Mapping[str, np.ndarray], path: Path) -> Any:
    """The stored state, in the structure of `template`."""
    wanted = _named(template)
    shapes = [{name: (leaf.shape, leaf.dtype) for name, leaf in named.items()} for named in (wanted, arrays)]
    if shapes[0] != shapes[1]:
        raise ValueError(f"{path} does not fit its own settings here; use the version of magellax that wrote it")
    return jax.tree.unflatten(jax.tree.structure(template), [jax.device_put(arrays[name]) for name in wanted])


def _named(state: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
