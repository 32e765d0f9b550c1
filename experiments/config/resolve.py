"""Resolves a preset or a parent run, plus overrides, into a `RunConfig`."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from magellax.engine.aliases import setting_key
from magellax.engine.curricula import Balanced, Frontier
from magellax.engine.curricula.optional import Resumable, as_protocol
from magellax.experiments.config.choices import environment, is_pretrained, may_be_same_model
from magellax.experiments.config.releases import EARLIER, PRESENT, Release, release_of, stored_config
from magellax.experiments.config.schema import (
    CHOICES,
    RESUMABLE,
    RunConfig,
    differences,
    group_classes,
    group_settings,
    read_choices,
    setting_types,
)
from magellax.experiments.config.width import widened
from magellax.experiments.goals.sources import is_local
from magellax.experiments.parsing import local_path
from magellax.experiments.presets import PRESETS
from magellax.experiments.scenarios import FROM_FILE, PROBLEMS, REASONING, SIMULATED, is_town, scenario_of
from magellax.experiments.storage.folder import CONFIG, RunFolder
from magellax.experiments.suggestions import suggest

Command = Callable[[Release], RunConfig]
"""A user's preset and overrides, as a function that resolves them under a given release's defaults."""

FRONTIER_ONLY = group_settings("curriculum", Frontier()).keys() - group_settings("curriculum", Balanced())
"""`frontier` was 0.1.0's default, so a command that has one of these settings and names no curriculum still gets it."""

_COMMAND, _GIVEN = "_command", "_given"  # not dataclass fields, so that `dataclasses.replace` drops them
_VECTORS = "backbone.word_vectors"
_GRPO = "grpo"
_RUNS = Path("runs")
_BRANCHABLE = (
    "sampler",
    "curriculum",
    "watch",
    "goals",
    "goal_changes",
    "evaluation",
    "seed",
    "branch_from",
    "checkpoint",
)


def make_config(preset: str = "default", overrides: Mapping[str, Any] | None = None) -> RunConfig:
    """A preset with some settings changed, such as `{"curriculum": "magellan", "curriculum.epsilon_end": 0.1}`."""
    return resolve(preset, None, overrides or {}, PRESENT)


def branch_config(parent: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> RunConfig:
    """The settings of a run that starts from a checkpoint in `parent`, and takes its settings as defaults."""
    return resolve("default", parent, overrides or {}, PRESENT)


def resolve(
    preset: str, parent: str | os.PathLike[str] | None, overrides: Mapping[str, Any], release: Release
) -> RunConfig:
    """`make_config`, or with a parent `branch_config`, under the defaults of `release`."""
    changed = _normalized(overrides)
    for path in (parent, *map(changed.get, ("model", "goals", "branch_from", _VECTORS))):
        if isinstance(path, str | os.PathLike):
            local_path(path)
    if parent is None:
        config = _override(_preset_values(preset, changed, release), changed, release, release.width_exponents)
    else:
        inherited = stored_config(RunFolder(Path(parent)).read_record()["settings"]).settings()
        inherited["checkpoint"] = None  # that was one of the parent's parent
        if "goals" in changed:
            inherited["goal_changes"] = ()
        config = _override(inherited, changed | {"branch_from": os.fspath(parent)}, release, {})  # already scaled
    # Paths are kept as resolved, so that the command means the same from another working directory.
    given = {name: value for name, value in config.settings().items() if name in changed}
    object.__setattr__(config, _COMMAND, partial(resolve, preset, parent and config.branch_from, given))
    object.__setattr__(config, _GIVEN, frozenset(given))
    return config


def under_choices(settings: Mapping[str, Any], chosen: Mapping[str, Any]) -> dict[str, Any]:
    """`settings`, then `chosen`. As with a preset, a part that they name and `chosen` replaces loses its settings."""
    stale = _replaced_groups(read_choices({**chosen, **settings}), read_choices({**settings, **chosen}))
    return {name: value for name, value in settings.items() if name.rpartition(".")[0] not in stale} | dict(chosen)


def as_begun(config: RunConfig, out: Path, command: Command | None = None) -> RunConfig:
    """Read `config` as a command that continues the run in `out`, if there is one.

    Defaults are those of the release that began the run, and a resumable setting that was not given stays as stored.
    """
    folder = RunFolder(out)
    if not folder.has(CONFIG):
        return config
    record, given = folder.read_record(), _given(config)
    stored = stored_config(record["settings"])
    if (release := release_of(record)) is not PRESENT:
        config = _under_release(config, stored, release, command or getattr(config, _COMMAND, None))
    if conflicts(stored, config):  # the caller refuses it
        return config
    omitted = resumable(stored) - given
    kept = {name: value for name, value in stored.settings().items() if name in omitted}
    config = RunConfig.from_settings(config.settings() | kept)
    object.__setattr__(config, _GIVEN, given)
    return config


def _given(config: RunConfig) -> frozenset[str]:
    """The settings that the user gave. For a hand-built config, its length and all that depart from their defaults."""
    if hasattr(config, _GIVEN):
        return getattr(config, _GIVEN)
    settings = config.settings()
    return frozenset({"episodes", *differences(RunConfig.from_settings(read_choices(settings)).settings(), settings)})


def _under_release(config: RunConfig, stored: RunConfig, release: Release, command: Command | None) -> RunConfig:
    fits = not conflicts(stored, config)
    if command is None:
        readings = () if fits else _likely_readings(config, stored, release)
        return next((reading for reading in readings if not conflicts(stored, reading)), config)
    earlier = command(release)
    return config if fits and conflicts(stored, earlier) else earlier


def locate_run(label: str, config: RunConfig, command: Command, out: Path | None) -> tuple[RunConfig, Path]:
    """Return a command's config and folder. With no `out`, prefer a run that it started under an earlier release."""
    begun = (RunFolder(path.parent) for path in _RUNS.glob(f"{label}-*/{CONFIG}")) if out is None else ()
    numbers = {folder.path: _release_number(folder) for folder in begun}
    for release in (release for release in reversed(EARLIER) if release.number in numbers.values()):
        with contextlib.suppress(ValueError):  # the command may be one that this release would have refused
            earlier = command(release)
            if numbers.get(path := default_folder(label, earlier, release)) == release.number:
                return as_begun(earlier, path, command), path
    out = out or default_folder(label, config)
    return as_begun(config, out, command), out


def resumable(config: RunConfig) -> frozenset[str]:
    """The settings that may change when this run resumes, including its curriculum's."""
    own = as_protocol(config.curriculum, Resumable).resumable_settings()
    return RESUMABLE | {setting_key(f"curriculum.{name}") for name in own}


def conflicts(stored: RunConfig, config: RunConfig) -> dict[str, str]:
    """Describe each setting that prevents `config` from resuming the `stored` run."""
    free = resumable(config) | ({"model"} if may_be_same_model(stored.model, config.model) else set())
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
            "Change only the curriculum, the watchers, the goals, the evaluation, the seed, or a float such as a rate"
        )


def default_folder(label: str, config: RunConfig, release: Release = PRESENT) -> Path:
    """Name a run's folder after a hash of the settings that cannot change when it resumes."""
    unnamed = release.unnamed(settings := config.settings())
    ignored = release.free(unnamed) | {name for name, value in unnamed.items() if settings[name] == value}
    settings = {name: value for name, value in settings.items() if name not in ignored}
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
    return _RUNS / f"{label}-{digest[:8]}"


def _release_number(folder: RunFolder) -> int | None:
    try:
        return release_of(folder.read_record()).number
    except (ValueError, OSError):  # a damaged or unreadable run must not stop the commands of others
        return None


def _likely_readings(config: RunConfig, stored: RunConfig, release: Release) -> Iterator[RunConfig]:
    """Guess a hand-built config's command: try each preset, with the config's differences from it as overrides."""
    settings, before = config.settings(), stored.settings()
    kept = {name: value for name, value in settings.items() if name in CHOICES or value == before.get(name)}
    for preset in release.presets:
        with contextlib.suppress(ValueError):  # not every preset suits these choices
            usual = make_config(preset, {name: settings[name] for name in CHOICES}).settings()
            given = {name: value for name, value in settings.items() if value != usual.get(name)}
            yield resolve(preset, None, kept | given, release)
            # A choice that is the preset's own may not have been made by the user, and the release had another.
            own = make_config(preset).settings()
            unset = {name for name in CHOICES if settings[name] == own[name]}
            yield resolve(preset, None, {name: kept[name] for name in kept.keys() - unset} | given, release)


def _preset_values(preset: str, changed: Mapping[str, Any], release: Release) -> Mapping[str, Any]:
    if preset not in PRESETS:
        raise ValueError(f"unknown preset {preset!r}; {suggest(preset, PRESETS)}")
    implied = with_implied({}, changed)
    if preset == "default" and implied.get("env") in FROM_FILE:
        preset = implied["env"]  # the default's sizes are for choosing among actions
    elif preset == "default" and implied.get("learner") == _GRPO:
        preset = REASONING
    if preset == "default" and is_town(changed.get("env")):
        preset = scenario_of(changed["env"])
    return release.choices() | dict(release.presets.get(preset, PRESETS[preset]))


def _override(
    base: Mapping[str, Any], overrides: Mapping[str, Any], release: Release, exponents: Mapping[str, float]
) -> RunConfig:
    overrides = with_implied(base, overrides)
    before, after = read_choices(base), read_choices({**base, **overrides})

    # Values that were chosen for one class say nothing about another, except for how large the batch may be.
    stale = _replaced_groups(before, after)
    kept = {name: value for name, value in base.items() if name.rpartition(".")[0] not in stale}
    if "learner.batch_size" in base and "learner.batch_size" in setting_types(group_classes(after)):
        kept["learner.batch_size"] = base["learner.batch_size"]
    if "backbone" in stale:
        kept.pop("agent.micro_batch", None)

    if is_town(after["env"]):
        kept["rollout.steps"] = environment(after["env"]).max_steps
        if overrides.get("mind.memory") is False:
            kept |= {"mind.reflection": False, "mind.introspection": False}

    settings = RunConfig.from_settings(release.defaults(after) | kept | dict(overrides)).settings()
    settings = widened(settings, overrides, exponents)
    if is_pretrained(after["model"]):
        deliberate = {*overrides, *(() if "backbone" in stale else kept)}
        for name in (release.limits.keys() & settings.keys()) - deliberate:
            settings[name] = min(settings[name], release.limits[name])
    for name in ("model",) if is_pretrained(after["model"]) else (_VECTORS,):
        if settings.get(name) and Path(settings[name]).is_dir():  # the run must find it from any working directory
            settings[name] = str(Path(settings[name]).resolve())
    if settings["branch_from"] is not None:
        settings["branch_from"] = str(Path(settings["branch_from"]).resolve())
    return RunConfig.from_settings(settings)


def _replaced_groups(before: Mapping[str, Any], after: Mapping[str, Any]) -> set[str]:
    old, new = group_classes(before), group_classes(after)
    return {group for group in old if old[group] is not new.get(group)}


def with_implied(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`overrides` with what they imply: a file means problems under GRPO and otherwise a simulation."""
    changed, goals = dict(overrides), overrides.get("goals")
    if "sampler" not in base and FRONTIER_ONLY & changed.keys():
        changed.setdefault("sampler", "frontier")
    if isinstance(goals, os.PathLike):
        changed["goals"] = goals = os.path.abspath(goals)  # noqa: PTH100
    if isinstance(goals, str) and {".", "/"} & set(goals) and base.get("env", "little-zoo") == "little-zoo":
        changed.setdefault("env", PROBLEMS if changed.get("learner") == _GRPO or changed.get("reward") else SIMULATED)
    env = changed.get("env", base.get("env"))
    if env in (*FROM_FILE, REASONING):
        changed.setdefault("learner", SIMULATED if env == SIMULATED else _GRPO)
    if env in FROM_FILE and isinstance(goals, str) and is_local(goals):  # to be found from any working directory
        changed["goals"] = os.path.abspath(Path(goals).expanduser())  # noqa: PTH100  # a link may be moved on
    return changed


def _normalized(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Turn hyphens into underscores in field names, but not in a watcher's name."""
    parts = {name: name.rpartition(".") for name in overrides}
    return {
        setting_key(group + dot + field.replace("-", "_")): overrides[name]
        for name, (group, dot, field) in parts.items()
    }
