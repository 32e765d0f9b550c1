"""The default reward. Each case is the file's answer and a completion."""

import time
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from functools import partial

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from magellax.envs.problems import Problems
from magellax.experiments.goals.answers import matching_reward
from magellax.experiments.goals.matching import formulas
from magellax.experiments.goals.matching.comparing import is_any_right, is_right
from magellax.models.pretrained.tokenizer import PretrainedTokenizer
from tests.experiments.goals.replies import RIGHT, WRONG


def cases(table):
    return [(answer, completion) for answer, completions in table.items() for completion in completions]


def test_right_answers_are_paid():
    assert [case for case in cases(RIGHT) if not is_right(*case)] == []


def test_wrong_hedged_and_unfinished_answers_are_not():
    assert [case for case in cases(WRONG) if is_right(*case)] == []


WRAPPINGS = [
    "{}", "The answer is {}.", "The answer is **{}**", "**Answer:** {}", "Final answer: ${}$", "#### {}",
    "\\boxed{{{}}}", "\\[\n\\boxed{{{}}}\n\\]", "So we get $\\boxed{{\\text{{{}}}}}$.", "<answer>{}</answer>",
    "<answer>\n{}\n</answer>", "The answer is {}, because nothing else fits.",
    "Thus, the final answer is \\({}\\).\n\nI hope that this helps.",
]  # fmt: skip
WORKING = ["", "<think>Is it \\boxed{3}? Or B?</think>\n", "#### Step 1: Add\nWe have 2 + 3 = 5 of them.\n\n"]
KINDS = [
    st.integers(-(10**7), 10**7).flatmap(lambda number: st.sampled_from([f"{number}", f"{number:,}"])),
    st.integers(-9999, 9999).map(lambda number: f"{number / 100:.2f}"),
    st.builds(Fraction, st.integers(-50, 50), st.integers(2, 50)).map(str),
    st.builds("{}\\sqrt{{{}}}".format, st.integers(2, 4), st.sampled_from([2, 3])),
    st.sampled_from("ABCDE"),
    st.sampled_from(["yes", "no"]),
    st.sampled_from(["Paris", "New York", "red", "well-known"]),
    st.permutations(["ant", "bee", "cow"]).map(", ".join),
]


@settings(derandomize=True, deadline=None, max_examples=400)
@given(
    st.one_of(st.lists(kind, min_size=2, max_size=2, unique_by=lambda text: text.replace(",", "")) for kind in KINDS),
    st.sampled_from(WORKING),
    st.sampled_from(WRAPPINGS),
    st.sampled_from(["{} or {}", "{}, or maybe {}", "{} and {}", "{}, {}"]),
)
def test_a_right_answer_earns_1_in_any_wrapping_and_a_changed_or_hedged_one_0(answers, working, wrapping, hedge):
    right, other = answers
    assert is_right(right, working + wrapping.format(right))
    for wrong in (other, hedge.format(right, other), hedge.format(other, right)):
        assert not is_right(right, working + wrapping.format(wrong))
    assert not is_right(right, working + "<think>" + wrapping.format(right))


def test_a_named_letter_decides_over_the_text_of_its_option():
    replies = ["C", "14", "C. 14", "B. 14", "A. 12\nB. 13\nC. 14", "The answer is B.\nIt cannot reach 14"]
    assert [is_any_right(["C", "14"], reply) for reply in replies] == [True, True, True, False, False, False]


@pytest.mark.parametrize("answer", ["7", "x+1", "C", "yes", "cat"])
def test_no_completion_stalls_it(answer):
    pieces = [
        "#",
        "{",
        "(",
        "\\boxed{",
        "<answer>",
        "9",
        "9^",
        "1,",
        "1 ",
        "* ",
        "**",
        "\n",
        " ",
        "A ",
        "answer is ",
        "=",
    ]
    long = [piece * (4000 // len(piece)) for piece in pieces]
    long += ["9" * 100_000, "9^9^9^9", "9^{9^{9^{9}}}", "1/0", "1e999999999", "\0"]
    started = time.process_time()
    for text in long:
        assert not is_right(answer, text)
        assert not is_right(answer, f"\\boxed{{{text}}}")
    assert time.process_time() - started < 10


FRAGMENTS = [
    *"0179,. -/%{}()=#*$AxC\n",
    "\\boxed{",
    "\\frac",
    "\\approx",
    "<answer>",
    "</answer>",
    " or ",
    "answer is ",
    "²",
]


@settings(derandomize=True, deadline=None, max_examples=500)
@given(st.sampled_from(["7", "1/3", "9%", "C", "no", "cat"]), st.lists(st.sampled_from(FRAGMENTS) | st.characters()))
def test_any_text_before_a_thought_ends_changes_nothing_and_none_crashes_it(answer, pieces):
    text = "".join(pieces)
    assert is_right(answer, f"{text}</think>{answer}")
    assert is_right(answer, text) == is_right(answer, f"<think>{answer}</think>{text}")


def test_a_formula_that_never_ends_is_stopped_off_the_main_thread_too(monkeypatch):
    monkeypatch.setattr(formulas, "_SECONDS", 1)
    replies = [r"\boxed{(9 \cdot 9999)^{9999 \cdot 9999 \cdot 9999}}", r"\boxed{1 + y}"]
    with ThreadPoolExecutor(1) as pool:
        assert list(pool.map(partial(is_right, "y+1"), replies, timeout=120)) == [False, True]


def test_thinking_that_the_template_opened_must_be_closed():
    rows = [{"prompt": text, "answer": "4"} for text in ("2+2?", "1+3?")]
    prompts = ("2+2?<think>\n", "1+3?<think>\n\n</think>\n")
    listed = Problems.listed({"all": ["2+2?", "1+3?"]}, "p", 0.0)
    env = Problems(*listed, rows, prompts, matching_reward(rows, listed[0], None), None)
    found = env.judge(np.array([[0], [0], [1]]), [r"\boxed{4}", "So</think>4", "4"], [[], [], []])
    assert found.tolist() == [0, 1, 1]


def test_tags_are_decoded_even_as_special_tokens(tmp_path):
    words = ["a", "<think>", "</think>", "<|end|>"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "a"))
    tokenizer.add_special_tokens(words[1:])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert PretrainedTokenizer(tmp_path / "tokenizer.json").decode([1, 0, 2, 0, 3]) == "<think> a </think> a"
