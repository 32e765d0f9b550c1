"""Run folders. Files are replaced atomically, so a reader never sees half a file, even after a kill."""

import contextlib
import errno
import fcntl
import itertools
import json
import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from magellax.experiments.parsing import local_path
from magellax.experiments.storage import migration
from magellax.experiments.storage.budget import Budget

FORMAT = 2
CONFIG, METRICS, SUMMARY, REPORT = "config.json", "metrics.jsonl", "summary.json", "report.html"
CHECKPOINTS, EVENTS, AUDIT = "checkpoints", "tensorboard", "audit.jsonl"
FIRST_EMBEDDINGS, LAST_EVALUATION = "diagnostics/first_embeddings.json", "diagnostics/last_evaluation.json"
FIRST_EVALUATION = "diagnostics/first_evaluation.json"
SAMPLES = "diagnostics/episodes_{}.json"  # by the evaluation's number, which is 0 before training
PREVIOUS, PROFILE = "previous", "profile"
# The JSON files that follow from a checkpoint, each with a key that it must have and that key's type.
_DERIVED = {SUMMARY: ("episodes", int), LAST_EVALUATION: ("episodes", int), FIRST_EMBEDDINGS: ("points", dict)}
_DERIVED |= dict.fromkeys((FIRST_EVALUATION, SAMPLES.format("*")), ("episodes", int))
_LOCK = ".lock"


class Busy(ValueError):
    """Another live process holds the folder's lock."""


def warn(message: str) -> None:
    with contextlib.suppress(OSError):  # a closed output must not stop a run
        print(f"warning: {message}", file=sys.stderr)


@dataclass(frozen=True)
class Folder:
    path: Path

    def __post_init__(self) -> None:
        local_path(self.path)

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def write(self, name: str, content: str | bytes | Iterable[str]) -> None:
        target = self.path / name
        draft = target.with_name(f".{os.getpid()}.draft")
        try:
            target.parent.mkdir(exist_ok=True)
            _write(draft, "wb", content)
            draft.replace(target)
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()

    def append(self, name: str, content: str | bytes, *, sync: bool = True) -> None:
        """Append to a file. Without `sync`, the content survives a kill, but perhaps not a power loss."""
        _write(self.path / name, "ab", content, sync=sync)

    def sync(self, name: str) -> None:
        """Wait until all that has been appended to a file is on the disk."""
        self.append(name, b"")

    def write_json(self, name: str, content: Any, indent: int | None = 2) -> None:
        self.write(name, json.dumps(content, indent=indent) + "\n")

    def read_json(self, name: str) -> Any:
        """Parse a JSON file, or return None if it does not exist."""
        try:
            return json.loads((self.path / name).read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return None
        except ValueError as error:
            raise ValueError(f"{self.path / name} is not valid JSON ({error}); restore it from a copy") from error

    def require(self, name: str, content: Mapping[str, Any], keys: Iterable[str]) -> None:
        """Raise a ValueError if `content`, which was read from the file `name`, lacks one of the keys."""
        if missing := [key for key in keys if key not in content]:
            raise ValueError(f"{self.path / name} lacks {', '.join(missing)}; restore it from a copy")

    def is_claimed(self) -> bool:
        """Return whether a live process holds the folder's lock."""
        try:
            with (self.path / _LOCK).open() as lock:
                return not _try_lock(lock, fcntl.LOCK_SH)
        except OSError:
            return False

    def is_blank(self) -> bool:
        return all(entry.name == _LOCK or entry.match(".*.draft") for entry in self.path.glob("*"))

    @contextlib.contextmanager
    def locked(self, activity: str, record: str) -> Iterator[None]:
        """Hold the folder's exclusive lock. The OS releases it however its holder dies.

        If the file `record` does not exist on exit, the folder was never used, and is restored to how it was.
        """
        if self.path.is_file():
            raise ValueError(f"{self.path} is a file; give a folder as --out")
        new = not self.path.exists()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / _LOCK).open("a")
        except OSError as error:
            raise ValueError(f"{self.path} cannot be written ({error.strerror}); give a writable --out") from error
        with lock:
            for _ in range(5):  # `is_claimed` holds the lock for an instant
                if _try_lock(lock, fcntl.LOCK_EX):
                    break
                time.sleep(0.02)
            else:
                raise Busy(f"another process is {activity} in {self.path}; let it end, or stop it")
            try:
                yield
            finally:
                if not self.has(record):
                    with contextlib.suppress(OSError):
                        (self.path / _LOCK).unlink()
                        if new:
                            self.path.rmdir()


class RunFolder(Folder):
    def write_record(self, record: Mapping[str, Any]) -> None:
        self.write_json(CONFIG, {**record, "format": FORMAT})

    def read_record(self) -> dict[str, Any]:
        """Read config.json. Raise a ValueError if the folder is not a run."""
        record = self.read_json(CONFIG)
        if not isinstance(record, dict) or "format" not in record or not isinstance(record.get("settings"), dict):
            raise ValueError(f"{self.path} is not a run; give a folder that `magellax train` made")
        if record["format"] not in range(1, FORMAT + 1):
            raise ValueError(
                f"{self.path} has format {record['format']}, and this version of magellax reads up to {FORMAT}; "
                "use the version that its config.json names"
            )
        return migration.run_record(record)

    def env(self) -> str | None:
        """The run's environment, or None if its config.json cannot say."""
        with contextlib.suppress(ValueError, OSError):
            return self.read_record()["settings"].get("env")
        return None

    def read_full_record(self) -> dict[str, Any]:
        """Read config.json, and also require the keys that reports read."""
        record = self.read_record()
        settings = record["settings"]
        self.require(CONFIG, record, ["versions", "devices"])
        self.require(CONFIG, settings, ["env", "goals", "goal_changes", "model", "curriculum", "learner", "seed"])
        self.require(CONFIG, settings, ["episodes", "branch_from", "evaluation.train", "evaluation.every"])
        if settings["branch_from"] is not None:
            self.require(CONFIG, record, ["parent"])
            self.require(CONFIG, record["parent"], [Budget.of(settings.get).clock])
        return record

    def read_json(self, name: str) -> Any:
        """Parse a JSON file. A derived file that is damaged counts as missing, with a warning."""
        derived = next((_DERIVED[pattern] for pattern in _DERIVED if Path(name).match(pattern)), None)
        if derived is None:
            return super().read_json(name)
        with contextlib.suppress(ValueError):
            content = super().read_json(name)
            key, kind = derived
            if content is None or (isinstance(content, dict) and isinstance(content.get(key), kind)):
                return content and migration.results(content, self.env())
        warn(f"{self.path / name} is damaged, and is ignored")
        return None

    def set_aside(self) -> Path:
        """Copy the run's results to a new folder under previous/, before they are overwritten. Return that folder."""
        number = next(number for number in itertools.count(1) if not self.has(f"{PREVIOUS}/{number}"))
        copy = Folder(self.path / PREVIOUS / str(number))
        copy.path.mkdir(parents=True)
        for pattern in (CONFIG, METRICS, AUDIT, "*.checksum", REPORT, *_DERIVED, f"{EVENTS}/events.*"):
            for path in self.path.glob(pattern):
                copy.write(str(path.relative_to(self.path)), path.read_bytes())
        return copy.path

    def check_usable(self) -> None:
        if self.has(CONFIG):
            self.read_record()
        elif not self.is_blank():
            raise ValueError(f"{self.path} is not empty and is not a run; give a new or empty folder as --out")

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the folder for training, and delete leftover temporary files."""
        self.check_usable()
        with self.locked("training", CONFIG):
            for draft in (*self.path.glob(".*.draft"), *self.path.glob("*/.*.draft")):
                draft.unlink(missing_ok=True)
            yield


def is_run(path: Path) -> bool:
    """Whether it is a run's folder, sound or not. A model's has a config.json too."""
    return (path / _LOCK).exists() or RunFolder(path).env() is not None


def _try_lock(lock: IO[str], kind: int) -> bool:
    try:
        fcntl.flock(lock, kind | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            return False
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):  # some cluster mounts have no locks
            raise
    return True


def _write(path: Path, mode: str, content: str | bytes | Iterable[str], *, sync: bool = True) -> None:
    with path.open(mode) as file:
        for part in [content] if isinstance(content, str | bytes) else content:
            file.write(part if isinstance(part, bytes) else part.encode())
        file.flush()
        if sync:
            os.fsync(file.fileno())
