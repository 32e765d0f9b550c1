"""Which runs a study can train next. A branch waits for its parent, and some runs grow in stretches until mastery."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from magellax.experiments.statistics import reachable
from magellax.experiments.storage.budget import Budget
from magellax.experiments.storage.folder import RunFolder
from magellax.experiments.storage.metrics import MASTERY_STREAK, read_lines
from magellax.experiments.studies.catalogue import find_study
from magellax.experiments.studies.folder import StudyState
from magellax.experiments.studies.study import Arm
from magellax.experiments.sweep.description import Point, SlurmSettings, Sweep
from magellax.experiments.sweep.folder import Plan, SweepFolder, Variant, is_done
from magellax.experiments.sweep.planning import plan_sweep
from magellax.experiments.sweep.status import State, SweepRun
from magellax.experiments.sweep.stored import StoredSweep


@dataclass(frozen=True)
class Staged(SweepRun):
    """One arm's run for one seed, either done or pending. Arms with equal settings share a folder."""

    is_final: bool = True  # False if another stretch may follow

    @property
    def goal(self) -> tuple[Path, int]:
        """Its folder, and the length that it is to reach there."""
        return self.folder, self.variant.budget.length


class Stager:
    """Finds a study's runs in a store. It plans each arm once, as that takes longer than all else."""

    def __init__(self, stored: StudyState, sweep: SweepFolder, store: Path) -> None:
        self.stored, self.store, self.known = stored, store, StoredSweep(sweep, store)
        self._variants: dict[tuple[str, Path | None], Variant] = {}

    def stage(self) -> list[Staged]:
        """The runs that are done or can start. A recorded one is trained again only for a missing branch of it."""
        if find_study(self.stored.study).trial:
            return []
        arms, wanted = self.stored.arms, self.stored.missing
        for arm in reversed(arms):
            wanted |= {(arm.parent, seed) for seed in arm.seeds if arm.parent and (arm.label, seed) in wanted}
        staged: dict[tuple[str | None, int], Staged] = {}
        for arm in arms:
            for seed in arm.seeds:
                parent = staged.get((arm.parent, seed))
                if arm.parent is None or (parent is not None and parent.state == "done"):
                    run = _staged(arm, self._variant(arm, parent.folder if parent else None), seed, self.store)
                    if (arm.label, seed) in wanted or run.state == "done":
                        staged[arm.label, seed] = run
        return list(staged.values())

    def _variant(self, arm: Arm, parent: Path | None) -> Variant:
        if (arm.label, parent) in self._variants:
            return self._variants[arm.label, parent]
        base = dict(arm.settings) | ({} if parent is None else {"branch_from": str(parent.absolute())})
        # A budget on an axis counts in a run's name. No other sweep can then take a parent past its branching point.
        is_parent = any(one.parent == arm.label for one in self.stored.arms)
        clock = Budget.of(base.get).clock
        point = Point(arm.label, {clock: base.pop(clock)} if is_parent else {})
        (variant,) = plan_sweep(Sweep(base, ((point,),), tuple(arm.seeds), SlurmSettings()), self.known).variants
        budget, every = variant.budget.length, variant.value("evaluation.every")
        if budget % every:
            raise ValueError(f"{arm.label} needs a multiple of evaluation.every ({every:,}) as {clock}, not {budget:,}")
        return self._variants.setdefault((arm.label, parent), variant)


def plan_of(staged: Sequence[Staged], labels: Sequence[str]) -> Plan:
    """A plan for these arms with each folder once, at the greatest length that any of them asks for."""
    chosen = [run for run in staged if run.label in labels]
    parents = {run.variant.value("branch_from") for run in chosen if run.state != "done"}
    for run in staged:
        if str(run.folder.resolve()) in parents and run.latest() > run.metrics()[-1][run.variant.budget.clock]:
            raise ValueError(
                f"{run.folder} has trained past the point where {run.label} branches; give another --store"
            )
    furthest: dict[Path, Staged] = {}
    for run in chosen:
        furthest[run.folder] = max(furthest.get(run.folder, run), run, key=lambda one: one.goal)
    variants = [run.variant._replace(seeds=[run.seed]) for run in furthest.values()]
    return Plan([], sorted({run.seed for run in chosen}), variants)


def _staged(arm: Arm, variant: Variant, seed: int, store: Path) -> Staged:
    folder, budget = store / variant.run_name(seed), variant.budget.length
    length, mastered = (budget, True) if arm.stretch is None else _next_stretch(folder, variant, arm.stretch)
    variant = variant.lasting(min(length, budget))
    state: State = "done" if is_done(folder, variant.value) else "pending"
    return Staged(folder.name, variant, seed, folder, state, is_final=mastered or length >= budget)


def _next_stretch(folder: Path, variant: Variant, stretch: int) -> tuple[int, bool]:
    """The end of the stretch in which the last category's mastery was confirmed, or else of the next stretch."""
    every = variant.value("evaluation.every")
    stretch = math.ceil(stretch / every) * every
    lines = list(read_lines(RunFolder(folder)))
    found = variant.mastered_at(lines, reachable(lines)).values()
    if not lines or None in found:
        return ((lines[-1][variant.budget.clock] if lines else 0) // stretch + 1) * stretch, False
    confirmed = (max(at or 0 for at in found) // every + MASTERY_STREAK - 1) * every
    return math.ceil(confirmed / stretch) * stretch, True
