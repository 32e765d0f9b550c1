"""Gymnasium adapters, which wrap the JAX environments and exchange strings.

Importing this module registers "magellax/LittleZoo-v0" and "magellax/BabyAIText-v0".
"""

import functools
import multiprocessing
import os
from collections.abc import Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from magellax.envs.babyai_text import BabyAIText, goal_sets, layouts, rules
from magellax.envs.babyai_text.things import FAMILIES, Goal
from magellax.envs.core import Environment, Outcome, Text, spell
from magellax.envs.goals import rows_of
from magellax.envs.little_zoo import LittleZoo

try:
    import gymnasium
    from gymnasium.vector.utils import create_shared_memory, read_from_shared_memory
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("the Gymnasium adapter needs gymnasium: pip install 'magellax[gym]'") from error

_NO_FORK = (
    'JAX hangs in a forked process; give make_vec vector_kwargs={"context": "spawn"}, or start processes by spawn'
)
_first_process = functools.cache(os.getpid)  # the one that first made an adapter, and so started JAX


class Actions(gymnasium.spaces.Discrete):
    """The action space: a candidate's text or row number. Samples are row numbers, as the texts change every step."""

    def contains(self, x: Any) -> bool:
        return isinstance(x, str) or super().contains(x)


class Observations(gymnasium.spaces.Text):
    """The observation space: `Text`, with working shared memory for `AsyncVectorEnv`."""


class _SharedTexts(Sequence[str]):
    """A live view of observations in shared memory. Gymnasium decodes a `Text` buffer only once, while it is blank."""

    def __init__(self, space: Observations, shared_memory: Any, n: int = 1) -> None:
        self._read = functools.partial(read_from_shared_memory.dispatch(gymnasium.spaces.Text), space, shared_memory, n)

    def __len__(self) -> int:
        return len(self._read())

    def __getitem__(self, index: Any) -> Any:
        return self._read()[index]

    def __deepcopy__(self, memo: Any) -> tuple[str, ...]:
        return tuple(self._read())


def _create_shared_texts(space: Observations, n: int = 1, ctx: Any = multiprocessing) -> Any:
    if ctx.get_start_method() == "fork":  # refused here in the parent, which would see a worker's error as an EOFError
        raise ValueError(_NO_FORK)
    return create_shared_memory.dispatch(gymnasium.spaces.Text)(space, n, ctx)


create_shared_memory.register(Observations, _create_shared_texts)
read_from_shared_memory.register(Observations, cast(Any, _SharedTexts))


class TextEnv(gymnasium.Env[str, Any]):
    """A Gymnasium adapter for any `Environment`, with episodes drawn from its goal set `goals`.

    `info` has the candidates' texts in "actions", the rows that hold one in "action_mask", the whole "prompt",
    the goal's "category" and "is_success". Text that is not offered is an error; a row number goes to the rules as it
    is. Subclasses may override `observation` and `goal_from`.
    """

    metadata = {"render_modes": ["ansi"], "render_fps": 1}  # noqa: RUF012 (Gymnasium declares it so)

    def __init__(self, env: Environment, goals: str | None = None, render_mode: str | None = None) -> None:
        if _first_process() != os.getpid():
            raise ValueError(_NO_FORK)
        if render_mode not in (None, "ansi"):
            raise ValueError(f"unknown render mode {render_mode!r}; use 'ansi' or None")
        self.rules, self.goals, self.render_mode = env, env.goal_space(goals), render_mode
        _, text, _ = jax.eval_shape(functools.partial(_reset, env), self.goals.at(jnp.int32(0)), 0)
        max_length, _ = env.longest_text(np.array([len(phrase) for phrase in env.phrases]))
        charset = "".join(sorted({" ", *"".join(env.phrases)}))
        self.observation_space = Observations(max_length + 1, min_length=0, charset=charset)
        self.action_space = Actions(text.candidates.shape[0])
        self._state: Any = None  # None when no episode is running
        self._prompt = self._category = ""
        self._actions: dict[int, str] = {}  # by row

    def observation(self, prompt: str) -> str:
        """Extract the observation from the prompt."""
        return prompt

    def goal_from(self, options: Mapping[str, Any]) -> np.ndarray:
        """Return the goal that `reset`'s options ask for."""
        if not isinstance(options.get("goal"), str):
            raise ValueError(f"reset's options need a 'goal' as text, but got {dict(options)!r}")
        return self.rules.parse_goal(options["goal"])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        self._state, text, category = self._start(options or {})
        self._category = self.rules.categories[int(category)]
        return self._observe(text, success=False)

    def step(self, action: str | int) -> tuple[str, float, bool, bool, dict[str, Any]]:
        if self._state is None:
            raise gymnasium.error.ResetNeeded("no episode is running; call reset() first")
        state, text, outcome = _step(self.rules, self._state, self._row(action), self._next_seed())
        outcome = jax.device_get(outcome)
        self._state = None if outcome.done else state
        observation, info = self._observe(text, bool(outcome.success))
        return observation, self._reward(state, outcome), bool(outcome.terminated), bool(outcome.truncated), info

    def render(self) -> Any:
        return self._prompt if self.render_mode == "ansi" else None

    def _start(self, options: Mapping[str, Any]) -> tuple[Any, Text, jax.Array]:
        """Start an episode, and return its first state, text and category."""
        if options:
            goal = self.goal_from(options)
        else:
            goal = np.asarray(self.goals.at(jnp.int32(self.np_random.integers(int(self.goals.size)))))
        return _reset(self.rules, goal, self._next_seed())

    def _reward(self, state: Any, outcome: Outcome) -> float:
        return float(outcome.reward)

    def _row(self, action: str | int) -> int:
        if isinstance(action, str):
            for row, text in self._actions.items():
                if text == action.strip():
                    return row
        elif action in self.action_space:
            return int(action)
        raise ValueError(f"{action!r} is not an action here; choose from {list(self._actions.values())}")

    def _next_seed(self) -> int:
        return int(self.np_random.integers(2**31))

    def _observe(self, text: Text, success: bool) -> tuple[str, dict[str, Any]]:
        text, phrases = jax.device_get(text), self.rules.phrases
        self._prompt = spell(phrases, text.prompt) + " "
        self._actions = {int(row): spell(phrases, text.candidates[row]).strip() for row in np.flatnonzero(text.offered)}
        return self.observation(self._prompt), {
            "actions": list(self._actions.values()),
            "action_mask": text.offered.astype(np.int8),
            "prompt": self._prompt,
            "category": self._category,
            "is_success": success,
        }


class LittleZooEnv(TextEnv):
    """Little-Zoo with the original's observation of three lines. The goal is in `info["prompt"]`."""

    def __init__(self, goals: str | None = None, render_mode: str | None = None) -> None:
        super().__init__(LittleZoo(), goals, render_mode)

    def observation(self, prompt: str) -> str:
        return "\n".join(prompt.split("\n")[1:-1])

    def goal_from(self, options: Mapping[str, Any]) -> np.ndarray:
        """Parse "goal" ("Grow cow") with "objects" (four names), or a whole goal from "goal" alone."""
        if "objects" not in options or not isinstance(options.get("goal"), str):
            return super().goal_from(options)
        objects = options["objects"]
        if not isinstance(objects, list | tuple | np.ndarray):
            raise ValueError(f"'objects' must be a list of four names, but got {objects!r}")
        return self.rules.parse_goal(f"{options['goal']}: {', '.join(map(str, objects))}")


class BabyAITextEnv(TextEnv):
    """BabyAI-Text with the original's observation: the latest sentences, joined by ", ".

    Missions have the original's distribution. `reset`'s options may give a "family", a "mission", or a whole level.
    """

    def __init__(self, goals: str | None = None, render_mode: str | None = None, history: int = 3) -> None:
        super().__init__(BabyAIText(history), goals, render_mode)
        self._history, self._rows = history, rows_of(self.goals)
        fixed = Goal(*self._rows.T).level.any()  # fixed levels already follow the original's distribution
        self._probs = np.ones(len(self._rows)) if fixed else goal_sets.original_chances(self._rows)

    def observation(self, prompt: str) -> str:
        return prompt.split("\n")[-2].partition(": ")[2].removesuffix(", ")

    def goal_from(self, options: Mapping[str, Any]) -> np.ndarray:
        if set(options) - {"family"}:
            return layouts.read_goal(options)
        probs = self._probs
        if "family" in options:
            families = Goal(*self._rows.T).family
            known = [FAMILIES[family] for family in np.unique(families)]
            if options["family"] not in known:
                raise ValueError(f"the goal set has no family {options['family']!r}; choose from {', '.join(known)}")
            probs = probs * (families == FAMILIES.index(options["family"]))
        return self.np_random.choice(self._rows, p=probs / probs.sum())

    def _start(self, options: Mapping[str, Any]) -> tuple[Any, Text, jax.Array]:
        row = self.goal_from(options)
        if (layout := layouts.read_layout(options, Goal(*row))) is None:
            return _reset(self.rules, row, self._next_seed())
        return _reset_to_level(self.rules, self._history, Goal(*row), *layout)

    def _reward(self, state: Any, outcome: Outcome) -> float:
        """Compute the reward in float64, as the original does."""
        return rules.reward(int(state.steps), int(state.limit)) if outcome.success else 0.0


# Jitted here and not in the class, so that all adapters of one environment share one compilation.
@functools.partial(jax.jit, static_argnums=0)
def _reset(env: Environment, goal: jax.Array, seed: int) -> tuple[Any, Text, jax.Array]:
    state = env.reset(goal, jax.random.key(seed))
    return state, env.render(state), env.category(goal)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _reset_to_level(
    env: Environment, history: int, goal: Goal, level: rules.Level, limit: jax.Array
) -> tuple[Any, Text, jax.Array]:
    state = rules.start(goal, level, limit, history)
    return state, env.render(state), goal.family


@functools.partial(jax.jit, static_argnums=0)
def _step(env: Environment, state: Any, action: jax.Array, seed: int) -> tuple[Any, Text, Outcome]:
    state, outcome = env.step(state, action, jax.random.key(seed))
    return state, env.render(state), outcome


gymnasium.register("magellax/LittleZoo-v0", entry_point=f"{__name__}:LittleZooEnv")
gymnasium.register("magellax/BabyAIText-v0", entry_point=f"{__name__}:BabyAITextEnv")
