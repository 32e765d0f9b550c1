"""Prepares the answers of a file of problems, before repeated problems are left out."""

import re
from collections.abc import Collection, Mapping, Sequence
from string import ascii_uppercase
from typing import Any

from magellax.experiments.formatting import quoted
from magellax.experiments.goals.answers import answer_column, answers_in, check_answers
from magellax.experiments.goals.entries import Entry, Problem, Warn, name_key
from magellax.experiments.goals.matching import is_right, read_answer, require_verifier
from magellax.experiments.goals.options import right_options
from magellax.experiments.goals.settings import TextSettings

# Where a file of multiple-choice problems has its answers, if not under one of `ANSWER_NAMES`.
_KEY_NAMES = ("answerKey", "correct", "correct_answer", "answer_idx", "answer_index", "label", "target", "gold")
_PROSE_WORDS = 12  # a final answer with more words than this is prose


def prepare_matching(entries: Sequence[Entry], settings: TextSettings, warn: Warn) -> None:
    """Writes each right option in its row as its letter and text, and refuses answers that could not be matched."""
    posed = [(entry, entry.problem) for entry in entries if entry.problem]
    problems = [problem for _, problem in posed]
    rows, given = [problem.row for problem in problems], settings.answer_column
    keys = ("answer", *_KEY_NAMES) if given is None and any(problem.options for problem in problems) else ()
    path = next(filter(None, (answer_column(rows, name) for name in (*keys, given))), None)
    if (path := path or (_take_references(problems) if given is None else None)) is None:
        return
    if {name_key(".".join(path)), name_key(path[0])} & set(map(name_key, settings.fields)):
        raise ValueError(f"text.prompt_template shows the model {'.'.join(path)}; remove it, or double its braces")
    open_ended = [(entry, problem) for entry, problem in posed if not problem.options]
    is_table = any(re.search(r"(?i)\.(?:csv|tsv|txt)\b[^/]*\Z", source) for source in {one.source for one in entries})
    texts = [entry.text for entry, _ in open_ended]
    check_answers(path, [problem.row for _, problem in open_ended], texts, is_table=is_table)
    _name_options([(entry, problem) for entry, problem in posed if problem.options], path)
    _check_agreement(posed, path, matched=True)
    if unread := _unread(posed[0][1], path[0], posed[0][0].group):
        warn(f"the model does not read {', '.join(map(quoted, unread[:20]))}; --text.prompt-template can add a column")
    for row in rows if answer_column(rows, given) != path else ():  # where matching looks first
        row["answer"] = row.get(path[0])


def check_repeats(entries: Sequence[Entry], parameters: Collection[str]) -> None:
    """Refuses equal problems that differ in their answer, or in a column among a reward function's `parameters`."""
    posed = [(entry, entry.problem) for entry in entries if entry.problem]
    for path in filter(None, [answer_column([problem.row for _, problem in posed], None), *zip(parameters)]):
        _check_agreement(posed, path, matched=False)


def _check_agreement(posed: Sequence[tuple[Entry, Problem]], path: Sequence[str], *, matched: bool) -> None:
    """Refuses equal problems that differ at `path`. Answers that will be `matched` may differ in their notation."""
    first: dict[str, tuple[Entry, Mapping[str, Any]]] = {}
    for entry, (row, *_) in posed:
        earlier, other = first.setdefault(entry.text, (entry, row))
        if earlier is entry:
            continue
        answers, wanted = answers_in(row, path), answers_in(other, path)
        same = (answers or row.get(path[0])) == (wanted or other.get(path[0]))
        if not same and not (matched and _covers(answers, wanted) and _covers(wanted, answers)):
            raise ValueError(
                f"{entry.place}: {quoted(entry.text)} has another {'.'.join(path)} than at {earlier.place}; correct or "
                "remove one or, if another column tells them apart, add it with --text.prompt-template"
            )


def _take_references(problems: Sequence[Problem]) -> tuple[str, ...] | None:
    """Finds the answers of a file that has no column named for them, and writes them in its rows."""
    references = [problem.references for problem in problems]
    names = dict.fromkeys(name for own in references for name in own)
    if (path := next(filter(None, (answer_column(references, name) for name in names)), None)) is None:
        return None
    answers = [answer for own in references for answer in answers_in(own, path)]
    if 2 * sum(len(read_answer(answer).text.split()) > _PROSE_WORDS for answer in answers) > len(answers):
        raise ValueError(
            f"the {path[0]} of most problems is prose with no final answer, which no completion would match; "
            "name a column of answers with --text.answer-column, or score completions with --reward module:function"
        )
    for problem in problems:
        problem.row[path[0]] = problem.references.get(path[0])
    return path


def _name_options(posed: Sequence[tuple[Entry, Problem]], path: Sequence[str]) -> None:
    posed = [(entry, problem) for entry, problem in posed if answers_in(problem.row, path)]
    cells = []  # the mapping that holds each answer
    for _, problem in posed:
        cells.append(problem.row)
        for key in path[:-1]:
            cells[-1] = cells[-1][key]
    named = right_options(
        [entry.place for entry, _ in posed],
        [problem.options for _, problem in posed],
        [answers_in(problem.row, path) for _, problem in posed],
        indices=all(isinstance(cell[path[-1]], int) for cell in cells),
    )
    for (entry, problem), cell, names in zip(posed, cells, named, strict=True):
        lettered = zip(ascii_uppercase, problem.options.values(), strict=False)
        if len(right := {text: letter for letter, text in lettered if letter in names}) > 1:
            raise ValueError(
                f"{entry.place}: {'.'.join(path)} lists several options, and each alone would earn 1; give --reward "
                "or, if all are needed, move the options into the problem's text and write one answer, as "
                f"{quoted(', '.join(right.values()))}"
            )
        cell[path[-1]] = names


def _covers(answers: Sequence[str], others: Sequence[str]) -> bool:
    """Says whether each of `others` would be paid for, so that 4 agrees with 4.0 and with a worked solution."""
    require_verifier()
    return all(any(is_right(answer, rf"\boxed{{{read_answer(other).text}}}") for answer in answers) for other in others)


def _unread(problem: Problem, answer: str, group: str | None) -> list[str]:
    known = {*problem.read, answer, "prompt"}
    return [name for name, cell in problem.row.items() if name not in known and cell not in (None, "", group)]
