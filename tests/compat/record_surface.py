"""Describe the installed version's public surface. As a script, it writes tests/compat/VERSION/surface.json."""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import re
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Literal, get_args, get_origin

from magellax.engine.curricula import SAMPLERS
from magellax.engine.learners import LEARNERS
from magellax.experiments import make_config
from magellax.experiments.cli import main
from magellax.experiments.cli.entry import COMMANDS
from magellax.experiments.config.schema import group_classes, read_choices, setting_types
from magellax.experiments.presets import PRESETS
from magellax.experiments.studies.catalogue import STUDIES
from magellax.experiments.studies.protocol import Options

PACKAGES = ("envs", "models", "engine", "experiments")


def public_modules():
    """The modules with an `__all__`, which include all that the docs name."""
    for package in PACKAGES:
        root = Path(importlib.import_module(f"magellax.{package}").__file__).parent
        for path in sorted(root.rglob("*.py")):
            if re.search(r"^__all__\b", path.read_text(), re.MULTILINE):
                yield ".".join(["magellax", package, *path.relative_to(root).with_suffix("").parts]).removesuffix(
                    ".__init__"
                )


def parameters(function):
    """As in a `def` with no values, such as "a, b=, *, c=". None for something that has no signature."""
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    bare = [one.replace(annotation=one.empty, default=one.empty if one.default is one.empty else 0) for one in found]
    return str(inspect.Signature(bare, __validate_parameters__=False))[1:-1].replace("=0", "=")


def describe(name, value):
    """Each name that a program can reach through `value`, with its parameters if it can be called."""
    found = {name: parameters(value)}
    if isinstance(value, Mapping):
        found |= {f"{name}[{key}]": None for key in value}
    if isinstance(value, type):
        ours = [base for base in value.__mro__ if base.__module__.startswith("magellax.")]
        members = {member for base in ours for member in (*vars(base), *inspect.get_annotations(base))}
        for member in sorted(member for member in members if member[0] != "_" or member in ("__call__", "__len__")):
            found[f"{name}.{member}"] = parameters(getattr(value, member, None))
        if dataclasses.is_dataclass(value):  # a field's default may be callable, and is no method
            found |= {f"{name}.{field.name}": None for field in dataclasses.fields(value)}
    return found


def names():
    found = {}
    for module in map(importlib.import_module, public_modules()):
        for name in module.__all__:
            found |= describe(f"{module.__name__}.{name}", getattr(module, name))
    return found


def flags(command, *choices):
    """The flags in a command's help, and each of their listed choices as FLAG=CHOICE."""
    with contextlib.redirect_stdout(io.StringIO()) as shown:
        assert main([command, *choices, "--help"]) == 0
    listed = re.findall(r"^[│ ] (?:-h, )?(--\w[\w.-]*)(?: \{([\w,-]+)\})?", shown.getvalue(), re.MULTILINE)
    choices = [f"{flag}={choice}" for flag, choices in listed for choice in choices.split(",") if choice]
    return sorted([flag for flag, _ in listed] + choices)


def choices(settings):
    """The values of each setting that takes one of a few."""
    kinds = setting_types(group_classes(read_choices(settings)))
    return {name: list(get_args(kind)) for name, kind in kinds.items() if get_origin(kind) is Literal}


def commands():
    """Presets with overrides which, between them, have every setting."""
    yield from ((preset, {}) for preset in PRESETS)
    for name, kind in SAMPLERS.items():
        yield "default", {"sampler": name, "watch": [name] * (not kind.regulates)}
    yield from (("default", {"learner": name}) for name in LEARNERS)
    yield from [
        ("default", {"model": "some/model"}),
        ("paper", {"model": "tiny"}),
        ("zombies", {"model": "some/model"}),
    ]


def arms(study, **options):
    return json.loads(json.dumps([arm._asdict() for arm in STUDIES[study].arms(Options(**options))]))


def _configs():
    for preset, overrides in commands():
        settings = make_config(preset, overrides).settings()
        yield {"preset": preset, "overrides": overrides, "settings": settings, "choices": choices(settings)}


if __name__ == "__main__":
    surface = {
        "names": list(names().items()),
        "commands": [[name, flags(name), parameters(command)] for name, command in COMMANDS.items()],
        "configs": list(_configs()),
        "studies": [[name, quick, arms(name, quick=quick)] for name in STUDIES for quick in (False, True)],
    }
    tables = [f'"{name}": [\n' + ",\n".join(map(json.dumps, rows)) + "\n]" for name, rows in surface.items()]
    home = Path(__file__).parent / metadata.version("magellax")
    home.mkdir(exist_ok=True)
    (home / "draft").write_text("{\n" + ",\n".join(tables) + "\n}\n")
    (home / "draft").replace(home / "surface.json")
