"""What a sweep takes from its earlier launches and from its store: the defaults that it began with, and runs' names."""

import contextlib
import hashlib
import json
import re
from collections.abc import Collection, Iterable, Mapping, Set
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from magellax.experiments.config import RunConfig
from magellax.experiments.config.resolve import default_preset, resolve
from magellax.experiments.config.schema import CHOICES, RESUMABLE, differences, group_classes
from magellax.experiments.config.stored import origin_of, stored_config
from magellax.experiments.config.values import typed_value
from magellax.experiments.storage.budget import STEPS, Budget
from magellax.experiments.storage.folder import RunFolder
from magellax.experiments.sweep.folder import CONFIRMATION, MANIFEST, Base, SweepFolder, Variant

Settings = Mapping[str, Any]

_DECISIVE = {*CHOICES, "branch_from", "goals", "goal_changes", "reward", "mind.memory", "rollout.envs"}
_DECISIVE |= {STEPS, "init_from", "test_goals", "supervised"}
_DECISIVE |= {"backbone.word_vectors"}  # as a folder's path is made absolute


def decisive(settings: Settings) -> dict[str, Any]:
    """Those of `settings` that decide which others exist, or what their defaults are."""
    names = _DECISIVE | {"episodes"} if settings.get("goal_changes") else _DECISIVE
    return {name: value for name, value in settings.items() if name in names}


def variant_name(settings: Settings, pinned: Collection[str] = ()) -> str:
    """The curriculum and a hash of the settings. Resumable ones count only if they are `pinned`."""
    ignored = RESUMABLE.difference(pinned) | {"seed"}
    clock = [STEPS] if settings.get(STEPS) else []
    identity = json.dumps([*((name, settings[name]) for name in sorted(settings) if name not in ignored), *clock])
    slug = re.sub(r"[^a-z0-9]+", "-", settings["curriculum"].rpartition(":")[2].lower())[:32].strip("-") or "run"
    return f"{slug}-{hashlib.sha256(identity.encode()).hexdigest()[:12]}"


class StoredSweep:
    """A sweep's folder and the folder of its runs, as planning sees them. With neither, all is new."""

    def __init__(self, folder: SweepFolder | None = None, store: Path | None = None) -> None:
        folders = [] if folder is None else [folder, SweepFolder(folder.path / CONFIRMATION)]
        begun = [one for one in folders if one.has(MANIFEST)]
        self._bases = [base for one in begun for base in one.read_bases()]
        self._planned = {variant.name: variant for one in reversed(begun) for variant in one.read_plan()[0].variants}
        self._store, self._taken = store, dict[str, str]()  # each stored name that is in use, with its variant's hash
        self._renamed = cache(self._find_renamed)
        self.kept: dict[str, str] = {}  # each default that a variant keeps, in words

    def notes(self) -> list[str]:
        kept = "; ".join(self.kept.values())
        return [f"this folder keeps the defaults that it began with ({kept}); a new --out gets today's"] if kept else []

    def base(self, preset: str | None, chosen: Settings, labels: Set[str]) -> tuple[RunConfig, dict[str, str]]:
        """The config for these decisive settings under the sweep's own defaults, and how it differs from today's.

        The defaults come from the nearest stored base. `labels` are those of the points that the config is for.
        """
        today = _resolved(preset, chosen)
        settings = today.settings()
        wanted = json.loads(json.dumps({name: settings[name] for name in chosen}))  # as it would be stored

        def nearness(base: Base) -> tuple[bool, int, int]:
            agreeing = sum(base.settings.get(name) == value for name, value in wanted.items())
            return not labels.isdisjoint(base.labels), agreeing, -len(wanted.keys() ^ base.chosen)

        preset = origin_of(today).preset
        for base in sorted((base for base in self._bases if _preset_of(base) == preset), key=nearness, reverse=True):
            with contextlib.suppress(ValueError):  # its parent run or a class of the user's is gone
                began = stored_config(base.settings).settings()
                first_chosen = {name: began[name] for name in base.chosen_for(chosen, labels) & began.keys()}
                config = _under_defaults(preset, chosen, began, decisive(first_chosen))
                return config, differences(config.settings(), settings)
        return today, {}

    def name(self, variant: Variant, on_axes: Collection[str]) -> str:
        """The name that a variant's runs are stored under, which is not its hash if settings were renamed or added.

        Stored runs must also agree on the resumable settings `on_axes`. No name is given to two variants.
        """
        found = variant.name
        if found not in self._planned and self._held:
            settings, clock = variant.settings, variant.budget.clock
            alike = self._renamed(_choices(settings)).get(variant_name(settings), {})
            free = [name for name in alike if self._taken.get(name, variant.name) == variant.name]
            names = [name for name in free if all(alike[name][one] == settings[one] for one in on_axes)]
            if planned := [name for name in names if name in self._planned]:
                found = max(planned, key=lambda name: self._planned[name].label == variant.label)
            elif found not in self._held:  # a parent must not train on, as later branches would start from there
                found = next((name for name in names if clock in on_axes or name not in self._parents), found)
        self._taken[found] = variant.name
        return found

    @cached_property
    def _held(self) -> dict[str, Settings]:
        """The settings of each variant in the manifest or the store. One run speaks for all of its seeds."""
        held: dict[str, Settings] = {name: variant.settings for name, variant in self._planned.items()}
        for path in sorted(self._store.glob("*-s[0-9]*")) if self._store else ():
            if (name := _variant_of(path)) not in held:
                with contextlib.suppress(ValueError, OSError):  # a damaged run must not stop the others
                    held[name] = RunFolder(path).read_record()["settings"]
        return held

    @cached_property
    def _parents(self) -> set[str]:
        return {_variant_of(Path(parent)) for one in self._held.values() if (parent := one.get("branch_from"))}

    def _find_renamed(self, choices: str) -> dict[str, dict[str, Settings]]:
        """The held variants whose names are no longer their settings' hash, by that hash.

        Only those with these `choices` are built, so that no other run's code is imported.
        """
        renamed: dict[str, dict[str, Settings]] = {}
        added: dict[tuple[str, ...], Settings] = {}  # for each set of stored names, as a config takes milliseconds
        for name, stored in self._held.items():
            if _choices(stored) != choices:
                continue
            with contextlib.suppress(ValueError):
                if (names := tuple(stored)) not in added:
                    added[names] = stored_config(stored).settings()
                settings = {**added[names], **stored}
                if name not in (variant_name(settings), variant_name(settings, [Budget.of(settings.get).clock])):
                    renamed.setdefault(variant_name(settings), {})[name] = settings
        return renamed


def _under_defaults(preset: str | None, chosen: Settings, began: Settings, first_chosen: Settings) -> RunConfig:
    """The config for `chosen`, under the defaults by which `first_chosen` gave the settings `began`.

    A stored value carries over if it is not what `first_chosen` gives today, and both have the same default today.
    """

    def kept(names: Iterable[str], now: Settings, then: Settings) -> dict[str, Any]:
        unchosen = set(names) - chosen.keys() - first_chosen.keys()
        return {name: began[name] for name in unchosen if now[name] == then[name] != began[name]}

    # The choices come first, as they decide which other settings exist.
    now, then = _resolved(preset, chosen).settings(), _resolved(preset, first_chosen).settings()
    if moved := {name: began[name] for name in CHOICES if began[name] != then[name]}:
        now = _resolved(preset, {**chosen, **kept(CHOICES, now, then)}).settings()
        then = _resolved(preset, {**first_chosen, **moved}).settings()
    classes, first_classes = group_classes(now), group_classes(then)
    replaced = {group for group in classes if classes[group] is not first_classes.get(group)}
    if now[STEPS] and began[STEPS]:  # its default follows the budget, and a longer sweep keeps the schedule
        now["evaluation.every"] = began["evaluation.every"]
    return RunConfig.from_settings(now | kept((n for n in now if n.rpartition(".")[0] not in replaced), now, then))


def _resolved(preset: str | None, chosen: Settings) -> RunConfig:
    return resolve(preset, typed_value("branch_from", chosen.get("branch_from"), str | None), chosen)


def _preset_of(base: Base) -> str | None:
    """The preset that gave a base its defaults. A branch has none."""
    if base.settings["branch_from"] is not None:
        return None
    return default_preset(base.settings) if base.preset == "default" else base.preset


def _choices(settings: Settings) -> str:
    return json.dumps([settings.get(name) for name in CHOICES])


def _variant_of(run: Path) -> str:
    return run.name.rpartition("-s")[0]
