"""From a sweep's axes to checked settings, named and grouped by the program that they compile to.

Building a `RunConfig` takes milliseconds, so only the settings that decide which others exist go through one.
"""

import dataclasses
import hashlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from magellax.engine.settings import check_settings
from magellax.experiments.config.schema import RESUMABLE, explain_unknown, group_classes, read_choices, setting_types
from magellax.experiments.config.values import typed_value
from magellax.experiments.presets import SAVING
from magellax.experiments.storage.budget import CLOCKS
from magellax.experiments.sweep.description import Sweep, axis_names
from magellax.experiments.sweep.folder import Plan, Variant
from magellax.experiments.sweep.stored import StoredSweep, decisive, variant_name

_HOST_ONLY = {"seed", *CLOCKS, "wandb", "branch_from", "checkpoint", "evaluation.every", *SAVING}
_HOST_ONLY -= {"keep_best"}  # it decides whether a group can be batched


def plan_sweep(sweep: Sweep, stored: StoredSweep | None = None) -> Plan:
    """Expand a sweep into variants, merging points with equal settings. A bad setting raises ValueError.

    The variants take their defaults and their names from what is `stored`.
    """
    stored, points = stored or StoredSweep(), list(_points(sweep))
    labels: dict[str, set[str]] = {}
    for point in points:
        labels.setdefault(point.base_key, set()).add(point.label)
    bases: dict[str, _Defaults] = {}
    variants: dict[str, Variant] = {}
    on_axes: dict[str, set[str]] = {}
    merged = []
    for point in points:
        try:
            if point.base_key not in bases:
                bases[point.base_key] = _Defaults(point, labels[point.base_key], stored)
            base = bases[point.base_key]
            changes = base.checked(point.changes)
        except ValueError as error:
            raise ValueError(f"{error} (in the sweep's {point.label})" if sweep.axes else str(error)) from error
        stored.kept |= {name: words for name, words in base.kept.items() if name not in changes}
        settings = base.settings | changes
        # A larger budget in [base] extends the runs. A point that departs from it needs runs of its own.
        pinned = {name for name in point.resumable if settings[name] != sweep.base.get(name, base.unchosen.get(name))}
        name = variant_name(settings, pinned)
        if name not in variants:
            group, on_axes[name] = base.group(changes), point.resumable
            variants[name] = Variant(name, point.label, group, base.preset, base.settings, changes, chosen=base.chosen)
        elif point.label != variants[name].label:
            merged.append(f"{point.label} has the same settings as {variants[name].label}, and is left out")
    for name in sorted(variants, key=lambda name: -len(on_axes[name])):  # the most particular choose first
        variants[name] = variants[name]._replace(name=stored.name(variants[name], on_axes[name]))
    merged[5:] = [f"and so are {len(merged) - 5:,} more points"] * (len(merged) > 5)
    return Plan(axis_names(sweep.axes), sweep.seeds, list(variants.values()), [*stored.notes(), *merged], sweep.rank_by)


def confirming(sweep: Sweep, stored: StoredSweep, best: Variant, count: int) -> Plan:
    """A plan for the sweep's base settings and then its best variant, on `count` seeds that follow its own."""
    seeds = tuple(range(max(sweep.seeds) + 1, max(sweep.seeds) + 1 + count))
    (base,) = plan_sweep(dataclasses.replace(sweep, axes=()), stored).variants
    variants = [*[base] * (base.name != best.name), best._replace(label="best")]
    return Plan(axis_names(sweep.axes), seeds, variants, rank_by=sweep.rank_by)


def program_key(*shaping: Any) -> int:
    """A number that is equal for runs with these settings in any sweep, and so for all that can share a program."""
    return int(hashlib.sha256(repr(shaping).encode()).hexdigest()[:15], 16)


class _Combination(NamedTuple):
    """One point of every axis, over [base]."""

    label: str
    preset: Any
    chosen: dict[str, Any]  # the decisive settings
    changes: dict[str, Any]  # the others
    resumable: set[str]  # the resumable settings that its axes set
    base_key: str


def _points(sweep: Sweep) -> Iterator[_Combination]:
    for points in itertools.product(*sweep.axes):
        on_axes = {name: value for point in points for name, value in point.settings.items()}
        given = {name: None if value == "None" else value for name, value in {**sweep.base, **on_axes}.items()}
        label, preset = ", ".join(point.label for point in points) or "base", given.pop("preset", None)
        chosen = decisive(given)
        changes = {name: value for name, value in given.items() if name not in chosen}
        yield _Combination(label, preset, chosen, changes, on_axes.keys() & RESUMABLE, repr((preset, chosen)))


class _Defaults:
    """Every setting under a preset or a parent run, and one choice of model, curriculum and so on."""

    def __init__(self, point: _Combination, labels: set[str], stored: StoredSweep) -> None:
        preset = typed_value("preset", point.preset, str | None)
        self.config, self.kept = stored.base(preset, point.chosen, labels)
        self.preset, self.chosen = preset or "default", tuple(point.chosen)
        self.settings, self.groups, self.traced = self.config.settings(), self.config.groups(), self.config.traced()
        self.unchosen = {name: value for name, value in self.settings.items() if name not in point.chosen}
        self.kinds = setting_types(group_classes(self.settings))
        self._valid: set[tuple[Any, ...]] = set()
        self._programs: dict[str, int] = {}

    def group(self, changes: Mapping[str, Any]) -> int:
        """The key of the program that these changes compile to."""
        if (key := self._shaping(changes)) not in self._programs:
            self._programs[key] = program_key(self._shaping(self.settings | dict(changes)))
        return self._programs[key]

    def _shaping(self, settings: Mapping[str, Any]) -> str:
        """The settings that shape a program, as text. A traced one counts only as None, which leaves its step out."""
        names = sorted(settings.keys() - _HOST_ONLY)
        return repr([(name, settings[name] is None if name in self.traced else settings[name]) for name in names])

    def checked(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Check the values, and convert them to their settings' types."""
        changes: dict[str, Any] = {}
        by_group: dict[str, dict[str, Any]] = {}
        for name, value in given.items():
            if name not in self.kinds:
                raise ValueError(explain_unknown(name, read_choices(self.settings)))
            group, _, field = name.rpartition(".")
            changes[name] = by_group.setdefault(group, {})[field] = typed_value(name, value, self.kinds[name])
        for group, fields in by_group.items():
            if (key := (group, *fields.items())) not in self._valid:
                changed = dataclasses.replace(self.groups[group] if group else self.config, **fields)
                check_settings(group, changed)
                self._valid.add(key)
        return changes
