"""Reads a data set of the Hugging Face hub, named as owner/name, owner/name:subset or owner/name:subset:split."""

from collections.abc import Iterator
from typing import Any

from magellax.experiments.goals.data_sets import TEST, USUAL_SUBSETS, training_names
from magellax.experiments.goals.entries import Entry, Warn
from magellax.experiments.goals.layouts import Layout
from magellax.experiments.goals.settings import TextSettings


def hub_entries(source: str, settings: TextSettings, warn: Warn, *, whole: bool = False) -> Iterator[Entry]:
    if settings.encoding is not None:
        raise ValueError(f"{source} is read from the hub, which has decoded it; leave --text.encoding out")
    rows = _load(source, warn)
    layout = Layout(source, rows.column_names, settings)
    for number, record in enumerate(rows if whole else rows.select_columns(layout.columns), 1):
        entry = layout.entry(f"{source}, row", number, record, whole=whole)
        if entry.text or entry.group:
            yield entry


def _load(source: str, warn: Warn) -> Any:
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
            usual = (one for one in USUAL_SUBSETS if one in listed)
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
    chosen = [split] if split else ["train"] if "train" in splits else training_names(list(splits))
    if len(chosen) > 1 or chosen[0] not in splits:
        raise ValueError(f"{name}:{subset} has the splits {', '.join(splits)}; choose one, as {name}:{subset}:SPLIT")
    if not split and chosen == list(filter(TEST.search, splits)):
        warn(f"{name} has no training split, so its split {chosen[0]} is read")
    return splits[chosen[0]]
