"""The answers of a file of problems: where they are, whether they can be matched, and the reward that matches them."""

import operator
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial, reduce
from itertools import combinations
from typing import Any

import numpy as np

from magellax.envs.problems import Problems
from magellax.experiments.chat import message_text
from magellax.experiments.formatting import counted, quoted
from magellax.experiments.goals.layouts import Problem, parsed
from magellax.experiments.goals.matching.comparing import (
    accepts,
    are_different,
    is_any_right,
    read_answer,
    stated_answer,
)
from magellax.experiments.goals.matching.finding import open_thinking
from magellax.experiments.goals.options import right_options
from magellax.experiments.goals.rows import Warn, find_columns, name_key
from magellax.experiments.goals.settings import TextSettings

Column = tuple[str, ...]  # its name, and any keys below it
Rows = Sequence[Mapping[str, Any]]

_ANSWER_NAMES = ("answer", "reward_model.ground_truth", "ground_truth", "solution")  # the first that a file has
_OPTION_KEYS = ("answerKey", "correct", "correct_answer", "answer_idx", "answer_index", "label", "target", "gold")
_REFERENCES = ("answers", "output", "response", "completion", "target", "last reply")  # of supervised training
_PROSE_WORDS = 12  # a final answer with more words than this is prose

_FAILED_CELL = re.compile(r"#+|#(?:N/A|[A-Z/0]+[!?])|=[A-Z]+[\d(].*")  # a spreadsheet's error, or its formula
_DECIMAL_COMMA = re.compile(r"\W*(?:\d[\d.\s]*,\d\d?|0,\d+)[\s%€]*")
_THOUSANDS = re.compile(r"\W*[1-9]\d{0,2}[.,]\d{3}[\s%€]*")
_GROUPED = re.compile(r"[^\w$£]*[1-9]\d{0,2}(?:,\d{3}|\.\d\d0)[\s%€]*")  # 1,125 and 1.200, but not 1.125
_DECIMAL_POINT = re.compile(r"\W*(?:[\d,]*\.(?:\d\d?|\d{4,})|0\.\d+|\d+,\d{3}[.,][\d.,]+)[\s%€]*")  # or 1,200,000
_ACCOUNTING = re.compile(r"[$€£]? ?\([$€£]? ?\d+(?:[,. ]\d{3})*(?:\.\d+)? ?[%€]?\)")


def matching_reward(rows: Rows, texts: Sequence[str], given: str | None) -> Callable[..., list[float]]:
    """Returns the default reward function. `given` names the column of answers, and `texts` has each row's problem."""
    if (column := _answer_column(rows, given)) is None:
        raise ValueError(
            f"the file of problems has no answers under {given or ' or '.join(_ANSWER_NAMES)}; "
            "name theirs with --text.answer-column, or score completions with --reward module:function"
        )
    if missing := [text for text, row in zip(texts, rows, strict=True) if not _answers(row, column)]:
        raise ValueError(
            f"{quoted(missing[0])} is the first of {counted(len(missing), 'problem')} with no {'.'.join(column)}; "
            "fill those in, or remove them"
        )
    return partial(_match, column)


def prepare_matching(problems: Sequence[Problem], settings: TextSettings, warn: Warn) -> None:
    """Puts the answers where `matching_reward` looks for them, and refuses those that could not be matched."""
    rows, given = [problem.row for problem in problems], settings.answer_column
    has_options = given is None and any(problem.options for problem in problems)
    column = (_find(rows, "answer", *_OPTION_KEYS) if has_options else None) or _answer_column(rows, given)
    if (column := column or (_take_references(problems) if given is None else None)) is None:
        return
    if {name_key(".".join(column)), name_key(column[0])} & set(map(name_key, settings.fields)):
        raise ValueError(f"text.prompt_template shows the model {'.'.join(column)}; remove it, or double its braces")
    _check_answers([problem for problem in problems if not problem.options], column)
    _name_options([problem for problem in problems if problem.options and _answers(problem.row, column)], column)
    _check_agreement(problems, column, matched=True)
    known = {*problems[0].used, column[0], "prompt"}
    if unread := [name for name, cell in rows[0].items() if name not in known and cell not in (None, "")]:
        warn(f"the model does not read {', '.join(map(quoted, unread[:20]))}; --text.prompt-template can add a column")
    for row in rows if _answer_column(rows, given) != column else ():
        row["answer"] = row.get(column[0])


def final_answer(env: Problems, number: int, completion: str) -> str:
    """What a completion answers, for a vote, or "". The right answer only says what kind of thing to look for."""
    if isinstance(env.reward, partial) and env.reward.func is _match:
        answers = _answers(env.rows[number], env.reward.args[0])
    else:
        answers = _answers(env.rows[number], _answer_column([env.rows[number]], None) or ())
    return stated_answer(open_thinking(env.prompts[number]) + completion, answers)


def same_answer(one: str, other: str) -> bool:
    return accepts(one, other) and accepts(other, one)


def check_repeats(problems: Sequence[Problem], parameters: Collection[str]) -> None:
    """Refuses equal problems that differ in their answer, or in a column among a reward function's `parameters`."""
    for column in filter(None, [_answer_column([problem.row for problem in problems], None), *zip(parameters)]):
        _check_agreement(problems, column, matched=False)


def _match(column: Column, /, completions: Sequence[Any], posed_prompts: Sequence[str], **cells: Any) -> list[float]:
    """Gives 1 for a right final answer, and otherwise 0. `posed_prompts` are what the model read."""
    texts = (one if isinstance(one, str) else message_text(one[0]) for one in completions)
    return [
        float(is_any_right(_answers({column[0]: cell}, column), open_thinking(prompt) + text, prompt))
        for cell, text, prompt in zip(cells[column[0]], texts, posed_prompts, strict=True)
    ]


def _answer_column(rows: Rows, given: str | None) -> Column | None:
    return _find(rows, *_ANSWER_NAMES) if given is None else _find(rows, given)


def _find(rows: Rows, *wanted: str) -> Column | None:
    """Returns the first of the `wanted` columns that has a value. Dots may separate a column from keys below it."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    paths = (path for name in wanted for path in ([name], name.split(".")))
    columns = ((name, *keys) for first, *keys in paths for name in find_columns(names, first))
    return next((column for column in columns if any(_answers(row, column) for row in rows)), None)


def _answers(row: Mapping[str, Any], column: Column) -> list[str]:
    """Returns a row's answers. A list in the cell holds several that are all right."""
    value: Any = row
    for key in column:
        value = value.get(key) if isinstance(value, Mapping) else None
    listed = value if isinstance(value, list) else [value]
    texts = (np.format_float_positional(one) if isinstance(one, float) else one for one in listed if one == one)
    return [str(one) for one in texts if isinstance(one, str | int) and str(one).strip()]


def _take_references(problems: Sequence[Problem]) -> Column | None:
    """Finds what a data set for supervised training has its model write, and makes that the answers in its rows."""
    rows = [
        {name: cell for name, cell in problem.row.items() if name not in problem.used} | {"last reply": problem.reply}
        for problem in problems
    ]
    for row in rows:
        row |= {name: _span_texts(parsed(cell)) for name, cell in row.items() if name.casefold() == "answers"}
    if (column := _find(rows, *_REFERENCES)) is None:
        return None
    answers = [answer for row in rows for answer in _answers(row, column)]
    if 2 * sum(len(read_answer(answer).text.split()) > _PROSE_WORDS for answer in answers) > len(answers):
        raise ValueError(
            f"the {column[0]} of most problems is prose with no final answer, which no completion would match; "
            "name a column of answers with --text.answer-column, or score completions with --reward module:function"
        )
    for problem, row in zip(problems, rows, strict=True):
        problem.row[column[0]] = row.get(column[0])
    return column


def _span_texts(cell: Any) -> Any:
    """Reads the texts of answers that, as in SQuAD, come with their places in a passage."""
    return list(map(_span_texts, cell)) if isinstance(cell, list) else cell.get("text") if type(cell) is dict else cell


def _check_answers(problems: Sequence[Problem], column: Column) -> None:
    """Refuses the first answer that is ambiguous or could never be paid."""
    name, owners = ".".join(column), dict[str, Problem]()  # a problem for each distinct answer
    for problem in problems:
        answers = _answers(problem.row, column)
        owners |= dict.fromkeys(answers, problem)
        if pair := next((pair for pair in combinations(answers, 2) if are_different(*pair)), None):
            raise ValueError(
                f"{problem.place}: the list under {name} has {' and '.join(map(quoted, pair))}, and each alone would "
                f"earn 1; if all are needed, write one text, as {quoted(', '.join(answers))}, or else give --reward"
            )
    has_latex = any("\\" in answer for answer in owners)  # there, `3,5` is a list
    comma = None if has_latex else next(filter(_DECIMAL_COMMA.fullmatch, owners), None)
    # A spreadsheet saves numbers as its country writes them, and only the column's other numbers can show how.
    is_unclear = not has_latex and not any(map(_DECIMAL_POINT.fullmatch, owners))
    for answer, problem in owners.items():
        if _FAILED_CELL.fullmatch(answer.strip()):
            fault = "is a spreadsheet's error or formula; write its value there"
        elif comma and _THOUSANDS.fullmatch(answer):
            fault = f"may have decimals or thousands beside {quoted(comma)}; write decimals with a point, and no commas"
        elif is_unclear and _GROUPED.fullmatch(answer) and re.search(r"(?i)\.(csv|tsv|txt)\b[^/]*\Z", problem.source):
            fault = "may have decimals or thousands; write it like 1200 or 1.2, with no thousands mark or final zero"
        elif not has_latex and _ACCOUNTING.fullmatch(answer.strip()):
            fault = "may be an accountant's negative number; write it without brackets, and with any minus sign"
        elif not accepts(answer, answer):
            fault = "has no final answer that a completion could match; write only that there, or give --reward"
        else:
            continue
        raise ValueError(f"{problem.place}: {quoted(problem.text)} has {quoted(answer)} under {name}, which {fault}")


def _name_options(problems: Sequence[Problem], column: Column) -> None:
    """Replaces each answer by the letter and the text of the option that it means."""
    holders = [reduce(operator.getitem, column[:-1], problem.row) for problem in problems]
    named = right_options(
        [problem.place for problem in problems],
        [problem.options for problem in problems],
        [_answers(problem.row, column) for problem in problems],
        indices=all(isinstance(holder[column[-1]], int) for holder in holders),
    )
    for holder, names in zip(holders, named, strict=True):
        holder[column[-1]] = names


def _check_agreement(problems: Sequence[Problem], column: Column, *, matched: bool) -> None:
    """Refuses equal problems that differ in `column`. Answers that will be `matched` may differ in their notation."""

    def covers(answers: list[str], others: list[str]) -> bool:
        return all(any(accepts(answer, other) for answer in answers) for other in others)

    first: dict[str, Problem] = {}
    for problem in problems:
        if (earlier := first.setdefault(problem.text, problem)) is problem:
            continue
        answers, wanted = _answers(problem.row, column), _answers(earlier.row, column)
        same = (answers or problem.row.get(column[0])) == (wanted or earlier.row.get(column[0]))
        if not same and not (matched and covers(answers, wanted) and covers(wanted, answers)):
            raise ValueError(
                f"{problem.place}: {quoted(problem.text)} has another {'.'.join(column)} than at {earlier.place}; "
                "correct or remove one or, if another column tells them apart, add it with --text.prompt-template"
            )
