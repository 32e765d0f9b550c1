"""The full loop against fixed ways of choosing goals, in a steady world and in one that shifts."""

import dataclasses
from typing import Any

import numpy as np

from magellax.engine.curricula.regulated.settings import STRATEGIES
from magellax.experiments.statistics import mean_success
from magellax.experiments.studies.protocol import Arm, Options, Study
from magellax.experiments.studies.records import Finished, Record
from magellax.experiments.studies.regulation.alarms import QUICK_REGULATED, alarms, strategy_shares
from magellax.experiments.studies.regulation.comparison import analyse
from magellax.experiments.studies.regulation.worlds import (
    ANY_TARGET,
    FARMABLE,
    FULL,
    NO_PROPOSAL,
    NO_REFLECTION,
    SCARCE,
    SHIFTING,
    STEADY,
    SYLLABUS,
    is_rival,
)

PICKING_SEEDS = 3  # further seeds of each fixed strategy, on which the best is picked

_LOOP: dict[str, Any] = {"curriculum": "self-regulated"}
_LOOPS = {
    FULL: _LOOP,
    NO_REFLECTION: _LOOP | {"curriculum.reflection": False},
    NO_PROPOSAL: _LOOP | {"curriculum.proposal_share": 0.0},
    ANY_TARGET: _LOOP | {"env": "shifting-zoo,targets=any"},
}
_PLAIN = _LOOPS[NO_PROPOSAL] | _LOOPS[NO_REFLECTION]
_MAGELLAN = {"curriculum": "magellan", "curriculum.pool_size": 2048}  # as many passes as the others make


def _always(strategy: str, **bounds: float) -> dict[str, dict[str, Any]]:
    """The loop with its focus fixed on one strategy."""
    fixed = {"may_choose": [strategy], "autonomy_floor": 1.0, **bounds}
    return {f"always {strategy.replace('_', ' ')}": _PLAIN | {f"curriculum.{name}": fixed[name] for name in fixed}}


def _syllabus(episodes: int) -> dict[str, Any]:
    """It selects goals by words that no shift changes, from easy to hard, and repeats three times."""
    turn = {0: "Grasp", 1: "Grow & water & seed", 3: "Grow & water & seed & baby"}
    stages = {episodes * (7 * lap + start) // 21: words for lap in range(3) for start, words in turn.items()}
    syllabus = [f"{at}:{words}" for at, words in stages.items()]
    return _PLAIN | {"curriculum.syllabus": syllabus, "curriculum.autonomy_cap": 0.0}


def _methods(episodes: int) -> dict[str, dict[str, dict[str, Any]]]:
    """The settings of each method in each world."""
    fixed = {SYLLABUS: _syllabus(episodes), "magellan": _MAGELLAN}
    fixed["balanced"] = {"curriculum": "balanced"}  # which is to explore always
    for strategy in STRATEGIES[1:]:
        fixed |= _always(strategy, focus=0.55)
    reflecting = {name: _LOOPS[name] for name in (FULL, NO_REFLECTION)}
    return {
        STEADY: reflecting | fixed,
        SHIFTING: _LOOPS | fixed,
        SCARCE: {name: _LOOPS[name] for name in (FULL, ANY_TARGET, NO_PROPOSAL)},
        FARMABLE: reflecting,
    }


def arms(options: Options) -> list[Arm]:
    options.require_env("shifting-zoo")
    options = dataclasses.replace(
        options, settings={name: one for name, one in options.settings.items() if name != "env"}
    )
    defaults = {"env": "shifting-zoo", "episodes": 72_000, "evaluation.every": 4_000, "evaluation.train": 64}
    common = options.with_defaults(defaults | {"evaluation.held_out": 32} | {"preset": "default"}, QUICK_REGULATED)
    episodes = common["episodes"]
    # Each falls midway between two evaluations, so that the area under the curve counts its dip fairly.
    changes = {11: "shift:renamed", 21: "shift:rules", 29: "replace:unseen-objects+renamed+rules"}
    worlds: dict[str, dict[str, Any]] = {
        STEADY: {"goal_changes": []},
        SHIFTING: {"goal_changes": [f"{episodes * part // 36}:{change}" for part, change in changes.items()]},
        SCARCE: {"goals": "500"},
        FARMABLE: {"goal_changes": [f"{episodes * 11 // 36}:shift:farmable"]},
    }
    methods = _methods(episodes)
    each = {f"{world}: {name}": own | worlds[world] for world in methods for name, own in methods[world].items()}
    if options.quick:
        each = {label: each[label] for label in (f"{SHIFTING}: {FULL}", f"{SHIFTING}: balanced")}
        return options.arms(common, each)
    found = options.arms(common, each, seeds=10)
    more = tuple(range(found[0].seeds[0], found[0].seeds[-1] + 1 + PICKING_SEEDS))
    return [arm._replace(seeds=more) if is_rival(arm.label.partition(": ")[2]) else arm for arm in found]


def record(run: Finished) -> Record:
    categories = run.categories()
    # Successful training episodes in each category, up to a common factor.
    won = [np.nansum(run.values(f"share/{name}") * run.values(f"practice_success/{name}")) for name in categories]
    shares = np.array(won) / max(sum(won), 1e-9)
    kept = {
        "success": run.curve(mean_success),
        "unseen_scenes": np.mean(run.values(lambda line: mean_success(line, "unseen_scenes"))),
        "skills": np.mean(sum(run.values(f"success/train/{name}") > 0.5 for name in categories)),
        "variety": np.exp(-np.sum(shares * np.log(np.maximum(shares, 1e-9)))),
    }
    return run.grid() | alarms(run) | kept | {"shares": strategy_shares(run)}


STUDY = Study(
    "Does regulating its own learning make an agent learn faster, as the world changes?", arms, record, analyse
)
