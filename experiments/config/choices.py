"""Look-up of a run's classes by name, and back. `module:Class` names a user's class."""

import dataclasses
import importlib
import re
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from magellax.engine.collectors import Episodic, default_collector
from magellax.engine.curricula import CURRICULA, Curriculum
from magellax.engine.learners import LEARNERS, Learner
from magellax.envs import Environment, make_env
from magellax.envs.gym_games import GymGames
from magellax.envs.mixture import Mixture
from magellax.envs.registry import build_env
from magellax.experiments.scenarios import FROM_FILE, is_game, parts_of, scenario_of
from magellax.experiments.suggestions import suggest
from magellax.models import BackboneLoader
from magellax.models.builtin import DECODERS, SIZES, BuiltinSettings, DecoderSettings
from magellax.models.pretrained import PretrainedSettings


def is_builtin(model: str) -> bool:
    return model in SIZES or model in DECODERS


def is_own(model: str) -> bool:
    """Whether it is a user's `module:Class`. A folder may have a colon in its name too."""
    return bool(re.fullmatch(r"([\w.]+|.*\.py):[^\W\d]\w*", model)) and not Path(model).is_dir()


def is_pretrained(model: str) -> bool:
    return not (is_builtin(model) or is_own(model))


def may_be_same_model(old: str, new: str) -> bool:
    """Whether `new` could be `old`, moved or pinned to a revision. The model's digest is checked later."""
    if not (is_pretrained(old) and is_pretrained(new)):
        return False
    return Path(old).is_absolute() or Path(new).is_absolute() or old.partition("@")[0] == new.partition("@")[0]


def backbone_class(model: str) -> type:
    if is_own(model):
        return _find("model", model, {}, BackboneLoader)
    return BuiltinSettings if model in SIZES else DecoderSettings if model in DECODERS else PretrainedSettings


def curriculum_class(name: str) -> type:
    return _find("curriculum", name, CURRICULA, Curriculum)


def learner_class(name: str) -> type:
    return _find("learner", name, LEARNERS, Learner)


def environment(name: str) -> Environment:
    """Build a built-in environment, a `module:Class`, a Python game or a mixture, `A+B`."""
    if all(map(is_game, parts := parts_of(name))):
        return GymGames.make(parts)
    if any(map(is_game, parts)):
        raise ValueError("a Python game can only be mixed with other Python games; train them apart")
    if len(parts) > 1:
        return _mixture(parts)
    base = scenario_of(name)
    if ":" not in base:
        return make_env(name)
    found = _import_class("environment", base)
    env = build_env(found, name) if hasattr(found, "goal_space") else found
    if any(kind.__module__.startswith("gymnasium.") for kind in found.__mro__):
        raise ValueError(f"{base} is a Gymnasium environment; register it, and give --env gym:MODULE:ID")
    if not isinstance(env, Environment):
        members = (*Environment.__annotations__, *vars(Environment))
        missing = [member for member in dict.fromkeys(members) if member[0] != "_" and not hasattr(env, member)]
        raise ValueError(f"{base} is not an environment; of magellax.envs.Environment it lacks {', '.join(missing)}")
    return env


def _mixture(parts: list[str]) -> Mixture:
    envs: dict[str, Environment] = {}
    for part in parts:
        env = None if scenario_of(part) in FROM_FILE else environment(part)
        if env is None or type(default_collector(env)) is not Episodic:
            raise ValueError(f"only environments in which one agent chooses its actions can be mixed; leave {part} out")
        name = scenario_of(part).rpartition(":")[2]
        envs[f"{name}-{len(envs) + 1}" if name in envs else name] = env
    return Mixture(tuple(envs), tuple(envs.values()))


def reward_function(name: str) -> Callable[..., Any]:
    found = _import("reward", name, "function")
    if not callable(found):
        raise ValueError(f"the reward {name} is not a function of {name.partition(':')[0]}; give module:function")
    return found


def name_of(part: Any) -> str:
    """Return a curriculum's or learner's registered name, or `module:Class`."""
    kind = type(part)
    listed = [name for name, known in (*CURRICULA.items(), *LEARNERS.items()) if known is kind]
    return listed[0] if listed else f"{kind.__module__}:{kind.__qualname__}"


def _find(role: str, name: str, known: Mapping[str, type], interface: type) -> type:
    if name in known:
        return known[name]
    if ":" not in name:
        raise ValueError(f"unknown {role} {name!r}; {suggest(name, known)}")
    found = _import_class(role, name)
    if not (issubclass(found, interface) and dataclasses.is_dataclass(found)):
        raise ValueError(f"{name} is not a {role}; it must be a dataclass that implements {interface.__name__}")
    return found


def _import_class(role: str, name: str) -> type:
    found = _import(role, name, "Class")
    if not isinstance(found, type):
        raise ValueError(f"the {role} {name} is not a class of {name.partition(':')[0]}; give module:Class")
    return found


def _import(role: str, name: str, kind: str) -> Any:
    module, _, attribute = name.partition(":")
    if not all(map(str.isidentifier, [*module.split("."), attribute])) or module.endswith(".py"):
        raise ValueError(
            f"the {role} {name} is not module:{kind}; for a file, put its folder on PYTHONPATH and drop .py"
        )
    try:
        return getattr(importlib.import_module(module), attribute, None)
    except Exception as error:  # the user's own code ran, and may have raised anything
        cause = f"{type(error).__name__}: {error}"
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            raise ValueError(f"the {role} {name} cannot be imported ({error}); install it or set PYTHONPATH") from error
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        place = f" at {frames[0].filename}, line {frames[0].lineno}" if frames else ""
        raise ValueError(f"the {role} {name} cannot be imported{place} ({cause}); correct it") from error
