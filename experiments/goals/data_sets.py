"""Finds the training files of a data set in a folder."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from magellax.experiments.goals.entries import Warn

_FORMATS = (".parquet", ".jsonl", ".json", ".csv", ".tsv")  # the first that a data set has is read
USUAL_SUBSETS = (".", "data", "default", "main", "all")
_METADATA = re.compile(r"(^|/)(\.|(dataset_infos?|dataset_dict|state|croissant)\.json$)")
_TRAIN, TEST = (
    re.compile(rf"(?<![a-z])({words})(?![a-z])", re.IGNORECASE)
    for words in ("train|training", "test|testing|valid|validation|val|dev|eval")
)


def training_names(names: list[str]) -> list[str]:
    """Keeps the files or splits that are for training, or else those that are not for testing, or else all."""
    return list(filter(_TRAIN.search, names)) or [name for name in names if not TEST.search(name)] or names


def training_files(source: str, names: Iterable[str]) -> list[str]:
    """Chooses among a data set's relative paths: the training split, one format, and the default subset."""
    data = sorted(name for name in names if name.removesuffix(".gz").endswith(_FORMATS) and not _METADATA.search(name))
    data = training_names(data)
    by_format = ([name for name in data if name.removesuffix(".gz").endswith(suffix)] for suffix in _FORMATS)
    files = next(filter(None, by_format), [])
    subsets: dict[str, list[str]] = {}
    for name in files:
        subsets.setdefault(str(PurePosixPath(name).parent).removesuffix("/train"), []).append(name)
    chosen = [subset for subset in USUAL_SUBSETS if subset in subsets][:1] or list(subsets)
    if len(chosen) > 1:
        raise ValueError(f"{source} has the subsets {', '.join(chosen[:20])}; give the folder of one")
    return subsets[chosen[0]] if chosen else []


def folder_files(folder: Path, warn: Warn) -> list[Path]:
    files = _folder_files(folder)
    if tests := [file.name for file in files if TEST.search(file.name) and not _TRAIN.search(file.name)]:
        warn(f"{folder}: {tests[0]} is read too, though it may be a test split; give a file to read only that")
    shards = re.search(r"-\d+-of-(\d+)", files[0].name)
    if shards and len(files) < int(shards[1]):
        warn(f"{folder} has only {len(files)} of the {int(shards[1])} files of {files[0].name}; download the others")
    return files


def _folder_files(folder: Path) -> list[Path]:
    for place in (folder, folder / "data"):  # the rule that stored runs read their goals by
        if shards := sorted(place.glob("train*.parquet")) or sorted(place.glob("*.parquet")):
            return shards
    found = (path for pattern in ("*", "*/*", "*/*/*") for path in folder.glob(pattern) if path.is_file())
    if names := training_files(str(folder), (path.relative_to(folder).as_posix() for path in found)):
        return [folder / name for name in names]
    raise ValueError(f"{folder} has no Parquet, JSON or CSV files; give the folder that has them, or a file")
