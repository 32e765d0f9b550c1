"""Settings for reading free-text goals."""

from dataclasses import dataclass
from typing import Literal

from magellax.engine.settings import static


@dataclass(frozen=True)
class TextSettings:
    """How the goals of a simulated learner are read from --goals."""

    column: str | None = None
    """The column of the goals' text. None looks for text, goal, prompt, problem, question, instruction or mission."""
    group_column: str | None = None
    """The column of their groups. None looks for group, category, problem_type, family or topic; '' uses none."""
    groups: tuple[str, ...] = ()
    """The groups to keep, in the order in which they are learned. With none, all, in order of appearance."""
    longest: int = static(1000, high=100_000)
    """The maximum characters in a goal. The model pads every goal to the longest, so one long goal slows training."""
    overlong: Literal["refuse", "cut", "drop"] = "refuse"
    """A longer goal is an error (refuse) or, with a warning, is truncated for the model (cut) or removed (drop)."""
    held_out: float = static(0.0, low=0, high=0.9)
    """The share of each group that training never draws. It is evaluated as the split unseen_scenes."""
    encoding: str | None = None
    """The file's encoding, such as cp1251 or shift_jis. None detects UTF-8, UTF-16 or Windows-1252."""
