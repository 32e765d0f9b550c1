"""What the question adds to matching: a copy of it earns nothing, and it may give an answer its frame."""

import pytest

from magellax.experiments.goals.matching.comparing import is_right


@pytest.mark.parametrize(
    ("question", "answer", "copy"),
    [
        ("Tom has 10 apples and eats 5. How many are left?", "5", "Tom has 10 apples and eats 5."),
        ("Simplify 6/8.", "3/4", r"\boxed{\frac{6}{8}}"),
        ("Write 0.75 as a fraction.", "3/4", r"\boxed{0.75}"),
        ("Write 3/4 as a decimal.", "0.75", "The answer is 3/4"),
        ("Expand $(x+1)^2$.", "x^2+2x+1", r"\boxed{(x + 1)^{2}}"),
        (r"Simplify \(\sqrt{8}\).", r"2\sqrt{2}", r"\boxed{\sqrt{8}}"),
        ("Which is larger, 1/2 or 2/3?", "2/3", "1/2 or 2/3"),
        ("Tom has 5 apples and gives none away. How many apples has he?", "5", "tom has 5 apples and gives none away"),
        ("Name the city in this text 0:\nParis", "Paris", "name the city in this text 0:\n\nParis"),
        ("Name the city in this text: Paris", "Paris", "Name the city in this text: Paris."),
        ("Is 3 even? Answer yes or no. Default: no", "no", "Answer yes or no. Default: no"),
        ("Which is a gas? If unsure, pick B.", "B", "If unsure, pick B."),
    ],
)
def test_copying_the_question_earns_nothing(question, answer, copy):
    assert not is_right(answer, copy, question)
    assert not is_right(answer, question, question)
    assert not is_right(answer, question.lower(), f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n")
    assert is_right(answer, f"{question}\nThe answer is {answer}", question)


def test_an_answer_that_the_question_shows_is_no_copy():
    assert is_right("Paris", "Paris", "Name the city in this text:\nParis")
    assert is_right("B", "B. The moon is round", "Which is so?\n\nA. The sun is cold\nB. The moon is round")
    assert is_right("the cat sat down", "the cat sat down", "Write this in lower case:\nTHE CAT SAT DOWN")
    worked = "Both readings are possible here. So the answer is (C)."
    assert is_right("C", worked, f"Q: Who is he?\n{worked}\n\nQ: Who is she?")
    assert is_right("good", "The review is good.", "I love it.\nThe review is good.\n\nWhat a fine film.")


def test_text_may_open_a_sentence_that_ends_as_the_question_does():
    question = "Paris is big. What is the capital of France?"
    assert is_right("Paris", "Paris is the capital of France.", question)
    for wrong in (
        "Paris is big.",
        "Paris or Rome is the capital of France.",
        "Paris is the capital of France. Or Rome.",
    ):
        assert not is_right("Paris", wrong, question)


def test_a_scale_that_the_question_asks_in_is_a_unit():
    assert is_right("7", "7 dozen", "How many dozen eggs?")
    assert not is_right("7", "7 dozen", "How many eggs?")
    assert is_right("7", "7 lakh", "How many lakhs of rupees?")
