"""The notes of a run's checkpoints, which of them it keeps, and finding one again."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from magellax.engine.checkpoint import Checkpoints, Notes, Restored
from magellax.experiments.storage.budget import CLOCKS, EPISODES
from magellax.experiments.storage.folder import CHECKPOINTS
from magellax.experiments.storage.metrics import Line

Choice = int | Literal["best"] | None
"""A count on the run's clock, the best evaluation, or None for the newest."""

_MAX_LISTED = 20


class Progress(NamedTuple):
    """The host's counters, saved with each checkpoint. A time or a length is on the run's clock."""

    lines: int = 0  # in metrics.jsonl
    evaluated_at: int = 0
    changes: int = 0  # goal changes made
    seconds: float = 0.0
    compile_seconds: float = 0.0
    step_bytes: int = 0  # the compiled step's arguments and working memory
    episodes: int = 0  # when it was saved
    env_steps: int = 0  # likewise
    extra_episodes: int = 0  # that the curriculum has played, and a budget of steps has paid for
    extra_steps: int = 0  # their cost
    milestone: int | None = None  # the multiple of `keep_every` that it was saved for
    length: int | None = None  # that was asked for, if the run had reached it
    best_at: int | None = None  # the evaluation with the highest `objective`, if that state is kept
    best_score: float | None = None  # that objective, unless the goals have changed since

    @classmethod
    def of(cls, notes: Mapping[str, Any]) -> "Progress":
        """Read the counters from a checkpoint's notes."""
        return cls(**{name: notes[name] for name in cls._fields if name in notes})


def reached(restored: Restored, clock: str) -> int:
    """Where a checkpoint is, on its run's clock."""
    return {**restored.notes, EPISODES: int(restored.state.episodes)}[clock]


def retained(newest: int, notes: Mapping[int, Notes], clock: str = EPISODES) -> set[int]:
    """The `newest` checkpoints, those at multiples of `keep_every`, and the best."""
    milestones = {step for step, own in notes.items() if own.get("milestone") is not None}
    return {*list(notes)[-newest:], *milestones, *_best(notes, clock)}


def find_checkpoint(checkpoints: Checkpoints, choice: Choice, clock: str = EPISODES) -> int | None:
    """The number of the chosen checkpoint, or None for the newest. A count may be the one that was asked for."""
    if choice is None:
        return None
    notes = {step: own for step, own in checkpoints.notes().items() if clock in own}
    if choice == "best":
        found = _best(notes, clock)
    else:
        found = [step for step, own in notes.items() if choice in (own[clock], own["milestone"], own["length"])]
    if found:
        return found[-1]
    counts = [str(count) for count in dict.fromkeys(own["milestone"] or own[clock] for own in notes.values())]
    if len(counts) > _MAX_LISTED:
        counts[_MAX_LISTED // 2 : -_MAX_LISTED // 2] = ["..."]
    choices = ", ".join([*counts, *["best"] * len(_best(notes, clock))])
    unit = CLOCKS[clock]
    wanted, flag = ("of its best evaluation", "best True") if choice == "best" else (f"at {choice:,} {unit}", "every")
    raise ValueError(
        f"{checkpoints.folder.parent} has no checkpoint {wanted}, which takes training with --keep-{flag}; "
        + (f"choose from {choices}" if choices else "leave --checkpoint out")
    )


def lost_checkpoint(folder: Path, summary: Line | None, restored: Restored | None) -> str | None:
    """Return a message if the run has finished, and `restored` is not its final checkpoint."""
    if summary is None or (restored and int(restored.state.episodes) >= summary["episodes"]):
        return None
    return (
        f"{folder} finished at {summary['episodes']:,} episodes, but its final checkpoint is missing or damaged; "
        f"restore {folder / CHECKPOINTS}, or train again with another --out"
    )


def _best(notes: Mapping[int, Notes], clock: str) -> list[int]:
    """The checkpoint that the newest names as the best, if it exists."""
    best_at = notes[max(notes)].get("best_at") if notes else None
    found = [step for step, own in notes.items() if best_at is not None and own.get(clock) == best_at]
    return found[:1]
