"""The settings of a stored run: what it stored, and then what the user gave. Also, which folder a command means."""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from magellax.experiments.config.choices import may_be_same_model
from magellax.experiments.config.schema import (
    CHOICES,
    PLAIN,
    RESUMABLE,
    Origin,
    RunConfig,
    differences,
    group_classes,
    read_choices,
)
from magellax.experiments.presets import PRESETS
from magellax.experiments.storage import migration
from magellax.experiments.storage.folder import CONFIG, RunFolder, warn

_RUNS = Path("runs")


def stored_config(settings: Mapping[str, Any]) -> RunConfig:
    """Build a config from stored settings. Those that were added since take their values from the migration."""
    return RunConfig.from_settings(_added(settings) | dict(settings))


def read_config(folder: RunFolder) -> RunConfig:
    """Read a run's settings. Refuse a missing one of ours, as its default may not be what the run had."""
    stored = folder.read_record()["settings"]
    config = stored_config(stored)
    ours = [name for name, _, owners in _fields(stored) if owners]
    folder.require(CONFIG, _added(stored) | stored, [*CHOICES, *ours])
    return config


def continued(config: RunConfig, out: Path, *, whole: bool = True) -> RunConfig:
    """The settings with which `config` continues the run in `out`, if there is one. A conflict is a ValueError.

    A setting that was not given stays as stored. A `whole` config also conflicts if it omits what began the run.
    """
    folder = RunFolder(out)
    if not folder.has(CONFIG):
        return config
    record, stored, settings = folder.read_record(), read_config(folder), config.settings()
    fixed = settings.keys() - resumable(config) - set(record.get("added", ()))
    preset, given = origin_of(config)
    if config.origin is None:
        given |= fixed
    elif "preset" not in record:  # of an unknown preset, only what it chooses can be compared
        given |= CHOICES.keys() & PRESETS[preset].keys() if preset not in (None, "default") else set()
    elif preset != record["preset"] and (whole or preset is not None):
        given |= fixed
    if whole:
        given |= fixed & set(record.get("given", ()))
    check_same_run(stored, config, folder, given)
    if whole and (kept := [words for name, words in conflicts(stored, config).items() if name in fixed]):
        warn(f"{out} continues with its stored settings: {'; '.join(kept)}")
    config = RunConfig.from_settings(stored.settings() | {name: settings[name] for name in given & settings.keys()})
    return config.with_origin(Origin(record.get("preset"), frozenset(settings)))


def origin_of(config: RunConfig) -> Origin:
    """How a config was made. One built by hand gives its length, its choices and what is not at its default."""
    settings = config.settings()
    changed = differences(RunConfig.from_settings(read_choices(settings)).settings(), settings)
    return config.origin or Origin(None, frozenset({config.budget.clock, *CHOICES, *changed}))


def check_same_run(
    stored: RunConfig, config: RunConfig, folder: RunFolder, names: Collection[str] | None = None
) -> None:
    """Refuse a config that differs from the stored run's in any of `names`, or else in any setting."""
    if found := [words for name, words in conflicts(stored, config).items() if names is None or name in names]:
        raise ValueError(
            f"{folder.path} holds a run with other settings: {'; '.join(found)}. "
            "Repeat its settings to continue it, or give another --out"
        )


def resumable(config: RunConfig) -> frozenset[str]:
    """The settings that may change when this run resumes, including its curriculum's."""
    return RESUMABLE | {f"curriculum.{name}" for name in config.curriculum.resumable_settings()}


def conflicts(stored: RunConfig, config: RunConfig) -> dict[str, str]:
    """Describe each setting that prevents `config` from resuming the `stored` run."""
    free = resumable(config) | ({"model"} if may_be_same_model(stored.model, config.model) else set())
    found = {name: one for name, one in differences(stored.settings(), config.settings()).items() if name not in free}
    if stored.budget.clock != config.budget.clock:
        found[config.budget.clock] = f"the budget is set by {stored.budget.flag}, not {config.budget.flag}"
    return found


def fixed_settings(config: RunConfig) -> dict[str, Any]:
    """The settings that say which experiment a run is."""
    fixed = {name: value for name, value in config.settings().items() if name not in RESUMABLE}
    if config.env_steps:  # the unit tells the clocks apart. The default interval follows a budget, which may grow
        every = config.evaluation.every if "evaluation.every" in origin_of(config).given else "default"
        fixed["evaluation.every"] = f"{every} steps"
    return fixed


def default_folder(label: str, config: RunConfig) -> Path:
    """The folder of a command with no --out: a stored run's with these settings, or one named after their hash."""
    fixed = fixed_settings(config)
    named = _RUNS / f"{label}-{hashlib.sha256(json.dumps(fixed, sort_keys=True).encode()).hexdigest()[:8]}"
    for path in () if named.exists() else sorted(_RUNS.glob(f"{label}-{'[0-9a-f]' * 8}")):
        with contextlib.suppress(ValueError, OSError):  # a damaged run must not stop the commands of others
            record = RunFolder(path).read_record()
            if read_choices(record["settings"]) != read_choices(fixed):  # so that no other run's code is imported
                continue
            origin = Origin(None, frozenset(record.get("given", ())))
            stored = fixed_settings(stored_config(record["settings"]).with_origin(origin))
            added = {*record.get("added", ()), *(fixed.keys() - record["settings"].keys())} - origin_of(config).given
            if differences(stored, fixed).keys() <= added:
                return path
    return named


def _added(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of `migration.ADDED` for a run's classes, by dotted name. A subclass overrides its base."""
    return {
        name: migration.ADDED[owner][field]
        for name, field, owners in _fields(settings)
        for owner in reversed(owners)
        if field in migration.ADDED.get(owner, ())
    }


def _fields(settings: Mapping[str, Any]) -> list[tuple[str, str, list[str]]]:
    """Each setting's dotted name, its field, and our classes that share its default, the most derived first."""
    found = [(name, name, ["RunConfig"]) for name in PLAIN]
    for group, kind in group_classes(read_choices(settings)).items():
        ours = [base for base in kind.__mro__ if base.__module__.startswith("magellax.")]
        for field in dataclasses.fields(kind):
            # A subclass has the same Field object as its base, unless it redeclares the field.
            owners = [base for base in ours if getattr(base, "__dataclass_fields__", {}).get(field.name) is field]
            found.append((f"{group}.{field.name}", field.name, [owner.__name__ for owner in owners]))
    return found
