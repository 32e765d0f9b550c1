"""The reasoning tasks, against plain Python."""

import re

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from magellax.envs import Reasoning, spell
from magellax.envs.reasoning import rules
from magellax.envs.testing import check_environment
from magellax.envs.written import symbols

ENV = Reasoning()
GOALS = ENV.goal_space()
verify, solution = jax.jit(ENV.verify), jax.jit(jax.vmap(rules.solution))
lists = st.lists(st.integers(0, 9), min_size=2, max_size=8).map(lambda digits: list(map(str, digits)))


def reward(question, answer):
    spelled = symbols(ENV.alphabet, answer)
    return float(verify(ENV.parse_goal(question), np.pad(np.int32(spelled), (0, 20 - len(spelled)))))


def oracle(question, answer):
    verb, *digits = question.split()
    if verb == "Make":
        target, _, *digits = digits
        formed = re.fullmatch(r"\d([-+*]\d)*", answer) and sorted(answer[::2]) == sorted(digits)
        return bool(formed) and eval(answer) == int(target)
    return answer == {"Reverse": "".join(digits[::-1]), "Sort": "".join(sorted(digits))}.get(
        verb, str(sum(map(int, digits)))
    )


@pytest.mark.parametrize(
    ("question", "answer", "right"),
    [
        ("Sort 3 0 3 1", "0, 1, 3, 3", True),
        ("Sort 3 0 3 1", "013", False),
        ("Sort 3 0 3 1", "0133.", False),
        ("Reverse 0 0 7", "700", True),
        ("Reverse 1 2 3 4 5 6 7 8", "876543210", False),
        ("Add 9 9 2", "20", True),
        ("Add 1 2", "03", False),
        ("Add 0 0", "", False),
        ("Make 14 from 3 4 2", "2 + 3 * 4", True),
        ("Make 20 from 3 4 2", "2 + 3 * 4", False),
        ("Make 1 from 9 4 2", "9-2*4", True),
        ("Make 6 from 3 4 2", "4+2", False),
        ("Make 6 from 3 3", "3+3+", False),
        ("Make 12 from 1 2", "12", False),
        ("Make 8 from 1 1 1 1 1 1 1 1", "1+1+1+1+1+1+1+1+0", False),
    ],
)
def test_hand_worked_answers(question, answer, right):
    assert reward(question, answer) == right


@given(lists, st.data())
def test_any_expression_is_judged_as_python_judges_it(digits, data):
    order = data.draw(st.permutations(digits))
    answer = order[0] + "".join(data.draw(st.sampled_from("+-*")) + digit for digit in order[1:])
    question = f"Make {min(abs(eval(answer)), 72)} from {' '.join(digits)}"
    place = data.draw(st.integers(0, len(answer)))
    for one in (answer, answer[:place] + data.draw(st.sampled_from(ENV.alphabet)) + answer[place + 1 :]):
        assert reward(question, one) == oracle(question, one)


def test_every_goal_has_a_solution_and_its_prompt_reads_back():
    rows = ENV.evaluation_goals(GOALS, {"train": 10})["train"]
    assert np.array_equal(jax.jit(jax.vmap(ENV.category))(rows), np.repeat(np.arange(20), 10))
    prompts = np.array(jax.jit(jax.vmap(ENV.prompt))(rows))
    for row, prompt, answer in zip(rows, prompts, np.array(solution(rows)), strict=True):
        question, answer = ENV.format_goal(row), "".join(ENV.alphabet[symbol] for symbol in answer if symbol >= 0)
        assert spell(ENV.phrases, prompt) == f"{question} =" and np.array_equal(ENV.parse_goal(question), row)
        assert oracle(question, answer) and reward(question, answer) == 1


def test_held_out_problems_are_never_trained_on_or_shown_as_examples():
    splits = ENV.evaluation_goals(GOALS, {"train": 4000, "test": 4000})
    examples = np.array(jax.jit(jax.vmap(ENV.example))(jax.random.split(jax.random.key(0), 4000))[0])
    trained, held, shown = ({*map(tuple, rows.tolist())} for rows in (*splits.values(), examples))
    assert not held & (trained | shown)
    assert [sum(row[:2] == (0, 2) for row in rows) for rows in (trained, held)] == [90, 10]
    assert set(examples[:, 1]) == {2, 3, 4} and set(examples[:, 0]) == {0, 1, 2, 3}


@pytest.mark.parametrize(
    "text", ["Sort 1", "Sort 123456789", "Make 73 from 9 9", "Make from 1 2", "Add \u0661 \u0662", ""]
)
def test_bad_notation_is_refused(text):
    with pytest.raises(ValueError, match="is not like"):
        ENV.parse_goal(text)


def test_it_keeps_the_contract_of_an_environment():
    check_environment(ENV)
