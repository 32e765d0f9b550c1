"""BabyAI-Text behind the `Environment` interface."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from magellax.envs.babyai_text import goal_sets, levels, notation, rules, text
from magellax.envs.babyai_text.things import FAMILIES, STEP_LIMIT, Goal
from magellax.envs.core import Outcome


@dataclass(frozen=True)
class BabyAIText:
    """BabyAI-Text. A goal is the row (family, A, B, wording, level); with level 0, `reset`'s key draws the level."""

    history: int = 3
    """The number of recent observations in a prompt. GLAM shows 3."""

    version = 1
    categories = FAMILIES
    captions = goal_sets.CAPTIONS
    max_steps = int(STEP_LIMIT.max())
    costly_reset = True
    render = staticmethod(text.render)
    goal_space = staticmethod(goal_sets.goal_space)
    evaluation_goals = staticmethod(goal_sets.evaluation_goals)
    parse_goal = staticmethod(notation.parse_goal)
    format_goal = staticmethod(notation.format_goal)

    def __post_init__(self) -> None:
        if type(self.history) is not int or not 1 <= self.history <= text.MAX_HISTORY:
            raise ValueError(f"history must be a whole number from 1 to {text.MAX_HISTORY}, but got {self.history!r}")

    @property
    def phrases(self) -> tuple[str, ...]:
        return text.phrases(self.history)

    def reset(self, goal: jax.Array, key: jax.Array) -> rules.State:
        return _reset(jnp.asarray(goal, jnp.int32), key, self.history)

    def step(self, state: rules.State, action: jax.Array, key: jax.Array) -> tuple[rules.State, Outcome]:
        return rules.step(state, action)

    def category(self, goal: jax.Array) -> jax.Array:
        return goal[0]

    def longest_text(self, phrase_lengths: np.ndarray) -> tuple[int, int]:
        return text.longest_text(np.asarray(phrase_lengths), self.history)


# Jitted so that the many places in a step that reset share one trace.
@jax.jit(static_argnames="history")
def _reset(row: jax.Array, key: jax.Array, history: int) -> rules.State:
    goal = Goal(*row)
    return rules.start(goal, levels.generate(goal, key), jnp.asarray(STEP_LIMIT)[goal.family], history)
