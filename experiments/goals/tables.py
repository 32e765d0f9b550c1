"""Reads CSV, TSV and plain text, as editors and spreadsheets save them."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from magellax.experiments.formatting import counted, quoted
from magellax.experiments.goals.entries import GROUP_NAMES, TEXT_NAMES, Entry, Warn, clean, find_columns, named_column
from magellax.experiments.goals.layouts import Layout
from magellax.experiments.goals.settings import TextSettings

SEPARATORS = ",;\t|"
MAX_HEADER_LINES = 30  # lines that are not blank

_NO_SEPARATOR = "\0"  # decoding has refused any file that holds it
_NAME = re.compile(r"#|[^\W\d][\w .#()/:-]{0,39}")  # of a column
_RULE = re.compile(r":?-{3,}:?")  # under the header of a Markdown table
_HINT = re.compile(r'"?sep=.?"?[,;\t]*', re.IGNORECASE)  # Excel's separator hint


class Row(NamedTuple):
    """One line, split at a candidate separator."""

    number: int  # from 1
    separator: str
    cells: list[str]
    is_prose: bool  # a space follows a separator, as in a sentence

    @property
    def width(self) -> int:
        return sum(map(bool, self.cells))


def find_header(lines: Sequence[str], settings: TextSettings) -> Row | None:
    """Returns the first line that names a text column beside other columns, or else the first that names one at all."""
    found: list[Row] = []
    below_title = False
    for splits in _first_rows(lines):
        naming = [row for row in splits if find_columns(row.cells, named_column(row.cells, settings), TEXT_NAMES)]
        header = max(naming, key=lambda row: (row.width, len(row.cells)), default=None)
        if header and (_names_groups(header, settings) or (header.width > 1 and not header.is_prose)):
            return header
        if header and below_title and not header.is_prose:
            found.pop()
        # A title such as "Goals" or "Goals, second try" names a text column too.
        below_title = header is not None and not found and (header.width == 1 or header.is_prose)
        found += [header] if header else []
    return found[0] if found else None


def is_table(header: Row | None, lines: Sequence[str], settings: TextSettings) -> bool:
    """Tells a table from plain text where the suffix does not. Spreadsheets save tables as .txt too."""
    if header is None:  # no name is known, but most lines may be rows of cells under a row of names
        first_rows = _first_rows(lines)
        splits = ([row for row in rows if row.width > 1] for rows in zip(*first_rows, strict=True))
        tops = (rows[0] for rows in splits if len(rows) > max(1, len(first_rows) / 2))
        return any(not top.is_prose and all(map(_NAME.fullmatch, filter(None, top.cells))) for top in tops)
    if header.width == 1 or not header.is_prose:
        return header.width > 1
    # "text, group" is a header and "Define set, group, problem" a goal: only the first has rows of its own width.
    rows = (_split(*row, header.separator) for row in islice(_nonblank(lines), 3))
    return _names_groups(header, settings) and {len(row.cells) for row in rows} == {len(header.cells)}


def table_entries(
    source: str, lines: Sequence[str], header: Row | None, settings: TextSettings, warn: Warn, *, whole: bool = False
) -> Iterator[Entry]:
    # With no known header, the widest of the first lines has a spare name, or `Layout` says what it lacks.
    header = header or max(chain(*_first_rows(lines)[:2]), key=lambda row: row.width, default=None)
    if header is None:
        return
    unit, names, warned = f"{source}, line", header.cells, False
    layout = Layout(f"{unit} {header.number}", names, settings)
    _check_titles(source, lines, header, _names_groups(header, settings), warn)
    width = max(index for index, name in enumerate(names) if name) + 1
    # Under a header with no separator, a comma can only be part of a goal.
    separator = header.separator if len(names) > 1 else _NO_SEPARATOR
    for number, last, cells in _records(unit, lines, header.number, separator):
        cells = [*map(clean, cells), *[""] * (len(names) - len(cells))]
        if not any(cells) or (cells[0] == "```" and not any(cells[1:])):  # the end of a block pasted from Markdown
            continue
        if separator == "|" and all(_RULE.fullmatch(cell) for cell in cells if cell):
            continue
        if cells[:width] == names[:width]:
            warn(f"{unit} {number} repeats the header, and is skipped")
            continue
        if any(cells[width:]):
            raise ValueError(
                f"{unit} {number}: {quoted(next(filter(None, cells[width:])))} stands beyond the header's "
                f"{counted(width, 'column')}; put quotes around a goal that contains {separator!r}, or name the column"
            )
        if last > number and not warned and _count_rows(lines[number - 1 : last], header, width) > 1:
            warned = True
            warn(f"{unit} {number}: this goal runs over lines that look like rows; check for a stray quote")
        record = {name: cell for name, cell in zip(names, cells, strict=False) if name}
        yield layout.entry(unit, number, record, whole=whole)


def line_entries(source: str, lines: Sequence[str], warn: Warn) -> Iterator[Entry]:
    """Reads plain text: one goal a line, with no groups."""
    unit, skipped, first = f"{source}, line", [], True
    for number, line in _nonblank(lines):
        text = clean(line)
        if text.startswith(("#", "```")) or (first and find_columns([text], None, TEXT_NAMES)):
            skipped.append(number)
        else:
            first = False
            yield Entry(unit, number, text)
    if skipped:
        warn(f"{source}: skipped {counted(len(skipped), 'line')} as a heading or a comment, from line {skipped[0]}")


def _nonblank(lines: Sequence[str]) -> Iterator[tuple[int, str]]:
    """Yields the lines that hold more than separators, with their numbers."""
    for number, line in enumerate(lines, 1):
        if clean(line).strip(',;\t" ') and not _HINT.fullmatch(line):
            yield number, line


def _first_rows(lines: Sequence[str]) -> list[list[Row]]:
    """Splits each line that could be the header at each separator."""
    return [[_split(*row, separator) for separator in SEPARATORS] for row in islice(_nonblank(lines), MAX_HEADER_LINES)]


def _count_rows(lines: Sequence[str], header: Row, width: int) -> int:
    """Counts the lines that would be whole rows if quotes meant nothing. Commas in sentences are not separators."""
    separator = re.compile(re.escape(header.separator) + "(?! )" * (header.separator in ",;" and not header.is_prose))
    return sum(len(separator.findall(line)) >= width - 1 for line in lines if line)


def _split(number: int, line: str, separator: str) -> Row:
    cells = next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True))
    is_prose = separator != "\t" and not line.startswith("|") and f"{separator} " in line
    return Row(number, separator, list(map(clean, cells)), is_prose)


def _names_groups(header: Row, settings: TextSettings) -> bool:
    return bool(find_columns(header.cells, settings.group_column or None, GROUP_NAMES))


def _check_titles(source: str, lines: Sequence[str], header: Row, grouped: bool, warn: Warn) -> None:
    titles = list(_nonblank(lines[: header.number - 1]))
    for number, line in titles:
        above = _split(number, line, header.separator)
        # With one known name only, the header might be a row of a table that has none.
        if not grouped and 1 < header.width <= above.width and line[0] != "#" and not above.is_prose:
            raise ValueError(
                f"{source}, line {number} looks like a row, but the header seems to be line {header.number}; "
                "put the header first"
            )
    if titles:
        warn(f"{source}: skipped {counted(len(titles), 'line')} above the header in line {header.number}")


def _records(unit: str, lines: Sequence[str], skip: int, separator: str) -> Iterator[tuple[int, int, list[str]]]:
    """Yields each record after the first `skip` lines, with the numbers of its first and last lines."""
    ended = (line + "\n" for line in islice(lines, skip, None))
    reader, start = csv.reader(ended, delimiter=separator, skipinitialspace=True, strict=True), skip + 1
    try:
        for cells in reader:
            yield start, skip + reader.line_num, cells
            start = skip + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise ValueError(
                f"{unit} {start}: a cell runs past {csv.field_size_limit():,} characters; close its quote, or use "
                "JSON Lines or Parquet for text this long"
            ) from None
        raise ValueError(
            f"{unit} {start}: a quote is not closed, or text follows its end; put quotes around the whole cell, and "
            'write a quote inside it as ""'
        ) from None
