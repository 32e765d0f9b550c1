"""From the names of a run's parts to their classes, and back. `module:Class` names a user's own."""

import dataclasses
import importlib
from collections.abc import Mapping
from typing import Any

from magellax.engine.curricula import SAMPLERS, Curriculum
from magellax.engine.learners import LEARNERS, Learner
from magellax.envs import Environment, make_env
from magellax.experiments.suggestions import suggest
from magellax.models.builtin import SIZES, BuiltinSettings
from magellax.models.pretrained import PretrainedSettings


def is_builtin(model: str) -> bool:
    return model in SIZES


def backbone_class(model: str) -> type:
    return BuiltinSettings if is_builtin(model) else PretrainedSettings


def sampler_class(name: str) -> type:
    return _find("sampler", name, SAMPLERS, Curriculum)


def learner_class(name: str) -> type:
    return _find("learner", name, LEARNERS, Learner)


def environment(name: str) -> Environment:
    if ":" not in name:
        return make_env(name)
    found = _import_class("environment", name)
    if not hasattr(found, "goal_space") or not isinstance(env := found(), Environment):
        raise ValueError(f"{name} is not an environment; it needs every member of magellax.envs.Environment")
    return env


def name_of(part: Any) -> str:
    """The name under which a sampler or a learner is found again."""
    kind = type(part)
    listed = [name for name, known in (*SAMPLERS.items(), *LEARNERS.items()) if known is kind]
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
    module, _, attribute = name.partition(":")
    try:
        found = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"the {role} {name} cannot be imported ({error}); install it or set PYTHONPATH") from error
    if not isinstance(found, type):
        raise ValueError(f"the {role} {name} is not a class; give module:Class")
    return found
