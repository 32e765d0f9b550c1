"""The self-regulation study's worlds and methods, and which fixed strategy the loop has to beat in each world."""

from dataclasses import dataclass

import numpy as np

from magellax.experiments.studies.findings import estimate
from magellax.experiments.studies.records import BySeed, Results

STEADY, SHIFTING = "steady", "shifting"
SCARCE = "500-goal"  # steady, but with few goals to start from
FARMABLE = "farmable"  # the positive control: its reward goes wrong, which only reflection can notice

FULL, NO_REFLECTION, NO_PROPOSAL, ANY_TARGET = "full loop", "no reflection", "no proposal", "any target"
BANDITS = "bandits"
LOOPS = (FULL, NO_REFLECTION, NO_PROPOSAL, ANY_TARGET, BANDITS)
SYLLABUS = "fixed curriculum"  # it is told the categories' order, so it is never the one to beat


def is_rival(method: str) -> bool:
    return method not in (*LOOPS, SYLLABUS)


def area(results: Results, method: str) -> BySeed:
    return results.each(method, lambda record: float(np.mean(record["success"])))


@dataclass(frozen=True)
class World:
    """One world's results, labelled by method."""

    name: str
    compared: Results  # on the seeds that the full loop has
    picking: Results  # on the others
    everything: Results

    @classmethod
    def of(cls, study: Results, name: str) -> "World":
        """The arms that are labelled "NAME: METHOD"."""
        labels = {label.partition(": ")[2]: label for label in study.settings if label.startswith(f"{name}: ")}
        settings = {method: study.settings[label] for method, label in labels.items()}
        records = {method: study.records.get(label, {}) for method, label in labels.items()}

        def on(seeds: set[int]) -> Results:
            return Results(settings, {one: {s: own[s] for s in own.keys() & seeds} for one, own in records.items()})

        every = {seed for own in records.values() for seed in own}
        looped = {seed for label, own in study.records.items() if label.endswith(FULL) for seed in own} or every
        return cls(name, on(looped), on(every - looped), on(every))

    @property
    def rivals(self) -> list[str]:
        """The fixed strategies that have run."""
        return list(filter(is_rival, self.everything.labels))

    @property
    def best(self) -> str:
        """The best rival on the picking seeds. Where there are none, the pick is biased against the loop."""

        def merit(method: str) -> float:
            return estimate(area(self.picking, method) or area(self.compared, method)).mean

        return max(self.rivals, key=merit, default="a fixed strategy")

    @property
    def to_beat(self) -> list[str]:
        """The best rival, and any that has yet to run, whose test stays undecided."""
        return [self.best, *(one for one in self.everything.settings if is_rival(one) and one not in self.rivals)]
