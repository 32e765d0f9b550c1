"""The settings of a new run: its preset or its parent, and then what the user gave."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from magellax.envs.written import asks_once
from magellax.experiments.config.choices import environment, is_pretrained
from magellax.experiments.config.inherit import model_settings
from magellax.experiments.config.schema import Origin, RunConfig, group_classes, read_choices, setting_types
from magellax.experiments.config.stored import conflicts, read_config
from magellax.experiments.config.values import typed_value
from magellax.experiments.config.width import widened
from magellax.experiments.goals.sources import is_local
from magellax.experiments.parsing import local_path
from magellax.experiments.presets import PRESETS, PRETRAINED_LIMITS
from magellax.experiments.scenarios import FROM_FILE, REASONING, is_game, is_town, scenario_of
from magellax.experiments.storage.budget import CLOCKS
from magellax.experiments.storage.folder import RunFolder, is_run
from magellax.experiments.suggestions import suggest

_VECTORS = "backbone.word_vectors"
_RUNS, _FILES = ("branch_from", "init_from"), ("goals", "test_goals", "supervised")  # settings that name such a path
_BRANCHABLE = ("curriculum", "watch", "goals", "goal_changes", "evaluation", "seed", "checkpoint", *_RUNS)
_SUPERVISED_STEPS = 100


def make_config(preset: str = "default", overrides: Mapping[str, Any] | None = None) -> RunConfig:
    """A preset with some settings changed, such as `{"curriculum": "magellan", "curriculum.epsilon_end": 0.1}`."""
    if preset not in PRESETS:
        raise ValueError(f"unknown preset {preset!r}; {suggest(preset, PRESETS)}")
    given = _normalized(overrides or {})
    source = typed_value("init_from", given.get("init_from"), str | None)
    chosen = given if source is None else model_settings(Path(source), given) | given
    preset = default_preset(chosen) if preset == "default" else preset
    return _finished(_override(PRESETS[preset], chosen, widen=True), Origin(preset, frozenset(given)))


def branch_config(parent: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> RunConfig:
    """The settings of a run that starts from a checkpoint in `parent`, and takes its settings as defaults."""
    given = _normalized({**(overrides or {}), "branch_from": os.fspath(parent)})
    inherited = read_config(RunFolder(Path(parent))).settings()
    inherited |= {"checkpoint": None, "init_from": None}  # those were of the parent's own start
    if "goals" in given:
        inherited["goal_changes"] = ()
    return _finished(_override(inherited, given), Origin(None, frozenset(given)))


def resolve(preset: str | None, parent: str | os.PathLike[str] | None, overrides: Mapping[str, Any]) -> RunConfig:
    """`make_config`, or with a parent `branch_config`."""
    if parent is not None and preset is not None:
        raise ValueError("a branch takes its settings from its parent; leave the preset out")
    return make_config(preset or "default", overrides) if parent is None else branch_config(parent, overrides)


def default_preset(given: Mapping[str, Any]) -> str:
    """An environment that shares its name with a preset starts from that. Under GRPO, any other takes its kind's."""
    name = str(given.get("env"))
    if PRESETS.get(env := scenario_of(name), {}).get("env") == env:
        return env
    if is_game(name):
        return "gym"
    if given.get("learner") != "grpo":
        return "default"
    with contextlib.suppress(ValueError):  # a run that needs the environment says what is wrong with it
        if not (is_town(name) or asks_once(environment(name))):
            return "games" if is_pretrained(str(given.get("model", "tiny"))) else "multi-turn"
    return REASONING


def under_choices(settings: Mapping[str, Any], chosen: Mapping[str, Any]) -> dict[str, Any]:
    """`settings`, then `chosen`. As with a preset, a part that they name and `chosen` replaces loses its settings."""
    stale = _replaced_groups(read_choices({**chosen, **settings}), read_choices({**settings, **chosen}))
    return {name: value for name, value in settings.items() if name.rpartition(".")[0] not in stale} | dict(chosen)


def under_budget(settings: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`settings`, then `given`. A budget on another clock replaces theirs, and their interval between evaluations."""
    old, new = ({clock for clock in CLOCKS if one.get(clock) is not None} for one in (settings, given))
    if len(old) != 1 or not new - old:
        return {**settings, **given}
    for name in (name for name in ("goal_changes", "keep_every") if settings.get(name) and name not in given):
        raise ValueError(f"{name} was set for a budget in {old.pop()}; keep to that, or give {name} anew")
    return {name: value for name, value in settings.items() if name not in (*CLOCKS, "evaluation.every")} | dict(given)


def check_branch(parent: RunConfig, config: RunConfig) -> None:
    """Refuse to carry a state over to settings that it was not trained under."""
    traced = config.traced()
    fixed = [
        words
        for name, words in conflicts(parent, config).items()
        if name not in traced and name.partition(".")[0] not in _BRANCHABLE
    ]
    if fixed:
        raise ValueError(
            f"a branch keeps its parent's model and learner, and in {config.branch_from} {'; '.join(fixed)}. "
            "Change only the curriculum, the watchers, the goals, the evaluation, the seed, or a float such as a rate"
        )


def _override(base: Mapping[str, Any], given: Mapping[str, Any], *, widen: bool = False) -> dict[str, Any]:
    before, after = read_choices(base), read_choices({**base, **given})

    # Values that were chosen for one class say nothing about another, except for how large the batch may be.
    stale = _replaced_groups(before, after)
    kept = {name: value for name, value in base.items() if name.rpartition(".")[0] not in stale}
    sizes = {"learner.batch_size", "rollout.envs"} & base.keys() & setting_types(group_classes(after)).keys()
    kept |= {name: base[name] for name in sizes}
    if "backbone" in stale:
        kept.pop("agent.micro_batch", None)
    if before["model"] != after["model"] and "backbone.layers" in kept:  # a depth, and rates for it, suit one model
        kept = {name: value for name, value in kept.items() if name not in ("backbone.layers", "backbone.mup")}
    if given.get("mind.memory") is False and is_town(after["env"]):
        kept |= {"mind.reflection": False, "mind.introspection": False}

    if given.get("test_goals"):
        kept.pop("text.held_out", None)
    if given.get("init_from"):  # a preset's supervised start is for random weights
        kept.pop("learner.supervised_steps", None)
    if given.get("supervised") and after["learner"] == "grpo":
        kept["learner.supervised_steps"] = kept.get("learner.supervised_steps") or _SUPERVISED_STEPS
        if is_pretrained(after["model"]):
            kept.setdefault("learner.supervised_learning_rate", PRETRAINED_LIMITS["learner.learning_rate"])

    settings = RunConfig.from_settings(under_budget(kept, given)).settings()
    settings = widened(settings, given) if widen else settings
    if is_pretrained(after["model"]):
        deliberate = {*given, *(() if "backbone" in stale else kept)}
        for name in (PRETRAINED_LIMITS.keys() & settings.keys()) - deliberate:
            settings[name] = min(settings[name], PRETRAINED_LIMITS[name])
        if after["learner"] == "grpo" and "backbone.lora_layers" not in deliberate:
            settings["backbone.lora_layers"] = ("all",)
    return settings


def _finished(settings: dict[str, Any], origin: Origin) -> RunConfig:
    """Make paths absolute, so that the run finds them from any working directory."""
    folder = "model" if is_pretrained(settings["model"]) else _VECTORS
    if settings.get(folder) and Path(settings[folder]).is_dir():
        settings[folder] = str(Path(settings[folder]).resolve())
    for name in filter(settings.get, _RUNS):
        settings[name] = str(Path(settings[name]).resolve())
    for name in filter(settings.get, _FILES):
        if (name != "goals" or settings["env"] in FROM_FILE) and is_local(settings[name]):
            settings[name] = os.path.abspath(Path(settings[name]).expanduser())  # noqa: PTH100  # links stay links
    return RunConfig.from_settings(settings).with_origin(origin)


def _replaced_groups(before: Mapping[str, Any], after: Mapping[str, Any]) -> set[str]:
    old, new = group_classes(before), group_classes(after)
    return {group for group in old if old[group] is not new.get(group)}


def _normalized(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Turn hyphens into underscores in field names, but not in a watcher's name, and refuse URLs as paths."""
    given = {}
    for name, value in overrides.items():
        group, dot, field = name.rpartition(".")
        given[group + dot + field.replace("-", "_")] = value
    for path in map(given.get, ("model", *_FILES, *_RUNS, _VECTORS)):
        if isinstance(path, str | os.PathLike):
            local_path(path)
    for name in (name for name in _FILES if isinstance(given.get(name), os.PathLike)):
        given[name] = os.path.abspath(given[name])  # noqa: PTH100
    if isinstance(model := given.get("model"), str | os.PathLike) and is_pretrained(str(model)) and is_run(Path(model)):
        raise ValueError(f"{model} is a run, and no model; start from its weights with --init-from {model}")
    return given
