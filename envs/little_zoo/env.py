"""Little-Zoo behind the `Environment` interface."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import jax
import numpy as np

from magellax.envs.core import Outcome, Text
from magellax.envs.goals import GoalSpace
from magellax.envs.little_zoo import goal_sets, mutation, notation, rules, sampling, text


@dataclass(frozen=True)
class LittleZoo:
    """Little-Zoo. A goal is the row (verb, target, four objects), and fixes the episode, so PRNG keys are unused."""

    targets: str = field(default="scene", kw_only=True)  # where `mutate` finds a new target: "scene" or "any"

    captions = goal_sets.CAPTIONS

    def __post_init__(self) -> None:
        mutation.check_targets(self.targets)

    @property
    def version(self) -> int:
        return 1

    @property
    def phrases(self) -> tuple[str, ...]:
        return text.PHRASES

    @property
    def categories(self) -> tuple[str, ...]:
        return rules.CATEGORIES

    @property
    def max_steps(self) -> int:
        return int(rules.STEP_LIMIT.max())

    def reset(self, goal: jax.Array, key: jax.Array) -> rules.State:
        return rules.reset(goal)

    def step(self, state: rules.State, action: jax.Array, key: jax.Array) -> tuple[rules.State, Outcome]:
        return rules.step(state, action)

    def render(self, state: rules.State) -> Text:
        return text.render(state)

    def category(self, goal: jax.Array) -> jax.Array:
        return rules.category(goal)

    def mutate(self, goal: jax.Array, key: jax.Array) -> jax.Array:
        return mutation.mutate(goal, key, self.targets)

    def longest_text(self, phrase_lengths: np.ndarray) -> tuple[int, int]:
        return text.longest_text(np.asarray(phrase_lengths))

    def goal_space(self, name: str | None = None, seed: int = 0) -> GoalSpace:
        """Build one of the sets "500", "25k" (the default), "50k", "100k", "full", "grasp" and "unseen-objects"."""
        return goal_sets.goal_space("25k" if name is None else name, seed)

    def evaluation_goals(self, goals: GoalSpace, counts: Mapping[str, int], seed: int = 0) -> dict[str, np.ndarray]:
        return goal_sets.evaluation_goals(goals, counts, seed)

    def scene_ids(self, rows: np.ndarray) -> np.ndarray:
        return sampling.scene_ids(rows)

    def parse_goal(self, text: str) -> np.ndarray:
        return notation.parse_goal(text)

    def format_goal(self, goal: np.ndarray) -> str:
        return notation.format_goal(goal)
