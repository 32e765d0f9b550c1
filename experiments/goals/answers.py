"""The default reward for a file of problems: whether a completion's final answer is the file's."""

import re
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from magellax.experiments.chat import message_text
from magellax.experiments.formatting import quoted
from magellax.experiments.goals.entries import find_columns
from magellax.experiments.goals.finding import open_thinking
from magellax.experiments.goals.matching import are_different, is_any_right, is_right, read_answer

ANSWER_NAMES = ("answer", "reward_model.ground_truth", "ground_truth", "solution")  # the first that a file has

_FAILED_CELL = re.compile(r"#+|#(?:N/A|[A-Z/0]+[!?])|=[A-Z]+[\d(].*")  # a spreadsheet's error, or its formula
_DECIMAL_COMMA = re.compile(r"\W*(?:\d[\d.\s]*,\d\d?|0,\d+)[\s%€]*")
_THOUSANDS = re.compile(r"\W*[1-9]\d{0,2}[.,]\d{3}[\s%€]*")
_GROUPED = re.compile(r"[^\w$£]*[1-9]\d{0,2}(?:,\d{3}|\.\d\d0)[\s%€]*")  # 1,125 and 1.200, but not 1.125
_DECIMAL_POINT = re.compile(r"\W*(?:[\d,]*\.(?:\d\d?|\d{4,})|0\.\d+|\d+,\d{3}[.,][\d.,]+)[\s%€]*")  # or 1,200,000
_ACCOUNTING = re.compile(r"[$€£]? ?\([$€£]? ?\d+(?:[,. ]\d{3})*(?:\.\d+)? ?[%€]?\)")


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


def check_answers(
    path: Sequence[str], rows: Sequence[Mapping[str, Any]], texts: Sequence[str], *, is_table: bool = False
) -> None:
    """Refuses the first answer that is ambiguous or could never be paid. `texts` has the problem of each row."""
    cells = [(text, answers_in(row, path)) for text, row in zip(texts, rows, strict=True)]
    for text, answers in cells:
        if pair := next((pair for pair in combinations(answers, 2) if are_different(*pair)), None):
            raise ValueError(
                f"the problem {quoted(text)} has {' and '.join(map(quoted, pair))} in its list under {'.'.join(path)}, "
                f"and each alone would earn 1; if all are needed, write one text, as {quoted(', '.join(answers))}, "
                "and otherwise give --reward"
            )
    problems = {answer: text for text, answers in cells for answer in answers}
    has_latex = any("\\" in answer for answer in problems)  # there, `3,5` is a list
    comma = None if has_latex else next(filter(_DECIMAL_COMMA.fullmatch, problems), None)
    # A spreadsheet saves numbers as its country writes them, and only the column's other numbers can show how.
    is_unclear = is_table and not has_latex and not any(map(_DECIMAL_POINT.fullmatch, problems))
    for answer, text in problems.items():
        if _FAILED_CELL.fullmatch(answer.strip()):
            fault = "is a spreadsheet's error or formula; write its value there"
        elif comma and _THOUSANDS.fullmatch(answer):
            fault = f"may have decimals or thousands beside {quoted(comma)}; write decimals with a point, and no commas"
        elif is_unclear and _GROUPED.fullmatch(answer):
            fault = "may have decimals or thousands; write it like 1200 or 1.2, with no thousands mark or final zero"
        elif not has_latex and _ACCOUNTING.fullmatch(answer.strip()):
            fault = "may be an accountant's negative number; write it without brackets, and with any minus sign"
        elif not is_right(answer, f"\\boxed{{{read_answer(answer).text}}}"):
            fault = "has no final answer that a completion could match; write only that there, or give --reward"
        else:
            continue
        raise ValueError(f"the problem {quoted(text)} has {quoted(answer)} under {'.'.join(path)}, which {fault}")


def match_answers(
    path: Sequence[str], /, completions: Sequence[Any], posed_prompts: Sequence[str] = (), **columns: Sequence[Any]
) -> list[float]:
    """A reward function: 1 for a right final answer, and otherwise 0. `posed_prompts` are what the model read."""
    texts = (one if isinstance(one, str) else message_text(one[0]) for one in completions)
    wanted = (answers_in({path[0]: cell}, path) for cell in columns[path[0]])
    return [
        float(is_any_right(answers, open_thinking(prompt) + text, prompt))
        for answers, text, prompt in zip(wanted, texts, posed_prompts or [""] * len(completions), strict=True)
    ]
