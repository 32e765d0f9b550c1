"""Garbage-collector tuning, to avoid scanning the millions of long-lived objects that imports and tracing create."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def rare_collections() -> Iterator[None]:
    """Collect rarely, for imports and tracing: they spend a fifth of their time collecting and free almost nothing."""
    before = gc.get_threshold()
    gc.set_threshold(200_000, *before[1:])
    try:
        yield
    finally:
        gc.set_threshold(*before)


@contextlib.contextmanager
def frozen_heap() -> Iterator[None]:
    """Exclude existing objects from collections in this block. A full collection would stall the host for a second."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
