"""How free-text goals are read."""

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
    """The most characters in a goal. The model pads every goal to the longest, so long ones slow all."""
    overlong: Literal["refuse", "cut", "drop"] = "refuse"
    """What becomes of a longer goal: an error, or a warning and the model reading only its start, or its removal."""
    held_out: float = static(0.0, low=0, high=0.9)
    """The share of each group that training never draws. It is evaluated as the split unseen_scenes."""
