"""`report --figures`: each chart of a page as PDF, SVG and CSV, and each table as LaTeX and CSV."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from magellax.experiments.formatting import csv_lines, slug
from magellax.experiments.pages.latex import as_latex
from magellax.experiments.pages.parts import Cell, Chart, Page, Table, cell_numbers, cell_text, contents
from magellax.experiments.pages.plotting import draw
from magellax.experiments.storage.folder import Folder

_MAX_NAME = 80


def publish(page: Page, out: Path) -> None:
    """Files are named after the titles above them, and replace any of the same name."""
    out.mkdir(parents=True, exist_ok=True)
    taken: set[str] = set()

    def write(titles: Sequence[str], files: Mapping[str, Any]) -> None:
        stem = slug(" ".join(titles))[:_MAX_NAME].strip("-") or "figure"
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        taken.add(name := next(name for name in names if name not in taken))
        for suffix, content in files.items():
            Folder(out).write(f"{name}.{suffix}", content)

    for titles, part in contents(page.parts):
        if isinstance(part, Table):
            write(titles, {"tex": as_latex(part), "csv": csv_lines(zip(*_columns(part), strict=True))})
            continue
        for chart in part.charts:
            write(
                [*titles, chart.title], {**draw([chart], part.colors, ["svg", "pdf"]), "csv": csv_lines(_data(chart))}
            )


def _data(chart: Chart) -> Iterator[list[Any]]:
    yield ["series", chart.x_title, chart.y_title, "low", "high", "about"]
    for one in chart.series:
        for x, y, low, high, about, _ in one.points:
            ends = [None if math.isnan(end) else end for end in (low, high)]
            yield [one.name, x, chart.rows[round(y)] if chart.rows else y, *ends, about]


def _columns(table: Table) -> Iterator[list[Any]]:
    """Each column under its name. A cell's further numbers, such as its interval, get columns of their own."""
    for number, name in enumerate(table.header):
        cells = [_fields(row[number], name) for row in table.rows]
        for title in dict.fromkeys([name, *(title for cell in cells for title in cell)]):
            yield [title, *(cell.get(title) for cell in cells)]


def _fields(cell: Cell, name: str) -> dict[str, Any]:
    if not isinstance(cell, tuple):
        return {name: cell_text(cell) if isinstance(cell, list) else cell}
    (_, value), *rest = cell_numbers(cell).items()
    return {name: value} | {f"{name}, {field}": x for field, x in rest if x is not None and field != "seeds"}
