"""Goals from the command line or from text files, as editors and spreadsheets save them."""

import codecs
import contextlib
import csv
import os
import sys
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from magellax.envs import Environment

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_HEADERS = ("goal", "goals")


def read_goals(arguments: Sequence[str], env: Environment) -> list[str]:
    """Each argument is a goal, a file of goals, or - for standard input. A bad goal is named with its place."""
    goals = []
    for argument in arguments:
        for place, text in _entries(argument):
            try:
                goals.append(_goal(text, env))
            except ValueError as error:
                raise ValueError(f"{place}: {error}") from None
    if not goals:
        raise ValueError("there are no goals to predict; give some, or a text file with one a line")
    return goals


def _goal(text: str, env: Environment) -> str:
    """A spreadsheet quotes a goal, or splits it at its commas and saves the cells with its own separator."""
    for separator in ",;\t":
        with contextlib.suppress(ValueError, csv.Error):
            cells = [cell.strip() for cell in next(csv.reader([text], delimiter=separator))]
            if cells != [text] and ('"' in text or separator != ","):
                return env.format_goal(env.parse_goal(", ".join(cells)))
    return env.format_goal(env.parse_goal(text))


def _entries(argument: str) -> Iterator[tuple[str, str]]:
    if argument == "-":
        yield from _lines("standard input", sys.stdin.buffer.read())
    elif os.path.exists(argument):  # noqa: PTH110  # Path.exists raises for a goal too long to be a file's name
        try:
            yield from _lines(argument, Path(argument).read_bytes())
        except OSError as error:
            raise ValueError(f"{argument} cannot be read ({error.strerror}); give a text file of goals") from error
    else:
        yield "neither a file nor a goal", argument


def _lines(source: str, content: bytes) -> Iterator[tuple[str, str]]:
    first = True
    for number, line in enumerate(_decode(source, content).splitlines(), 1):
        visible = "".join(letter for letter in line if unicodedata.category(letter) != "Cf")
        text = unicodedata.normalize("NFKC", visible).strip(" \t,;\x1a")  # spreadsheets pad rows with separators
        if not text.strip('",;') or text.startswith(("#", "```", "sep=")):
            continue
        if not (first and text.strip('"').lower() in _HEADERS):
            yield f"{source}, line {number}", text
        first = False


def _decode(source: str, content: bytes) -> str:
    marked = [encoding for mark, encoding in _MARKS.items() if content.startswith(mark)]
    for encoding in marked[:1] or ["utf-8", "cp1252"]:
        try:
            text = content.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text
    raise ValueError(f"{source} is not plain text; save it as UTF-8, with one goal a line")
