"""A sweep as its TOML file describes it. Settings' names and values are checked later, when it is planned."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, get_args, get_type_hints

from magellax.experiments.config.files import flat_settings, read_toml
from magellax.experiments.config.resolve import make_config
from magellax.experiments.config.schema import CHOICES, group_classes, read_choices, setting_types
from magellax.experiments.config.values import typed_value
from magellax.experiments.suggestions import suggest
from magellax.experiments.sweep.folder import RankBy
from magellax.experiments.sweep.halving import Halving
from magellax.experiments.sweep.ranges import random_points

MAX_RUNS = 100_000
_KEYS = ("preset", "seeds", "base", "grid", "zip", "list", "random", "halving", "rank_by", "slurm")
_RESERVED_OPTIONS = ("array", "error", "job-name", "nodes", "ntasks", "ntasks-per-node", "output", "signal")
_SBATCH_FIELDS = {"time": "minutes", "mem": "memory_gb", "cpus-per-task": "cpus"}  # sbatch option -> our field


class Point(NamedTuple):
    """One value of an axis: its label, and the settings that it sets."""

    label: str
    settings: dict[str, Any]


@dataclass(frozen=True)
class SlurmSettings:
    """The table [slurm]. docs/how-to/clusters.md describes each field."""

    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    minutes: int = 240
    cpus: int = 2
    gpus: int = 0
    memory_gb: int | None = None
    runs_per_job: int = 4
    array_size: int = 1000
    parallel: int = 256
    signal_seconds: int = 120
    requeues: int = 20
    setup: tuple[str, ...] = ()
    options: Mapping[str, str | int | bool] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            minimum = 0 if name in ("gpus", "requeues") else 1
            if isinstance(value, int) and value < minimum:
                raise ValueError(f"slurm.{name} must be at least {minimum}, but got {value}")
            if isinstance(value, str):
                check_script_text(f"slurm.{name}", value)
        if self.signal_seconds >= min(60 * self.minutes, 2**16):
            raise ValueError(f"slurm.signal_seconds ({self.signal_seconds}) must be less than the job's time; lower it")
        for name, value in self.options.items():
            if not re.fullmatch(r"[a-z][a-z-]*", name) or not isinstance(value, str | int) or value is False:
                raise ValueError(f"slurm.options takes sbatch's long options with text, a number or true; not {name!r}")
            if name in _SBATCH_FIELDS:
                raise ValueError(f"leave {name} out of slurm.options, and set slurm.{_SBATCH_FIELDS[name]}")
            if name in _RESERVED_OPTIONS:
                raise ValueError(f"magellax sets sbatch's --{name} itself; leave it out of slurm.options")
            check_script_text(f"slurm.options.{name}", str(value))


@dataclass(frozen=True)
class Sweep:
    """Every combination of one point of each axis, over `base`, for each seed. `make_sweep` builds one."""

    base: Mapping[str, Any]
    axes: tuple[tuple[Point, ...], ...]
    seeds: tuple[int, ...]
    slurm: SlurmSettings
    halving: Halving | None = None
    rank_by: RankBy = "mean"
    is_search: bool = False  # it has random points, or halves


def read_sweep(path: str | os.PathLike[str]) -> Sweep:
    """Read a sweep from a TOML file."""
    sweep = make_sweep(content := read_toml(path))
    if all(value == {} for value in content.values()):
        raise ValueError(f"{path} has no settings; give it a preset, seeds, or an axis such as [grid]")
    return sweep


def make_sweep(content: Mapping[str, Any]) -> Sweep:
    """Build a sweep from a file's content, such as `{"seeds": 3, "grid": {"curriculum": ["uniform", "magellan"]}}`."""
    for key in content:
        if key not in _KEYS:
            raise ValueError(
                f"a sweep has no key {key}, and settings go under [base] or on an axis; {suggest(key, _KEYS)}"
            )
    base = _settings("base", content.get("base", {}))
    if "preset" in content:
        if "preset" in base:
            raise ValueError("preset is given twice; leave it out of [base]")
        base["preset"] = content["preset"]
    axes = [_zipped("grid", {name: values}) for name, values in _settings("grid", content.get("grid", {})).items()]
    zips = content.get("zip", [])
    axes += [_zipped("zip", _settings("zip", table)) for table in (zips if isinstance(zips, list) else [zips])]
    if "list" in content:
        axes.append(_listed(content["list"]))
    if "random" in content:
        drawn = random_points(content["random"], partial(_is_whole, base, list(axes)), MAX_RUNS)
        axes.append(tuple(Point(_label(settings), _settings("random", settings)) for settings in drawn))
    for name, count in Counter(name for axis in axes for name in axis_names([axis])).items():
        if count > 1:
            raise ValueError(f"{name} is on {count} axes; keep it on one")

    seeds = _seeds(content.get("seeds", 1))
    runs = math.prod(map(len, axes)) * (seeds if isinstance(seeds, int) else len(seeds))
    if runs > MAX_RUNS:
        raise ValueError(f"this sweep has {runs:,} runs, and the limit is {MAX_RUNS:,}; shorten an axis or split it")
    numbers = tuple(range(seeds)) if isinstance(seeds, int) else seeds
    halving = _halving(content["halving"]) if "halving" in content else None
    rank_by = typed_value("rank_by", content.get("rank_by", "mean"), RankBy)
    is_search = "halving" in content or "random" in content
    return Sweep(base, tuple(axes), numbers, _slurm(content.get("slurm", {})), halving, rank_by, is_search)


def axis_names(axes: Iterable[Iterable[Point]]) -> list[str]:
    return list(dict.fromkeys(name for axis in axes for point in axis for name in point.settings))


def check_script_text(name: str, text: str) -> None:
    """Refuse text that quoting cannot make safe: a line break would end an #SBATCH comment and start a command."""
    if not text.isprintable() or "\\" in text:
        raise ValueError(f"{name} goes into a batch script, and may hold no line break or backslash; got {text!r}")


def _settings(where: str, table: Any) -> dict[str, Any]:
    flat = flat_settings(where, table)
    if "seed" in flat:
        raise ValueError(f"{where} sets seed; list the seeds at the top of the file instead, as in seeds = [0, 1, 2]")
    return flat


def _zipped(where: str, columns: Mapping[str, Any]) -> tuple[Point, ...]:
    for name, values in columns.items():
        if not isinstance(values, list | tuple):
            raise ValueError(f"{name} in [{where}] must be a list of values, but got {values!r}")
        if not values:
            raise ValueError(f"the axis {name} is empty; give it a value or leave it out")
    if not columns:
        raise ValueError(f"a [{where}] table is empty; give it settings or leave it out")
    if len({len(values) for values in columns.values()}) > 1:
        lengths = ", ".join(f"{name} has {len(values)}" for name, values in columns.items())
        raise ValueError(f"zipped lists must be equally long, but {lengths}")
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    return tuple(Point(_label(row), row) for row in rows)


def _listed(entries: Any) -> tuple[Point, ...]:
    if not isinstance(entries, list | tuple):
        raise ValueError("list must be a list of tables; start each entry with [[list]]")
    if not entries:
        raise ValueError("the axis list is empty; give it an entry or leave it out")
    points = []
    for entry in entries:
        settings = _settings("an entry of list", entry)
        name = typed_value("name", settings.pop("name", ""), str)
        points.append(Point(name or _label(settings) or "base", settings))
    for label, count in Counter(point.label for point in points).items():
        if count > 1:
            raise ValueError(f"{count} entries of list are both {label!r}; remove or rename one")
    return tuple(points)


def _label(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items())


def _is_whole(base: Mapping[str, Any], axes: Iterable[tuple[Point, ...]], name: str) -> bool:
    """Whether a setting takes only whole numbers, in the sweep's first variant. An unknown one is refused later."""
    given = dict(base) | {name: value for axis in axes for name, value in axis[0].settings.items()}
    chosen = {name: value for name, value in given.items() if name in (*CHOICES, "goals") and value != "None"}
    config = make_config(typed_value("preset", given.get("preset", "default"), str), chosen)
    kind = setting_types(group_classes(read_choices(config.settings()))).get(name)
    if kind is None and name.startswith("curriculum."):  # a stored sweep's default curriculum may be another
        kind = setting_types(group_classes(read_choices({"curriculum": "balanced"}))).get(name)
    return int in (kind, *get_args(kind))


def _halving(table: Any) -> Halving:
    if not isinstance(table, Mapping) or "first" not in table or not table.keys() <= {"first", "factor"}:
        raise ValueError(f"[halving] takes first, the length of its first round, and may take factor; got {table!r}")
    return Halving(**{name: typed_value(f"halving.{name}", value, int) for name, value in table.items()})


def _seeds(value: Any) -> int | tuple[int, ...]:
    seeds = typed_value("seeds", value, int | tuple[int, ...])
    if seeds == () or (isinstance(seeds, int) and seeds < 1):
        raise ValueError("seeds is empty; give a count of at least 1, or a list")
    if isinstance(seeds, tuple) and not (len(set(seeds)) == len(seeds) and min(seeds) >= 0 and max(seeds) < 2**32):
        raise ValueError("seeds must all differ, and each be between 0 and 2**32 - 1")
    return seeds


def _slurm(table: Any) -> SlurmSettings:
    if not isinstance(table, Mapping) or not isinstance(table.get("options", {}), Mapping):
        raise ValueError("slurm and slurm.options must be tables")
    kinds = get_type_hints(SlurmSettings)
    values: dict[str, Any] = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name not in kinds:
            raise ValueError(f"there is no setting slurm.{key}; {suggest(_SBATCH_FIELDS.get(key, name), kinds)}")
        values[name] = value if name == "options" else typed_value(f"slurm.{name}", value, kinds[name])
    if "signal_seconds" not in values and "minutes" in values:  # a short job cannot spare the usual notice
        values["signal_seconds"] = max(1, min(SlurmSettings.signal_seconds, 15 * values["minutes"]))
    return SlurmSettings(**values)
