"""Finds the training files of a data set, in a folder or on the Hugging Face hub."""

import glob
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from magellax.experiments.goals.entries import Warn

_FORMATS = (".parquet", ".jsonl", ".json", ".csv", ".tsv")  # the first that a data set has is read
_USUAL_SUBSETS = (".", "data", "default", "main", "all")
_METADATA = re.compile(r"(^|/)(\.|(dataset_infos?|dataset_dict|state|croissant)\.json$)")
_TRAIN, _TEST = (
    re.compile(rf"(?<![a-z])({words})(?![a-z])", re.IGNORECASE)
    for words in ("train|training", "test|testing|valid|validation|val|dev|eval")
)


def training_files(source: str, names: Iterable[str]) -> list[str]:
    """Chooses among a data set's relative paths: the training split, one format, and the default subset."""
    data = sorted(name for name in names if name.removesuffix(".gz").endswith(_FORMATS) and not _METADATA.search(name))
    data = list(filter(_TRAIN.search, data)) or [name for name in data if not _TEST.search(name)] or data
    by_format = ([name for name in data if name.removesuffix(".gz").endswith(suffix)] for suffix in _FORMATS)
    files = next(filter(None, by_format), [])
    subsets: dict[str, list[str]] = {}
    for name in files:
        subsets.setdefault(str(PurePosixPath(name).parent).removesuffix("/train"), []).append(name)
    chosen = [subset for subset in _USUAL_SUBSETS if subset in subsets][:1] or list(subsets)
    if len(chosen) > 1:
        raise ValueError(f"{source} has the subsets {', '.join(chosen[:20])}; give the folder of one, downloaded")
    return subsets[chosen[0]] if chosen else []


def folder_files(folder: Path, warn: Warn) -> list[Path]:
    files = _folder_files(folder)
    if tests := [file.name for file in files if _TEST.search(file.name) and not _TRAIN.search(file.name)]:
        warn(f"{folder}: {tests[0]} is read too, though it may be a test split; give a file to read only that")
    return files


def _folder_files(folder: Path) -> list[Path]:
    for place in (folder, folder / "data"):  # the rule that stored runs read their goals by
        if shards := sorted(place.glob("train*.parquet")) or sorted(place.glob("*.parquet")):
            return shards
    found = (path for pattern in ("*", "*/*", "*/*/*") for path in folder.glob(pattern) if path.is_file())
    if names := training_files(str(folder), (path.relative_to(folder).as_posix() for path in found)):
        return [folder / name for name in names]
    raise ValueError(f"{folder} has no Parquet, JSON or CSV files; give the folder that has them, or a file")


def hub_folder(data_set: str) -> Path:
    """Returns the local folder of a data set's training files, and downloads them if need be."""
    import huggingface_hub

    def download(patterns: str | list[str]) -> Path:
        return Path(huggingface_hub.snapshot_download(data_set, repo_type="dataset", allow_patterns=patterns))

    try:
        folder = download("data/*.parquet")
        if any(folder.rglob("*.*")):  # the usual layout, or what an earlier call fetched: this works offline
            return folder
        names = huggingface_hub.list_repo_files(data_set, repo_type="dataset")
    except Exception as error:  # the client's errors share no narrower base with its transport's
        raise ValueError(
            f"{data_set} is no file or folder here, and could not be had from the Hugging Face hub as a data set "
            f"({type(error).__name__}); check the name and the network, or give a folder that holds its files"
        ) from error
    if not (wanted := training_files(data_set, names)):
        raise ValueError(f"the data set {data_set} has no Parquet, JSON or CSV files; export it to one of those")
    return download(list(map(glob.escape, wanted)))
