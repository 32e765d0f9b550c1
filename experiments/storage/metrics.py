"""Reading of metrics.jsonl, and statistics derived from its lines."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from magellax.experiments.storage.folder import METRICS, RunFolder

Line = dict[str, Any]

MASTERY_SUCCESS, MASTERY_STREAK, MASTERY_EPISODES = 0.9, 3, 256
IMPOSSIBLE = "impossible"


def read_lines(folder: RunFolder, name: str = METRICS) -> Iterator[Line]:
    """Yield every complete line. A last line with no newline is still being written, or was cut by a kill."""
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
    """List the distinct path components that follow `prefix` in a line's names, such as the splits in "success/"."""
    return list(dict.fromkeys(name.removeprefix(prefix).split("/")[0] for name in line if name.startswith(prefix)))


def mastered_at(
    lines: Iterable[Line], categories: Sequence[str], episodes_each: int, every: int
) -> dict[str, int | None]:
    """Return each category's episode count at the first of three consecutive train-split evaluations above 0.9.

    A final line between two scheduled ones does not count, as it may follow the previous one by a single update.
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
