"""Prepares the answers of a file of problems, before repeated problems are left out."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from magellax.experiments.formatting import quoted
from magellax.experiments.goals.answers import answer_column, answers_in, check_answers
from magellax.experiments.goals.entries import Entry, Problem, Warn, name_key
from magellax.experiments.goals.matching import is_right, read_answer, require_verifier
from magellax.experiments.goals.options import right_options
from magellax.experiments.goals.settings import TextSettings

# Where a file of multiple-choice problems has its answers, if not under one of `ANSWER_NAMES`.
_KEY_NAMES = ("answerKey", "correct", "correct_answer", "answer_idx", "answer_index", "label", "target", "gold")


def prepare_matching(entries: Sequence[Entry], settings: TextSettings, warn: Warn) -> None:
    """Writes each right option in its row as its letter and text, and refuses answers that could not be matched."""
    posed = [(entry, entry.problem) for entry in entries if entry.problem]
    rows, given = [problem.row for _, problem in posed], settings.answer_column
    keys = ("answer", *_KEY_NAMES) if given is None and any(problem.options for _, problem in posed) else ()
    key = next(filter(None, (answer_column(rows, name) for name in keys)), None)
    if (path := key or answer_column(rows, given)) is None:
        return
    if {name_key(".".join(path)), name_key(path[0])} & set(map(name_key, settings.fields)):
        raise ValueError(f"text.prompt_template shows the model {'.'.join(path)}; remove it, or double its braces")
    open_ended = [(entry, problem) for entry, problem in posed if not problem.options]
    check_answers(path, [problem.row for _, problem in open_ended], [entry.text for entry, _ in open_ended])
    _name_options([(entry, problem) for entry, problem in posed if problem.options], path)
    first: dict[str, tuple[Entry, list[str]]] = {}
    for entry, problem in posed:
        earlier, wanted = first.setdefault(entry.text, (entry, answers := answers_in(problem.row, path)))
        if answers != wanted and not (_covers(answers, wanted) and _covers(wanted, answers)):
            raise _disagreement(entry, earlier, ".".join(path))
    if unread := _unread(posed[0][1], path[0], posed[0][0].group):
        warn(f"the model does not read {', '.join(map(quoted, unread[:20]))}; --text.prompt-template can add a column")
    for row in rows if key else ():  # where matching looks first
        row["answer"] = row.get(path[0])


def check_repeats(entries: Sequence[Entry], parameters: Collection[str]) -> None:
    """Refuses equal problems that differ in their answer, or in a column among a reward function's `parameters`."""
    posed = [(entry, entry.problem.row) for entry in entries if entry.problem]
    paths = [answer_column([row for _, row in posed], None) or (), *((name,) for name in parameters)]
    first: dict[str, tuple[Entry, Mapping[str, Any]]] = {}
    for entry, row in posed:
        earlier, wanted = first.setdefault(entry.text, (entry, row))
        for path in filter(None, paths) if earlier is not entry else ():
            if (answers_in(row, path) or row.get(path[0])) != (answers_in(wanted, path) or wanted.get(path[0])):
                raise _disagreement(entry, earlier, ".".join(path))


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
    for cell, names in zip(cells, named, strict=True):
        cell[path[-1]] = names


def _covers(answers: Sequence[str], others: Sequence[str]) -> bool:
    """Says whether each of `others` would be paid for, so that 4 agrees with 4.0 and with a worked solution."""
    require_verifier()
    return all(any(is_right(answer, rf"\boxed{{{read_answer(other).text}}}") for answer in answers) for other in others)


def _unread(problem: Problem, answer: str, group: str | None) -> list[str]:
    known = {*problem.read, answer, "prompt"}
    return [name for name, cell in problem.row.items() if name not in known and cell not in (None, "", group)]


def _disagreement(entry: Entry, earlier: Entry, column: str) -> ValueError:
    return ValueError(
        f"{entry.place}: {quoted(entry.text)} has another {column} than at {earlier.place}; correct or remove one or, "
        "if another column tells them apart, add it with --text.prompt-template"
    )
