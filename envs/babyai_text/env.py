"""BabyAI-Text behind the `Environment` interface."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from magellax.envs.babyai_text import goal_sets, levels, notation, rules, text
from magellax.envs.babyai_text.things import FAMILIES, STEP_LIMIT, Goal
from magellax.envs.core import Outcome, Text
from magellax.envs.goals import GoalSpace


@dataclass(frozen=True)
class BabyAIText:
    """BabyAI-Text. A goal is the row (family, A, B, wording, level); with level 0, `reset`'s key draws the level."""

    history: int = 3
    """The number of recent observations in a prompt. GLAM shows 3."""

    costly_reset: ClassVar[bool] = True
    captions: ClassVar[Mapping[str, str]] = {
        "unseen_scenes": "training missions in other levels",
        "unseen_objects": "missions whose objects training never names",
    }

    def __post_init__(self) -> None:
        if type(self.history) is not int or not 1 <= self.history <= text.MAX_HISTORY:
            raise ValueError(f"history must be a whole number from 1 to {text.MAX_HISTORY}, but got {self.history!r}")

    @property
    def version(self) -> int:
        return 1

    @property
    def phrases(self) -> tuple[str, ...]:
        return text.phrases(self.history)

    @property
    def categories(self) -> tuple[str, ...]:
        return FAMILIES

    @property
    def max_steps(self) -> int:
        return int(STEP_LIMIT.max())

    def reset(self, goal: jax.Array, key: jax.Array) -> rules.State:
        return _reset(jnp.asarray(goal, jnp.int32), key, self.history)

    def step(self, state: rules.State, action: jax.Array, key: jax.Array) -> tuple[rules.State, Outcome]:
        return rules.step(state, action)

    def render(self, state: rules.State) -> Text:
        return text.render(state)

    def category(self, goal: jax.Array) -> jax.Array:
        return goal[0]

    def longest_text(self, phrase_lengths: np.ndarray) -> tuple[int, int]:
        return text.longest_text(np.asarray(phrase_lengths), self.history)

    def goal_space(self, name: str | None = None, seed: int = 0) -> GoalSpace:
        """Build a set from comma-separated terms: "train" (default) or "test", families, "levels=N" (fixed levels)."""
        return goal_sets.goal_space("train" if name is None else name, seed)

    def evaluation_goals(self, goals: GoalSpace, counts: Mapping[str, int], seed: int = 0) -> dict[str, np.ndarray]:
        return goal_sets.evaluation_goals(goals, counts, seed)

    def parse_goal(self, text: str) -> np.ndarray:
        return notation.parse_goal(text)

    def format_goal(self, goal: np.ndarray) -> str:
        return notation.format_goal(goal)


# Jitted so that the many places in a step that reset share one trace.
@jax.jit(static_argnames="history")
def _reset(row: jax.Array, key: jax.Array, history: int) -> rules.State:
    goal = Goal(*row)
    return rules.start(goal, levels.generate(goal, key), jnp.asarray(STEP_LIMIT)[goal.family], history)
