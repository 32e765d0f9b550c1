"""The defaults of each release, so that a command still means what it meant when it began a run.

A run, a sweep or a study stores the number of the release that began it. releases.json has the defaults and presets of
every earlier release, so changing one needs no step here. A new setting needs a line in `ADDED`.
"""

import dataclasses
import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from magellax.engine.aliases import setting_key
from magellax.experiments.config.schema import CHOICES, PLAIN, RESUMABLE, RunConfig, group_classes, read_choices
from magellax.experiments.presets import PRESETS, PRETRAINED_LIMITS

ADDED: dict[str, dict[str, Any]] = {
    "BuiltinSettings": {"dtype": "float32"},
    "TextSettings": {"encoding": None},
    "OptimizerSettings": {"weight_decay": None, "schedule": "constant", "warmup_updates": 0, "decay_updates": 600.0},
    "Rehearsal": {"schedule": "inverse-sqrt", "warmup_updates": 0},
    "SAC": {"max_gradient_norm": None},
    "Estimator": {"max_gradient_norm": None},
}
"""For each setting that a release lacked, the value that gives that release's behaviour, under the name of its class.

A resumable setting may be left out, and takes its default.
"""


@dataclass(frozen=True)
class Release:
    """The values that one release gives to the settings that a command leaves out."""

    number: int  # from 1, which is also that of a folder with no number
    version: str
    classes: Mapping[str, Mapping[str, Any]] | None  # each class's defaults. None takes them from the classes
    presets: Mapping[str, Mapping[str, Any]]
    limits: Mapping[str, float]
    resumable: Collection[str]

    def choices(self) -> dict[str, Any]:
        """The default model, sampler and so on, which decide the other settings."""
        return {} if self.classes is None else {name: self.classes["RunConfig"][name] for name in CHOICES}

    def defaults(self, chosen: Mapping[str, Any]) -> dict[str, Any]:
        """The class defaults under these choices. A setting that is missing here takes its present default."""
        return {} if self.classes is None else _look_up(ADDED, chosen) | _look_up(self.classes, chosen)

    def unnamed(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The settings that this release lacked, with the values at which they stay out of a run's name."""
        if self.classes is None:
            return {}
        chosen = read_choices(settings)
        known, earlier = _look_up(self.classes, chosen), RunConfig.from_settings(chosen | _look_up(ADDED, chosen))
        values = earlier.settings()
        return {name: values[name] for name, _, owners in _fields(chosen) if owners and name not in known}

    def free(self, unnamed: Collection[str]) -> set[str]:
        """The resumable settings as this release's names count them, given the settings that it lacked."""
        return {*self.resumable, *RESUMABLE.intersection(unnamed)}


def _read_releases() -> list[Release]:
    stored = json.loads(Path(__file__).with_suffix(".json").read_bytes())
    return [Release(number, **release) for number, release in enumerate(stored, 1)]


EARLIER = _read_releases()
PRESENT = Release(len(EARLIER) + 1, "unreleased", None, PRESETS, PRETRAINED_LIMITS, RESUMABLE)


def find_release(number: int | None) -> Release:
    """The release with this number. None stands for a folder that has not begun, which takes the present one."""
    return next((release for release in EARLIER if release.number == number), PRESENT)


def release_of(record: Mapping[str, Any]) -> Release:
    """The release that began the run with this config.json."""
    return find_release(record.get("release", 1))


def stored_config(settings: Mapping[str, Any]) -> RunConfig:
    """The config of stored settings. Those that were added since take the values that leave the run as it was."""
    return RunConfig.from_settings(_look_up(ADDED, read_choices(settings)) | dict(settings))


def _look_up(table: Mapping[str, Mapping[str, Any]], chosen: Mapping[str, Any]) -> dict[str, Any]:
    """The values in a table by class and field, under their dotted names. The nearest class decides."""
    return {
        name: table[owner][field]
        for name, field, owners in _fields(chosen)
        for owner in reversed(owners)
        if field in table.get(owner, ())
    }


def _fields(chosen: Mapping[str, Any]) -> Iterator[tuple[str, str, list[str]]]:
    """Each setting's dotted name, its field, and those of our classes that have its default, the nearest first."""
    yield from ((name, name, ["RunConfig"]) for name in PLAIN)
    for group, kind in group_classes(chosen).items():
        ours = [base for base in kind.__mro__ if base.__module__.startswith("magellax.")]
        for field in dataclasses.fields(kind):
            # A subclass shares the very field with its base, unless it declares a default of its own.
            owners = [base for base in ours if getattr(base, "__dataclass_fields__", {}).get(field.name) is field]
            yield setting_key(f"{group}.{field.name}"), field.name, [owner.__name__ for owner in owners]
