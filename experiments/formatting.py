"""Values as text: durations, sizes, counts and quotations in words, settings as TOML, and rows as CSV."""

import csv
import io
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any


def duration(seconds: float) -> str:
    for unit, size, minimum in (("days", 86_400, 2), ("h", 3600, 1.5), ("min", 60, 1.5)):
        if seconds >= minimum * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.0f} s"


def size_words(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e8 else f"{math.ceil(count / 1e6)} MB"


def quoted(text: str) -> str:
    return repr(text if len(text) <= 50 else f"{text[:47]}...")


def printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)


def slug(text: str) -> str:
    """A name that is safe in a shell and in LaTeX, whatever the text holds."""
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def as_toml(settings: Mapping[str, Any]) -> str:
    """Settings as `train --config` reads them. Every name is quoted, as `learner` is both a setting and a group."""
    values = {name: "None" if value is None else value for name, value in settings.items()}
    return "".join(f'"{name}" = {json.dumps(value, ensure_ascii=False)}\n' for name, value in values.items())


def csv_lines(rows: Iterable[Iterable[Any]]) -> Iterator[str]:
    """Text that a spreadsheet would run as a formula gets a leading quote."""
    for row in rows:
        line = io.StringIO()
        csv.writer(line).writerow(f"'{cell}" if _is_formula(cell) else cell for cell in row)
        yield line.getvalue()


def _is_formula(cell: Any) -> bool:
    return isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
