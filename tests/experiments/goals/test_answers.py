"""The answers of a file: those that are refused as ambiguous or unpayable, and those that are accepted."""

import json
import re
from functools import partial

import pytest

from magellax.experiments.goals.answers import prepare_matching
from magellax.experiments.goals.layouts import lay_out
from magellax.experiments.goals.matching.comparing import is_right
from magellax.experiments.goals.reading import select_goals
from magellax.experiments.goals.rows import Row
from magellax.experiments.goals.settings import TextSettings
from tests.experiments.goals.replies import RIGHT, WRONG


def check(*answers):
    rows = [Row("row", i, {"question": f"Problem {i}", "answer": one}) for i, one in enumerate(answers)]
    prepare_matching(list(lay_out(rows, TextSettings(), whole=True)), TextSettings(), print)


@pytest.mark.parametrize(
    "answers",
    [("4", "#N/A"), ("4", "#DIV/0!"), ("4", "=SUM(A1:A3)"), ("3,5", "1.200"), ("3,5", "1,200"), ("4", r"So \boxed{}")],
)
def test_an_answer_that_cannot_be_paid_is_refused_by_name(answers):
    with pytest.raises(ValueError, match=re.escape(f"'Problem 1' has {answers[1]!r} under answer")):
        check(*answers)


def prepared(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    settings = TextSettings()
    return select_goals(tmp_path / name, settings, print, partial(prepare_matching, settings=settings, warn=print))


@pytest.mark.parametrize(
    ("cells", "refused"),
    [
        (["12", "1,125", "2,375"], "1,125"),
        (["12", "1.200"], "1.200"),
        (["12", "(200)"], "(200)"),
        (["2.5", "($1,200.50)"], "($1,200.50)"),
        (["2.5", "1,125"], None),
        (["$1,125", "1.125", "(1, 2)"], None),
    ],
)
def test_a_spreadsheets_number_that_has_two_readings_is_refused(cells, refused, tmp_path):
    text = "question;answer\n" + "".join(f"Problem {i};{cell}\n" for i, cell in enumerate(cells))
    if refused:
        with pytest.raises(ValueError, match=re.escape(f"'Problem 1' has {refused!r} under answer")):
            prepared(tmp_path, "p.csv", text)
    else:
        assert [problem.row["answer"] for problem in prepared(tmp_path, "p.csv", text)] == cells


@pytest.mark.parametrize(
    ("row", "mend"),
    [
        ({"answer": [0, 1, 2]}, "0, 1, 2"),
        ({"answer": ["A", "C"]}, "A, C"),
        ({"answer": ["yes", "no"]}, "yes, no"),
        ({"answer": ["A", "C"], "choices": ["2", "4", "5"]}, "A, C"),
    ],
)
def test_a_list_that_cannot_be_one_answer_is_refused_with_a_mend_that_works(row, mend, tmp_path):
    with pytest.raises(ValueError, match=f"each alone would earn 1.*'{mend}'"):
        prepared(tmp_path, "p.jsonl", json.dumps({"question": "Which?"} | row))
    assert is_right(mend, mend)
    assert not any(is_right(mend, item) for item in mend.split(", "))


def test_a_list_of_spellings_is_accepted(tmp_path):
    check(["four", "4", 4.0], ["Paris", "City of Paris"], ["C", "14"], ["1/3", "0.33"], ["1 hour", "60 minutes"])
    row = {"question": "Which?", "choices": ["Rome", "Paris"], "answer": ["B", "B. Paris"]}
    assert prepared(tmp_path, "p.jsonl", json.dumps(row))[0].row["answer"] == ["B", "Paris"]


def test_usual_answers_are_accepted():
    check("3,5", "1 200", "12")
    check("3,5", "1,200", r"\frac12")
    for answer in RIGHT | WRONG:
        check(answer)
