"""Keeping Python's cycle collector from walking the millions of lasting objects that imports and tracing make."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def rare_collections() -> Iterator[None]:
    """For imports and tracing, which spend a fifth of their time collecting and free next to nothing."""
    before = gc.get_threshold()
    gc.set_threshold(200_000, *before[1:])
    try:
        yield
    finally:
        gc.set_threshold(*before)


@contextlib.contextmanager
def frozen_heap() -> Iterator[None]:
    """Collections within the block skip all that was made before it. A full one would stop the host for a second."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
