"""Reads JSON, JSON Lines and Parquet, whose records have typed fields."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from magellax.experiments.chat import chat_text, is_chat, unanswered
from magellax.experiments.formatting import quoted
from magellax.experiments.goals.entries import Entry, Warn, choose_columns, clean, groups_by_source
from magellax.experiments.goals.settings import TextSettings

_GAP = re.compile(r"(?:[\s,\ufeff\u200b]|(?:#|//|```).*)*")  # between records: blanks, commas and comments
_SURROGATE = re.compile("[\ud800-\udfff]")
# What JSON makes of LaTeX with single backslashes. Tabs and newlines are common, so they count only in known commands.
_UNESCAPED_LATEX = re.compile(
    r"[\b\f]|\r[a-z]|\t(?:imes|heta|ext[a-z]*|frac|anh?|au|op?|ilde|riangle|herefore)(?![a-z])"
    r"|\n(?:eq|eg|abla|ot|otin|mid|[lg]eq|ewline)(?![a-z])|[ $]\n[eu](?![a-z])"
)


def json_entries(
    source: str, lines: Sequence[str], settings: TextSettings, warn: Warn, *, whole: bool = False
) -> Iterator[Entry]:
    """Reads objects or strings: one a line, spread over several lines, or in one list."""
    unit, warned = f"{source}, line", False
    columns: dict[tuple[str, ...], list[int]] = {}
    by_source: dict[tuple[str, ...], bool] = {(): False}
    for number, record in _json_values(unit, "\n".join(lines)):
        if isinstance(record, str):
            cells, record = [record], {}
        elif not isinstance(record, dict):
            raise ValueError(f'{unit} {number}: {quoted(json.dumps(record))} is no goal; write {{"text": "..."}}')
        elif all(value in (None, "") for value in record.values()):
            continue
        else:
            if (names := tuple(record)) not in columns:
                columns[names] = choose_columns(f"{unit} {number}", names, settings)
                by_source[names] = groups_by_source(names, columns[names], settings)
            cells = [record[names[column]] for column in columns[names]]
        text = _text(unit, number, cells[0])
        if not warned and not text.isprintable() and (latex := _UNESCAPED_LATEX.search(text)):
            warned, shown = True, quoted(text[latex.start() :])
            warn(f"{unit} {number}: {shown} holds a control character; if this is LaTeX, double each backslash")
        row = _row(record, cells[0], text) if whole else None
        yield Entry(unit, number, clean(text), _group(unit, number, cells), by_source[tuple(record)], row)


def parquet_entries(path: Path, settings: TextSettings, *, whole: bool = False) -> Iterator[Entry]:
    """Unless `whole`, reads only the text and group columns, as a data set's others may hold gigabytes of solutions."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise ValueError(f"reading {path} needs pyarrow: pip install 'magellax[parquet]'") from error
    unit, number = f"{path}, row", 0
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            names = file.schema_arrow.names
            columns = choose_columns(str(path), names, settings)
            wanted, by_source = [names[column] for column in columns], groups_by_source(names, columns, settings)
            for batch in file.iter_batches(columns=None if whole else list(dict.fromkeys(wanted))):
                for record in batch.to_pylist():
                    number, cells = number + 1, [record[name] for name in wanted]
                    text = _text(unit, number, cells[0])
                    row = _row(record, cells[0], text) if whole else None
                    entry = Entry(unit, number, clean(text), _group(unit, number, cells), by_source, row)
                    if entry.text or entry.group:
                        yield entry
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{path} cannot be read as Parquet ({error}); restore it or download it again") from None


def _json_values(unit: str, content: str) -> Iterator[tuple[int, Any]]:
    """Yields each value with the line on which it starts. `json.loads` takes one value only, and gives no lines."""

    def skip(position: int) -> int:
        return _GAP.match(content, position).end()  # type: ignore[union-attr]  # the pattern matches the empty string

    decoder, position, line, counted_to = json.JSONDecoder(strict=False), skip(0), 1, 0
    listed = content.startswith("[", position)
    position = skip(position + listed)
    while position < len(content):
        line, counted_to = line + content.count("\n", counted_to, position), position
        if listed and content[position] == "]":
            if skip(position + 1) < len(content):
                raise ValueError(f'{unit} {line}: more follows the list; write each goal as {{"text": "..."}}')
            return
        try:
            value, position = decoder.raw_decode(content, position)
        except (ValueError, RecursionError) as error:
            raise ValueError(
                f"{unit} {line}: this is not valid JSON ({getattr(error, 'msg', error)}); "
                'write each goal as {"text": "..."}'
            ) from None
        yield line, value
        position = skip(position)
    if listed:
        raise ValueError(f"{unit} {line}: the file ends before its list does; restore it")


def _row(record: dict[str, Any], cell: Any, text: str) -> dict[str, Any]:
    return record | {"prompt": unanswered(cell) if is_chat(cell) else text}


def _group(unit: str, number: int, cells: Sequence[Any]) -> str | None:
    if len(cells) < 2:
        return None
    is_whole = isinstance(cells[1], float) and cells[1].is_integer()  # pandas may write the group 1 as 1.0
    return clean(_text(unit, number, int(cells[1]) if is_whole else cells[1]))


def _text(unit: str, number: int, value: Any) -> str:
    """Converts a string, a number or chat messages to text. Messages are joined, without a final assistant turn."""
    value = chat_text(value) if is_chat(value) else value
    if isinstance(value, list | dict | bytes):
        raise ValueError(f"{unit} {number}: {quoted(str(value))} is not text; choose another column")
    text = "" if value is None or value != value else str(value)  # pandas writes an empty cell as NaN
    if not text.isascii() and _SURROGATE.search(text):
        raise ValueError(f"{unit} {number}: {quoted(text)} holds half of a character; correct its \\u escape")
    return text
