"""The self-regulation study's analysis: the loop against the best fixed strategy, which is picked on other seeds."""

from collections.abc import Iterator, Mapping

import numpy as np

from magellax.experiments.pages.parts import Cell, Section, section
from magellax.experiments.parsing import whole_number
from magellax.experiments.statistics import RATE_GAPS, Estimate, estimate
from magellax.experiments.studies.findings import Claim, Results
from magellax.experiments.studies.records import Reading, Record, entry, episodes_of, mean

FULL, NO_REFLECTION, NO_PROPOSAL, ANY_TARGET = "full loop", "no reflection", "no proposal", "any target"
AREA = mean("success")


class World:
    """One world's results, labelled by method."""

    def __init__(self, study: Results, name: str) -> None:
        self.name, self.everything = name, study.within(name)
        every = {seed for records in study.records.values() for seed in records}
        looped = {seed for label, records in study.records.items() if label.endswith(FULL) for seed in records} or every
        self.compared, self.picking = self._on(looped), self._on(every - looped)
        own = self.everything.settings
        self.rivals = [one for one in own if own[one]["curriculum"] != "self-regulated" or one.startswith("always")]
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

    def to_beat(self) -> list[str]:
        """The best rival, and any that has yet to run. Without picking seeds, the pick is biased against the loop."""
        ran = [label for label in self.rivals if label in self.everything.labels]
        areas = {one: estimate(self.picking.each(one, AREA) or self.compared.each(one, AREA)).mean for one in ran}
        return [*sorted(ran, key=areas.__getitem__)[-1:], *(label for label in self.rivals if label not in ran)]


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
    worlds = [World(results, name) for name in dict.fromkeys(label.partition(": ")[0] for label in results.settings)]
    for world in worlds:
        yield from _claims(world)
    yield from map(_methods, worlds)
    for world in worlds:
        curves = {one: own for one in world.rivals if (own := world.everything.each(one, entry("success")))}
        if world.changes and len(curves) > 1:
            yield _oracle(world, curves)


def _claims(world: World) -> Iterator[Claim]:
    results, paper = world.compared, "the position paper"
    if world.rivals:
        tests = [results.ahead(FULL, other, AREA, "area") for other in world.to_beat()]
        yield Claim(f"{world.name}: the full loop beats the best fixed strategy", "our target", tests)
    if NO_REFLECTION in results.settings:
        yield Claim(f"{world.name}: reflection helps", paper, [results.ahead(FULL, NO_REFLECTION, AREA, "area")])
    if NO_PROPOSAL in results.settings:
        proposing = [one for one in results.settings if one in (FULL, ANY_TARGET)]
        tests = [results.ahead(one, NO_PROPOSAL, entry("unseen_scenes"), "success over training") for one in proposing]
        yield Claim(f"{world.name}: proposing goals helps on unseen scenes", paper, tests)


def _oracle(world: World, curves: Mapping[str, Mapping[int, list[float]]]) -> Section:
    gain = switching_gain(curves, world.phases(world.everything.first()))
    about = (
        "The area that the best fixed strategy of each phase adds to the best one throughout. Hindsight overrates "
        "it, and separate runs leave out what one phase does for the next."
    )
    return section("An oracle that switches", about, [{"strategies": len(curves), "gain": gain}])


def _methods(world: World) -> Section:
    results = world.compared

    def in_phase(phase: int) -> Reading:
        def read(record: Record) -> float | None:
            own = world.phases(record) == phase
            return float(np.mean(record["success"], where=own)) if own.any() else None

        return read

    def row(method: str) -> dict[str, Cell]:
        phases = range(len(world.changes) + 1) if world.changes else ()
        return {
            "method": method,
            "seeds": len(results.records[method]),
            "area": results.rate(method, AREA),
            "full loop minus it": results.gap(FULL, method, AREA),
            **{
                f"phase {phase + 1}, all seeds": world.everything.rate(method, in_phase(phase), ".2f")
                for phase in phases
            },
            "unseen scenes, over training": results.rate(method, entry("unseen_scenes")),
            "area on the picking seeds": world.picking.rate(method, AREA),
        }

    about = "Area is the mean success over training. The fixed strategy to beat is picked on further seeds."
    chart = results.chart(world.name, entry("success"), "success", results.labels)
    return section(world.name, about, map(row, world.everything.labels), [chart])
