"""The full loop against fixed ways of choosing goals, in a steady world and in one that shifts."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from magellax.engine.curricula.regulated.settings import STRATEGIES
from magellax.experiments.statistics import mean_success
from magellax.experiments.studies.records import Finished, Record
from magellax.experiments.studies.regulation.alarms import QUICK_REGULATED, alarms
from magellax.experiments.studies.regulation.comparison import (
    ANY_TARGET,
    FARMABLE,
    FULL,
    NO_PROPOSAL,
    NO_REFLECTION,
    SCARCE,
    SHIFTING,
    STEADY,
    analyse,
)
from magellax.experiments.studies.study import BALANCED_RUN, HELD_OUT, Arm, Settings, Study

PICKING_SEEDS = 3  # further seeds of each fixed strategy, on which the best is picked

_LOOP: dict[str, Any] = {"curriculum": "self-regulated"}
_LOOPS = {
    FULL: _LOOP,
    NO_REFLECTION: _LOOP | {"curriculum.reflection": False},
    NO_PROPOSAL: _LOOP | {"curriculum.proposal_share": 0.0},
    ANY_TARGET: _LOOP | {"env": "shifting-zoo,targets=any"},
}
_PLAIN = _LOOPS[NO_PROPOSAL] | _LOOPS[NO_REFLECTION]
_FOCUSED = _PLAIN | {"curriculum.autonomy_floor": 1.0, "curriculum.focus": 0.55}
_RIVALS: dict[str, dict[str, Any]] = {
    "magellan": {"curriculum": "magellan", "curriculum.pool_size": 2048},  # as many passes as the others make
    "balanced": {"curriculum": "balanced"},  # which is to explore always
    **{f"always {one.replace('_', ' ')}": _FOCUSED | {"curriculum.may_choose": [one]} for one in STRATEGIES[1:]},
}


def arms(base: Settings) -> Iterator[Arm]:
    episodes = base["episodes"]
    # The syllabus selects goals by words that no shift changes, from easy to hard, and repeats three times.
    turn = {0: "Grasp", 1: "Grow & water & seed", 3: "Grow & water & seed & baby"}
    stages = {episodes * (7 * lap + start) // 21: words for lap in range(3) for start, words in turn.items()}
    syllabus = {
        "curriculum.syllabus": [f"{at}:{words}" for at, words in stages.items()],
        "curriculum.autonomy_cap": 0.0,
    }
    fixed = {"fixed curriculum": _PLAIN | syllabus} | _RIVALS
    # Each change falls midway between two evaluations, so that the area under the curve counts its dip fairly.
    changes = {11: "shift:renamed", 21: "shift:rules", 29: "replace:unseen-objects+renamed+rules"}
    worlds: dict[str, tuple[Settings, list[str]]] = {
        STEADY: ({"goal_changes": []}, [FULL, NO_REFLECTION, *fixed]),
        SHIFTING: (
            {"goal_changes": [f"{episodes * at // 36}:{one}" for at, one in changes.items()]},
            [*_LOOPS, *fixed],
        ),
        SCARCE: ({"goals": "500"}, [FULL, ANY_TARGET, NO_PROPOSAL]),
        FARMABLE: ({"goal_changes": [f"{episodes * 11 // 36}:shift:farmable"]}, [FULL, NO_REFLECTION]),
    }
    for world, (own, methods) in worlds.items():
        for name in methods:
            spare = PICKING_SEEDS * (name in _RIVALS)
            yield Arm(f"{world}: {name}", {**(_LOOPS | fixed)[name], **own}, range(10), spare_seeds=spare)


def record(run: Finished) -> Record:
    unseen = np.mean(run.values(partial(mean_success, split="unseen_scenes")))
    return run.grid() | alarms(run) | {"success": run.values(mean_success), "unseen_scenes": unseen}


STUDY = Study(
    "Does regulating its own learning make an agent learn faster, as the world changes?",
    BALANCED_RUN
    | {
        "env": "shifting-zoo",
        "episodes": 72_000,
        "evaluation.every": 4_000,
        "evaluation.train": 64,
        "evaluation.held_out": 32,
    },
    arms,
    record,
    analyse,
    fixed=["env"],
    needs=HELD_OUT,
    quick=QUICK_REGULATED,
    quick_arms=[f"{SHIFTING}: {FULL}", f"{SHIFTING}: balanced"],
    rival="balanced",
)
