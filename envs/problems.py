"""A user's problems, whose answers a Python function scores."""

import dataclasses
import inspect
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import jax
import numpy as np

from magellax.envs.listed import ListedTexts
from magellax.envs.written import RewardError, WrittenTask

PROMPT = "prompt"  # in a row: the problem as its file has it, as text or as chat messages

Row = Mapping[str, Any]

_FIXED_PHRASES = ("", " ?")
_NOT_COLUMNS = (PROMPT, "prompts", "completions", "completion_ids")


@dataclass(frozen=True, eq=False)
class Problems(ListedTexts, WrittenTask):
    """Each problem is one phrase, so its tokens are exact for any tokenizer."""

    rows: Sequence[Row] = field(repr=False)  # for each of `texts` that is in a group, all its columns
    prompts: tuple[str, ...] = field(repr=False)  # for each of `texts`, what the model reads
    reward: Callable[..., Any] = field(repr=False)  # with the signature of TRL's reward functions
    pose: Callable[[str], str] = field(repr=False)  # turns a new text into its prompt
    whole_prompts: bool = field(default=False, kw_only=True, repr=False)  # whether they have their special tokens

    version = 1

    @cached_property
    def phrases(self) -> tuple[str, ...]:
        return (*_FIXED_PHRASES, *self.prompts)

    def including(self, texts: Iterable[str]) -> Self:
        """Return a copy that also poses `texts`. Their answers cannot be judged."""
        grown = super().including(texts)
        added = grown.texts[len(self.texts) :]
        return dataclasses.replace(grown, prompts=self.prompts + tuple(map(self.pose, added)))

    def prompt(self, goal: jax.Array) -> jax.Array:
        return goal + len(_FIXED_PHRASES)

    def longest_text(self, phrase_lengths: np.ndarray) -> tuple[int, int]:
        return int(phrase_lengths[len(_FIXED_PHRASES) :].max()), int(phrase_lengths[1])

    def judge(self, goals: np.ndarray, answers: Sequence[str], tokens: Sequence[list[int]]) -> np.ndarray:
        rewards, known = np.full(len(goals), np.nan, np.float32), np.flatnonzero(goals[:, 0] < len(self.rows)).tolist()
        if known:
            rewards[known] = self._rewards(goals[known, 0], [answers[i] for i in known], [tokens[i] for i in known])
        return rewards

    def _rewards(self, numbers: np.ndarray, answers: list[str], tokens: list[list[int]]) -> np.ndarray:
        rows = [self.rows[number] for number in numbers]
        prompts = [row[PROMPT] for row in rows]
        replies = [
            answer if isinstance(prompt, str) else [{"role": "assistant", "content": answer}]
            for prompt, answer in zip(prompts, answers, strict=True)
        ]
        columns = {name: [row.get(name) for row in rows] for name in self._columns}
        if "posed_prompts" in inspect.signature(self.reward).parameters:  # TRL has no such argument
            columns["posed_prompts"] = [self.prompts[number] for number in numbers]
        try:
            given = self.reward(prompts=prompts, completions=replies, completion_ids=tokens, **columns)
        except Exception as error:  # the user's own code ran, and may have raised anything
            frame = traceback.extract_tb(error.__traceback__)[-1]
            cause = f"{type(error).__name__}: {error}"
            raise RewardError(
                f"the reward function raised {cause} (at {frame.filename}, line {frame.lineno})"
            ) from error
        try:
            rewards = np.array([np.nan if one is None else one + 0 for one in given], np.float32)  # + 0 refuses text
        except (TypeError, ValueError):
            rewards = np.zeros(0, np.float32)
        if rewards.shape != (len(rows),) or np.isinf(rewards).any():
            raise RewardError(
                f"the reward function must return a finite number or None for each of its {len(rows):,} completions, "
                f"but returned {str(given)[:100]}"
            )
        return rewards

    @cached_property
    def _columns(self) -> list[str]:
        return [name for name in dict.fromkeys(name for row in self.rows for name in row) if name not in _NOT_COLUMNS]
