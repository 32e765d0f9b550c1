"""From a sweep's axes to checked settings, named and grouped by the program that they compile to.

Building a `RunConfig` takes milliseconds, so only the settings that decide which others exist go through one.
"""

import dataclasses
import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from magellax.engine.settings import check_settings
from magellax.experiments.config import RunConfig
from magellax.experiments.config.resolve import resolve
from magellax.experiments.config.schema import (
    CHOICES,
    RESUMABLE,
    explain_unknown,
    group_classes,
    read_choices,
    setting_types,
)
from magellax.experiments.config.values import typed_value
from magellax.experiments.presets import SAVING
from magellax.experiments.sweep.description import Sweep, axis_names
from magellax.experiments.sweep.folder import Plan, Variant

# These settings decide which others exist, and what their defaults are.
_DECISIVE = {"preset", "branch_from", "env", "goals", "reward", "goal_changes", "mind.memory", "rollout.envs", *CHOICES}
_DECISIVE |= {"backbone.word_vectors"}  # a folder's path is made absolute
_HOST_ONLY = {"seed", "episodes", "wandb", "branch_from", "checkpoint", "evaluation.every", *SAVING}
_HOST_ONLY -= {"keep_best"}  # it decides whether a group can be batched


def plan_sweep(sweep: Sweep) -> Plan:
    """Expand a sweep into variants, merging points with equal settings. A bad setting raises ValueError."""
    axes = axis_names(sweep.axes)
    merged: list[str] = []
    bases: dict[str, _Base] = {}
    groups: dict[str, int] = {}
    variants: dict[str, Variant] = {}
    for points in itertools.product(*sweep.axes):
        label = ", ".join(point.label for point in points) or "base"
        given = dict(sweep.base)
        for point in points:
            given |= point.settings
        given = {name: None if value == "None" else value for name, value in given.items()}  # TOML has no null
        deciding = _DECISIVE | {"episodes"} if given.get("goal_changes") else _DECISIVE
        decisive = {name: given.pop(name) for name in list(given) if name in deciding}
        try:
            base = bases.get(repr(decisive)) or bases.setdefault(repr(decisive), _Base(decisive))
            changes = base.checked(given)
        except ValueError as error:
            raise ValueError(f"{error} (in the sweep's {label})" if points else str(error)) from error
        settings = base.settings | changes
        # A larger `episodes` in [base] extends the runs. A point that departs from it needs runs of its own.
        own = {name for point in points for name in point.settings.keys() & RESUMABLE}
        own = {name for name in own if settings[name] != sweep.base.get(name, base.unchanged.get(name))}
        ignored = (RESUMABLE - own) | {"seed"}
        identity = json.dumps([(name, settings[name]) for name in base.names if name not in ignored])
        name = f"{base.slug}-{hashlib.sha256(identity.encode()).hexdigest()[:12]}"
        if name not in variants:
            group = groups.setdefault(_program(settings, base.static), len(groups))
            variants[name] = Variant(name, label, group, base.preset, base.settings, changes)
        elif label != variants[name].label:
            merged.append(f"{label} has the same settings as {variants[name].label}, and is left out")
    return Plan(axes, sweep.seeds, list(variants.values()), merged, sweep.rank_by)


def confirming(sweep: Sweep, plan: Plan, best: Variant, count: int) -> Plan:
    """A plan for the sweep's base settings and then its best variant, on `count` seeds that follow its own."""
    seeds = tuple(range(max(plan.seeds) + 1, max(plan.seeds) + 1 + count))
    (base,) = plan_sweep(dataclasses.replace(sweep, axes=())).variants
    variants = regrouped([*[base] * (base.name != best.name), best._replace(label="best")])
    return Plan(plan.axes, seeds, variants, rank_by=plan.rank_by)


def regrouped(variants: Iterable[Variant]) -> list[Variant]:
    """Renumber the groups of variants that come from different sweeps."""
    groups: dict[str, int] = {}

    def group(variant: Variant) -> int:
        settings = variant.settings
        return groups.setdefault(_program(settings, _static(RunConfig.from_settings(settings))), len(groups))

    return [variant._replace(group=group(variant)) for variant in variants]


def _static(config: RunConfig) -> set[str]:
    """The settings that shape the compiled programs."""
    return config.settings().keys() - _HOST_ONLY - config.traced()


def _program(settings: Mapping[str, Any], static: set[str]) -> str:
    """A key that is equal for runs that compile to one program. A traced setting that is None leaves its step out."""
    shaping = (name for name, value in settings.items() if name in static or (value is None and name not in _HOST_ONLY))
    return repr([(name, settings[name]) for name in sorted(shaping)])


class _Base:
    """A preset or a parent run under one choice of model, curriculum and so on."""

    def __init__(self, decisive: Mapping[str, Any]) -> None:
        overrides = dict(decisive)
        parent = typed_value("branch_from", overrides.pop("branch_from", None), str | None)
        preset = typed_value("preset", overrides.pop("preset", None), str | None)
        self.preset, self.config = preset or "default", resolve(preset, parent, overrides)
        self.settings, self.groups = self.config.settings(), self.config.groups()
        self.unchanged = {name: value for name, value in self.settings.items() if name not in decisive}
        self.names = sorted(self.settings)
        self.kinds = setting_types(group_classes(read_choices(self.settings)))
        self.slug = (
            re.sub(r"[^a-z0-9]+", "-", self.settings["curriculum"].rpartition(":")[2].lower())[:32].strip("-") or "run"
        )
        self.static = _static(self.config)
        self._valid: set[tuple[Any, ...]] = set()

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
