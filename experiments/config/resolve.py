"""From a preset, or a parent run, and overrides to a `RunConfig`."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from magellax.engine.curricula import SelfRegulated
from magellax.engine.curricula.regulated.settings import BOUNDS
from magellax.experiments.config.choices import environment, is_builtin, may_be_same_model
from magellax.experiments.config.schema import (
    RESUMABLE,
    RunConfig,
    differences,
    group_classes,
    read_choices,
    setting_types,
)
from magellax.experiments.goals.simulation import SIMULATED, with_implied
from magellax.experiments.presets import PRESETS, PRETRAINED_LIMITS
from magellax.experiments.run.folder import RunFolder
from magellax.experiments.scenarios import is_town, scenario_of
from magellax.experiments.suggestions import suggest

_BRANCHABLE = ("sampler", "curriculum", "watch", "goals", "goal_changes", "evaluation", "seed", "branch_from")


def make_config(preset: str = "default", overrides: Mapping[str, Any] | None = None) -> RunConfig:
    """A preset with some settings changed, such as `{"sampler": "magellan", "curriculum.epsilon_end": 0.1}`."""
    if preset not in PRESETS:
        raise ValueError(f"unknown preset {preset!r}; {suggest(preset, PRESETS)}")
    changed = _normalized(overrides or {})
    if preset == "default" and with_implied({}, changed).get("env") == SIMULATED:
        preset = SIMULATED  # the default's sizes are for training a policy
    if preset == "default" and is_town(changed.get("env")):
        preset = scenario_of(changed["env"])
    return _override(PRESETS[preset], changed)


def branch_config(parent: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> RunConfig:
    """The settings of a run that starts from the newest checkpoint in `parent`, and takes its settings as defaults."""
    changed = _normalized({**(overrides or {}), "branch_from": os.fspath(parent)})
    inherited = RunFolder(Path(parent)).read_record()["settings"]
    if "goals" in changed:
        inherited["goal_changes"] = ()
    return _override(inherited, changed)


def conflicts(stored: RunConfig, config: RunConfig) -> dict[str, str]:
    """In words, each setting that keeps `config` from continuing the `stored` run."""
    free = RESUMABLE | {"model"} if may_be_same_model(stored.model, config.model) else RESUMABLE
    if isinstance(config.curriculum, SelfRegulated):
        free |= {f"curriculum.{name}" for name in BOUNDS}
    found = differences(stored.settings(), config.settings())
    return {name: words for name, words in found.items() if name not in free}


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
            "Change only the sampler, the watchers, the goals, the evaluation, the seed, or a float such as a rate"
        )


def default_folder(label: str, config: RunConfig) -> Path:
    """The same for every command that would continue this run, and different for any other."""
    settings = {name: value for name, value in config.settings().items() if name not in RESUMABLE}
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
    return Path("runs", f"{label}-{digest[:8]}")


def _override(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> RunConfig:
    overrides = with_implied(base, overrides)
    before, after = read_choices(base), read_choices({**base, **overrides})
    old, new = group_classes(before), group_classes(after)

    # Values that were chosen for one class say nothing about another, except for how large the batch may be.
    stale = {group for group in old if old[group] is not new.get(group)}
    kept = {name: value for name, value in base.items() if name.rpartition(".")[0] not in stale}
    if "learner.batch_size" in base and "learner.batch_size" in setting_types(new):
        kept["learner.batch_size"] = base["learner.batch_size"]
    if "backbone" in stale:
        kept.pop("agent.micro_batch", None)

    if is_town(after["env"]):
        kept["rollout.steps"] = environment(after["env"]).max_steps
        if overrides.get("mind.memory") is False:
            kept |= {"mind.reflection": False, "mind.introspection": False}

    settings = RunConfig.from_settings(kept | dict(overrides)).settings()
    if not is_builtin(after["model"]):
        deliberate = {*overrides, *(() if "backbone" in stale else kept)}
        for name in (PRETRAINED_LIMITS.keys() & settings.keys()) - deliberate:
            settings[name] = min(settings[name], PRETRAINED_LIMITS[name])
        if Path(after["model"]).is_dir():  # the run must find it again from any working directory
            settings["model"] = str(Path(after["model"]).resolve())
    if settings["branch_from"] is not None:
        settings["branch_from"] = str(Path(settings["branch_from"]).resolve())
    return RunConfig.from_settings(settings)


def _normalized(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Flags spell a field with hyphens. A watcher's name keeps its own."""
    parts = {name: name.rpartition(".") for name in overrides}
    return {group + dot + field.replace("-", "_"): overrides[name] for name, (group, dot, field) in parts.items()}
