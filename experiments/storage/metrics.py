"""Reading metrics.jsonl, and what follows from its lines."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from magellax.experiments.storage.folder import METRICS, RunFolder

Line = dict[str, Any]

MASTERY_SUCCESS, MASTERY_STREAK, MASTERY_EPISODES = 0.9, 3, 256
IMPOSSIBLE = "impossible"


def read_lines(folder: RunFolder, name: str = METRICS) -> Iterator[Line]:
    """Every whole line. A last one with no end is still being written, or was cut by a kill."""
    if not folder.has(name):
        return
    with (folder.path / name).open("rb") as file:
        for number, text in enumerate(file, 1):
            if not text.endswith(b"\n"):
                return
            try:
                line = json.loads(text)
            except ValueError as error:
                raise ValueError(f"line {number} of {file.name} is not valid JSON; restore the file") from error
            if not isinstance(line, dict) or "episodes" not in line:
                raise ValueError(f"line {number} of {file.name} is not a record with episodes; restore the file")
            yield line


def names_under(line: Line, prefix: str) -> list[str]:
    """The next part of each name that starts with `prefix`: the splits under "success/", say."""
    return list(dict.fromkeys(name.removeprefix(prefix).split("/")[0] for name in line if name.startswith(prefix)))


def mastered_at(
    lines: Iterable[Line], categories: Sequence[str], episodes_each: int, every: int
) -> dict[str, int | None]:
    """For each category, the episodes at the first of three evaluations in a row above 0.9 on the train split.

    A closing line between two scheduled ones does not count, as it may follow the one before by a single update.
    """
    mastered: dict[str, int | None] = dict.fromkeys(categories)
    if episodes_each < MASTERY_EPISODES:  # with 64 episodes, a true 0.86 passes 0.9 one time in five
        return mastered
    streak: Counter[str] = Counter()
    began, period = {}, 0
    for line in lines:
        period, before = line["episodes"] // every, period
        if period == before:
            continue
        for category in categories:
            streak[category] = streak[category] + 1 if line.get(f"success/train/{category}", 0) > MASTERY_SUCCESS else 0
            if streak[category] == 1:
                began[category] = line["episodes"]
            if streak[category] == MASTERY_STREAK and mastered[category] is None:
                mastered[category] = began[category]
    return mastered
