"""The town's text: what people perceive, do, say and think, as phrase ids."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

SCORES = 5
PHASES = ("early", "midway", "late")


class Choices(NamedTuple):
    """Thoughts that can be composed. The model scores the candidate, and remembers the sentence."""

    candidates: np.ndarray  # int32[choices, 2]
    sentences: np.ndarray  # int32[choices]


class Words:
    """Each attribute is a phrase id, or a table of them. A table by place ends with an entry for no place.

    Whatever can be remembered is one phrase that ends in a comma, so that any few of them make a list.
    """

    def __init__(self, places: Sequence[str], goal: str, questions: Sequence[str]) -> None:
        self._ids = {"": 0}
        one, many = self._one, self._many

        def by_place(pattern: str, otherwise: str = "") -> np.ndarray:
            return many([*(pattern.format(f"the {name}") for name in places), otherwise])

        self.goal_label, self.goal = one("Goal:"), one(f" {goal}")
        self.in_label, self.place = one("\nYou are in:"), by_place(" {}", " the street")
        self.heading_label, self.heading = one("\nYou are heading to:"), by_place(" {}")
        self.see_label, self.company = one("\nYou see:"), many([" nobody", " somebody"])
        self.zombie = many([" a zombie at hand,", " a zombie close,", " a zombie far off,", ""])
        self.hear_label, self.time_label = one("\nYou hear:"), one("\nTime:")
        self.time = many(f" {phase}" for phase in PHASES)
        self.memory_label, self.question_label = one("\nYou remember:"), one("\nQuestion:")
        self.strategy_label = one("\nStrategy:")

        self.infested, self.quiet = by_place(" zombies in {},"), by_place(" quiet in {},")
        self.invitation, self.set_off = by_place(" party in {},"), by_place(" I walked toward {},")
        self.hosting = by_place(" as host in {}")

        def toward(verb: str) -> list[list[int]]:
            return [[one(f" {verb}"), place] for place in self.place[:-1]]

        def alone(texts: Iterable[str]) -> list[list[int]]:
            return [[one(f" {text}"), 0] for text in texts]

        def choices(candidates: list[list[int]], *sentences: np.ndarray) -> Choices:
            return Choices(np.array(candidates, np.int32), np.concatenate(sentences))

        self.actions = np.array(alone(["Stay", "Flee", "Talk"]) + toward("Go to"), np.int32)
        digits = [str(score + 1) for score in range(SCORES)]
        self.scores = choices(alone(digits), many(f" progress {digit} of {SCORES}," for digit in digits))
        self.questions = choices(alone(questions), many(f" {question}" for question in questions))
        self.answers = choices(
            toward("Choose") + alone(["Keep moving", "Spread the word"]),
            by_place(" I chose {},")[:-1],
            many([" I chose to move,", " I chose to talk,"]),
        )
        self.insights = choices(
            toward("Trust") + toward("Avoid"), by_place(" {} is promising,")[:-1], by_place(" {} is hopeless,")[:-1]
        )
        self.action_cue, self.score_cue = one("\nAction:"), one(f"\nProgress from 1 to {SCORES}:")
        self.question_cue = one("\nYou ask yourself:")
        self.answer_cue, self.insight_cue = one("\nAnswer:"), one("\nLesson:")
        self.phrases = tuple(self._ids)

    def _one(self, text: str) -> int:
        return self._ids.setdefault(text, len(self._ids))

    def _many(self, texts: Iterable[str]) -> np.ndarray:
        return np.array([self._one(text) for text in texts], np.int32)
