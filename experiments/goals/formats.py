"""Reads the rows of a text file: JSON, a table or plain lines."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from typing import IO

import chardet

from magellax.experiments.formatting import quoted
from magellax.experiments.goals.rows import Row, Warn
from magellax.experiments.goals.settings import TextSettings
from magellax.experiments.goals.tables import find_header, is_table, line_rows, table_rows

MAX_FILE_BYTES = 10**9
JSON, TABLES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv", ".tab")

# With more candidates, short Western European texts are often taken for another code page.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_LINE_END = "\r\r?\n|\r"  # Python's csv module writes two carriage returns on Windows
_JSON_ADVICE = 'write each goal as {"text": "..."}'
_GAP = re.compile(r"(?:[\s,\ufeff\u200b]|(?:#|//|```).*(?!.))*")  # between JSON values: blanks, commas and comments
# LaTeX whose single backslash is a valid escape. Tabs and newlines are common, so they count only in known commands.
_UNESCAPED_LATEX = re.compile(
    r"\\(?<!\\\\)(?:[bfr][a-z]|(?:t(?:imes|heta|ext[a-z]*|frac|anh?|au|op?|ilde|riangle|herefore)"
    r"|n(?:eq|eg|abla|ot|otin|mid|[lg]eq|ewline)|(?<=[ $]\\)n[eu])(?![a-z]))"
)


def text_rows(
    source: str, stream: IO[bytes], settings: TextSettings, warn: Warn, *, notation: bool = False
) -> Iterator[Row]:
    """Chooses the format by the suffix or, if that is unknown, by the first lines.

    With `notation`, goals are in an environment's notation, whose parser rejoins a goal that a spreadsheet has split
    into cells. A table with no header, or with one named column, is then read line by line.
    """
    text, name = read_text(source, stream, settings.encoding, warn), source.lower().removesuffix(".gz")
    if name.endswith(JSON) or (not name.endswith(TABLES) and re.match(r'\s*+\[?\s*\{\s*"[^"]*"\s*:', text)):
        return _json_rows(source, text, warn)
    lines = text.split("\n")
    header = find_header(lines, settings)
    is_split = notation and (header is None or header.width == 1)
    has_columns = not is_split and (name.endswith(TABLES) or is_table(header, lines, settings))
    if has_columns or settings.text_columns or settings.group_column:
        return table_rows(source, lines, header, settings, warn)
    return line_rows(source, lines, warn)


def read_text(source: str, stream: IO[bytes], encoding: str | None, warn: Warn) -> str:
    """Returns the decoded text, with every line end as a line feed."""
    content, unpacked = bytearray(), gzip.open(stream) if source.lower().endswith(".gz") else stream  # noqa: SIM115
    try:
        while len(content) <= MAX_FILE_BYTES and (block := unpacked.read(1 << 20)):
            content += block
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{source} is a damaged gzip file ({error}); restore it") from None
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(f"{source} is over the limit of {MAX_FILE_BYTES:,} bytes; keep fewer goals, or use Parquet")
    name = encoding or chardet.detect(content, include_encodings=_ENCODINGS, max_bytes=MAX_FILE_BYTES)["encoding"]
    advice = "save it as CSV, JSON Lines or text in UTF-8, or name its encoding with --text.encoding"
    try:
        text = re.sub(_LINE_END, "\n", content.decode(name or "utf-8")).rstrip("\0\x1a").lstrip("\ufeff")
    except LookupError:
        raise ValueError(f"text.encoding {name!r} is unknown; give one such as utf-8, utf-16 or cp1252") from None
    except UnicodeDecodeError as error:
        line = len(re.split(f"{_LINE_END}|\n", error.object[: error.start].decode(name or "utf-8", "replace")))
        fault = f"the text is not valid {name.upper()}" if name else "this is not plain text, nor named .gz or .parquet"
        raise ValueError(f"{source}, line {line}: {fault}; {advice}") from None
    if binary := re.search("[\0-\x06]", text):
        raise ValueError(f"{source} is not plain text, as line {_line(binary)} holds {binary[0]!r}; {advice}")
    if not encoding and name == "Windows-1252" and (first := re.search(r"(?m)^.*[^\0-\x7f].*", text)):
        warn(f"{source} is read as {name}: line {_line(first)} is {quoted(first[0])}; if wrong, set --text.encoding")
    return text


def _json_rows(source: str, text: str, warn: Warn) -> Iterator[Row]:
    """Reads objects or strings, in sequence or in one list."""
    if latex := _UNESCAPED_LATEX.search(text):
        warn(f"{source}, line {_line(latex)}: JSON reads {latex[0]} as an escape; in LaTeX, double each backslash")
    unit, decoder = f"{source}, line", json.JSONDecoder(strict=False)
    listed = re.match(rf"{_GAP.pattern}\[", text)
    line, start, end = 1, 0, listed.end() if listed else 0
    while (gap := _GAP.match(text, end)) and (listed or gap.end() < len(text)):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        if listed and text.startswith("]", start) and _GAP.fullmatch(text, start + 1):
            return
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{unit} {line}: this is not valid JSON ({error}); {_JSON_ADVICE}") from None
        if not isinstance(value, str | dict):
            raise ValueError(f"{unit} {line}: {quoted(json.dumps(value))} is no goal; {_JSON_ADVICE}")
        if isinstance(value, str) or any(cell not in (None, "") for cell in value.values()):
            yield Row(unit, line, {"prompt": value} if isinstance(value, str) else value)


def _line(found: re.Match[str]) -> int:
    return found.string.count("\n", 0, found.start()) + 1
