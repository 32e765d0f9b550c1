"""The full loop against fixed strategies, over one life that moves through three of the suite's worlds unannounced."""

from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from magellax.experiments.statistics import mean_success, reachable
from magellax.experiments.storage.metrics import Line
from magellax.experiments.studies.records import Finished, Record
from magellax.experiments.studies.regulation.alarms import QUICK_REGULATED, alarms
from magellax.experiments.studies.regulation.comparison import ANY_TARGET, FULL, NO_PROPOSAL, NO_REFLECTION, analyse
from magellax.experiments.studies.study import HELD_OUT, Arm, Settings, Study
from magellax.experiments.studies.suite import TASKS

WORLDS = "little-zoo", "frozen-lake", "chain"  # the suite's tuning tasks whose goals are listed, with its budgets
EVERY = 25_600  # steps
PICKING_SEEDS = 3  # further seeds of each fixed strategy, on which the best is picked

_LOOP: dict[str, Any] = {"curriculum": "self-regulated"}
_CONSTANT = {"curriculum": "progress", "learner.schedule": "constant"}


def _learning(rate: float, target_rate: float, entropy: float, rehearsal: float) -> dict[str, float]:
    names = "learning_rate", "target_rate", "entropy_weight", "rehearsal_share"
    return {f"learner.{name}": x for name, x in zip(names, (rate, target_rate, entropy, rehearsal), strict=True)}


# The learner's settings under each of the loop's strategies, and under two compromises.
_FIXED: dict[str, Settings] = {
    "progress": {"curriculum": "progress"},
    "always explore": _CONSTANT | _learning(4e-3, 0.8, 0.024, 0.385),
    "always half explore": _CONSTANT | _learning(2.5e-3, 0.25, 0.017, 0.46),
    "always explore, at a decaying rate": {"curriculum": "progress", **_learning(4e-3, 0.8, 0.024, 0.385)},
    "always review": {"curriculum": "progress", "curriculum.review": 0.3, **_learning(2.8e-3, 0.08, 0.012, 0.77)},
}


def arms(base: Settings) -> Iterator[Arm]:
    clock = "episodes" if "episodes" in base else "env_steps"

    def lasting(steps: int, changes: dict[int, str]) -> dict[str, Any]:
        """A user's budget scales the times of the changes."""
        length = base.get(clock, steps)
        every = base.get("evaluation.every", max(length * EVERY // steps, 1))
        goal_changes = [f"{length * at // steps}:{change}" for at, change in changes.items()]
        return {clock: length, "evaluation.every": every, "goal_changes": goal_changes}

    *starts, end = accumulate(TASKS[name].steps for name in WORLDS)
    life = lasting(end, {at: f"replace:{name}" for at, name in zip(starts, WORLDS[1:], strict=True)})
    life |= {"env": "+".join(WORLDS), "goals": WORLDS[0], "evaluation.held_out": base.get("evaluation.held_out", 0)}
    yield Arm(f"life: {FULL}", life | _LOOP, range(10))
    for name, own in _FIXED.items():
        yield Arm(f"life: {name}", {**life, **own}, range(10), spare_seeds=PICKING_SEEDS)

    zoo = _LOOP | {"env": "shifting-zoo", "evaluation.held_out": base.get("evaluation.held_out", 32)}
    # The positive control: its reward goes wrong, which only reflection can notice.
    farmable = zoo | lasting(10 * EVERY, {3 * EVERY: "shift:farmable"})
    yield Arm(f"farmable: {FULL}", farmable, range(5))
    yield Arm(f"farmable: {NO_REFLECTION}", farmable | {"curriculum.reflection": False}, range(5))
    scarce = zoo | lasting(10 * EVERY, {}) | {"goals": "500"}
    yield Arm(f"500-goal: {FULL}", scarce)
    yield Arm(f"500-goal: {ANY_TARGET}", scarce | {"env": "shifting-zoo,targets=any"})
    yield Arm(f"500-goal: {NO_PROPOSAL}", scarce | {"curriculum.proposal_share": 0.0})


def scored_success(line: Line) -> float:
    """The mean over those categories of the present world that the suite scores."""
    present = reachable([line], "train")
    scored = [name for name in present if any(name in TASKS[world].scored for world in WORLDS)] or present
    return float(np.mean([line[f"success/train/{name}"] for name in scored]))


def record(run: Finished) -> Record:
    unseen = np.mean(run.values(partial(mean_success, split="unseen_scenes")))
    return run.grid() | alarms(run) | {"success": run.values(scored_success), "unseen_scenes": unseen}


STUDY = Study(
    "Does regulating its own learning make an agent learn faster, as the world changes?",
    {"preset": "default", "model": "tiny", "evaluation.train": 64, "keep_best": False},
    arms,
    record,
    analyse,
    fixed=["env"],
    needs=HELD_OUT,
    quick=QUICK_REGULATED,
    quick_arms=[f"life: {FULL}", "life: progress"],
    rival="progress",
)
