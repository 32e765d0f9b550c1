"""Turns a source's entries into distinct goals, and warns of whatever it leaves out or changes."""

import os
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from magellax.engine.settings import check_settings
from magellax.experiments.formatting import counted, quoted
from magellax.experiments.goals.entries import Entry, Warn
from magellax.experiments.goals.settings import TextSettings
from magellax.experiments.goals.sources import source_entries
from magellax.experiments.parsing import local_path

_NO_SOURCE = "other"  # the group of a goal whose data_source is empty


class Goals(NamedTuple):
    """Distinct goals, in their file's order."""

    texts: list[str]
    groups: list[str] | None  # each goal's, if the file has a group column


def print_warning(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


def read_goals(
    source: str | os.PathLike[str], settings: TextSettings | None = None, warn: Warn = print_warning
) -> Goals:
    """Reads the goals of a file, a data set's folder, a Hugging Face data set, "babyai" or "reasoning-gym".

    Ambiguous input raises a ValueError that names its line. `warn` reports what is skipped, merged or guessed.
    """
    kept = read_entries(source, settings or TextSettings(), warn)
    return Goals([entry.text for entry in kept], [entry.group for entry in kept if entry.group] or None)


def read_entries(
    source: str | os.PathLike[str],
    settings: TextSettings,
    warn: Warn,
    prepare: Callable[[Sequence[Entry]], None] | None = None,
) -> list[Entry]:
    """With `prepare`, the entries have their problems, and it sees them all before repeats are left out."""
    check_settings("text", settings)
    local_path(source)
    name = source if isinstance(source, str) else os.path.abspath(source)  # noqa: PTH100  # a Path is always local
    found = source_entries(name, settings, warn, whole=prepare is not None)
    entries: Iterable[Entry] = _select_groups(found, settings.groups, warn)
    if prepare:
        prepare(entries := list(entries))
    kept = list(within_length(distinct(entries, warn), settings, warn))
    if not kept:
        raise ValueError(f"{name} has no goals; give a file with one or more")
    return kept


def within_length(entries: Iterable[Entry], settings: TextSettings, warn: Warn) -> Iterator[Entry]:
    """Applies `settings.overlong`. A goal that is cut keeps its whole text, as only the model reads less."""
    overlong = []
    for entry in entries:
        if not entry.text.strip():
            raise ValueError(f"{entry.place}: the goal's text is empty; fill it in, or remove it")
        if len(entry.text) > settings.longest:
            overlong.append(entry)
            if settings.overlong == "drop":
                continue
        yield entry
    if not overlong:
        return
    found = (
        f"{overlong[0].place} is the first of {counted(len(overlong), 'goal')} over {settings.longest:,} characters "
        f"(the longest has {max(len(entry.text) for entry in overlong):,})"
    )
    if settings.overlong == "refuse":
        raise ValueError(f"{found}; raise text.longest, or set text.overlong to drop or, except for problems, to cut")
    if settings.overlong == "drop":
        warn(f"{found}; such goals are left out")
    else:
        alike = len(overlong) - len({entry.text[: settings.longest] for entry in overlong})
        harm = f", and so cannot tell {alike:,} of them from another" if alike else ""
        warn(f"{found}; the model reads only that many{harm}")


def warn_of_unknown_tokens(tokenizer: object, tokens: Any, warn: Warn) -> None:
    """`tokens` holds those of all the goals."""
    unknown = getattr(tokenizer, "unknown", None)
    if unknown is not None and (count := int(np.sum(np.asarray(tokens) == unknown))):
        warn(
            f"the model's tokenizer turns text of the goals into {counted(count, 'unknown token')}, so different "
            "goals may look alike to it; use a model whose vocabulary covers them"
        )


def distinct(entries: Iterable[Entry], warn: Warn) -> Iterator[Entry]:
    """Yields the first entry with each text."""
    seen: dict[str, Entry] = {}
    example, count = "", 0
    for entry in entries:
        earlier = seen.setdefault(entry.text, entry)
        if earlier is entry:
            yield entry
        elif earlier.group != entry.group and not entry.by_source:  # sources often overlap
            raise ValueError(
                f"{entry.place}: {quoted(entry.text)} is in the group {entry.group!r}, but in {earlier.group!r} at "
                f"{earlier.place}; remove one of them"
            )
        else:
            example, count = example or f"{entry.place} repeats {earlier.place}, {quoted(entry.text)}", count + 1
    if count:
        warn(f"{example}; each goal is kept once, which leaves out {counted(count, 'repeat')}")


def _select_groups(entries: Iterable[Entry], wanted: tuple[str, ...], warn: Warn) -> Iterator[Entry]:
    """Keeps the `wanted` groups, or all, and merges names that differ only in case, spacing or a final full stop."""

    def key(group: str) -> str:
        return " ".join(unicodedata.normalize("NFKC", group).casefold().split()).rstrip(".")

    spelled = {key(group): group for group in wanted}
    if len(spelled) < len(wanted):
        raise ValueError("text.groups names a group twice; name each once")
    known: dict[str, str] = {}  # maps each spelling in the file to its group's name
    ungrouped, others = None, 0
    for entry in entries:
        if entry.by_source and not entry.group:
            entry = entry._replace(group=_NO_SOURCE)
        if entry.group:
            if entry.group not in known:
                known[entry.group] = spelled.setdefault(key(entry.group), entry.group)
                if known[entry.group] != entry.group:
                    warn(f"{entry.place}: the group {entry.group!r} is taken to be {known[entry.group]!r}")
            entry = entry._replace(group=known[entry.group])
        if wanted and entry.group not in wanted:
            others += 1
            continue
        ungrouped = ungrouped or (None if entry.group else entry)
        if ungrouped and known:
            raise ValueError(
                f"{ungrouped.place}: {quoted(ungrouped.text)} has no group, and other goals do; give it one, or "
                "ignore the groups with --text.group-column ''"
            )
        yield entry
    if missing := [group for group in wanted if group not in known.values()]:
        found = ", ".join(map(quoted, list(known)[:20])) or "none"
        raise ValueError(f"no goal is in the group {missing[0]!r}; the groups are {found}. Correct text.groups")
    if others:
        warn(f"left out {counted(others, 'goal')} outside the groups {', '.join(wanted)}")
