"""Selects distinct goals from a source, and warns of whatever it leaves out or changes."""

import os
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from magellax.engine.settings import check_settings
from magellax.experiments.formatting import counted, quoted
from magellax.experiments.goals.layouts import Goal, Problem, lay_out
from magellax.experiments.goals.rows import Warn
from magellax.experiments.goals.settings import TextSettings
from magellax.experiments.goals.sources import source_rows
from magellax.experiments.storage import folder

Prepare = Callable[[list[Problem]], None]

_NO_SOURCE = "other"  # the group of a goal whose data_source is empty


class Goals(NamedTuple):
    """Distinct goals, in their file's order."""

    texts: list[str]
    groups: list[str] | None  # each goal's, if the file has a group column


def read_goals(source: str | os.PathLike[str], settings: TextSettings | None = None, warn: Warn = folder.warn) -> Goals:
    """Reads the goals of a file, a data set's folder, a Hugging Face data set, "babyai" or "reasoning-gym".

    Ambiguous input raises a ValueError that names its line. `warn` reports what is skipped, merged or guessed.
    """
    goals = select_goals(source, settings or TextSettings(), warn)
    return Goals([goal.text for goal in goals], [goal.group for goal in goals if goal.group] or None)


def select_goals(
    source: str | os.PathLike[str], settings: TextSettings, warn: Warn, prepare: Prepare | None = None
) -> list[Any]:
    """Returns each `Goal` or, with `prepare`, each `Problem`. It sees them all before repeats are left out."""
    check_settings("text", settings)
    rows = source_rows(source, settings, warn, whole=prepare is not None)
    goals: Iterable[Any] = _in_groups(lay_out(rows, settings, whole=prepare is not None), settings.groups, warn)
    if prepare:
        prepare(goals := list(goals))
    if not (kept := within_length(_distinct(goals, warn), settings, warn)):
        raise ValueError(f"{source} has no goals; give a file with one or more")
    return kept


def within_length(goals: Iterable[Goal], settings: TextSettings, warn: Warn) -> list[Goal]:
    """Applies `settings.overlong`. A goal that is cut keeps its whole text, as only the model reads less."""
    goals = list(goals)
    if empty := next((goal for goal in goals if not goal.text.strip()), None):
        raise ValueError(f"{empty.place}: the goal's text is empty; fill it in, or remove it")
    if not (overlong := [goal for goal in goals if len(goal.text) > settings.longest]):
        return goals
    found = (
        f"{overlong[0].place} is the first of {counted(len(overlong), 'goal')} over {settings.longest:,} characters "
        f"(the longest has {max(len(goal.text) for goal in overlong):,})"
    )
    if settings.overlong == "refuse":
        raise ValueError(f"{found}; raise text.longest, or set text.overlong to drop or, except for problems, to cut")
    if settings.overlong == "drop":
        warn(f"{found}; such goals are left out")
        return [goal for goal in goals if len(goal.text) <= settings.longest]
    alike = len(overlong) - len({goal.text[: settings.longest] for goal in overlong})
    harm = f", and so cannot tell {alike:,} of them from another" if alike else ""
    warn(f"{found}; the model reads only that many{harm}")
    return goals


def _distinct(goals: Iterable[Goal], warn: Warn) -> Iterator[Goal]:
    """Yields the first goal with each text."""
    seen: dict[str, Goal] = {}
    example, count = "", 0
    for goal in goals:
        earlier = seen.setdefault(goal.text, goal)
        if earlier is goal or not goal.text:  # `within_length` refuses an empty one
            yield goal
        elif earlier.group != goal.group and not goal.by_source:  # sources often overlap
            raise ValueError(
                f"{goal.place}: {quoted(goal.text)} is in the group {goal.group!r}, but in {earlier.group!r} at "
                f"{earlier.place}; remove one of them"
            )
        else:
            example, count = example or f"{goal.place} repeats {earlier.place}, {quoted(goal.text)}", count + 1
    if count:
        warn(f"{example}; each goal is kept once, which leaves out {counted(count, 'repeat')}")


def _in_groups(goals: Iterable[Goal], wanted: tuple[str, ...], warn: Warn) -> Iterator[Goal]:
    """Keeps the `wanted` groups, or all, and merges names that differ only in case, spacing or a final full stop."""

    def key(group: str) -> str:
        return " ".join(unicodedata.normalize("NFKC", group).casefold().split()).rstrip(".")

    spelled = {key(group): group for group in wanted}
    if len(spelled) < len(wanted):
        raise ValueError("text.groups names a group twice; name each once")
    known: dict[str, str] = {}  # maps each spelling in the file to its group's name
    ungrouped, others = None, 0
    for goal in goals:
        if written := goal.group or (_NO_SOURCE if goal.by_source else None):
            if written not in known:
                known[written] = spelled.setdefault(key(written), written)
                if known[written] != written:
                    warn(f"{goal.place}: the group {written!r} is taken to be {known[written]!r}")
            goal.group = known[written]
        if wanted and goal.group not in wanted:
            others += 1
            continue
        ungrouped = ungrouped or (None if goal.group else goal)
        if ungrouped and known:
            raise ValueError(
                f"{ungrouped.place}: {quoted(ungrouped.text)} has no group, and other goals do; give it one, or "
                "ignore the groups with --text.group-column ''"
            )
        yield goal
    if missing := [group for group in wanted if group not in known.values()]:
        found = ", ".join(map(quoted, list(known)[:20])) or "none"
        raise ValueError(f"no goal is in the group {missing[0]!r}; the groups are {found}. Correct text.groups")
    if others:
        warn(f"left out {counted(others, 'goal')} outside the groups {', '.join(wanted)}")
