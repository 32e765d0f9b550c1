"""From a file's bytes to its lines."""

import codecs
import gzip
import re
import zlib

from magellax.experiments.goals.entries import Warn, quoted

_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_UTF8_LETTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}")
_BINARY = re.compile("[\0-\x06]")


def decode_lines(source: str, content: bytes, warn: Warn) -> list[str]:
    """Lines without their ends. Only CR and LF end a line, as other separators can be part of a goal."""
    if content.startswith(b"\x1f\x8b"):
        try:
            content = gzip.decompress(content)
        except (OSError, EOFError, zlib.error) as error:
            raise ValueError(f"{source} is a damaged gzip file ({error}); restore it") from None
    text = _decode(source, content, warn).rstrip("\0\x1a").lstrip("\ufeff")
    if binary := _BINARY.search(text):
        line = text.count("\n", 0, binary.start()) + 1
        raise _not_text(source, f" (line {line} holds the byte {ord(binary[0])})")
    return re.split(r"\r*\n|\r", text) if "\r" in text else text.split("\n")


def _decode(source: str, content: bytes, warn: Warn) -> str:
    encoding = next((encoding for mark, encoding in _MARKS.items() if content.startswith(mark)), None)
    even, odd = content[:200:2], content[1:200:2]
    if encoding is None and (0 in even) != (0 in odd) and 2 * (even + odd).count(0) > len(odd):
        encoding = "utf-16-be" if 0 in even else "utf-16-le"  # with no mark: half of each Latin letter is zero
    try:
        return content.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        if encoding is None and b"\0" in content:
            raise _not_text(source) from None
        line = len((content[: error.start] + b".").splitlines())
    if encoding is None and not _UTF8_LETTER.search(content):
        text = content.decode("cp1252", errors="replace")
        if "\ufffd" not in text:
            shown = quoted(content.splitlines()[line - 1].decode("cp1252"))
            warn(f"{source} is not UTF-8, and is read as Windows-1252: line {line} is {shown}")
            return text
    raise ValueError(f"{source}, line {line}: the text is not valid {encoding or 'UTF-8'}; save the file as UTF-8")


def _not_text(source: str, why: str = "") -> ValueError:
    return ValueError(f"{source} is not plain text{why}; save it as CSV, TSV, JSON Lines, Parquet or text")
