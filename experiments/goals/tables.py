"""CSV, TSV and plain text, as editors and spreadsheets save them."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from magellax.experiments.goals.entries import (
    GROUP_NAMES,
    TEXT_NAMES,
    Entry,
    Warn,
    choose_columns,
    clean,
    counted,
    matching,
    quoted,
)
from magellax.experiments.goals.settings import TextSettings

SEPARATORS = ",;\t|"
HEADER_WITHIN = 30  # lines that are not blank

_NO_SEPARATOR = "\0"  # decoding has refused any file that holds it
_RULE = re.compile(r":?-{3,}:?")  # under the header of a Markdown table
_HINT = re.compile(r'"?sep=.?"?[,;\t]*', re.IGNORECASE)  # a spreadsheet's note to itself


class Header(NamedTuple):
    line: int  # from 1
    separator: str
    names: list[str]

    @property
    def named(self) -> int:
        return sum(map(bool, self.names))


def find_header(lines: Sequence[str], settings: TextSettings) -> Header | None:
    """The first line that names a text column beside others, or else the first that names one at all."""
    found: list[Header] = []
    below_title = False
    for number, line in islice(_filled(lines), HEADER_WITHIN):
        splits = [_split(number, line, separator) for separator in SEPARATORS]
        naming = [header for header in splits if matching(header.names, settings.column, TEXT_NAMES)]
        header = max(naming, key=lambda header: (header.named, len(header.names)), default=None)
        if header and (_names_groups(header, settings) or (header.named > 1 and not _is_prose(header, lines))):
            return header
        if header and below_title and not _is_prose(header, lines):
            found.pop()
        # A title such as "Goals" or "Goals, second try" names a text column too.
        below_title = header is not None and not found and (header.named == 1 or _is_prose(header, lines))
        found += [header] if header else []
    return found[0] if found else None


def is_table(header: Header | None, lines: Sequence[str], settings: TextSettings) -> bool:
    """For a file whose name does not say. Spreadsheets save tables as .txt too."""
    if header is None or header.named == 1:
        return False
    if not _is_prose(header, lines):
        return True
    # "text, group" is a header and "Define set, group, problem" a goal: only the first has rows of its own width.
    rows = (_split(*row, header.separator) for row in islice(_filled(lines), 3))
    return _names_groups(header, settings) and {len(row.names) for row in rows} == {len(header.names)}


def table_entries(
    source: str, lines: Sequence[str], header: Header | None, settings: TextSettings, warn: Warn
) -> Iterator[Entry]:
    if header is None:  # `choose_columns` then says what the first line lacks
        for number, line in islice(_filled(lines), 1):
            header = max((_split(number, line, separator) for separator in SEPARATORS), key=lambda one: one.named)
    if header is None:
        return
    unit, names = f"{source}, line", header.names
    columns = choose_columns(f"{unit} {header.line}", names, settings)
    _check_titles(source, lines, header, _names_groups(header, settings), warn)
    width = max(place for place, name in enumerate(names) if name) + 1
    # Under a header with no separator, a comma can only be part of a goal.
    separator = header.separator if len(names) > 1 else _NO_SEPARATOR
    for number, cells in _records(unit, lines, header.line, separator):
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
        if _holds_rows(cells[columns.text], separator, width):
            warn(f"{unit} {number}: this goal runs over lines that look like rows; check for a stray quote")
        yield Entry(unit, number, cells[columns.text], None if columns.group is None else cells[columns.group])


def line_entries(source: str, lines: Sequence[str], warn: Warn) -> Iterator[Entry]:
    """Plain text: a goal a line, with no groups."""
    unit, skipped, first = f"{source}, line", [], True
    for number, line in _filled(lines):
        text = clean(line)
        if text.startswith(("#", "```")) or (first and matching([text], None, TEXT_NAMES)):
            skipped.append(number)
        else:
            first = False
            yield Entry(unit, number, text)
    if skipped:
        warn(f"{source}: skipped {counted(len(skipped), 'line')} as a heading or a comment, from line {skipped[0]}")


def _holds_rows(cell: str, separator: str, width: int) -> bool:
    if "\n" not in cell or width < 2:
        return False
    return all(line.count(separator) == width - 1 and f"{separator} " not in line for line in cell.split("\n")[:-1])


def _is_prose(header: Header, lines: Sequence[str]) -> bool:
    line = lines[header.line - 1]
    return header.separator != "\t" and not line.startswith("|") and f"{header.separator} " in line


def _filled(lines: Sequence[str]) -> Iterator[tuple[int, str]]:
    """The lines that hold more than separators, with their numbers."""
    for number, line in enumerate(lines, 1):
        if clean(line).strip(',;\t" ') and not _HINT.fullmatch(line):
            yield number, line


def _split(number: int, line: str, separator: str) -> Header:
    cells = next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True))
    return Header(number, separator, list(map(clean, cells)))


def _names_groups(header: Header, settings: TextSettings) -> bool:
    return bool(matching(header.names, settings.group_column or None, GROUP_NAMES))


def _check_titles(source: str, lines: Sequence[str], header: Header, grouped: bool, warn: Warn) -> None:
    titles = list(_filled(lines[: header.line - 1]))
    for number, line in titles:
        above = _split(number, line, header.separator)
        # With one known name only, the header might be a row of a table that has none.
        if not grouped and 1 < header.named <= above.named and line[0] != "#" and not _is_prose(above, lines):
            raise ValueError(
                f"{source}, line {number} looks like a row, but the header seems to be line {header.line}; "
                "put the header first"
            )
    if titles:
        warn(f"{source}: skipped {counted(len(titles), 'line')} above the header in line {header.line}")


def _records(unit: str, lines: Sequence[str], skip: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each record after the first `skip` lines, with the line on which it starts."""
    ended = (line + "\n" for line in islice(lines, skip, None))
    reader, start = csv.reader(ended, delimiter=separator, skipinitialspace=True, strict=True), skip + 1
    try:
        for cells in reader:
            yield start, cells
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
