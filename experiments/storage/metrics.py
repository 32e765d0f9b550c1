"""The checksummed logs metrics.jsonl and audit.jsonl, and statistics derived from the metrics."""

import codecs
import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from magellax.experiments.storage import migration
from magellax.experiments.storage.budget import EPISODES
from magellax.experiments.storage.folder import METRICS, SUMMARY, RunFolder, warn

Line = dict[str, Any]

MASTERY_SUCCESS, MASTERY_STREAK, MASTERY_EPISODES = 0.9, 3, 256
IMPOSSIBLE, REWARD = "impossible", "reward/train"
TESTED, TESTED_TITLE = ("tested_goals", "tested_episodes"), "goals / episodes"


class LineLog:
    """Appends to a JSON Lines file, after truncating it to `count` lines. `sync` records a checksum of its lines."""

    def __init__(self, folder: RunFolder, name: str, count: int) -> None:
        kept = [f"{json.dumps(line)}\n".encode() for line in islice(read_lines(folder, name), count)]
        if len(kept) < count:
            raise damaged(folder, name)
        self.folder, self.name, self._count, self._hash = folder, name, 0, hashlib.sha256()
        self._write_checksum()  # of no lines, so that a kill never leaves a checksum of lines that are gone
        folder.write(name, b"".join(kept))
        self._count, self._hash = count, hashlib.sha256(b"".join(kept))
        self._write_checksum()

    def add(self, line: Line, *, sync: bool = False) -> None:
        text = f"{json.dumps(line)}\n".encode()
        self.folder.append(self.name, text, sync=False)
        self._count += 1
        self._hash.update(text)
        if sync:
            self.sync()

    def sync(self) -> None:
        self.folder.sync(self.name)
        self._write_checksum()

    def _write_checksum(self) -> None:
        self.folder.write(checksum_of(self.name), f"{self._count} {self._hash.hexdigest()}\n")


def read_lines(folder: RunFolder, name: str = METRICS) -> Iterator[Line]:
    """Yield every complete line. Raise a ValueError if the log has lost or changed lines since the run wrote them."""
    (texts, checked), env = _read_checked(folder, name), folder.env()
    for number, text in enumerate(texts):
        if (line := _parse(text)) is not None:
            yield migration.results(line, env) if name == METRICS else migration.audit_entry(line)
        elif checked is not None and number >= checked:  # a power loss may garble lines that were never synced
            return
        else:
            raise damaged(folder, name)


def checksum_of(name: str) -> str:
    """The name of the file that holds a log's count of synced lines and their SHA-256."""
    return name.removesuffix(".jsonl") + ".checksum"


def damaged(folder: RunFolder, name: str = METRICS) -> ValueError:
    return ValueError(
        f"{folder.path / name} is damaged: it has lost or changed lines. Restore it and its {checksum_of(name)} "
        "from a copy, or continue in a new folder with --branch-from"
    )


def _read_checked(folder: RunFolder, name: str) -> tuple[list[bytes], int | None]:
    """Return a log's complete lines, and how many of them its checksum covers, or None if it has no checksum."""
    stored = _read_bytes(folder, checksum_of(name))  # before the log, which a live run may extend meanwhile
    checksum = re.fullmatch(rb"(\d+) ([0-9a-f]{64})\s*", stored)
    if stored and not checksum:
        warn(f"{folder.path / checksum_of(name)} is damaged, and is ignored")
    summary = folder.read_json(SUMMARY) if name == METRICS and not checksum else None
    content = _read_bytes(folder, name).removeprefix(codecs.BOM_UTF8)  # an editor may add that, or a blank line
    texts = [text + b"\n" for text in content.splitlines() if text]
    if texts and not content.endswith(b"\n") and _parse(texts[-1]) is None:  # still being written, or cut by a kill
        texts.pop()
    if checksum:
        count = int(checksum[1])
        if hashlib.sha256(b"".join(texts[:count])).hexdigest() != checksum[2].decode():
            raise damaged(folder, name)
        return texts, count
    if summary and not (texts and (_parse(texts[-1]) or {}).get("episodes", 0) >= summary["episodes"]):
        raise damaged(folder, name)
    return texts, None


def _read_bytes(folder: RunFolder, name: str) -> bytes:
    return (folder.path / name).read_bytes() if folder.has(name) else b""


def _parse(text: bytes) -> Line | None:
    try:
        line = json.loads(text)
    except ValueError:
        return None
    return line if isinstance(line, dict) and "episodes" in line else None


def names_under(line: Line, prefix: str) -> list[str]:
    """List the distinct path components that follow `prefix` in a line's names, such as the splits in "success/"."""
    return list(dict.fromkeys(name.removeprefix(prefix).split("/")[0] for name in line if name.startswith(prefix)))


def categories_of(line: Line) -> list[str]:
    """The categories whose success a line has, on any split."""
    return list(dict.fromkeys(name.split("/", 2)[2] for name in line if name.startswith("success/")))


def tested(line: Line, split: str, categories: Sequence[str]) -> str:
    """How many distinct goals and episodes the success of these categories rests on, as "4 / 64"."""
    goals, episodes = (sum(line.get(f"{name}/{split}/{one}", 0) for one in categories) for name in TESTED)
    return f"{goals:,} / {episodes:,}" if episodes else "-"


def mastered_at(
    lines: Iterable[Line], categories: Sequence[str], episodes_each: int, every: int, clock: str = EPISODES
) -> dict[str, int | None]:
    """Return each category's count on `clock` at the first of three consecutive train-split evaluations above 0.9.

    A final line between two scheduled ones does not count, as it may follow the previous one by a single update.
    """
    mastered: dict[str, int | None] = dict.fromkeys(categories)
    if episodes_each < MASTERY_EPISODES:  # with 64 episodes, a true 0.86 passes 0.9 one time in five
        return mastered
    streak: Counter[str] = Counter()
    began, period = {}, 0
    for line in lines:
        period, before = line[clock] // every, period
        if period == before:
            continue
        for category in categories:
            streak[category] = streak[category] + 1 if line.get(f"success/train/{category}", 0) > MASTERY_SUCCESS else 0
            if streak[category] == 1:
                began[category] = line[clock]
            if streak[category] == MASTERY_STREAK and mastered[category] is None:
                mastered[category] = began[category]
    return mastered
