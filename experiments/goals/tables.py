"""Reads CSV, TSV and plain text, as editors and spreadsheets save them."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from magellax.experiments.formatting import counted, quoted
from magellax.experiments.goals.rows import GROUP_NAMES, TEXT_NAMES, Row, Warn, choose_columns, clean, find_columns
from magellax.experiments.goals.settings import TextSettings

MAX_HEADER_LINES = 30  # lines that are not blank

_SNIFFER = csv.Sniffer()
_SNIFFER.preferred = ["\t", ";", "|", ","]  # the comma is last, as it is the likeliest to be in a column's name
_NO_SEPARATOR = "\0"  # decoding has refused any file that holds it
_NAME = re.compile(r"#|[^\W\d][\w .#()/:-]{0,39}")  # of a column
_RULE = re.compile(r"[-:]{3,}")  # under the header of a Markdown table
_HINT = re.compile(r'"?sep=.?"?[,;\t]*', re.IGNORECASE)  # Excel's separator hint


class Line(NamedTuple):
    """One of a file's first lines, split as a header would be."""

    number: int  # from 1
    separator: str
    cells: list[str]
    width: int  # the cells that are not empty
    is_prose: bool  # a space follows a separator, as in a sentence


def find_header(lines: Sequence[str], settings: TextSettings) -> Line | None:
    """Returns the first line that names a text column beside other columns, or else the first that names one at all."""
    first = _first_lines(lines)
    naming = [line for line in first if find_columns(line.cells, *settings.text_columns or TEXT_NAMES)]
    wide = [line for line in naming if _names_groups(line, settings) or (line.width > 1 and not line.is_prose)]
    # A title such as "Goals" or "Goals, second try" names a text column too.
    titled = [line for line in naming[1:2] if not line.is_prose and first[first.index(line) - 1] is naming[0]]
    return next(iter(wide + titled + naming), None)


def is_table(header: Line | None, lines: Sequence[str], settings: TextSettings) -> bool:
    """Tells a table from plain text where the suffix does not. Spreadsheets save tables as .txt too."""
    first = _first_lines(lines)
    if header is None:  # no name is known, but most lines may be rows of cells under a row of names
        rows = [line for line in first if line.width > 1]
        has_names = bool(rows) and not rows[0].is_prose and all(map(_NAME.fullmatch, filter(None, rows[0].cells)))
        return has_names and len(rows) > max(1, len(first) / 2)
    # "text, group" is a header and "Define set, group, problem" a goal: only the first has rows of its own width.
    is_regular = _names_groups(header, settings) and {len(line.cells) for line in first[:3]} == {len(header.cells)}
    return header.width > 1 and (is_regular or not header.is_prose)


def table_rows(
    source: str, lines: Sequence[str], header: Line | None, settings: TextSettings, warn: Warn
) -> Iterator[Row]:
    # With no known header, the wider of the first lines has a spare name, or `choose_columns` says what it lacks.
    header = header or max(_first_lines(lines)[:2], key=lambda line: line.width, default=None)
    if header is None:
        return
    unit, names, warned = f"{source}, line", header.cells, False
    choose_columns(f"{unit} {header.number}", names, settings)
    _check_titles(source, lines, header, settings, warn)
    width = max(index for index, name in enumerate(names) if name) + 1
    for number, last, cells in _records(unit, lines, header):
        cells = [*map(clean, cells), *[""] * (len(names) - len(cells))]
        if not (filled := "".join(cells)) or filled == "```" or (header.separator == "|" and _RULE.fullmatch(filled)):
            continue
        if cells[:width] == names[:width]:
            warn(f"{unit} {number} repeats the header, and is skipped")
            continue
        if any(cells[width:]):
            raise ValueError(
                f"{unit} {number}: {quoted(next(filter(None, cells[width:])))} stands beyond the header's "
                f"{counted(width, 'column')}; quote a goal that contains {header.separator!r}, or name the column"
            )
        if last > number and not warned and _count_rows(lines[number - 1 : last], header, width) > 1:
            warned = True
            warn(f"{unit} {number}: this goal runs over lines that look like rows; check for a stray quote")
        yield Row(unit, number, {name: cell for name, cell in zip(names, cells, strict=False) if name})


def line_rows(source: str, lines: Sequence[str], warn: Warn) -> Iterator[Row]:
    """Reads plain text: one goal a line, with no groups."""
    unit, skipped, first = f"{source}, line", [], True
    for number, _, text in _nonblank(lines):
        if text.startswith(("#", "```")) or (first and find_columns([text], *TEXT_NAMES)):
            skipped.append(number)
        else:
            first = False
            yield Row(unit, number, {"prompt": text})
    if skipped:
        warn(f"{source}: skipped {counted(len(skipped), 'line')} as a heading or a comment, from line {skipped[0]}")


def _nonblank(lines: Sequence[str]) -> Iterator[tuple[int, str, str]]:
    """Yields each line that holds more than separators: its number, the line, and its clean text."""
    for number, line in enumerate(lines, 1):
        if (text := clean(line)).strip(',;\t" ') and not _HINT.fullmatch(line):
            yield number, line, text


def _first_lines(lines: Sequence[str]) -> list[Line]:
    return [_split(number, line) for number, line, _ in islice(_nonblank(lines), MAX_HEADER_LINES)]


def _split(number: int, line: str) -> Line:
    try:
        separator = _SNIFFER.sniff(line[:1000], "".join(_SNIFFER.preferred)).delimiter
    except csv.Error:  # one column, under which a comma can only be part of a goal
        separator = _NO_SEPARATOR
    cells = list(map(clean, next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True))))
    is_prose = separator != "\t" and not line.startswith("|") and f"{separator} " in line
    return Line(number, separator, cells, sum(map(bool, cells)), is_prose)


def _names_groups(line: Line, settings: TextSettings) -> bool:
    return bool(find_columns(line.cells, *[settings.group_column] if settings.group_column else GROUP_NAMES))


def _count_rows(lines: Sequence[str], header: Line, width: int) -> int:
    """Counts the lines that would be whole rows if quotes meant nothing. Commas in sentences are not separators."""
    separator = re.compile(re.escape(header.separator) + "(?! )" * (header.separator in ",;" and not header.is_prose))
    return sum(len(separator.findall(line)) >= width - 1 for line in lines if line)


def _check_titles(source: str, lines: Sequence[str], header: Line, settings: TextSettings, warn: Warn) -> None:
    titles = _first_lines(lines[: header.number - 1])
    rows = [line for line in titles if line.separator == header.separator and line.width >= header.width > 1]
    rows = [line for line in rows if not line.is_prose and not line.cells[0].startswith("#")]
    if rows and not _names_groups(header, settings):  # with one known name, the header might be a row too
        raise ValueError(
            f"{source}, line {rows[0].number} looks like a row, but the header seems to be line {header.number}; "
            "put the header first"
        )
    if titles:
        warn(f"{source}: skipped {counted(len(titles), 'line')} above the header in line {header.number}")


def _records(unit: str, lines: Sequence[str], header: Line) -> Iterator[tuple[int, int, list[str]]]:
    """Yields each record under the header, with the numbers of its first and last lines."""
    ended, start = (line + "\n" for line in islice(lines, header.number, None)), header.number + 1
    reader = csv.reader(ended, delimiter=header.separator, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            yield start, header.number + reader.line_num, cells
            start = header.number + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"{unit} {start}: a quote is not closed, or the cell is too long ({error}); put quotes around the whole "
            'cell and write a quote inside it as "", or use JSON Lines'
        ) from None
