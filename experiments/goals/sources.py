"""Reads the rows of any source: a file, a data set's folder, the Hugging Face hub or a generator."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

from magellax.envs.simulated.missions import babyai_goals
from magellax.experiments.goals.data_sets import folder_files, hub_split
from magellax.experiments.goals.formats import JSON, TABLES, text_rows
from magellax.experiments.goals.layouts import Layout
from magellax.experiments.goals.maths import reasoning_gym_goals
from magellax.experiments.goals.rows import Row, Warn
from magellax.experiments.goals.settings import TextSettings
from magellax.experiments.parsing import local_path

GENERATED: dict[str, Callable[[], Mapping[str, Sequence[str]]]] = {
    "babyai": babyai_goals,
    "reasoning-gym": reasoning_gym_goals,
}

_PARQUET = (".parquet", ".pq")
SUFFIXES = (*JSON, *TABLES, *_PARQUET, ".txt", ".gz", ".xlsx", ".xls")


def is_local(source: str) -> bool:
    """Says whether `source` is a path, existing or not, as opposed to a generator or a data set on the hub."""
    like_an_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[^:/]*){0,2}", source) and not source.lower().endswith(SUFFIXES)
    return source not in GENERATED and (not like_an_id or os.path.isdir(source.partition("/")[0]))  # noqa: PTH112


def source_rows(
    source: str | os.PathLike[str], settings: TextSettings, warn: Warn, *, whole: bool = False, notation: bool = False
) -> Iterator[Row]:
    """Unless `whole`, a row may lack the columns that are no part of its goal. `notation` is as in `text_rows`."""
    path = local_path(source)
    name = source if isinstance(source, str) and not is_local(source) else None
    if settings.encoding is not None and (name or path.suffix.lower() in _PARQUET):
        raise ValueError(f"{source} is not a text file, and has no encoding to choose; leave --text.encoding out")
    try:
        if name in GENERATED:
            goals = ({"prompt": text, "group": group} for group, texts in GENERATED[name]().items() for text in texts)
            yield from (Row(f"{name}, goal", *goal) for goal in enumerate(goals, 1))
        elif name:
            split = hub_split(name, warn)
            yield from _column_rows(name, split.column_names, split.select_columns, settings, whole=whole)
        elif path.is_dir():
            for file in folder_files(path, warn):
                yield from source_rows(file, settings, warn, whole=whole, notation=notation)
        else:
            with path.open("rb") as stream:
                if path.suffix.lower() in _PARQUET:
                    yield from _parquet_rows(str(path), stream, settings, whole=whole)
                else:
                    yield from text_rows(str(path), stream, settings, warn, notation=notation)
    except OSError as error:
        raise ValueError(
            f"{source} cannot be read ({error.strerror or error}); give a file of goals, a data set's folder, "
            f"a Hugging Face data set's id, or one of {', '.join(GENERATED)}"
        ) from None


def _parquet_rows(source: str, stream: IO[bytes], settings: TextSettings, *, whole: bool) -> Iterator[Row]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise ValueError(f"reading {source} needs pyarrow: pip install 'magellax[parquet]'") from error

    def records(columns: list[str]) -> Iterator[dict[str, Any]]:
        return (record for batch in file.iter_batches(columns=columns) for record in batch.to_pylist())

    try:
        file = pyarrow.parquet.ParquetFile(stream)
        yield from _column_rows(source, file.schema_arrow.names, records, settings, whole=whole)
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{source} cannot be read as Parquet ({error}); restore it or download it again") from None


def _column_rows(
    source: str, names: list[str], records: Callable[[list[str]], Iterable[Any]], settings: TextSettings, *, whole: bool
) -> Iterator[Row]:
    """Unless `whole`, reads only the columns of the goals, as a data set's others may hold gigabytes of solutions."""
    unit, layout = f"{source}, row", Layout(source, names, settings)
    for number, cells in enumerate(records(names if whole else layout.columns), 1):
        row = Row(unit, number, cells)
        # A published data set cannot be edited, so a row with neither a text nor a group counts as empty.
        if str(cells[layout.text] or "").strip() or (goal := layout.goal(row, whole=False)).text or goal.group:
            yield row
