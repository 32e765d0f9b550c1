"""The self-regulation study's analysis: the loop against the best fixed strategy, which is picked on other seeds."""

from collections.abc import Iterator, Mapping

import numpy as np

from magellax.experiments.pages.parts import Cell, Section, section
from magellax.experiments.parsing import whole_number
from magellax.experiments.statistics import RATE_GAPS, Estimate, estimate
from magellax.experiments.studies.findings import Claim, Results, Test
from magellax.experiments.studies.records import Reading, Record, entry, episodes_of, mean

STEADY, SHIFTING = "steady", "shifting"
SCARCE = "500-goal"  # steady, but with few goals to start from
FARMABLE = "farmable"  # the positive control: its reward goes wrong, which only reflection can notice
FULL, NO_REFLECTION, NO_PROPOSAL, ANY_TARGET = "full loop", "no reflection", "no proposal", "any target"
MAX_SHORTFALL = 0.02  # of area, in the steady world
LATE = 2  # changes of world. Before that, runs differ mostly in how soon they happen on each skill
AREA = mean("success")


class World:
    """One world's results, labelled by method."""

    def __init__(self, study: Results, name: str) -> None:
        self.name, self.everything = name, study.within(name)
        every = {seed for records in study.records.values() for seed in records}
        looped = {seed for label, records in study.records.items() if label.endswith(FULL) for seed in records} or every
        self.compared, self.picking = self._on(looped), self._on(every - looped)
        # A syllabus is told the categories' order, so it is never the one to beat.
        self.rivals = [
            label
            for label, own in self.everything.settings.items()
            if own["curriculum"] != "self-regulated" or "curriculum.may_choose" in own
        ]
        changes = next(iter(self.everything.settings.values()), {}).get("goal_changes", ())
        self.changes = [whole_number(change.partition(":")[0]) for change in changes]

    def _on(self, seeds: set[int]) -> Results:
        records = {
            label: {seed: own[seed] for seed in own.keys() & seeds} for label, own in self.everything.records.items()
        }
        return Results(self.everything.settings, records)

    def phases(self, record: Record) -> np.ndarray:
        """For each evaluation, the number of changes before it."""
        return np.searchsorted(self.changes, episodes_of(record))

    def late_area(self, record: Record) -> float | None:
        late = self.phases(record) >= LATE
        return float(np.mean(record["success"], where=late)) if late.any() else None

    def to_beat(self) -> list[str]:
        """The best rival, and any that has yet to run. Without picking seeds, the pick is biased against the loop."""
        ran = [label for label in self.rivals if label in self.everything.labels]
        areas = {one: estimate(self.picking.each(one, AREA) or self.compared.each(one, AREA)).mean for one in ran}
        return [*sorted(ran, key=areas.__getitem__)[-1:], *(label for label in self.rivals if label not in ran)]

    def lead(self, others: list[str], read: Reading = AREA, quantity: str = "area", by: float = 0) -> list[Test]:
        return [self.compared.ahead(FULL, other, read, f"{self.name}: {quantity}", by) for other in others]


def switching_gain(curves: Mapping[str, Mapping[int, list[float]]], phases: np.ndarray) -> Estimate:
    """The area of the best strategy in each phase, minus that of the best one throughout.

    Both are picked with hindsight, on the seeds that all strategies share, so noise alone gives a gain above 0.
    """
    seeds = sorted(set.intersection(*map(set, curves.values())))
    if not seeds:
        return Estimate()
    success = np.array([[own[seed] for seed in seeds] for own in curves.values()])  # [strategies, seeds, evaluations]
    means = success.mean(axis=1)
    leaders = [means[:, phases == phase].sum(axis=1).argmax() for phase in phases]
    switching = success[leaders, :, np.arange(len(phases))].mean(axis=0)
    gain = switching - success[means.sum(axis=1).argmax()].mean(axis=1)
    return estimate(dict(zip(seeds, gain, strict=True)), "+.3f", RATE_GAPS)


def analyse(results: Results) -> Iterator[Claim | Section]:
    steady, shifting, scarce, farmable = worlds = [World(results, one) for one in (STEADY, SHIFTING, SCARCE, FARMABLE)]
    target, paper = "our target", "the position paper"
    afterthought = "our question, asked after seeing earlier runs of these seeds"
    beating, matching = shifting.lead(shifting.to_beat()), steady.lead(steady.to_beat(), by=-MAX_SHORTFALL)
    proposing = [
        scarce.compared.ahead(one, NO_PROPOSAL, entry("unseen_scenes"), "success there over training")
        for one in scarce.compared.settings
        if one != NO_PROPOSAL
    ]
    late = shifting.lead([NO_REFLECTION, *shifting.to_beat()], shifting.late_area, "area from the new food chain on")
    yield Claim("In the shifting world the full loop beats the best fixed strategy", target, beating)
    yield Claim(f"In the steady world it is within {MAX_SHORTFALL} of the best", target, matching)
    yield Claim("Reflection helps in the shifting world", paper, shifting.lead([NO_REFLECTION]))
    yield Claim("Proposing goals helps there", paper, shifting.lead([NO_PROPOSAL]))
    yield Claim("From 500 goals, proposing helps on unseen scenes", "our question", proposing)
    yield Claim("Late in the shifting world, reflection helps", afterthought, late[:1])
    yield Claim("Late in it, the full loop beats the best fixed strategy", afterthought, late[1:])
    yield Claim("Reflection helps when the reward goes wrong", "our positive control", farmable.lead([NO_REFLECTION]))
    yield from map(_methods, worlds)

    curves = {one: own for one in shifting.rivals if (own := shifting.everything.each(one, entry("success")))}
    if len(curves) > 1:
        gain = switching_gain(curves, shifting.phases(shifting.everything.first()))
        about = (
            "The area that the best fixed strategy of each phase adds to the best one throughout. Hindsight overrates "
            "it, and separate runs leave out what one phase does for the next."
        )
        yield section("An oracle that switches", about, [{"strategies": len(curves), "gain": gain}])


def _methods(world: World) -> Section:
    results = world.compared

    def row(method: str) -> dict[str, Cell]:
        return {
            "method": method,
            "seeds": len(results.records[method]),
            "area": results.rate(method, AREA),
            "full loop minus it": results.gap(FULL, method, AREA),
            "unseen scenes, over training": results.rate(method, entry("unseen_scenes")),
            "area on the picking seeds": world.picking.rate(method, AREA),
        }

    about = "Area is the mean success over training. The fixed strategy to beat is picked on further seeds."
    chart = results.chart(world.name, entry("success"), "success", results.labels)
    return section(f"The {world.name} world", about, map(row, world.everything.labels), [chart])
