"""Parsers for paths and whole numbers, shared by the command line and the Python API."""

import os
import re
from pathlib import Path

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")  # one slash, as `Path` collapses the two


def local_path(path: str | os.PathLike[str]) -> Path:
    """Return `Path(path)`, but refuse a URL, which `Path` would read as a folder named after its scheme."""
    if _URL.match(os.fspath(path)):
        raise ValueError(
            f"{path} is a URL, and magellax uses only local paths; mount the bucket (with gcsfuse or s3fs, say), "
            "or use a local path and copy the files"
        )
    return Path(path)


def whole_number(text: str) -> int:
    """Parse an integer, which may be written as 1e6 or 2.5e5."""
    try:
        return int(text)
    except ValueError:
        if not float(text).is_integer():
            raise ValueError(f"{text} is not a whole number") from None
        return int(float(text))
