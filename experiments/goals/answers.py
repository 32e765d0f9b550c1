"""The default reward for a file of problems: whether a completion's final answer is the file's."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from magellax.experiments.chat import message_text
from magellax.experiments.formatting import quoted
from magellax.experiments.goals.entries import find_columns
from magellax.experiments.goals.matching import is_right

ANSWER_NAMES = ("answer", "reward_model.ground_truth", "ground_truth", "solution")  # the first that a file has

_FAILED_CELL = re.compile(r"#+|#(?:N/A|[A-Z/0]+[!?])|=[A-Z]+[\d(].*")  # a spreadsheet's error, or its formula


def answer_column(rows: Sequence[Mapping[str, Any]], given: str | None) -> tuple[str, ...] | None:
    """Returns the column, and any keys below it, that first has a value. Dots separate those in `given`."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    for name in ANSWER_NAMES if given is None else (given,):
        for first, *keys in ([name], name.split(".")):
            for column in find_columns(columns, first, ()):
                if any(answers_in(row, (columns[column], *keys)) for row in rows):
                    return columns[column], *keys
    return None


def answers_in(row: Mapping[str, Any], path: Sequence[str]) -> list[str]:
    """A list in the cell holds several answers that are all right."""
    value: Any = row
    for key in path:
        value = value.get(key) if isinstance(value, Mapping) else None
    listed = value if isinstance(value, list) else [value]
    texts = (np.format_float_positional(one) if isinstance(one, float) else one for one in listed if one == one)
    return [str(one) for one in texts if isinstance(one, str | int) and str(one).strip()]


def check_answers(path: Sequence[str], rows: Sequence[Mapping[str, Any]], texts: Sequence[str]) -> None:
    """Refuses the first answer that no completion could be paid for. `texts` has the problem of each row."""
    for text, row in zip(texts, rows, strict=True):
        for answer in answers_in(row, path):
            if _FAILED_CELL.fullmatch(answer.strip()):
                raise ValueError(
                    f"the problem {quoted(text)} has {quoted(answer)} under {'.'.join(path)}, "
                    "which is a spreadsheet's error or formula; write its value there"
                )


def match_answers(path: Sequence[str], /, completions: Sequence[Any], **columns: Sequence[Any]) -> list[float]:
    """A reward function: 1 for a right final answer, and otherwise 0."""
    texts = (one if isinstance(one, str) else message_text(one[0]) for one in completions)
    wanted = (answers_in({path[0]: cell}, path) for cell in columns[path[0]])
    return [float(any(is_right(one, text) for one in answers)) for answers, text in zip(wanted, texts, strict=True)]
