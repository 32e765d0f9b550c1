"""Records: the small summary that a study stores for each run. The analysis reads these, and no run folder."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from magellax.experiments.statistics import Measure, curve, reachable
from magellax.experiments.storage.folder import RunFolder
from magellax.experiments.storage.metrics import Line
from magellax.experiments.sweep.status import SweepRun

Record = dict[str, Any]  # plain JSON
BySeed = dict[int, float]


@dataclass(frozen=True)
class Finished:
    """A finished run's metrics, up to the length that its arm asks for."""

    run: SweepRun

    def __post_init__(self) -> None:
        self.folder.read_full_record()  # refuses a damaged config.json before anything is recorded

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.run.folder)

    @cached_property
    def lines(self) -> list[Line]:
        return self.run.metrics()

    @cached_property
    def episodes(self) -> range:
        """The episode counts of its scheduled evaluations. A branch's begin after its parent's end."""
        every, wanted = map(self.run.variant.value, ("evaluation.every", "episodes"))
        start = self.folder.read_record().get("parent", {}).get("episodes", 0)
        return range((start // every + 1) * every, wanted + 1, every)

    def categories(self, split: str = "train") -> list[str]:
        return reachable(self.lines, split)

    def values(self, measure: Measure) -> np.ndarray:
        return curve(self.lines, measure, self.episodes)

    def curve(self, measure: Measure) -> list[float]:
        return rounded(self.values(measure))

    def grid(self) -> dict[str, list[int]]:
        """The evaluation schedule as a record's entry, which `episodes_of` reads."""
        return {"episodes": [self.episodes.start, self.episodes[-1], self.episodes.step]}

    def mastered(self) -> dict[str, int | None]:
        """Episodes to mastery for each category, rounded down to the evaluation schedule."""
        every, found = (
            self.run.variant.value("evaluation.every"),
            self.run.variant.mastered_at(self.lines, self.categories()),
        )
        return {name: None if at is None else at // every * every for name, at in found.items()}


@dataclass(frozen=True)
class Results:
    """For each arm, its settings and the record of each seed that has finished."""

    settings: Mapping[str, Mapping[str, Any]]
    records: Mapping[str, Mapping[int, Record]]

    @property
    def labels(self) -> list[str]:
        """The arms that have a finished run, in the study's order."""
        return [label for label in self.settings if self.records.get(label)]

    def each(self, label: str, measure: Callable[[Record], Any]) -> dict[int, Any]:
        """A measure of each seed's record. It is empty for an arm that has not run, or that --quick leaves out."""
        return {seed: measure(record) for seed, record in sorted(self.records.get(label, {}).items())}

    def only(self, labels: Sequence[str]) -> "Results":
        return Results({label: self.settings[label] for label in labels}, self.records)

    def first(self, label: str | None = None) -> Record:
        """The first record of an arm, or of the study. Use it for what all records share, such as the categories."""
        records = self.records[label or self.labels[0]]
        return records[min(records)]


def episodes_of(record: Record) -> np.ndarray:
    first, last, step = record["episodes"]
    return np.arange(first, last + 1, step)


def rounded(values: Any, digits: int = 3) -> Any:
    """Round the floats in nested lists and dicts for JSON. NaN becomes None, which numpy reads back as NaN."""
    if isinstance(values, Mapping):
        return {name: rounded(value, digits) for name, value in values.items()}
    if isinstance(values, list | tuple | np.ndarray):
        return [rounded(value, digits) for value in values]
    if isinstance(values, float | np.floating):
        return round(float(values), digits) if math.isfinite(values) else None
    return values.item() if isinstance(values, np.generic) else values
