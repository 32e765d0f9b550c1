"""`report --figures`: each chart of a page as PDF, SVG and CSV, and each table as LaTeX and CSV."""

import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from magellax.experiments.formatting import csv_lines
from magellax.experiments.pages.latex import as_latex
from magellax.experiments.pages.parts import Chart, Page, Table, contents, plain_cell
from magellax.experiments.pages.plotting import draw
from magellax.experiments.storage.folder import Folder

_MAX_NAME = 80
_ESTIMATE = re.compile(r"([-+]?\d+\.\d+)(?: \[([-+]?\d+\.\d+), ([-+]?\d+\.\d+)\])?|-?")


def publish(page: Page, out: Path) -> None:
    """Files are named after the titles above them, and replace any of the same name."""
    out.mkdir(parents=True, exist_ok=True)
    folder, taken = Folder(out), set[str]()
    for titles, part in contents(page.parts):
        name = _free_name(" ".join([*titles, part.title] if isinstance(part, Chart) else titles), taken)
        if isinstance(part, Chart):
            files: dict[str, Any] = draw(part) | {"csv": csv_lines(_data(part))}
        else:
            files = {"tex": as_latex(part), "csv": csv_lines(zip(*_columns(part), strict=True))}
        for suffix, content in files.items():
            folder.write(f"{name}.{suffix}", content)


def _data(chart: Chart) -> Iterator[list[Any]]:
    yield ["series", chart.x_title, chart.y_title, "low", "high", "about"]
    for one in chart.series:
        for (x, y), bounds, tip in itertools.zip_longest(one.points, one.bounds, one.tips):
            ends = [None if math.isnan(end) else end for end in bounds or (math.nan, math.nan)]
            yield [one.name, x, chart.rows[round(y)] if chart.rows else y, *ends, tip]


def _columns(table: Table) -> Iterator[list[Any]]:
    """Each column under its name. One of estimates becomes numbers, with two more for their intervals."""
    for number, name in enumerate(table.header):
        cells = [plain_cell(row[number]) for row in table.rows]
        found = [match.groups() for match in map(_ESTIMATE.fullmatch, cells) if match]
        if not cells or len(found) < len(cells):
            yield [name, *cells]
            continue
        for title, values in zip((name, f"{name}, low", f"{name}, high"), zip(*found, strict=True), strict=True):
            if title == name or any(values):
                yield [title, *(value and float(value) for value in values)]


def _free_name(title: str, taken: set[str]) -> str:
    """A name that is safe in a shell and in LaTeX, whatever the title holds."""
    stem = re.sub(r"[^a-z0-9]+", "-", title.lower())[:_MAX_NAME].strip("-") or "figure"
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    taken.add(name := next(name for name in names if name not in taken))
    return name
