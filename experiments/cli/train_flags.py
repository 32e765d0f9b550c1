"""The flags of `magellax train`. The model, sampler and learner are read first, as they decide the other flags."""

import argparse
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NoReturn

import tyro

from magellax.engine.curricula import SAMPLERS
from magellax.engine.learners import LEARNERS
from magellax.experiments.config import RunConfig, branch_config, default_folder, make_config
from magellax.experiments.config.schema import PLAIN, explain_unknown, group_settings, read_choices, setting_types
from magellax.experiments.presets import PRESETS

_HELP = {
    "out": "The run's folder. The same command resumes it. None is a folder under runs/, named after the settings.",
    "env": "The environment.",
    "goals": "A training goal set's name, or a file for a simulated learner. None is the environment's default.",
    "model": "A built-in size (tiny, small, base, large), a Hugging Face id or a folder.",
    "sampler": f"How goals are chosen: {', '.join(SAMPLERS)}.",
    "learner": f"How the policy learns: {', '.join(LEARNERS)}.",
    "watch": "Samplers that estimate competence from the same episodes, and draw nothing.",
    "episodes": "Train until this many episodes have ended. A larger number extends a finished run.",
    "seed": "Decides the first weights and every draw in training.",
    "goal_changes": "Changes in mid-run, each EPISODES:replace:SET or EPISODES:extend:SET.",
    "branch_from": "Start from the newest checkpoint of this run, and from its settings. Its episodes count too.",
    "devices": "Devices that share each batch. None is up to 2 for a built-in model on a CPU, and otherwise 1.",
    "checkpoint_seconds": "Seconds between checkpoints.",
}
_DESCRIPTION = f"""Train an agent, or continue a run. The presets are {", ".join(PRESETS)}.

The grouped flags and their defaults follow the preset, --model, --sampler, --learner and --watch given."""


def parse_train(preset: str | None, arguments: list[str]) -> tuple[RunConfig, Path]:
    """The run that a command line describes, and its folder."""
    chosen = _first_pass(arguments)
    parent = chosen.pop("branch_from", None)
    if parent is not None and preset is not None:
        raise ValueError("a branch takes its settings from its parent; leave the preset out")

    def configure(overrides: Mapping[str, Any]) -> RunConfig:
        return make_config(preset or "default", overrides) if parent is None else branch_config(parent, overrides)

    defaults = configure(chosen)
    given = _second_pass(defaults, arguments)
    out = given.pop("out")
    settings = defaults.settings()
    config = configure({name: value for name, value in given.items() if value != settings[name]} | chosen)
    return config, out or default_folder("branch" if parent else preset or "default", config)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def _first_pass(arguments: list[str]) -> dict[str, Any]:
    """The flags that decide which others exist, or what their defaults are."""
    parser = _Parser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for flag in ("--env", "--model", "--sampler", "--learner"):
        parser.add_argument(flag)
    parser.add_argument("--goals", type=lambda name: None if name == "None" else name)
    parser.add_argument("--branch-from", "--branch_from")
    parser.add_argument("--watch", nargs="*")
    return vars(parser.parse_known_args(arguments)[0])


def _second_pass(defaults: RunConfig, arguments: list[str]) -> dict[str, Any]:
    """Every setting, and "out", as the flags leave them."""
    values, kinds = defaults.settings() | {"out": None}, setting_types({}) | {"out": Path | None}
    groups = {f"group{number}": group for number, group in enumerate(defaults.groups().items())}

    def flag(field: str, kind: Any, default: Any, **options: Any) -> tuple[str, Any, Any]:
        return field, Annotated[kind, tyro.conf.arg(**options)], dataclasses.field(default_factory=lambda: default)

    fields = [flag(name, kinds[name], values[name], help=_HELP[name]) for name in _HELP]
    fields += [flag(field, type(group), group, name=name) for field, (name, group) in groups.items()]
    parsed: Any
    parsed, unknown = tyro.cli(
        dataclasses.make_dataclass("Train", fields),
        args=arguments,
        prog="magellax train [PRESET]",
        description=_DESCRIPTION,
        return_unknown_args=True,
        config=(tyro.conf.FlagConversionOff,),
    )
    if unknown and not unknown[0].startswith("-"):
        raise ValueError(f"{unknown[0]!r} is neither a preset nor a flag's value; see `magellax train --help`")
    if unknown:
        group, dot, field = unknown[0].lstrip("-").partition("=")[0].rpartition(".")
        raise ValueError(explain_unknown(group + dot + field.replace("-", "_"), read_choices(values)))

    given = {name: getattr(parsed, name) for name in (*PLAIN, "out")}
    for field, (name, _) in groups.items():
        given |= group_settings(name, getattr(parsed, field))
    return given
