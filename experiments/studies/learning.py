"""Success curves and mastery: the record and the sections that most studies share."""

from collections.abc import Sequence

import numpy as np

from magellax.experiments.pages.parts import Cell, Section, Tally, section, words
from magellax.experiments.statistics import Estimate, Median, estimate, mean_success, median_episodes
from magellax.experiments.storage.metrics import IMPOSSIBLE, MASTERY_STREAK, MASTERY_SUCCESS, names_under
from magellax.experiments.studies.findings import Results
from magellax.experiments.studies.records import Finished, Record, entry, episodes_of

ALL_FOUR = 3.5
"""A mean count of mastered categories above this means that most seeds master all four of Little-Zoo's."""


def record(run: Finished) -> Record:
    held_out = [split for split in names_under(run.lines[-1], "success/") if split != "train"]
    found: Record = {
        "success": {name: run.values(f"success/train/{name}") for name in run.categories()},
        "mastered": run.mastered(),
        "unseen": {split: mean_success(run.lines[-1], split) for split in held_out},
    }
    if f"share/{IMPOSSIBLE}" in run.lines[-1]:
        found["impossible"] = run.values(f"share/{IMPOSSIBLE}")
    if run.categories("unseen_objects"):
        found["unseen_error"] = run.errors("competence", "success", "unseen_objects").mean(axis=0)
    return run.grid() | found


def success(record: Record) -> np.ndarray:
    """At each evaluation, the mean of the categories that can be reached."""
    return np.nanmean(np.array(list(record["success"].values()), float), axis=0)


def area(record: Record) -> float:
    """Success over training: the area under its curve, between 0 and 1."""
    return float(success(record).mean())


def all_mastered(record: Record) -> int | None:
    times = list(record["mastered"].values())
    return None if None in times else max(times)


def median_mastery(results: Results, label: str, category: str | None = None) -> Median:
    """The time to master a category, or all of them."""
    read = all_mastered if category is None else entry("mastered", category)
    return median_episodes(list(map(read, results.records[label].values())))


def categories_mastered(results: Results, label: str) -> Estimate:
    counts = results.each(label, lambda record: sum(at is not None for at in record["mastered"].values()))
    return estimate(counts, ".1f", limits=(0, len(results.first()["mastered"])))


def lapses(record: Record, *, after_all: bool = False) -> Tally:
    """Count the evaluations with a mastered category at the bar or under, of all those after the first mastery.

    `after_all` counts only from when the last category's mastery is confirmed, before which few lapses are possible.
    """
    since = np.array([episodes_of(record) > (at or np.inf) for at in record["mastered"].values()])
    if after_all:
        since &= np.cumsum(since.all(axis=0)) >= MASTERY_STREAK
    low = np.array([record["success"][name] for name in record["mastered"]], float) <= MASTERY_SUCCESS
    return Tally(int((since & low).any(axis=0).sum()), int(since.any(axis=0).sum()))


def success_section(results: Results, baseline: str, plotted: Sequence[str] = ()) -> Section:
    """Curves of the arms `plotted`, or of all, over a table. Leave out arms that stop at mastery."""

    def row(label: str) -> dict[str, Cell]:
        held_out = {f"{words(split).lower()}, at the end": split for split in results.first(label)["unseen"]}
        return {
            "arm": label,
            "seeds": len(results.records[label]),
            "over training": results.rate(label, area),
            f"minus {baseline}": results.gap(label, baseline, area),
            "at the end": results.rate(label, lambda record: success(record)[-1]),
            **{name: results.rate(label, entry("unseen", split)) for name, split in held_out.items()},
        }

    categories = results.first()["success"] if results.labels else ()
    charts = [results.chart(name, entry("success", name), "success", plotted) for name in categories]
    about = "The sampled policy on training goals. The table has the mean of the categories that can be reached."
    return section("Success", about, map(row, results.labels), charts)


def mastery_section(results: Results) -> Section:
    def row(label: str) -> dict[str, Cell]:
        records = results.records[label].values()
        cells: dict[str, Cell] = {"arm": label}
        cells |= {name: median_mastery(results, label, name) for name in results.first()["mastered"]}
        cells |= {"all": median_mastery(results, label), "categories mastered": categories_mastered(results, label)}
        for name, after_all in (("lapses", False), ("lapses once all are mastered", True)):
            cells[name] = Tally(*np.sum([lapses(one, after_all=after_all) for one in records], axis=0).tolist())
        return cells

    about = (
        "The median over seeds, and how many got there. There is a median only where more than half did. A lapse is an "
        f"evaluation at which a category, once mastered, is at {MASTERY_SUCCESS} or under."
    )
    return section(f"{results.unit.capitalize()} to mastery", about, map(row, results.labels))
