"""A saved sampler: a JSON record and arrays, in NumPy's zip format, with no pickle."""

import io
import json
import zipfile
import zlib
from typing import Any, NamedTuple

import numpy as np

from magellax.experiments.storage import migration

FORMAT = 3
_RECORD = "record"


class Saved(NamedTuple):
    record: dict[str, Any]  # plain JSON
    arrays: dict[str, np.ndarray]

    def packed(self) -> bytes:
        text, file = json.dumps({"format": FORMAT, **self.record}).encode(), io.BytesIO()
        np.savez(file, allow_pickle=False, **{_RECORD: np.frombuffer(text, np.uint8)}, **self.arrays)
        return file.getvalue()


def unpacked(content: bytes, source: object) -> Saved:
    try:
        arrays = dict(np.lib.npyio.NpzFile(io.BytesIO(content), allow_pickle=False))
        record = json.loads(arrays.pop(_RECORD).tobytes())
        found = record["format"]
    except (ValueError, KeyError, TypeError, EOFError, OSError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{source} is damaged, or is not what a GoalSampler saved; restore it") from error
    if found not in range(1, FORMAT + 1):
        raise ValueError(f"{source} has format {found}, and this version of magellax reads formats up to {FORMAT}")
    return Saved(migration.sampler_record(record), arrays)
