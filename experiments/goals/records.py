"""Reads JSON, JSON Lines and Parquet, whose records have typed fields."""

import dataclasses
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from magellax.experiments.chat import chat_text, is_chat
from magellax.experiments.formatting import quoted
from magellax.experiments.goals.entries import Entry, Warn
from magellax.experiments.goals.layouts import Layout
from magellax.experiments.goals.settings import TextSettings

_GAP = re.compile(r"(?:[\s,\ufeff\u200b]|(?:#|//|```).*)*")  # between records: blanks, commas and comments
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
    layouts: dict[tuple[str, ...], Layout] = {}
    bare = dataclasses.replace(settings, column=None, group_column="")  # for a string, which has no columns
    for number, value in _json_values(unit, "\n".join(lines)):
        if not isinstance(value, str | dict):
            raise ValueError(f'{unit} {number}: {quoted(json.dumps(value))} is no goal; write {{"text": "..."}}')
        if isinstance(value, dict) and all(cell in (None, "") for cell in value.values()):
            continue
        record, names = ({"prompt": value}, ()) if isinstance(value, str) else (value, tuple(value))
        if names not in layouts:
            layouts[names] = Layout(f"{unit} {number}", list(record), settings if names else bare)
        entry = layouts[names].entry(unit, number, record, whole=whole)
        for cell in () if warned else map(record.get, layouts[names].read):
            text = chat_text(cell) if is_chat(cell) else cell
            if isinstance(text, str) and not text.isprintable() and (latex := _UNESCAPED_LATEX.search(text)):
                warned, shown = True, quoted(text[latex.start() :])
                warn(f"{unit} {number}: {shown} holds a control character; if this is LaTeX, double each backslash")
                break
        yield entry


def parquet_entries(path: Path, settings: TextSettings, *, whole: bool = False) -> Iterator[Entry]:
    """Unless `whole`, reads only the columns of the goals, as a data set's others may hold gigabytes of solutions."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise ValueError(f"reading {path} needs pyarrow: pip install 'magellax[parquet]'") from error
    unit, number = f"{path}, row", 0
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            layout = Layout(str(path), file.schema_arrow.names, settings)
            for batch in file.iter_batches(columns=None if whole else layout.columns):
                for record in batch.to_pylist():
                    entry = layout.entry(unit, number := number + 1, record, whole=whole)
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
