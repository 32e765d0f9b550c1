"""Reads the goals that a run is asked about, from arguments, files or standard input."""

import contextlib
import csv
import os
import sys
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from magellax.envs import Environment
from magellax.experiments.config import RunConfig
from magellax.experiments.config.choices import environment
from magellax.experiments.goals import TextSettings
from magellax.experiments.goals.formats import text_rows
from magellax.experiments.goals.layouts import Goal, lay_out
from magellax.experiments.goals.reading import within_length
from magellax.experiments.goals.rows import clean
from magellax.experiments.goals.sources import SUFFIXES, source_rows
from magellax.experiments.parsing import local_path
from magellax.experiments.scenarios import FROM_FILE
from magellax.experiments.storage.folder import warn

_ARGUMENT = "argument"


def goals_for(
    config: RunConfig, arguments: Sequence[str], column: str | None, encoding: str | None = None
) -> list[str]:
    """Reads goals for a run. The run's own column and encoding are not used, as they describe another file."""
    env = None if config.env in FROM_FILE else environment(config.env)
    return read_goals(arguments, env, config.text.for_queries(column, encoding))


def read_goals(arguments: Sequence[str], env: Environment | None, settings: TextSettings | None = None) -> list[str]:
    """Each argument is a goal, a file of goals, or - for standard input. A repeated goal is asked about again.

    Goals are in the notation of `env` or, with None, free text. The error for a bad goal names its place.
    """
    settings = settings or TextSettings()
    entries = _entries(arguments, settings, notation=env is not None)
    if env is None:  # a refusal is raised here, where its line is known; the run itself warns of a cut
        goals = [entry.text for entry in within_length(entries, settings, lambda message: None)]
    else:
        goals = [_parsed(entry, env) for entry in entries]
    if not goals:
        raise ValueError("there are no goals; give some, or a file of them")
    return goals


def _entries(arguments: Sequence[str], settings: TextSettings, *, notation: bool) -> Iterator[Goal]:
    for number, argument in enumerate(arguments, 1):
        # With no notation any text is a valid goal, so only its suffix shows that an argument is a mistyped file name.
        like_a_file = not notation and argument.lower().endswith(SUFFIXES)
        if len(argument.split()) == 1:  # a sentence that starts with a URL is a goal
            local_path(argument)
        if argument == "-":
            rows = text_rows("standard input", sys.stdin.buffer, settings, warn, notation=notation)
            yield from lay_out(rows, settings)
        elif like_a_file or os.path.exists(argument):  # noqa: PTH110  # Path.exists raises for a long goal
            yield from lay_out(source_rows(Path(argument), settings, warn, notation=notation), settings)
        else:
            yield Goal(_ARGUMENT, number, clean(argument))


def _parsed(entry: Goal, env: Environment) -> str:
    """Parses a goal in the notation of `env`, even if a spreadsheet has quoted it or split it into cells."""
    visible = "".join(letter for letter in entry.text if unicodedata.category(letter) != "Cf")
    text = unicodedata.normalize("NFKC", visible).strip(" \t,;")
    for separator in ",;\t":
        with contextlib.suppress(ValueError, csv.Error):
            cells = [cell.strip() for cell in next(csv.reader([text], delimiter=separator))]
            if cells != [text] and ('"' in text or separator != ","):
                return env.format_goal(env.parse_goal(", ".join(cells)))
    try:
        return env.format_goal(env.parse_goal(text))
    except ValueError as error:
        place = "neither a file nor a goal" if entry.source == _ARGUMENT else entry.place
        raise ValueError(f"{place}: {error}") from None
