"""Which checkpoints a run keeps, and finding one of them again. Both go by the `Progress` in their notes."""

from collections.abc import Mapping
from typing import Literal

from magellax.engine.checkpoint import Checkpoints, Notes

Choice = int | Literal["best"] | None
"""A count of episodes, the best evaluation, or None for the newest."""

_MAX_LISTED = 20


def retained(newest: int, notes: Mapping[int, Notes]) -> set[int]:
    """The `newest` checkpoints, those at multiples of `keep_every`, and the best."""
    milestones = {step for step, own in notes.items() if own.get("milestone") is not None}
    return {*list(notes)[-newest:], *milestones, *_best(notes)}


def find_checkpoint(checkpoints: Checkpoints, choice: Choice) -> int | None:
    """The number of the chosen checkpoint, or None for the newest. A count may be the one that was asked for."""
    if choice is None:
        return None
    notes = {step: own for step, own in checkpoints.notes().items() if "episodes" in own}
    if choice == "best":
        found = _best(notes)
    else:
        found = [step for step, own in notes.items() if choice in (own["episodes"], own["milestone"], own["length"])]
    if found:
        return found[-1]
    counts = [str(count) for count in dict.fromkeys(own["milestone"] or own["episodes"] for own in notes.values())]
    if len(counts) > _MAX_LISTED:
        counts[_MAX_LISTED // 2 : -_MAX_LISTED // 2] = ["..."]
    choices = ", ".join([*counts, *["best"] * len(_best(notes))])
    wanted, flag = ("of its best evaluation", "best True") if choice == "best" else (f"at {choice:,} episodes", "every")
    raise ValueError(
        f"{checkpoints.folder.parent} has no checkpoint {wanted}, which takes training with --keep-{flag}; "
        + (f"choose from {choices}" if choices else "leave --checkpoint out")
    )


def _best(notes: Mapping[int, Notes]) -> list[int]:
    """The checkpoint that the newest names as the best, if it exists."""
    best_at = notes[max(notes)].get("best_at") if notes else None
    found = [step for step, own in notes.items() if best_at is not None and own.get("episodes") == best_at]
    return found[:1]
