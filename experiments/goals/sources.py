"""Locates a source of goals, and chooses the reader for its format."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path

from magellax.envs.simulated.missions import babyai_goals
from magellax.experiments.goals.data_sets import folder_files
from magellax.experiments.goals.decoding import decode_lines, read_bytes
from magellax.experiments.goals.entries import Entry, Warn
from magellax.experiments.goals.hub import hub_entries
from magellax.experiments.goals.maths import reasoning_gym_goals
from magellax.experiments.goals.records import json_entries, parquet_entries
from magellax.experiments.goals.settings import TextSettings
from magellax.experiments.goals.tables import find_header, is_table, line_entries, table_entries

GENERATED: dict[str, Callable[[], Mapping[str, Sequence[str]]]] = {
    "babyai": babyai_goals,
    "reasoning-gym": reasoning_gym_goals,
}

_JSON, _TABLES, _PARQUET = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv", ".tab"), (".parquet", ".pq")
SUFFIXES = (*_JSON, *_TABLES, *_PARQUET, ".txt", ".gz", ".xlsx", ".xls")


def is_local(source: str) -> bool:
    """Says whether `source` is a path, existing or not, as opposed to a generator or a data set on the hub."""
    if source in GENERATED:
        return False
    like_an_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[^:/]*){0,2}", source) and not source.lower().endswith(SUFFIXES)
    return not like_an_id or os.path.isdir(source.partition("/")[0])  # noqa: PTH112  # it never raises


def source_entries(source: str, settings: TextSettings, warn: Warn, *, whole: bool = False) -> Iterator[Entry]:
    """With `whole`, each entry of a file or data set has its problem."""
    if source in GENERATED:
        if {settings.column, settings.group_column, settings.prompt_template, settings.encoding} != {None}:
            raise ValueError(f"{source} generates its goals, and has no columns to choose from and no encoding")
        goals = ((text, group) for group, texts in GENERATED[source]().items() for text in texts)
        return (Entry(f"{source}, goal", number, *goal) for number, goal in enumerate(goals, 1))
    if is_local(source):
        return path_entries(Path(source), settings, warn, whole=whole)
    return hub_entries(source, settings, warn, whole=whole)


def path_entries(
    path: Path, settings: TextSettings, warn: Warn, *, notation: bool = False, whole: bool = False
) -> Iterator[Entry]:
    try:
        size = path.stat().st_size
        if path.is_dir():
            for shard in folder_files(path, warn):
                yield from path_entries(shard, settings, warn, notation=notation, whole=whole)
        elif path.suffix.lower() not in _PARQUET:
            with path.open("rb") as file:
                content = read_bytes(str(path), file, size)
            yield from text_entries(str(path), content, settings, warn, notation=notation, whole=whole)
        elif settings.encoding is not None:
            raise ValueError(f"{path} is read as Parquet, which is always UTF-8; leave --text.encoding out")
        else:
            yield from parquet_entries(path, settings, whole=whole)
    except OSError as error:
        raise ValueError(
            f"{path} cannot be read ({error.strerror}); give a file of goals, a data set's folder, "
            f"a Hugging Face data set's id, or one of {', '.join(GENERATED)}"
        ) from None


def text_entries(
    source: str, content: bytes, settings: TextSettings, warn: Warn, *, notation: bool = False, whole: bool = False
) -> Iterator[Entry]:
    """Chooses the format by the suffix or, if that is unknown, by the first lines.

    With `notation`, goals are in an environment's notation, whose parser rejoins a goal that a spreadsheet has split
    into cells. A table with no header, or with one named column, is then read line by line.
    """
    if content.startswith(b"PAR1") and content.endswith(b"PAR1"):
        raise ValueError(f"{source} is a Parquet file; give it a name that ends in .parquet")
    lines, name = decode_lines(source, content, settings.encoding, warn), source.lower().removesuffix(".gz")
    opening = "".join(islice(filter(str.strip, lines), 3))  # an indented list takes three lines to reach its first key
    if name.endswith(_JSON) or (not name.endswith(_TABLES) and re.match(r'\s*\[?\s*\{\s*"[^"]*"\s*:', opening)):
        return json_entries(source, lines, settings, warn, whole=whole)
    header = find_header(lines, settings)
    wide = header is not None and header.width > 1
    chosen = settings.column is not None or bool(settings.group_column or settings.fields)
    if chosen or ((wide or not notation) and (name.endswith(_TABLES) or is_table(header, lines, settings))):
        return table_entries(source, lines, header, settings, warn, whole=whole)
    return line_entries(source, lines, warn)
