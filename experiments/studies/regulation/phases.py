"""Success between one change of world and the next, the alarms that follow each, and what switching could win."""

from collections.abc import Mapping, Sequence
from operator import itemgetter

import numpy as np

from magellax.experiments.config.schema import GoalChange
from magellax.experiments.studies.findings import Cell, Estimate, Table, change, gap, rate
from magellax.experiments.studies.records import BySeed, Results, episodes_of

PHASES = ("at first", "new names", "new food chain", "new goals")
LATE = 2  # before this phase, runs differ mostly in how soon they happen on each skill


def changes_of(results: Results, label: str) -> list[int]:
    return [GoalChange.parse(text).episodes for text in results.settings[label].get("goal_changes", ())]


def phases_of(results: Results, label: str) -> np.ndarray:
    """For each of an arm's evaluations, the number of changes before it."""
    return np.searchsorted(changes_of(results, label), episodes_of(results.first(label)))


def area_over(results: Results, label: str, evaluations: np.ndarray) -> BySeed:
    """Each seed's mean success at the evaluations that a mask selects."""
    return results.each(label, lambda record: float(np.mean(record["success"], where=evaluations)))


def late_area(results: Results, label: str) -> BySeed:
    if label not in results.labels or not (late := phases_of(results, label) >= LATE).any():
        return {}
    return area_over(results, label, late)


def switching_gain(curves: Mapping[str, Mapping[int, list[float]]], phases: np.ndarray) -> Estimate:
    """The area of the best strategy in each phase, minus that of the best one throughout.

    Both are picked with hindsight, on the seeds that all strategies share, so noise alone gives a gain above 0.
    """
    seeds = sorted(set.intersection(*map(set, curves.values())))
    if not seeds:
        return change({})
    success = np.array([[own[seed] for seed in seeds] for own in curves.values()])  # [strategies, seeds, evaluations]
    means = success.mean(axis=1)
    leaders = [means[:, phases == phase].sum(axis=1).argmax() for phase in phases]
    switching = success[leaders, :, np.arange(len(phases))].mean(axis=0)
    gain = switching - success[means.sum(axis=1).argmax()].mean(axis=1)
    return change(dict(zip(seeds, gain, strict=True)))


def phase_tables(results: Results, ours: str) -> list[Table]:
    """A row for each arm that has run. With none, there is no table."""
    if not results.labels:
        return []
    phases = phases_of(results, results.labels[0])

    def row(label: str) -> list[Cell]:
        behind = "" if label == ours else gap(late_area(results, ours), late_area(results, label))
        return [label, *(rate(area_over(results, label, phases == phase)) for phase in np.unique(phases)), behind]

    header = ["method", *(PHASES[phase] for phase in np.unique(phases)), f"{ours} minus it, late"]
    about = "Mean success between two changes. Late is from the new food chain on."
    return [Table("The shifting world, phase by phase", about, header, list(map(row, results.labels)))]


def change_tables(results: Results, label: str) -> list[Table]:
    """How often the `change` alarm followed each change within one period of evaluation."""
    if label not in results.labels or not (changes := changes_of(results, label)):
        return []
    _, _, period = results.first(label)["episodes"]
    alarms = results.each(label, lambda record: record["alarms"].get("change", []))
    delays = [np.subtract.outer(own, changes) for own in alarms.values()]  # for each seed, [alarms, changes]
    timely = [(delay > 0) & (delay <= period) for delay in delays]
    noticed = np.sum([own.any(axis=0) for own in timely], axis=0)
    others = sum(int(np.sum(~own.any(axis=1))) for own in timely)
    row: list[Cell] = [label, *(f"{count} of {len(alarms)}" for count in noticed), others]
    about = f"The seeds that raised the change alarm within {period:,} episodes of each change."
    return [Table("Noticing a change", about, ["method", *PHASES[1 : len(changes) + 1], "other alarms"], [row])]


def oracle_tables(results: Results, labels: Sequence[str]) -> list[Table]:
    """What switching among these arms could win, if there are two or more."""
    if len(labels) < 2:
        return []
    about = (
        "The area that the best fixed strategy of each phase adds to the best one throughout. Hindsight overrates it, "
        "and separate runs leave out what one phase does for the next."
    )
    curves = {label: results.each(label, itemgetter("success")) for label in labels}
    row: list[Cell] = [len(labels), switching_gain(curves, phases_of(results, labels[0]))]
    return [Table("An oracle that switches", about, ["strategies", "gain"], [row])]
