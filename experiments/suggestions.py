"""Hints for error messages about unknown names."""

import difflib
from collections.abc import Iterable


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a hint for an unknown name: the nearest known name, or else a list of all of them."""
    known = list(known)
    close = difflib.get_close_matches(name, known, n=1, cutoff=0.7)
    return f"did you mean {close[0]}?" if close else f"choose from {', '.join(known)}"
