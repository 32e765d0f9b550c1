"""The town's text: what people perceive, do, say and think, as phrase ids."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

SCORES = 5
PHASES = ("early", "midway", "late")


class Choices(NamedTuple):
    """The options for one kind of thought. The model scores the candidates, and remembers the chosen sentence."""

    candidates: np.ndarray  # int32[choices, 2]
    sentences: np.ndarray  # int32[choices]


class Words:
    """The phrase table. Each attribute is an id or an array of ids; an array by place ends with an entry for no place.

    Whatever can be remembered is one phrase that ends in a comma, so that any few of them make a list.
    """

    def __init__(self, places: Sequence[str], goal: str, questions: Sequence[str]) -> None:
        self._ids = {"": 0}
        add, add_all = self._add, self._add_all

        def by_place(pattern: str, otherwise: str = "") -> np.ndarray:
            return add_all([*(pattern.format(f"the {name}") for name in places), otherwise])

        self.goal_label, self.goal = add("Goal:"), add(f" {goal}")
        self.in_label, self.place = add("\nYou are in:"), by_place(" {}", " the street")
        self.heading_label, self.heading = add("\nYou are heading to:"), by_place(" {}")
        self.see_label, self.company = add("\nYou see:"), add_all([" nobody", " somebody"])
        self.zombie = add_all([" a zombie at hand,", " a zombie close,", " a zombie far off,", ""])
        self.hear_label, self.time_label = add("\nYou hear:"), add("\nTime:")
        self.time = add_all(f" {phase}" for phase in PHASES)
        self.memory_label, self.question_label = add("\nYou remember:"), add("\nQuestion:")
        self.strategy_label = add("\nStrategy:")

        self.infested, self.quiet = by_place(" zombies in {},"), by_place(" quiet in {},")
        self.invitation, self.set_off = by_place(" party in {},"), by_place(" I walked toward {},")
        self.hosting = by_place(" as host in {}")

        def toward(verb: str) -> list[list[int]]:
            return [[add(f" {verb}"), place] for place in self.place[:-1]]

        def alone(texts: Iterable[str]) -> list[list[int]]:
            return [[add(f" {text}"), 0] for text in texts]

        def choices(candidates: list[list[int]], *sentences: np.ndarray) -> Choices:
            return Choices(np.array(candidates, np.int32), np.concatenate(sentences))

        self.actions = np.array(alone(["Stay", "Flee", "Talk"]) + toward("Go to"), np.int32)
        digits = [str(score + 1) for score in range(SCORES)]
        self.scores = choices(alone(digits), add_all(f" progress {digit} of {SCORES}," for digit in digits))
        self.questions = choices(alone(questions), add_all(f" {question}" for question in questions))
        self.answers = choices(
            toward("Choose") + alone(["Keep moving", "Spread the word"]),
            by_place(" I chose {},")[:-1],
            add_all([" I chose to move,", " I chose to talk,"]),
        )
        self.insights = choices(
            toward("Trust") + toward("Avoid"), by_place(" {} is promising,")[:-1], by_place(" {} is hopeless,")[:-1]
        )
        self.action_cue, self.score_cue = add("\nAction:"), add(f"\nProgress from 1 to {SCORES}:")
        self.question_cue = add("\nYou ask yourself:")
        self.answer_cue, self.insight_cue = add("\nAnswer:"), add("\nLesson:")
        self.phrases = tuple(self._ids)
        # int[answers, kinds]: the facts that name each answer's place, or 0.
        facts = np.stack([self.infested, self.quiet, self.invitation, self.set_off], axis=1)[:-1]
        self.facts_about = np.pad(facts, [(0, len(self.answers.sentences) - len(places)), (0, 0)])

    def _add(self, text: str) -> int:
        return self._ids.setdefault(text, len(self._ids))

    def _add_all(self, texts: Iterable[str]) -> np.ndarray:
        return np.array([self._add(text) for text in texts], np.int32)
