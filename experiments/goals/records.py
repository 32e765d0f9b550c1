"""JSON Lines and Parquet, whose records have typed fields."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from magellax.experiments.goals.entries import Columns, Entry, choose_columns, clean, quoted
from magellax.experiments.goals.settings import TextSettings

_BETWEEN = re.compile(r"(?:[\s,\ufeff\u200b]|(?:#|//|```).*)*")  # records: blanks, commas and comments
_SURROGATE = re.compile("[\ud800-\udfff]")


def json_entries(source: str, lines: Sequence[str], settings: TextSettings) -> Iterator[Entry]:
    """Objects or strings, one a line, spread over several, or in one list."""
    unit = f"{source}, line"
    chosen: dict[tuple[str, ...], Columns] = {}
    for number, record in _json_values(unit, "\n".join(lines)):
        if isinstance(record, str):
            yield Entry(unit, number, _text(unit, number, record))
        elif not isinstance(record, dict):
            raise ValueError(f'{unit} {number}: {quoted(json.dumps(record))} is no goal; write {{"text": "..."}}')
        elif any(value not in (None, "") for value in record.values()):
            names, values = tuple(record), list(record.values())
            if names not in chosen:
                chosen[names] = choose_columns(f"{unit} {number}", names, settings)
            text, group = chosen[names]
            cells = values[text], None if group is None else values[group]
            yield Entry(unit, number, _text(unit, number, cells[0]), _group(unit, number, cells[1], group))


def parquet_entries(path: Path, settings: TextSettings) -> Iterator[Entry]:
    """Only the two columns are read, as a data set's others may be gigabytes of solutions."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise ValueError(f"reading {path} needs pyarrow: pip install 'magellax[parquet]'") from error
    unit, number = f"{path}, row", 0
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            names = file.schema_arrow.names
            text, group = choose_columns(str(path), names, settings)
            wanted = [names[text], names[text if group is None else group]]
            for batch in file.iter_batches(columns=list(dict.fromkeys(wanted))):
                for cells in zip(*(batch.column(name).to_pylist() for name in wanted), strict=True):
                    number += 1
                    entry = Entry(unit, number, _text(unit, number, cells[0]), _group(unit, number, cells[1], group))
                    if entry.text or entry.group:
                        yield entry
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{path} cannot be read as Parquet ({error}); restore it or download it again") from None


def _json_values(unit: str, content: str) -> Iterator[tuple[int, Any]]:
    """Each value with the line on which it starts."""

    def skip(position: int) -> int:
        return _BETWEEN.match(content, position).end()  # type: ignore[union-attr]  # it matches nothing too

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


def _text(unit: str, number: int, value: Any) -> str:
    """A string, a number, or chat messages, whose contents are joined. A closing answer is no part of a goal."""
    if isinstance(value, list) and all(isinstance(turn, dict) and type(turn.get("content")) is str for turn in value):
        answered = bool(value) and value[-1].get("role") == "assistant"
        value = "\n".join(turn["content"] for turn in value[: len(value) - answered])
    if isinstance(value, list | dict | bytes):
        raise ValueError(f"{unit} {number}: {quoted(str(value))} is not text; choose another column")
    text = "" if value is None or value != value else clean(str(value))  # pandas writes an empty cell as NaN
    if not text.isascii() and _SURROGATE.search(text):
        raise ValueError(f"{unit} {number}: {quoted(text)} holds half of a character; correct its \\u escape")
    return text


def _group(unit: str, number: int, value: Any, column: int | None) -> str | None:
    if column is None:
        return None
    return _text(unit, number, int(value) if isinstance(value, float) and value.is_integer() else value)
