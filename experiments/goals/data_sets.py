"""Finds the training split of a data set, in a folder or on the Hugging Face hub."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

from magellax.experiments.goals.rows import Warn

_FORMATS = (".parquet", ".jsonl", ".json", ".csv", ".tsv")  # the first that a data set has is read
_USUAL_SUBSETS = (".", "data", "default", "main", "all")
_METADATA = re.compile(r"(^|/)(\.|(dataset_infos?|dataset_dict|state|croissant)\.json$)")
_TRAIN = re.compile(r"(?i)(?<![a-z])(train|training)(?![a-z])")
_TEST = re.compile(r"(?i)(?<![a-z])(test|testing|valid|validation|val|dev|eval)(?![a-z])")


def folder_files(folder: Path, warn: Warn) -> list[Path]:
    patterns = ("train*.parquet", "*.parquet", "data/train*.parquet", "data/*.parquet")
    files = next(filter(None, (sorted(folder.glob(pattern)) for pattern in patterns)), [])
    found = (path for pattern in ("*", "*/*", "*/*/*") for path in folder.glob(pattern) if path.is_file())
    names = (path.relative_to(folder).as_posix() for path in found)
    if not (files := files or [folder / name for name in training_files(str(folder), names)]):
        raise ValueError(f"{folder} has no Parquet, JSON or CSV files; give the folder that has them, or a file")
    if tests := [file.name for file in files if _TEST.search(file.name) and not _TRAIN.search(file.name)]:
        warn(f"{folder}: {tests[0]} is read too, though it may be a test split; give a file to read only that")
    shards = re.search(r"-\d+-of-(\d+)", files[0].name)
    if shards and len(files) < int(shards[1]):
        warn(f"{folder} has only {len(files)} of the {int(shards[1])} files of {files[0].name}; download the others")
    return files


def training_files(source: str, names: Iterable[str]) -> list[str]:
    """Chooses among a data set's relative paths: the training split, one format, and the default subset."""
    data = sorted(name for name in names if name.removesuffix(".gz").endswith(_FORMATS) and not _METADATA.search(name))
    by_format = ([name for name in _training(data) if name.removesuffix(".gz").endswith(one)] for one in _FORMATS)
    subsets: dict[str, list[str]] = {}
    for name in next(filter(None, by_format), []):
        subsets.setdefault(str(PurePosixPath(name).parent).removesuffix("/train"), []).append(name)
    chosen = [subset for subset in _USUAL_SUBSETS if subset in subsets][:1] or list(subsets)
    if len(chosen) > 1:
        raise ValueError(f"{source} has the subsets {', '.join(chosen[:20])}; give the folder of one")
    return subsets[chosen[0]] if chosen else []


def hub_split(source: str, warn: Warn) -> Any:
    """Returns the `datasets.Dataset` that is named as owner/name, owner/name:subset or owner/name:subset:split."""
    try:
        import datasets
    except ImportError as error:
        raise ValueError(
            f"{source} is no file or folder here, and a data set on the hub needs datasets: pip install 'magellax[hub]'"
        ) from error
    name, subset, split = f"{source}::".split(":")[:3]
    try:
        if not subset:
            listed = datasets.get_dataset_config_names(name)
            usual = (one for one in _USUAL_SUBSETS if one in listed)
            subset = datasets.get_dataset_default_config_name(name) or next(usual, "")
        # Offline and with no subset named, the library would load whichever one its cache has.
        splits = datasets.load_dataset(name, subset) if subset else None
    except Exception as error:  # the library's errors share no narrower base with its transport's
        raise ValueError(
            f"{source} is no file or folder here, and could not be had from the Hugging Face hub as a data set "
            f"({error}); check the name and the network, name a subset as {name}:SUBSET, or give a folder of its files"
        ) from error
    if splits is None:
        raise ValueError(f"{name} has the subsets {', '.join(listed[:20])}; choose one, as in {name}:{listed[0]}")
    chosen = [split] if split else ["train"] if "train" in splits else _training(list(splits))
    if len(chosen) > 1 or chosen[0] not in splits:
        raise ValueError(f"{name}:{subset} has the splits {', '.join(splits)}; choose one, as {name}:{subset}:SPLIT")
    if not split and chosen == list(filter(_TEST.search, splits)):
        warn(f"{name} has no training split, so its split {chosen[0]} is read")
    return splits[chosen[0]]


def _training(names: list[str]) -> list[str]:
    """Keeps the files or splits that are for training, or else those that are not for testing, or else all."""
    return list(filter(_TRAIN.search, names)) or [name for name in names if not _TEST.search(name)] or names
