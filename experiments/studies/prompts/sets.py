"""Sets of reasoning-gym's prompts, and a simulated policy that learns from them as GRPO would."""

import re
import zlib
from functools import cache
from typing import Literal, NamedTuple

import numpy as np

from magellax.experiments.goals.maths import generated_problems

FAMILIES = {
    "A": "simple_equations products lcm word_sorting caesar_cipher base_conversion fraction_simplification "
    "number_filtering",
    "B": "decimal_chain_sum letter_counting sentence_reordering word_sequence_reversal time_intervals power_function "
    "isomorphic_strings ransom_note",
}
"""The samplers' defaults were chosen on eight other families."""

COMPLETIONS = 8
SKILLS = -7.0, 3.0  # the families start evenly between these, in an order that the seed decides
SPREAD = 1.5  # the standard deviation of difficulty within a family
RATE = 0.025  # a group adds this times the standard deviation of its rewards to its family's skill

_OPENINGS = (
    "You are taking part in a study of reasoning. Read the task below with care, think it through, and then reply.",
    "Here is an exercise from a workbook. Work slowly, check each step that you take, and end with your answer.",
    "A student has asked for help with the following. Explain how to go about it, and then give the result.",
)


class PromptSet(NamedTuple):
    families: str  # a key of FAMILIES
    sign: Literal["length", "words"]  # what in the text shows difficulty
    shown: float  # the share of difficulty's variance that it explains. The rest is each prompt's own
    each: int = 640  # prompts in a family
    wrapped: bool = False  # whether each prompt opens with an instruction that says nothing of its family


SETS = {
    "length": PromptSet("A", "length", 0.9),
    "wrapped": PromptSet("B", "length", 0.9, wrapped=True),
    "words": PromptSet("B", "words", 0.9),
    "hidden": PromptSet("A", "length", 0.0),
    "repeated": PromptSet("B", "length", 0.3, each=40),
    "large": PromptSet("B", "length", 0.9, each=6400),
}


class Policy:
    """Success is logistic in the skill of a prompt's family minus the prompt's difficulty."""

    def __init__(self, spec: PromptSet, seed: int) -> None:
        self._random = np.random.default_rng([seed, 0])
        families = [_problems(name, spec.each) for name in FAMILIES[spec.families].split()]
        self.family = np.repeat(np.arange(len(families)), list(map(len, families)))
        self.skill = self._random.permutation(np.linspace(*SKILLS, len(families)))
        signs = np.concatenate([_standardised([_sign(spec, text, seed) for text in texts]) for texts in families])
        own = self._random.standard_normal(len(signs))
        self.difficulty = SPREAD * (spec.shown**0.5 * signs + (1 - spec.shown) ** 0.5 * own)
        self.prompts = [text for texts in families for text in texts]
        if spec.wrapped:
            self.prompts = [f"{self._random.choice(_OPENINGS)}\n\n{text}" for text in self.prompts]

    def success(self) -> np.ndarray:
        return 1 / (1 + np.exp(self.difficulty - self.skill[self.family]))

    def train(self, numbers: np.ndarray) -> np.ndarray:
        """Return rewards [prompts, COMPLETIONS], and learn from them."""
        rewards = (self._random.random((len(numbers), COMPLETIONS)) < self.success()[numbers, None]).astype(float)
        np.add.at(self.skill, self.family[numbers], RATE * rewards.std(axis=1))
        return rewards


@cache
def _problems(family: str, count: int) -> list[str]:
    return list(dict.fromkeys(generated_problems(family, count)))


def _sign(spec: PromptSet, text: str, seed: int) -> float:
    """Under "words", each word and digit makes a prompt harder or easier by an amount of its own."""
    if spec.sign == "length":
        return float(np.log(len(text)))
    words = set(re.findall(r"[a-z]+|\S", text.lower()))
    return sum(zlib.crc32(f"{seed} {word}".encode()) // 7 % 1001 - 500 for word in words)


def _standardised(values: list[float]) -> np.ndarray:
    return np.clip((np.array(values) - np.mean(values)) / (np.std(values) or 1), -3, 3)
