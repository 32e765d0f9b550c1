"""The built-in environments, by name."""

from collections.abc import Callable

from magellax.envs.core import Environment
from magellax.envs.little_zoo import LittleZoo
from magellax.envs.simulated import Simulated

_ENVIRONMENTS: dict[str, Callable[[], Environment]] = {"little-zoo": LittleZoo, "simulated": Simulated.babyai}


def make_env(name: str) -> Environment:
    if name not in _ENVIRONMENTS:
        raise ValueError(f"unknown environment {name!r}; choose from {', '.join(_ENVIRONMENTS)}")
    return _ENVIRONMENTS[name]()
