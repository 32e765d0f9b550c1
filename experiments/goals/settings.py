"""Settings for reading free-text goals."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, Self

from magellax.engine.settings import static

_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")  # as in str.format, but the {} of \boxed{} is text


@dataclass(frozen=True)
class TextSettings:
    """How a file of goals or problems is read from --goals."""

    column: str | None = None
    """The goals' column. None looks for text, goal, prompt, problem, question, instruction, mission or messages."""
    group_column: str | None = None
    """The groups' column. None tries group, category, problem_type, family, topic or data_source; '' uses none."""
    groups: tuple[str, ...] = ()
    """The groups to keep, in the order in which they are learned. With none, all, in order of appearance."""
    longest: int = static(20_000, high=100_000)
    """The maximum characters in a goal. The model pads every goal to the longest, so one long goal slows training."""
    overlong: Literal["refuse", "cut", "drop"] = "refuse"
    """A longer goal is an error (refuse) or, with a warning, is truncated for the model (cut) or removed (drop)."""
    held_out: float = static(0.0, low=0, high=0.9)
    """The share of each group that training never draws. It is evaluated as the split test."""
    encoding: str | None = None
    """The file's encoding, such as cp1251 or shift_jis. None detects UTF-8, UTF-16 or Windows-1252."""
    answer_column: str | None = None
    """The problems' answers. None looks for answer, ground_truth, solution, output and the like, or a last reply."""
    chat_template: bool = True
    """Pose each problem in the model's chat template, if it has one."""
    template_arguments: tuple[str, ...] = ()
    """Variables for that template, each NAME=JSON, such as enable_thinking=false."""
    prompt_template: str | None = None
    """Each goal's text, with columns in braces, as in '{context} {question}'. None joins the usual columns."""
    verbatim: bool = False
    """Take each text as it is: join no column to it, and do not check its answer, its repeats or its length."""

    def __post_init__(self) -> None:
        if self.prompt_template is not None and not self.fields:
            raise ValueError("text.prompt_template names no column; put one in single braces, as in '{question}'")
        if self.fields and (self.column is not None or self.verbatim):
            raise ValueError("text.prompt_template chooses the columns; leave out text.column and text.verbatim")

    @property
    def fields(self) -> list[str]:
        """The names in the braces of `prompt_template`."""
        return list(filter(None, _FIELD.findall(self.prompt_template or "")))

    @property
    def text_columns(self) -> list[str]:
        """The names to try for the text column, if any is given. A template's first field may be a key in a column."""
        if fields := self.fields:
            return [fields[0], fields[0].partition(".")[0]]
        return [] if self.column is None else [self.column]

    def for_queries(self, column: str | None = None, encoding: str | None = None) -> Self:
        """The settings for goals that a run is asked about. They have no groups, and a long one is cut, not dropped."""
        return replace(
            self,
            column=column,
            encoding=encoding,
            group_column="",
            overlong="cut" if self.overlong == "drop" else self.overlong,
            prompt_template=self.prompt_template if column is None else None,
        )

    def filled(self, values: Mapping[str, str]) -> str:
        return _FIELD.sub(lambda match: values[match[1]] if match[1] else match[0][0], self.prompt_template or "")
