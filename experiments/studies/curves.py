"""Success curves and mastery: the record, tables and figure that most studies share."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from magellax.experiments.statistics import format_median, mean_success, t_interval
from magellax.experiments.studies.findings import Cell, Estimate, Figure, Panel, Series, Table, estimate, gap, rate
from magellax.experiments.studies.records import BySeed, Finished, Record, Results, episodes_of

ALL_FOUR = 3.5
"""A mean count of mastered categories above this means that most seeds master all four of Little-Zoo's."""


def learning(run: Finished) -> Record:
    """The record of a run's success curves, episodes to mastery and final held-out success."""
    success = {name: run.curve(f"success/train/{name}") for name in run.categories()}
    return run.grid() | {"success": success, "mastered": run.mastered(), "unseen": unseen_success(run)}


def unseen_success(run: Finished) -> dict[str, float]:
    """The final success on each held-out split."""
    splits = [split for split in ("unseen_scenes", "unseen_objects", "test") if run.categories(split)]
    return {split: mean_success(run.lines[-1], split) for split in splits}


def success(record: Record) -> np.ndarray:
    """At each evaluation, the mean of the categories that can be reached."""
    return np.nanmean(np.array(list(record["success"].values()), float), axis=0)


def area(results: Results, label: str) -> BySeed:
    """Each seed's area under the success curve, normalised to [0, 1]."""
    return results.each(label, lambda record: float(success(record).mean()))


def area_gap(results: Results, label: str, other: str) -> Estimate:
    return gap(area(results, label), area(results, other))


def categories_mastered(results: Results, label: str) -> Estimate:
    counts = results.each(label, lambda record: sum(at is not None for at in record["mastered"].values()))
    return estimate(counts, ".1f", partial(t_interval, limits=(0, len(results.first()["mastered"]))))


def all_mastered(record: Record) -> int | None:
    times = list(record["mastered"].values())
    return None if None in times else max(times)


def series(results: Results, labels: Sequence[str], measure: Callable[[Record], object]) -> list[Series]:
    """A curve for each of these arms that has run."""
    return [
        Series(label, episodes_of(results.first(label)), list(results.each(label, measure).values()))
        for label in labels
        if label in results.labels
    ]


def success_figure(results: Results, labels: Sequence[str], name: str, title: str) -> Figure:
    def panel(category: str) -> Panel:
        return Panel(category, series(results, labels, lambda record: record["success"][category]), y_label="success")

    about = "The sampled policy on goals of the training set."
    return Figure(name, title, about, [panel(category) for category in results.first()["success"]])


def success_table(results: Results, baseline: str) -> Table:
    splits = list(results.first()["unseen"])

    def row(label: str) -> list[Cell]:
        final = results.each(label, lambda record: success(record)[-1])
        unseen = [results.each(label, lambda record, split=split: record["unseen"][split]) for split in splits]  # type: ignore[misc]
        advantage = "" if label == baseline else area_gap(results, label, baseline)
        return [label, len(final), rate(area(results, label)), advantage, *map(rate, [final, *unseen])]

    header = ["arm", "seeds", "over training", f"minus {baseline}", "at the end"]
    header += [f"{split.replace('_', ' ')}, at the end" for split in splits]
    about = "The mean of the categories that can be reached. Over training is the area under its curve."
    return Table("Success", about, header, [row(label) for label in results.labels])


def mastery_table(results: Results) -> Table:
    categories = list(results.first()["mastered"])

    def row(label: str) -> list[Cell]:
        records = list(results.records[label].values())
        columns = [[record["mastered"][name] for record in records] for name in categories]
        cells = map(mastery_words, [*columns, list(map(all_mastered, records))])
        return [label, *cells, categories_mastered(results, label)]

    about = "The median over seeds, and how many got there. There is a median only where more than half did."
    header = ["arm", *categories, "all", "categories mastered"]
    return Table("Episodes to mastery", about, header, [row(label) for label in results.labels])


def mastery_words(times: Sequence[int | None]) -> str:
    return f"{format_median(times)} ({sum(at is not None for at in times)} of {len(times)})"
