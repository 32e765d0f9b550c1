"""Records: the small summary that a study stores for each run. The analysis reads these, and no run folder."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from magellax.experiments.statistics import Measure, curve, reachable
from magellax.experiments.storage.budget import EPISODES, STEPS
from magellax.experiments.storage.folder import RunFolder
from magellax.experiments.storage.metrics import TESTED, Line, names_under, tested
from magellax.experiments.sweep.status import SweepRun

Record = dict[str, Any]  # plain JSON
Reading = Callable[[Record], Any]  # gives None where a record has nothing to say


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
    def schedule(self) -> range:
        """Its scheduled evaluations, on its clock. A branch's begin after its parent's end."""
        every, (clock, wanted) = self.run.variant.value("evaluation.every"), self.run.variant.budget
        start = self.folder.read_record().get("parent", {}).get(clock, 0)
        return range((start // every + 1) * every, wanted + 1, every)

    def categories(self, split: str = "train") -> list[str]:
        return reachable(self.lines, split)

    def values(self, measure: Measure) -> np.ndarray:
        """The measure at each scheduled evaluation. One that the run jumped over takes the next that it had."""
        return curve(self.lines, measure, self.schedule, self.run.variant.budget.clock)

    def errors(self, estimated: str, reference: str, split: str = "train") -> np.ndarray:
        """float[categories, evaluations]: the gap between two metrics that end in /<split>/<category>."""
        groups = [f"{split}/{name}" for name in self.categories(split)]
        return np.array([abs(self.values(f"{estimated}/{one}") - self.values(f"{reference}/{one}")) for one in groups])

    def grid(self) -> dict[str, list[int]]:
        """The evaluation schedule as a record's entry, which `episodes_of` reads."""
        return {self.run.variant.budget.clock: [self.schedule.start, self.schedule[-1], self.schedule.step]}

    def tested(self) -> Record:
        """For each split, the distinct goals and the episodes of the last evaluation, if the run logged them."""
        last = self.lines[-1]
        found = {split: tested(last, split, self.categories(split)) for split in names_under(last, f"{TESTED[0]}/")}
        return {"tested": found} if found else {}

    def mastered(self) -> dict[str, int | None]:
        """The time to mastery for each category, rounded down to the evaluation schedule."""
        every, found = self.schedule.step, self.run.variant.mastered_at(self.lines, self.categories())
        return {name: None if at is None else at // every * every for name, at in found.items()}


def entry(*keys: str) -> Reading:
    """Reads the entry under these keys, or None if a record lacks it."""

    def read(found: Any) -> Any:
        for key in keys:
            found = None if found is None else found.get(key)
        return found

    return read


def mean(*keys: str) -> Reading:
    """Reads the mean of the curve under these keys, which is the area under it."""
    return lambda record: None if (found := entry(*keys)(record)) is None else float(np.array(found, float).mean())


def episodes_of(record: Record) -> np.ndarray:
    """A record's evaluations, in episodes or, under a budget of steps, in those."""
    first, last, step = record.get(EPISODES) or record[STEPS]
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
