"""The flags of `train` and `compile`. The model, curriculum and learner are read first: they decide the rest."""

import argparse
import dataclasses
from pathlib import Path
from typing import Annotated, Any, NamedTuple, NoReturn

import tyro

from magellax.engine.curricula import CURRICULA
from magellax.engine.learners import LEARNERS
from magellax.experiments.cli.flag_types import FLAG_TYPES
from magellax.experiments.config import RunConfig
from magellax.experiments.config.files import read_settings_file
from magellax.experiments.config.resolve import resolve, under_budget, under_choices
from magellax.experiments.config.schema import (
    CHOICES,
    PLAIN,
    Origin,
    explain_unknown,
    group_settings,
    read_choices,
    setting_types,
)
from magellax.experiments.config.stored import continued, default_folder, origin_of
from magellax.experiments.config.values import typed_value
from magellax.experiments.parsing import local_path, whole_number
from magellax.experiments.presets import PRESETS
from magellax.experiments.run.hosts import join_hosts
from magellax.experiments.storage.folder import CONFIG, RunFolder

_HELP = {
    "out": "The run's folder. The same command resumes it. None is a folder under runs/, named after the settings.",
    "config": "Take settings from a TOML file or a run's config.json. Flags override them.",
    "env": "The environment, a Python game as gym:[MODULE:]ID, or a mixture of several, as in crafting+sokoban.",
    "goals": "A training goal set's name, or a file with --env problems or simulated. None is the default set.",
    "test_goals": "A second file, which is never trained on, and is evaluated as the split test.",
    "supervised": "A file of prompts and completions to imitate before GRPO, for --learner.supervised-steps.",
    "model": "A built-in size (tiny, small, base, large; to write, decoder-tiny, -small or -base), a Hugging Face id, "
    "a folder or module:Class.",
    "reward": "module:function, with the signature of TRL's rewards. None matches each problem's answer.",
    "curriculum": f"How goals are chosen: {', '.join(CURRICULA)}.",
    "learner": f"How the policy learns: {', '.join(LEARNERS)}.",
    "watch": "Curricula that estimate competence from the same episodes, and draw nothing.",
    "episodes": "Train until this many episodes have ended. A larger number extends a finished run.",
    "env_steps": "In place of --episodes, train for this many environment steps, with any that the curriculum plays. "
    "Evaluations, goal changes and kept checkpoints then count in steps too.",
    "seed": "Decides the first weights and every draw in training and evaluation.",
    "goal_changes": "Changes in mid-run, each EPISODES:replace:SET, EPISODES:extend:SET or EPISODES:shift:NAME.",
    "branch_from": "Start from a checkpoint of this run, and from its settings. Its episodes or steps count too.",
    "init_from": "Start from the weights of this run, and with its model, in any environment. Counts begin at 0.",
    "checkpoint": "With either of those: a count of episodes or steps, or best. None is the newest checkpoint.",
    "platform": "The kind of device. Naming one that JAX does not find is an error; auto takes the best that it finds.",
    "devices": "Devices of each host that share the run. None is up to 2 for a built-in model on a CPU, all of a "
    "host's accelerators with --hosts, and otherwise 1.",
    "frozen_shards": "Split the frozen weights over this many of the devices. None is the fewest with which they fit.",
    "deterministic": "On a GPU, use only operations that repeat bit for bit. A CPU always does.",
    "quick_compile": "On a CPU, compile the step sooner into slower code. It suits a run of under a few minutes.",
    "checkpoint_seconds": "Seconds between checkpoints.",
    "keep_checkpoints": "Keep this many of the newest checkpoints.",
    "keep_every": "Also keep a checkpoint at each multiple of this many episodes or steps.",
    "keep_best": "Also keep the checkpoint with the highest mean success, or reward under grpo, on the train split. "
    "None does, except in a sweep's batches.",
    "wandb": "Also log to this Weights & Biases project.",
    "hosts": "Processes that train this run together, each given this same command.",
    "host_id": "This process's number, from 0. None reads it from Slurm, Open MPI or a TPU pod.",
    "coordinator": "HOST:PORT, on which process 0 listens. None finds it as for --host-id.",
}
_TRAIN_HELP = {
    "dry_run": "Print the settings, and estimated time and memory. Write nothing.",
    "profile": "Trace the first updates for Perfetto or TensorBoard, and print each phase's share.",
}
_COMPILE_HELP = {
    "target": "The GPU to compile for: h100 or a100, each with 80 GB.",
    "runs": "Compile this many runs in one program, as a sweep does.",
    "json": "Print JSON.",
    "hlo": "Write the compiled program's text to this file.",
    **dict.fromkeys(("out", "hosts", "host_id", "coordinator"), "Accepted, so that a train command can be pasted."),
}
_PRESETS = f"""The presets are {", ".join(PRESETS)}.

The grouped flags and their defaults follow the preset, --model, --curriculum, --learner and --watch given."""


class _Command(NamedTuple):
    name: str
    description: str
    flags: dict[str, tuple[Any, Any]]  # the type and the default of each that is not a setting of the run
    help: dict[str, str]


_LAUNCH = {
    "out": (Path | None, None),
    "hosts": (int | None, None),
    "host_id": (int | None, None),
    "coordinator": (str | None, None),
    "config": (Path | None, None),
}
_TRAIN = _Command(
    "train",
    "Train an agent, or continue a run.",
    _LAUNCH | dict.fromkeys(_TRAIN_HELP, (bool, False)),
    _HELP | _TRAIN_HELP,
)
_COMPILE = _Command(
    "compile",
    "Compile a run's step for a GPU, with no GPU and no weights, and say whether it fits and what it costs.",
    _LAUNCH | {"target": (str, "h100"), "runs": (int, 1), "json": (bool, False), "hlo": (Path | None, None)},
    _COMPILE_HELP | _HELP | _COMPILE_HELP,
)


class Training(NamedTuple):
    config: RunConfig
    out: Path
    dry_run: bool = False
    profile: bool = False


def parse_train(preset: str | None, arguments: list[str]) -> Training:
    """The run that a command line describes, and its folder. With --hosts, the other processes are joined."""
    config, (out, hosts, host_id, coordinator, file, dry_run, profile) = _read(_TRAIN, preset, arguments)
    if dry_run and (profile or hosts not in (None, 1)):
        raise ValueError("--dry-run trains nothing, and describes one host; leave --profile and --hosts out")
    if hosts is not None:
        join_hosts(hosts, host_id, coordinator)
    elif host_id is not None or coordinator is not None:
        raise ValueError("--host-id and --coordinator need --hosts, the number of processes")
    label = "branch" if config.branch_from else _from_file(preset, [file] if file else [])[0] or "default"
    out = out or default_folder(label, config)
    return Training(continued(config, out, whole=False), out, dry_run, profile)


def parse_compile(preset: str | None, arguments: list[str]) -> tuple[RunConfig, str, int, bool, Path | None]:
    """The run that a command line describes, then --target, --runs, --json and --hlo."""
    config, (_, hosts, *_, target, runs, as_json, hlo) = _read(_COMPILE, preset, arguments)
    if hosts not in (None, 1):
        raise ValueError("compile describes one host; leave --hosts out, and give all the GPUs as --devices")
    if config.platform not in ("auto", "gpu"):
        raise ValueError(f"compile's targets are GPUs, and platform is {config.platform}; leave --platform out")
    if runs < 1:
        raise ValueError(f"runs must be at least 1, but got {runs}")
    return config, target, runs, as_json, hlo


def _read(command: _Command, preset: str | None, arguments: list[str]) -> tuple[RunConfig, list[Any]]:
    """The run, and the values of the command's own flags."""
    chosen = _first_pass(arguments)
    out, (preset, filed) = chosen.pop("out", None), _from_file(preset, chosen.pop("config", []))
    if "branch_from" in chosen:
        filed.pop("checkpoint", None)  # that was one of another parent's
    parent = chosen.pop("branch_from", typed_value("branch_from", filed.pop("branch_from", None), str | None))
    chosen = under_choices(filed, chosen) if filed else chosen
    from_stored = command is _TRAIN and out and RunFolder(local_path(out)).has(CONFIG)
    begun: dict[str, Any] = {}
    if from_stored:  # its choices decide which flags exist. Under a preset, only those that it leaves to the defaults
        stored = RunFolder(Path(out)).read_record()["settings"]
        names = CHOICES if preset is None else {"curriculum", "learner"} - PRESETS.get(preset, {}).keys()
        chosen = {name: stored[name] for name in names if name in stored} | chosen
        if (source := chosen.get("init_from")) and str(Path(source).resolve()) == stored.get("init_from"):
            # It has that run's weights already, and must go on even if that run has moved.
            begun = {name: stored[name] for name in ("init_from", "checkpoint")}
            chosen = {"model": stored["model"]} | {name: x for name, x in chosen.items() if name not in begun}
    defaults = resolve(preset, parent, chosen)
    values = _second_pass(command, defaults, arguments)
    own = list(map(values.pop, command.flags))
    named = {flag[2:].partition("=")[0].replace("-", "_") for flag in arguments if flag.startswith("--")}
    typed = {name: value for name, value in values.items() if name.replace("-", "_") in named}
    if begun and typed.get("checkpoint", begun["checkpoint"]) == begun["checkpoint"]:
        typed = {name: value for name, value in typed.items() if name not in begun}
    config = resolve(preset, parent, under_budget(chosen, typed))
    if from_stored and preset is None:  # a preset that was not typed says nothing
        config = config.with_origin(Origin(None, origin_of(config).given))
    return config, own


def _from_file(preset: str | None, files: list[Path]) -> tuple[str | None, dict[str, Any]]:
    """The preset in force, and the other settings of --config."""
    if len(files) > 1:
        raise ValueError("--config takes one file; give the rest as flags")
    settings = read_settings_file(files[0]) if files else {}
    if preset is not None and settings.keys() >= {*PLAIN}:
        raise ValueError(f"{files[0]} has every setting, so the preset {preset} would change nothing; leave it out")
    own = typed_value("preset", settings.pop("preset", None), str | None)
    return preset or own, settings


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def _first_pass(arguments: list[str]) -> dict[str, Any]:
    """Parse only the flags that decide which others exist, or what their defaults are."""
    parser = _Parser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for flag in ("--env", "--model", "--learner", "--curriculum"):
        parser.add_argument(flag)
    for flag in ("--goals", "--test-goals", "--supervised", "--init-from", "--reward", "--out"):
        parser.add_argument(
            *{flag, f"--{flag[2:].replace('-', '_')}"}, type=lambda name: None if name == "None" else name
        )
    parser.add_argument("--rollout.envs", type=whole_number)
    parser.add_argument("--branch-from", "--branch_from")
    parser.add_argument("--config", type=Path, action="append")
    parser.add_argument("--watch", nargs="*", action="extend")
    return vars(parser.parse_known_args(arguments)[0])


def _second_pass(command: _Command, defaults: RunConfig, arguments: list[str]) -> dict[str, Any]:
    """Parse all flags, and return the value of every setting and of the command's own flags."""
    values = defaults.settings() | {name: default for name, (_, default) in command.flags.items()}
    kinds = setting_types({}) | {name: kind for name, (kind, _) in command.flags.items()}
    groups = {f"group{number}": group for number, group in enumerate(defaults.groups().items())}

    def flag(field: str, kind: Any, default: Any, **options: Any) -> tuple[str, Any, Any]:
        # A setting is written --name True, as in a sweep's file. A command's own switch takes no value.
        marker = tyro.conf.FlagCreatePairsOff if field in command.flags else tyro.conf.FlagConversionOff
        return (
            field,
            Annotated[kind, marker, tyro.conf.arg(**options)],
            dataclasses.field(default_factory=lambda: default),
        )

    fields = [flag(name, kinds[name], values[name], help=words) for name, words in command.help.items()]
    fields += [flag(field, type(group), group, name=name) for field, (name, group) in groups.items()]
    parsed: Any
    parsed, unknown = tyro.cli(
        dataclasses.make_dataclass("Train", fields),
        args=arguments,
        prog=f"magellax {command.name} [PRESET]",
        description=f"{command.description} {_PRESETS}",
        return_unknown_args=True,
        registry=FLAG_TYPES,
    )
    if unknown and not unknown[0].startswith("-"):
        raise ValueError(f"{unknown[0]!r} is neither a preset nor a flag's value; see `magellax {command.name} --help`")
    if unknown:
        names = [word.lstrip("-").partition("=")[0] for word in unknown if word is unknown[0] or word[:2] == "--"]
        # A flag with no group comes first, as it may be meant to choose which others exist.
        group, dot, field = min(names, key=lambda name: "." in name).rpartition(".")
        raise ValueError(explain_unknown(group + dot + field.replace("-", "_"), read_choices(values)))

    given = {name: getattr(parsed, name) for name in (*PLAIN, *command.flags)}
    for field, (name, _) in groups.items():
        given |= group_settings(name, getattr(parsed, field))
    return given
