"""Reads a file's bytes, up to a size limit, and decodes them into lines."""

import gzip
import io
import re
import zlib
from typing import IO

import chardet

from magellax.experiments.formatting import quoted
from magellax.experiments.goals.entries import Warn

MAX_FILE_BYTES = 10**9

# With more candidates, short Western European texts are often taken for another code page.
_CANDIDATES = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_GZIP = b"\x1f\x8b"
_BINARY = re.compile("[\0-\x06]")
_ADVICE = "or name its encoding with --text.encoding"


def read_bytes(source: str, stream: IO[bytes] | gzip.GzipFile, size: int = 0) -> bytes:
    """Reads a whole stream. One that is too large is refused, unread if its `size` is known."""
    content = io.BytesIO()
    while max(size, content.tell()) <= MAX_FILE_BYTES:
        if not content.write(stream.read(1 << 20)):
            return content.getvalue()
    raise ValueError(f"{source} is over the limit of {MAX_FILE_BYTES:,} bytes; keep fewer goals, or save it as Parquet")


def decode_lines(source: str, content: bytes, encoding: str | None, warn: Warn) -> list[str]:
    """Returns the lines without their ends. Only CR and LF end a line, as other separators can be part of a goal."""
    if content.startswith(_GZIP):
        try:
            content = read_bytes(f"{source}, once unpacked,", gzip.GzipFile(fileobj=io.BytesIO(content)))
        except (OSError, EOFError, zlib.error) as error:
            raise ValueError(f"{source} is a damaged gzip file ({error}); restore it") from None
    name = encoding or chardet.detect(content, include_encodings=_CANDIDATES, max_bytes=MAX_FILE_BYTES)["encoding"]
    not_text = f"{source} is not plain text; save it as CSV, TSV, JSON Lines, Parquet or text, {_ADVICE}"
    try:
        text = content.decode(name or "utf-8").rstrip("\0\x1a").lstrip("\ufeff")
    except LookupError:
        raise ValueError(f"text.encoding {name!r} is unknown; give one such as utf-8, utf-16 or cp1252") from None
    except UnicodeDecodeError as error:
        line = len(_split_lines(error.object[: error.start].decode(name or "utf-8", "replace")))
        invalid = f"{source}, line {line}: the text is not valid {str(name).upper()}; save the file as UTF-8, {_ADVICE}"
        raise ValueError(invalid if name else not_text) from None
    if binary := _BINARY.search(text):
        raise ValueError(f"{not_text} (line {len(_split_lines(text[: binary.start()]))} holds {binary[0]!r})")
    lines = _split_lines(text)
    if not encoding and name == "Windows-1252" and not text.isascii():  # any other code page is read as this one
        number, shown = next((number, line) for number, line in enumerate(lines, 1) if not line.isascii())
        warn(f"{source} is read as {name}: line {number} is {quoted(shown)}; if that is wrong, set --text.encoding")
    return lines


def _split_lines(text: str) -> list[str]:
    """CR CR LF is one line end: Python's csv module writes it on Windows. The lookbehind keeps the time linear."""
    return (re.sub(r"\r(?<!\r\r)\r*+\n", "\n", text).replace("\r", "\n") if "\r" in text else text).split("\n")
