"""Which runs a study can train next. A branch waits for its parent, and some runs grow in stretches until mastery."""

import math
from pathlib import Path
from typing import NamedTuple

from magellax.experiments.storage.folder import RunFolder
from magellax.experiments.storage.metrics import MASTERY_STREAK, mastered_at, read_lines
from magellax.experiments.studies.folder import Stored
from magellax.experiments.studies.protocol import Arm
from magellax.experiments.studies.records import reachable
from magellax.experiments.sweep.description import Point, SlurmSettings, Sweep
from magellax.experiments.sweep.folder import Plan, Variant, is_done
from magellax.experiments.sweep.planning import plan_sweep, regrouped


class Staged(NamedTuple):
    """One arm's run for one seed. Arms whose settings coincide name the same folder."""

    variant: Variant
    seed: int
    folder: Path
    last: bool  # whether the episodes that it now asks for are all that it needs

    @property
    def done(self) -> bool:
        return is_done(self.folder, self.variant.value)


def stage(stored: Stored, store: Path) -> list[Staged]:
    """The runs that are in `store` or wanted there. One that is recorded is wanted only by a branch that is not."""
    wanted = set(stored.missing)
    for arm in reversed(stored.arms):
        wanted |= {(arm.parent, seed) for seed in arm.seeds if arm.parent and (arm.label, seed) in wanted}
    parents = {arm.parent for arm in stored.arms}
    staged: dict[tuple[str, int], Staged] = {}
    for arm in stored.arms:
        for seed in arm.seeds:
            parent = None if arm.parent is None else staged.get((arm.parent, seed))
            if arm.parent is None or (parent is not None and parent.done):
                run = _staged(arm, seed, store, parent, stored.release, exact=arm.label in parents)
                if (arm.label, seed) in wanted or run.done:
                    staged[arm.label, seed] = run
    return list(staged.values())


def plan_of(staged: list[Staged]) -> Plan:
    """Each folder once, as far as any arm wants it."""
    furthest: dict[Path, Staged] = {}
    for run in staged:
        other = furthest.setdefault(run.folder, run)
        if run.variant.value("episodes") > other.variant.value("episodes"):
            furthest[run.folder] = run
    variants = regrouped(run.variant._replace(seeds=[run.seed]) for run in furthest.values())
    return Plan([], sorted({run.seed for run in staged}), variants)


def _staged(arm: Arm, seed: int, store: Path, parent: Staged | None, release: int, *, exact: bool) -> Staged:
    base = dict(arm.settings) | ({} if parent is None else {"branch_from": str(parent.folder.absolute())})
    # Episodes on an axis count in a run's name. No other sweep can then take a parent past its branching point.
    point = Point(arm.label, {"episodes": base.pop("episodes")} if exact else {})
    (variant,) = plan_sweep(Sweep(base, ((point,),), (seed,), SlurmSettings()), release).variants
    most, every = variant.value("episodes"), variant.value("evaluation.every")
    if most % every:
        raise ValueError(f"a study's episodes must be a multiple of evaluation.every ({every:,}), but got {most:,}")
    folder = store / variant.run_name(seed)
    episodes, mastered = (most, True) if arm.stretch is None else _next_stretch(folder, variant, arm.stretch)
    variant = variant._replace(changes={**variant.changes, "episodes": min(episodes, most)})
    return Staged(variant, seed, folder, mastered or episodes >= most)


def _next_stretch(folder: Path, variant: Variant, stretch: int) -> tuple[int, bool]:
    """The end of the stretch in which the last category's mastery was confirmed, or else of the next stretch."""
    every = variant.value("evaluation.every")
    stretch = math.ceil(stretch / every) * every
    lines = list(read_lines(RunFolder(folder)))
    found = mastered_at(lines, reachable(lines), variant.value("evaluation.train"), every).values()
    if not lines or None in found:
        return ((lines[-1]["episodes"] if lines else 0) // stretch + 1) * stretch, False
    confirmed = (max(at or 0 for at in found) // every + MASTERY_STREAK - 1) * every
    return math.ceil(confirmed / stretch) * stretch, True
