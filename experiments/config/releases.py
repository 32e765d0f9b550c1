"""The defaults of each release, so that a command resumes an older run with its original settings.

A run, sweep or study stores the number of the release that started it. releases.json has the defaults and presets of
earlier releases, so changing a default needs no edit here. A new setting needs a line in `ADDED`.
"""

import dataclasses
import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from magellax.engine.aliases import setting_key
from magellax.experiments.config.schema import CHOICES, PLAIN, RESUMABLE, RunConfig, group_classes, read_choices
from magellax.experiments.presets import PRESETS, PRETRAINED_LIMITS, WIDTH_EXPONENTS

ADDED: dict[str, dict[str, Any]] = {
    "BuiltinSettings": {"dtype": "float32", "match_bias": 4.0, "word_vectors": None},
    "PretrainedSettings": {"merge_adapter": False},
    "RunConfig": {"reward": None, "checkpoint": None},
    "TextSettings": {
        "encoding": None,
        "answer_column": None,
        "chat_template": True,
        "template_arguments": (),
        "prompt_template": None,
        "verbatim": True,
    },
    "OptimizerSettings": {"weight_decay": None, "schedule": "constant", "warmup_updates": 0, "decay_updates": 600.0},
    "Rehearsal": {"schedule": "inverse-sqrt", "warmup_updates": 0, "imitation": None},
    "RegulationSettings": {"planner": "bandits", "change_evidence": 10.0},
    "MindSettings": {
        "habit": 1,
        "thoughts_apart": False,
        "steering": False,
        "weighing": False,
        "patience": None,
        "informing": 0.0,
    },
    "SAC": {"max_gradient_norm": None, "critic_trains_adapters": True},
    "Estimator": {"max_gradient_norm": None, "warm_queue": False},
}
"""Settings added since a release, by class name, with the values that reproduce the old behaviour.

A resumable setting may be left out, and takes its default.
"""


@dataclass(frozen=True)
class Release:
    """One release's defaults and presets."""

    number: int  # from 1. A folder with no number is from release 1
    version: str
    classes: Mapping[str, Mapping[str, Any]] | None  # each class's defaults. None takes them from the classes
    presets: Mapping[str, Mapping[str, Any]]
    limits: Mapping[str, float]
    resumable: Collection[str]
    width_exponents: Mapping[str, float] = dataclasses.field(default_factory=dict)

    def choices(self) -> dict[str, Any]:
        """The default model, sampler and so on, which decide the other settings."""
        return {} if self.classes is None else {name: self.classes["RunConfig"][name] for name in CHOICES}

    def defaults(self, chosen: Mapping[str, Any]) -> dict[str, Any]:
        """Return this release's defaults for these choices. An omitted setting takes its current default."""
        return {} if self.classes is None else _look_up(ADDED, chosen) | _look_up(self.classes, chosen)

    def unnamed(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return the settings that this release lacked, with the values that are left out of a run folder's hash."""
        if self.classes is None:
            return {}
        chosen = read_choices(settings)
        known, earlier = _look_up(self.classes, chosen), RunConfig.from_settings(chosen | _look_up(ADDED, chosen))
        values = earlier.settings()
        return {name: values[name] for name, _, owners in _fields(chosen) if owners and name not in known}

    def free(self, unnamed: Collection[str]) -> set[str]:
        """Return the resumable settings, which a run folder's hash ignores, including those in `unnamed`."""
        return {*self.resumable, *RESUMABLE.intersection(unnamed)}


def _read_releases() -> list[Release]:
    stored = json.loads(Path(__file__).with_suffix(".json").read_bytes())
    return [Release(number, **release) for number, release in enumerate(stored, 1)]


EARLIER = _read_releases()
PRESENT = Release(len(EARLIER) + 1, "unreleased", None, PRESETS, PRETRAINED_LIMITS, RESUMABLE, WIDTH_EXPONENTS)


def find_release(number: int | None) -> Release:
    """Return the release with this number. None, for a new folder, gives the current one."""
    return next((release for release in EARLIER if release.number == number), PRESENT)


def release_of(record: Mapping[str, Any]) -> Release:
    """The release that began the run with this config.json."""
    return find_release(record.get("release", 1))


def stored_config(settings: Mapping[str, Any]) -> RunConfig:
    """Build a config from stored settings. Settings added since take their values from `ADDED`."""
    return RunConfig.from_settings(_look_up(ADDED, read_choices(settings)) | dict(settings))


def _look_up(table: Mapping[str, Mapping[str, Any]], chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten a {class: {field: value}} table to dotted names. A subclass overrides its base."""
    return {
        name: table[owner][field]
        for name, field, owners in _fields(chosen)
        for owner in reversed(owners)
        if field in table.get(owner, ())
    }


def _fields(chosen: Mapping[str, Any]) -> Iterator[tuple[str, str, list[str]]]:
    """Yield each setting's dotted name, its field, and our classes that share its default, in MRO order."""
    yield from ((name, name, ["RunConfig"]) for name in PLAIN)
    for group, kind in group_classes(chosen).items():
        ours = [base for base in kind.__mro__ if base.__module__.startswith("magellax.")]
        for field in dataclasses.fields(kind):
            # A subclass has the same Field object as its base, unless it redeclares the field.
            owners = [base for base in ours if getattr(base, "__dataclass_fields__", {}).get(field.name) is field]
            yield setting_key(f"{group}.{field.name}"), field.name, [owner.__name__ for owner in owners]
