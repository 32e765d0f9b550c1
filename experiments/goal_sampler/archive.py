"""A saved sampler: a JSON record and arrays, in NumPy's zip format, with no pickle."""

import io
import json
import os
import zipfile
import zlib
from pathlib import Path

import numpy as np

from magellax.experiments.goal_sampler.chooser import Saved

FORMAT = 3  # format 1 has only strings as goals, and no openings, reward_range or monitor
_SINCE_3 = ("dispersion.", "signal.", "partial_credit")  # the arrays for graded rewards
_RECORD = "record"


def packed(saved: Saved) -> bytes:
    text, file = json.dumps({"format": FORMAT, **saved.record}).encode(), io.BytesIO()
    np.savez(file, allow_pickle=False, **{_RECORD: np.frombuffer(text, np.uint8)}, **saved.arrays)
    return file.getvalue()


def unpacked(content: bytes, source: object) -> Saved:
    try:
        arrays = dict(np.lib.npyio.NpzFile(io.BytesIO(content), allow_pickle=False))
        record = json.loads(arrays.pop(_RECORD).tobytes())
        found = record["format"]
    except (ValueError, KeyError, TypeError, EOFError, OSError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{source} is damaged, or is not what a GoalSampler saved; restore it") from error
    if found not in (1, 2, FORMAT):
        raise ValueError(f"{source} has format {found}, and this version of magellax reads formats up to {FORMAT}")
    return Saved(record, arrays, _SINCE_3 if found < 3 else ())


def write_whole(path: Path, content: bytes) -> None:
    """The file appears whole or not at all."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
