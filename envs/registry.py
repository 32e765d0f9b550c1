"""The built-in environments, by name."""

import inspect
from collections.abc import Callable
from typing import Any

from magellax.envs.babyai_text import BabyAIText
from magellax.envs.core import Environment
from magellax.envs.games import GuessNumber, RandomLake
from magellax.envs.little_zoo import LittleZoo, ShiftingZoo, TaskZoo
from magellax.envs.reasoning import Reasoning
from magellax.envs.simulated import Simulated
from magellax.envs.suite import Chain, Crafting, Flashcards, FrozenLake, Programs, Sokoban
from magellax.envs.town import Party, Zombies

_ENVIRONMENTS: dict[str, Callable[..., Environment]] = {
    "little-zoo": LittleZoo,
    "shifting-zoo": ShiftingZoo,
    "task-zoo": TaskZoo,
    "babyai-text": BabyAIText,
    "crafting": Crafting,
    "programs": Programs,
    "frozen-lake": FrozenLake,
    "sokoban": Sokoban,
    "chain": Chain,
    "flashcards": Flashcards,
    "guess-number": GuessNumber,
    "random-lake": RandomLake,
    "zombies": Zombies,
    "party": Party,
    "reasoning": Reasoning,
    "simulated": Simulated.babyai,
}
_TYPES = {int: "a whole number", float: "a number", str: "text"}


def make_env(name: str) -> Environment:
    """Build a built-in environment from its name and any settings after commas: "babyai-text,history=1"."""
    base = name.partition(",")[0].strip()
    if base not in _ENVIRONMENTS:
        raise ValueError(f"unknown environment {base!r}; choose from {', '.join(_ENVIRONMENTS)}")
    return build_env(_ENVIRONMENTS[base], name)


def build_env(factory: Callable[..., Environment], name: str) -> Environment:
    """Call `factory` with the settings that follow the first comma of `name`. Each takes the type of its default."""
    base, *terms = map(str.strip, name.split(","))
    parameters = inspect.signature(factory).parameters
    for param in parameters.values():
        if param.default is param.empty and param.kind not in (param.VAR_POSITIONAL, param.VAR_KEYWORD):
            raise ValueError(f"the environment {base} needs the argument {param.name}; give that a default")
    types = {setting: type(param.default) for setting, param in parameters.items() if type(param.default) in _TYPES}
    settings: dict[str, Any] = {}
    for term in terms:
        setting, _, value = map(str.strip, term.partition("="))
        setting = setting.replace("-", "_")
        if setting not in types:
            hint = f"it has {', '.join(types)}" if types else "give its name alone"
            raise ValueError(f"the environment {base} has no setting {setting!r}; {hint}")
        if setting in settings:
            raise ValueError(f"{name!r} sets {setting} twice; give it once")
        try:
            settings[setting] = types[setting](value)
        except ValueError:
            example = f"{base},{setting}={parameters[setting].default}"
            raise ValueError(f"{setting} must be {_TYPES[types[setting]]}, as in {example}; got {value!r}") from None
    return factory(**settings)
