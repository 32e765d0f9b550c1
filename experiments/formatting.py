"""Durations, sizes, counts and quotations in words."""

import math


def duration(seconds: float) -> str:
    for unit, size, minimum in (("days", 86_400, 2), ("h", 3600, 1.5), ("min", 60, 1.5)):
        if seconds >= minimum * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.0f} s"


def size_words(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e8 else f"{math.ceil(count / 1e6)} MB"


def quoted(text: str) -> str:
    return repr(text if len(text) <= 50 else f"{text[:47]}...")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
