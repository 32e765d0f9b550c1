"""The default reward. Each case is the file's answer and a completion."""

import json
import re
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
from magellax.experiments.goals.answers import check_answers, match_answers
from magellax.experiments.goals.grading import prepare_matching
from magellax.experiments.goals.matching import is_any_right, is_right
from magellax.experiments.goals.reading import read_entries
from magellax.experiments.goals.settings import TextSettings
from magellax.models.pretrained.tokenizer import PretrainedTokenizer

RIGHT = {
    "18": [
        "18", "18.0", "18.", "It's 18", "9 * 2 = 18", "9*2=18!", "x = 18", "She makes $18.", r"\boxed{\$18}", "*18*",
        "#### 18.00\nChecked 3 times", "A: 18", "Answer:\n18", "### Final Answer\n\n18 eggs\n\nThat took 2 steps.",
        "The answer is 9 * 2 = 18 dollars, for 2 days.", "The answer is approximately 18.", "It is 18, not 20.",
        "#### Step 1: Count\n3 boxes\n#### Step 2: Multiply\nThere are 18 eggs.",
        "#### 1. Count\n3\n#### 2. Add\nSo 18", "The answer is consistent.\n\nSo there are **18** members.",
        "She sells **18** eggs in 2 days.", "The answer is a multiple of 3.\nTrying each, we find 18.",
        "She makes $18 (from 9 eggs).", "So 18 (9 * 2).", r"\boxed{18 \text{ eggs}}", r"\boxed{18\,\mathrm{cm}^2}",
        r"\boxed{18^\circ}", r"\boxed{18\%}", "18cm", "18 km/h", r"\boxed{\textbf{18}}", r"\boxed{\boxed{18}}",
        r"\boxed {18}", r"$\boxed 18$", r"\fbox{18}", r"\boxed{x=18}",
        r"First \boxed{9}, and twice that is \boxed{18}.", r"\boxed{14} No, that is wrong. It is \boxed{18}",
        "\\[3 \\cdot 3 = \\boxed{9}\\]\n\\[9 \\cdot 2 = \\boxed{18}\\]",
        r"\boxed{18}. The answer is correct, as 18/2 = 9.", "<think>The answer is 5? no</think>\nIt's 18",
        "<answer>\n18\n</answer>", "<answer>9 * 2 = 18</answer>", r"<answer>So we get \boxed{18}.</answer>",
        "<answer>She has 18 eggs.</answer>", "```\n18\n```", "答案是18个。", "\uff11\uff18",
        "1. Take 3 boxes\n2. There are 18 eggs", "- Boxes: 3\n- Eggs: 18", "| Total | 18 |", "the 18th",
        "The answer is 18, and 2 are left over.",
        "18 hours, or 1080 minutes. So the answer is 18 hours, or 1080 minutes.", "He has 3 cats and 18 dogs.",
        "3 + 4 = 7, 25 - 7 = 18", r"\boxed{18} \boxed{18}", '{"answer": 18}', "Total = **18**",
        "The answer is 18.\n\nLet me check: 18 / 2 = 9.", "There are 18 distinct arithmetic sequences.",
        "an 18-year-old", "\\begin{align*}\nx &= 9 \\cdot 2 \\\\\n&= 18\n\\end{align*}",
        "The answer is 18. Do you need more help?", "**Final Answer:** 18", "__18__",
        "Answer:\n3 + 6 = 9 eggs\n9 * 2 = 18 dollars", "<final_answer>18</final_answer>", "<SOLUTION>18</SOLUTION>",
        "18\n\nExplanation: 9 boxes times 2 eggs.", '{"final_answer": 18, "confidence": 0.9}',
        "Total -> 18", "=> 18", "<b>18</b>", "She needs at least 18 boxes.", "<thought>7?</thought>18",
        r"The total is \boxed{18}. Actually, let me double check: 9 * 2 = 18. Yes.",
    ],
    "0.001": [r"\boxed{10^{-3}}", "10^-3"],
    "B": [
        "B. Paris\n\nExplanation: Option A is in Italy, and option C is in Spain.",
        "Option B is correct. Option A is a city in Italy.", "I choose B. Option C lies in Spain.",
        "**B. Paris**\n\nWhy not the others:\nA. Rome: Italy\nC. Madrid: Spain", "B\n\nIt is French, unlike option C.",
        "A. Rome is in Italy.\nB. Paris is in France.\nC. Madrid is in Spain.\nSo B.",
    ],
    "True": ["The statement is true for all integers.", "Yes, it is.", "Yes, that is true."],
    "False": ["No, it is not.", "The claim is false in general."],
    "positive": ["Positive\n\nThe reviewer loved it.", "Positive\n\nExplanation: The acting is great."],
    "A-B-C": ["Answer: A-B-C"],
    "12 Angry Men": ["The answer is 12 angry men."],
    "100 Joules": ["100"],
    "1/2, 1/3, 1/4": [r"\boxed{\frac12, \frac13, 0.25}", "1/2, 1/3 and 1/4"],
    "5 km north": ["5 kilometers north"],
    "30": ["That is a fifth as many, or 150/5=30 dragons.", "$30/hour", "30Mb"],
    "7": ["The answer is seven.", r"\boxed{\text{seven}}", "007"],
    "-6": ["The answer is \u22126", "It is negative 6.", r"\boxed{-\$6}", "$-6$", "**-6**", "x = -6", "(-6)"],
    "3/4": [
        r"\boxed{\frac34}", r"\dfrac{3}{4}", "0.75", ".75", "75%", "¾", "6/8", "3 out of 4", r"\frac{3}{4} \approx 0.8",
    ],
    "-3/4": [r"\boxed{\frac{-3}{4}}", r"\boxed{-\tfrac{3}{4}}", r"\boxed{\frac{3}{-4}}"],
    "3.5": [r"\boxed{3\frac{1}{2}}", "3 1/2", "3½", "7/2", "3,5", "3.50"],
    "1/3": ["0.333333"],
    "7.78": [r"\frac{70}{9} \approx 7.78"],
    "6400": [
        "So she pays $6{,}400$.", r"\boxed{6,\!400}", r"\boxed{6\,400}", "6.4e3", r"6.4 \times 10^{3}", "6.4 thousand",
    ],
    "28%": ["28", "0.28", "28 percent", r"\boxed{28\%}"],
    "5 cm": ["5", "5 centimeters", r"\boxed{5\text{ cm}}"],
    "3,5": ["3.5", r"\boxed{3,5}", r"\boxed{3, 5}", "7/2"],
    "1 200": ["1200", "1,200", r"\boxed{1 200}"],
    "1\u00a0200,50 €": ["1200.5"],
    "1.200,5": ["1200.5"],
    "48 / 2 = 24": ["24"],
    "$y = ax$, where $a$ is any real number, $a < 0$": [
        r"\boxed{y = ax, \text{where } a \text{ is any real number}, a < 0}",
    ],
    "Apollo 11 landed first. It carried 3 men.": [r"\boxed{Apollo 11 landed first. It carried 3 men.}"],
    "1'200": ["1200"],
    "1.2E+3": ["1200"],
    r"\$18": [r"\boxed{18}"],
    "She sold 48/2 = 24.\n#### 1,072": ["It comes to $1072$."],
    "Turn the answer into hours: 120 / 60 = <<120/60=2>>2 hours\nA: 2": ["A: 2"],
    "She sold 48/2 = 24 in May. So she sold 72 clips.": ["72"],
    r"So $x = \boxed{\frac{1}{2}}$.": [r"\boxed{0.5}"],
    r"Thus $x=\boxed{7}$. The answer is unique, and the answer is odd.": [r"\boxed{7}"],
    r"\sqrt{8}": [
        r"<think>3</think><answer>2\sqrt{2}</answer>", "2√2", "It is 2*sqrt(2).", r"\boxed{2\sqrt2 \text{ cm}}",
    ],
    "x^2+1": ["The answer is 1+x^2", "x² + 1", "x**2 + 1", "So $f(x) = x^2 + 1$ for all $x$."],
    r"\frac{\pi}{2}": ["pi/2", "π/2"],
    r"\vec{a}_{1} + \vec{b}_{1}": [r"\boxed{\vec{a}_1+\vec{b}_1}"],
    "2^{10}": ["1024"],
    "2 t": [r"\boxed{2t}"],
    "(1, 2)": [r"\boxed{\left( 1, 2 \right)}", "The point is (1,2)."],
    "$-2,1$": [
        r"\boxed{1, -2}", r"\boxed{1} and \boxed{-2}", r"$x = \boxed{1}$ or $x = \boxed{-2}$", "x = 1 or x = -2",
    ],
    "C": [
        "C", "c", "(C)", "C. 14", "C) Vitamin D", "**C**", "The answer is (C).", "The answer is C) 42",
        "Option C is right.", "The answer is C because I added them.", r"\boxed{C: the tall one}",
        r"\boxed{\textbf{(C)}\ 14}", "Answer: option C", "We get \\boxed{v \\ll c}.\n\n**Answer: C**",
        "A. 12 is small\nB. 13 is odd\nC. 14 fits\n\nSo the answer is C.",
        "The answer is C. Option A is wrong, as is B.", "I choose C, not D.", "<answer>C. Both A and B</answer>",
        "The correct option is **C. A dog**", "A dog barks, so C.", r"\boxed{\text{C}}",
    ],
    "A": ["A", "The answer is A because it fits.", "A: 14", "Answer: A\n\nI hope that helps."],
    "(B) 42": ["B"],
    "no": [
        "No", "No, it is odd.", "No.\n\nThe number is odd.", "The answer is no, because it is odd.",
        r"\boxed{\text{No}}",
    ],
    "Paris": [
        "paris", "The answer is **paris**.", "**Answer:**\nParis", "The capital of France is Paris.", "#### Paris",
        r"\boxed{\text{Paris}}", 'Answer: "Paris"', "The answer is Paris, because it is the capital.", "It's Paris!",
        "The answer is Paris. It lies on the Seine.", "#### Step 1\nThink of France.\n#### Conclusion\nParis",
        "Final Answer: The final answer is Paris. I hope it is correct.", "Answer: Paris\nHope this helps!",
        r"The answer is the city \boxed{Paris}, on the Seine.", "<answer>Paris</answer>",
    ],
    "ant, bee, cow": [
        "ant bee cow", "The answer is ant, bee and cow.", '["ant", "bee", "cow"]', "Sorted:\n- ant\n- bee\n- cow",
    ],
    "1 3 4": [r"\boxed{1, 3, 4}", "The sorted list is [1, 3, 4].", "1\n3\n4"],
    "] }": ["So the answer is ] }.", r"\boxed{] }}", "]}"],
    "10:30": ["The answer is 10:30."],
    "3 PM": ["3 p.m.", "3pm"],
    "E. coli": ["The answer is E. coli."],
    "To be or not to be": ["to be, or not to be"],
}  # fmt: skip

WRONG = {
    "6": [
        "", r"\boxed{\sqrt{6}}", r"\boxed{6 \sqrt{5}}", r"\boxed{6^{3}}", r"\boxed{2^6}", r"\boxed{\pm 6}",
        r"\boxed{.6}", r"\boxed{6!}", r"\boxed{6\pi}", r"\boxed{6 x}", r"\boxed{6\frac12}", r"\boxed{\log 6}",
        r"\boxed{x > 6}", "6³", "√6", "The answer is \u22126", "\u20136", "negative 6", "-**6**", "6x", "6i", "6 pi",
        "1/6", "6/7", "6½", "6:30", "5-6", "A6", "6 million", r"\boxed{6 \text{ thousand}}", "6k", "6 squared",
        "6 and a half", "6 thirds", "the square root of 6", "2 * 3", "12 - 6", "12 minus 6", "We need 6 +", "6 + 1 =",
        r"\boxed{2 + 4}", r"\boxed{\frac{12}{2}}", "12/2", "6**2", "<answer>6 or 7 or 8</answer>",
        "<answer>6\n7</answer>", "<answer>7</answer><answer>6</answer>", "5, 6", "4 5 6", r"\boxed{5} \boxed{6}",
        r"\boxed{6} \boxed{7}", r"\boxed{5} or \boxed{6}", "\\boxed{5}\n\\boxed{6}", r"\boxed{6, 7}",
        r"\boxed{5}. Or maybe it is \boxed{6}", r"\boxed{6} or 7", r"5 or \boxed{6}", r"\boxed{6 \text{ or } 7}",
        "5\n6", "The answer is 6 or 7.", "The answer is 6 (or 7).", "The answer is 6, 7, 8",
        "The answer is 6 apples or 7 apples", "The answer is 6. Maybe 7.", "The answer is 5. The answer is 6.",
        "between 5 and 6", "5 to 6", r"\boxed{6 \text{ or more}}", "6 or more", "more than 6", "The answer is not 6.",
        r"\boxed{\text{not } 6}", "Is it 6?", "x = 5, x = 6", "x = 5 or x = 6", "#### 6\nbut maybe 7",
        "#### 7\nbut maybe 6", "6 at first, so the answer is 7.", r"\boxed{5 \approx 6}", r"\boxed{(5, 6)}",
        r"\boxed{6} No, that is wrong. It is \boxed{}", r"\boxed{6} No, that is wrong.",
        r"\boxed{6}. Actually, it is 7.", r"\boxed{6} Hence the answer is 7.", r"\boxed{6", "<answer>6",
        r"\boxed{6}. Final answer: the total is 7.", r"<think>Perhaps \boxed{6}, but wait",
        r"\boxed{6}</think>It is 7.", "<think>6</think>", "<think>a</think>6<think>",
        "#### Step 5: Count\n3 bags\n#### Step 6: Add\nThere are 9 pears.", "#### 6. Add\nThere are 9 pears.", "Step 6",
        r"\boxed{6 (1 + \sqrt{2})}", r"\boxed{6.0000001}", r"\boxed{6.\overline{6}}", r"\boxed{x \ne 6}",
        r"\boxed{5 <= 6}",
    ],
    "18": [
        "The answer is 18, unless it is 19.", "The answer is 18; otherwise 19.", "The answer is at least 18",
        "At most 18.", "The answer is anything but 18", "The answer is half of 18.", r"\boxed{\text{at least } 18}",
        r"<thought>Perhaps \boxed{18}, but wait", r"<|begin_of_thought|>Perhaps \boxed{18}", "<final_answer>18",
        "<SOLUTION>18 or 19</SOLUTION>", r"\boxed{18 days or 19 hours}", r"\boxed{18 m, 17 cm, 16 kg}",
        r"\boxed{18}. Actually, let me redo this.",
        r"\boxed{18}. Actually, let me check: 9 * 2 = 18, and with 1 more, 19.",
    ],
    "C": [
        "B. Paris\n\nExplanation: Option A is in Italy, and option C is in Spain.",
        "B\n\nIt is French, unlike option C.",
        "Option A is correct. Option C is correct.", "C. Madrid\n\nOn reflection, I choose B.",
        "Answer: A) Rome B) Paris C) Madrid", "The answer is C, unless it is B.", "Anything but C",
    ],
    "yes": ["Yes, but no.", "Yes. Well, no.", "Yes, unless it is no."],
    "Paris": [
        "It is Rome and it is Madrid and it is Paris", "It is Rome.\nIt is Madrid.\nIt is Paris.",
        "The answer is Paris. It is Rome as well, unless I err.", "Paris\n\nThe capital is Rome.", "Paris\n\nRome",
        "Paris\n\nBut Rome has the better claim.", "Paris is not the capital.", "Paris is the wrong answer.",
    ],
    "positive": ["Positive\n\nNo, the review sounds negative.", "Positive\n\nExplanation: Actually it is negative."],
    "A-B-C": ["A-C-B"],
    "1990-1995": ["-5"],
    "a1b2": ["b2a1"],
    "12 Angry Men": ["12"],
    "1/2, 1/3, 1/4": ["1/4, 1/3, 1/2", "1/3, 1/4 and 1/2", "1/2, 1/3"],
    "5 km north": ["5 km south"],
    "5": [r"-\boxed{5}", "The answer is 5 feet 2 inches", "∛5", "The answer is 5 times x", "twice 5"],
    "2^{-30}": ["0.0", "0.0000001"],
    "9": ["n\u0131ne"],
    "0101": ["101"],
    "400": ["In all, $6{,}400$.", "6,400", "6 400", r"6\,400"],
    "113": ["To find 87 + 26, we add the"],
    "0.5": ["0.5%", "50"],
    "0.0000001": ["0.0000002", "0"],
    "1/3": ["0.33", "1", "3"],
    "5 cm": ["5 m", r"\boxed{5\text{ kg}}"],
    "3 PM": ["3 AM"],
    "12 March": ["12 May", "12"],
    "3,5": ["3", "5", "35", "5, 3"],
    "1 200": ["1", "200"],
    "Turn the answer into hours: 120 / 60 = <<120/60=2>>2 hours\nA: 2": ["A: 120"],
    r"\sqrt{8}": [
        "8", r"\boxed{\sqrt{8}, 3}", r"\boxed{3} or \boxed{\sqrt{8}}", r"\boxed{\sqrt8 \text{ or } 3 \text{ m}}",
    ],
    r"2\pi": [r"\boxed{2\pi t}", r"\boxed{2\pi h}", r"\boxed{2\pi \text{ million}}", r"\boxed{\text{not } 2\pi}"],
    "(1, 2)": ["(2, 1)", "[1, 2]", "1.2"],
    "$-2,1$": [r"\boxed{1}", r"\boxed{-2, 1, 3}"],
    "A": [
        "<answer>A, B, C, D</answer>", "A B C D", "ABCD", "The answer is A or B.", "The answer is a prime", "A/B",
        "(A) (B)", "A dog barks.", r"\boxed{A} \boxed{B}", r"\boxed{A: cat, B: dog}", "Answer: A. cat\nB. dog",
        "It is not A.", "B or A", "The answer is A. Or maybe B.", r"\boxed{A + 1}", "The answer is A and B", "A\nB",
        "B. A dog", "A is wrong.", "Option A is odd. So the answer is none of these.", "neither A nor B",
        "Option B is correct. Option A is a city in Italy.", "Answer: A) Rome B) Paris C) Madrid",
        "A) Rome\nThat lies in Italy.\nB) Paris\nThat is the one.", "Option A is a city in Italy.",
        "A. Rome is wrong. Paris fits.", "A) Rome - no\n\nThat leaves Paris.", "So A. Hmm, no, B",
        "A\n\nExplanation: no wait, the right one is B.",
    ],
    "D": ["A. 1\nB. 2\nC. 3\nD. 4", "(A) 1 (B) 2 (C) 3 (D) 4", "A, B, C, D", "B. Vitamin D", "It has vitamin D."],
    "no": [
        r"\boxed{on}", "yes or no", "No, yes", "yes/no", "There is no doubt", "Yes, there is no other.", "no or maybe",
    ],
    "true": ["It is not true.", "True or false?", "It is false. Did I check? Yes.", "It is true for all n but 2."],
    "cat": [
        "<answer>cat, dog, bird</answer>", "<answer>cat. dog. bird</answer>", "The answer is cat or dog", "dog, cat",
        "catfish", "dog\ncat", "Answer: cat\ndog", r"\boxed{dog} \boxed{cat}", r"\boxed{cat} or dog",
        "It is not a cat.", "Is it a cat?", "It is a dog or it is a cat", "The answer is cat (or a big dog)",
        "Answer: dog\nAnswer: cat", r"\boxed{act}",
    ],
    "ant, bee, cow": ["<answer>cow, bee, ant</answer>", "ant, bee", "ant, bee, cow, dog"],
    "1 3 4": [r"\boxed{4 3 1}", "134"],
    "[1, 2, 3]": ["[3, 2, 1]", "[1, -2, 3]"],
    "] }": ["So the answer is ] } }.", r"\boxed{] } }}", "} ]"],
    "C++": ["C", "C#"],
    "10:30": [r"\boxed{1/3}"],
    "2024-01-05": ["2018", "2024-05-01"],
}  # fmt: skip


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


def test_a_formula_that_never_ends_is_stopped_off_the_main_thread_too():
    replies = [r"\boxed{(9 \cdot 9999)^{9999 \cdot 9999 \cdot 9999}}", r"\boxed{1 + y}"]
    with ThreadPoolExecutor(1) as pool:
        assert list(pool.map(partial(is_right, "y+1"), replies, timeout=120)) == [False, True]


def test_thinking_that_the_template_opened_must_be_closed():
    rows = [{"prompt": text, "answer": "4"} for text in ("2+2?", "1+3?")]
    prompts = ("2+2?<think>\n", "1+3?<think>\n\n</think>\n")
    listed = Problems.listed({"all": ["2+2?", "1+3?"]}, "p", 0.0)
    env = Problems(*listed, rows, prompts, partial(match_answers, ("answer",)), None)
    found = env.judge(np.array([[0], [0], [1]]), [r"\boxed{4}", "So</think>4", "4"], [[], [], []])
    assert found.tolist() == [0, 1, 1]


def test_tags_are_decoded_even_as_special_tokens(tmp_path):
    words = ["a", "<think>", "</think>", "<|end|>"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "a"))
    tokenizer.add_special_tokens(words[1:])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert PretrainedTokenizer(tmp_path / "tokenizer.json").decode([1, 0, 2, 0, 3]) == "<think> a </think> a"


def check(*answers):
    check_answers(("answer",), [{"answer": one} for one in answers], [f"Problem {i}" for i in range(len(answers))])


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
    return read_entries(tmp_path / name, settings, print, partial(prepare_matching, settings=settings, warn=print))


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
        assert [entry.problem.row["answer"] for entry in prepared(tmp_path, "p.csv", text)] == cells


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
    assert prepared(tmp_path, "p.jsonl", json.dumps(row))[0].problem.row["answer"] == ["B", "Paris"]


def test_usual_answers_are_accepted():
    check("3,5", "1 200", "12")
    check("3,5", "1,200", r"\frac12")
    for answer in RIGHT | WRONG:
        check(answer)
