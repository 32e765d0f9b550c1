"""The full loop against fixed ways of choosing goals, in a steady world and in one that shifts."""

import dataclasses
from operator import itemgetter
from typing import Any

import numpy as np

from magellax.engine.curricula.regulated.failures import FAILURES
from magellax.engine.curricula.regulated.settings import STRATEGIES
from magellax.experiments.statistics import mean_success
from magellax.experiments.studies.curves import series
from magellax.experiments.studies.findings import Cell, Claim, Figure, Findings, Panel, Table, Test, estimate, gap, rate
from magellax.experiments.studies.protocol import Arm, Options, Study
from magellax.experiments.studies.records import BySeed, Finished, Record, Results
from magellax.experiments.studies.regulation.alarms import QUICK_REGULATED, alarm_counts, alarms, base_run
from magellax.experiments.studies.regulation.phases import late_area, oracle_tables, phase_tables

WORLDS = ("steady", "shifting")
SCARCE = "500-goal"  # steady, but with few goals to start from
FARMABLE = "farmable"  # the positive control: its reward goes wrong, which only reflection can notice
FULL, NO_REFLECTION, NO_PROPOSAL, ANY_TARGET = "full loop", "no reflection", "no proposal", "any target"
SYLLABUS = "fixed curriculum"  # it is told the categories' order, so it is never the one to beat
PICKING_SEEDS = 3  # further seeds of each fixed strategy, on which the best is picked
MAX_SHORTFALL = 0.02  # of area, in the steady world

_LOOP: dict[str, Any] = {"sampler": "self-regulated"}
_BANDITS = {"planner": "bandits", "focus": 0.55, "probe_share": 0.1, "pool_size": 1280, "autonomy_step": 0.34}
_BANDITS |= {"rate_high": 1.4, "rehearsal_high": 1.4}  # with these it is the first release's loop
_LOOPS = {
    FULL: _LOOP,
    NO_REFLECTION: _LOOP | {"curriculum.reflection": False},
    NO_PROPOSAL: _LOOP | {"curriculum.proposal_share": 0.0},
    ANY_TARGET: _LOOP | {"env": "shifting-zoo,targets=any"},
    "bandits": _LOOP | {f"curriculum.{name}": value for name, value in _BANDITS.items()},
}
_PLAIN = _LOOPS[NO_PROPOSAL] | _LOOPS[NO_REFLECTION]
_MAGELLAN = {"sampler": "magellan", "curriculum.pool_size": 2048}  # as many passes as the others make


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


def _methods(episodes: int, release: int) -> dict[str, dict[str, dict[str, Any]]]:
    """The settings of each method in each world. A study that the first release began keeps that release's."""
    loops = {name: _LOOPS[name] for name in (FULL, NO_REFLECTION, NO_PROPOSAL)}
    fixed = {SYLLABUS: _syllabus(episodes), "magellan": _MAGELLAN}
    if release == 1:
        fixed["frontier"] = {"sampler": "frontier"}
        unsteered = dict.fromkeys(("rate_low", "rate_high", "rehearsal_low", "rehearsal_high"), 1.0)
        for strategy in STRATEGIES:
            fixed |= _always(strategy, probe_share=0.0, **unsteered)
        return dict.fromkeys(WORLDS, loops | fixed) | {SCARCE: {name: loops[name] for name in (FULL, NO_PROPOSAL)}}
    fixed["balanced"] = {"sampler": "balanced"}  # which is to explore always
    for strategy in STRATEGIES[1:]:
        fixed |= _always(strategy, focus=0.55)
    reflecting = {name: loops[name] for name in (FULL, NO_REFLECTION)}
    return {
        "steady": reflecting | fixed,
        "shifting": _LOOPS | fixed,
        SCARCE: {name: _LOOPS[name] for name in (FULL, ANY_TARGET, NO_PROPOSAL)},
        FARMABLE: reflecting,
    }


def arms(options: Options) -> list[Arm]:
    options.require_env("shifting-zoo")
    options = dataclasses.replace(
        options, settings={name: one for name, one in options.settings.items() if name != "env"}
    )
    defaults = {"env": "shifting-zoo", "episodes": 72_000, "evaluation.every": 4_000, "evaluation.train": 64}
    common = options.with_defaults(defaults | {"evaluation.held_out": 32} | base_run(options), QUICK_REGULATED)
    episodes = common["episodes"]
    # Each falls midway between two evaluations, so that the area under the curve counts its dip fairly.
    changes = {11: "shift:renamed", 21: "shift:rules", 29: "replace:unseen-objects+renamed+rules"}
    worlds: dict[str, dict[str, Any]] = {
        "steady": {"goal_changes": []},
        "shifting": {"goal_changes": [f"{episodes * part // 36}:{change}" for part, change in changes.items()]},
        SCARCE: {"goals": "500"},
        FARMABLE: {"goal_changes": [f"{episodes * 11 // 36}:shift:farmable"]},
    }
    methods = _methods(episodes, options.release)
    each = {f"{world}: {name}": own | worlds[world] for world in methods for name, own in methods[world].items()}
    if options.quick:
        rival = "frontier" if options.release == 1 else "balanced"
        each = {label: each[label] for label in (f"shifting: {FULL}", f"shifting: {rival}")}
    if options.release == 1 or options.quick:
        return options.arms(common, each)
    found = options.arms(common, each, seeds=10)
    more = tuple(range(found[0].seeds[0], found[0].seeds[-1] + 1 + PICKING_SEEDS))
    return [arm._replace(seeds=more) if _is_rival(arm.label.partition(": ")[2]) else arm for arm in found]


def _is_rival(method: str) -> bool:
    return method not in _LOOPS and method != SYLLABUS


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
    return run.grid() | alarms(run) | kept


def analyse(everything: Results) -> Findings:
    compared = {seed for label, own in everything.records.items() if label.endswith(FULL) for seed in own}
    kept = {label: {seed: own[seed] for seed in own.keys() & compared} for label, own in everything.records.items()}
    results = Results(everything.settings, kept) if compared else everything

    def area(world: str, method: str, among: Results = results) -> BySeed:
        return among.each(f"{world}: {method}", lambda record: float(np.mean(record["success"])))

    def held_out(label: str) -> BySeed:
        return results.each(label, lambda record: record["unseen_scenes"])

    def methods(world: str, among: Results = results) -> list[str]:
        return [label.removeprefix(f"{world}: ") for label in among.labels if label.startswith(f"{world}: ")]

    def best(world: str) -> str:
        """The best fixed strategy on the seeds that the loop lacks. With none, the pick is biased against the loop."""

        def merit(method: str) -> float:
            areas = area(world, method, everything)
            return estimate({seed: areas[seed] for seed in areas.keys() - compared} or areas).mean

        return max(filter(_is_rival, methods(world, everything)), key=merit, default="a fixed strategy")

    def advantage(world: str, other: str, above: float = 0) -> Test:
        return Test(f"{world}: area, full loop minus {other}", gap(area(world, FULL), area(world, other)), above)

    def to_beat(world: str) -> list[str]:
        """The best rival, and any that has yet to run, whose test stays undecided."""
        named = (label.removeprefix(f"{world}: ") for label in results.settings if label.startswith(f"{world}: "))
        unknown = [one for one in named if _is_rival(one) and not area(world, one, everything)]
        return list(dict.fromkeys([best(world), *unknown]))

    def recovering(other: str) -> Test:
        gain = gap(*(late_area(results, f"shifting: {method}") for method in (FULL, other)))
        return Test(f"shifting: area from the new food chain on, full loop minus {other}", gain, 0)

    def proposing(method: str) -> Test:
        gain = gap(held_out(f"{SCARCE}: {method}"), held_out(f"{SCARCE}: {NO_PROPOSAL}"))
        return Test(f"success there over training, {method} minus no proposal", gain, 0)

    def table(world: str) -> Table:
        def row(method: str) -> list[Cell]:
            label = f"{world}: {method}"
            counts = [estimate(results.each(label, itemgetter(name)), ".2f") for name in ("skills", "variety")]
            behind = "" if method == FULL else gap(area(world, FULL), area(world, method))
            return [method, rate(area(world, method)), behind, *counts, rate(held_out(label))]

        about = (
            "Area is the mean success over training. Skills are the categories above 0.5, averaged over training. "
            "Variety is the effective number of categories among its successful training episodes."
        )
        header = ["method", "area", "full loop minus it", "skills", "variety", "unseen scenes, over training"]
        return Table(f"The {world} world", about, header, [row(method) for method in methods(world)])

    def panel(world: str, shown: list[str], title: str) -> Panel:
        lines = series(results, [f"{world}: {method}" for method in shown], lambda record: record["success"])
        return Panel(title, [one._replace(label=one.label.partition(": ")[2]) for one in lines], y_label="success")

    def ran(world: str, *wanted: str) -> list[str]:
        return [method for method in wanted if f"{world}: {method}" in results.settings]

    target, paper = "our target", "the position paper"
    claims = [
        Claim(
            "In the shifting world the full loop beats the best fixed strategy",
            target,
            [advantage("shifting", one) for one in to_beat("shifting")],
        ),
        Claim(
            f"In the steady world it is within {MAX_SHORTFALL} of the best",
            target,
            [advantage("steady", one, -MAX_SHORTFALL) for one in to_beat("steady")],
        ),
        Claim("Reflection helps in the shifting world", paper, [advantage("shifting", NO_REFLECTION)]),
        Claim("Proposing goals helps there", paper, [advantage("shifting", NO_PROPOSAL)]),
        Claim(
            "From 500 goals, proposing helps on unseen scenes",
            "our question",
            [proposing(one) for one in (FULL, *ran(SCARCE, ANY_TARGET))],
        ),
        Claim("Late in the shifting world, reflection helps", "our question", [recovering(NO_REFLECTION)]),
        Claim(
            "Late in it, the full loop beats the best fixed strategy",
            "our question",
            list(map(recovering, to_beat("shifting"))),
        ),
    ]
    if ran(FARMABLE, FULL):
        claims.append(
            Claim(
                "Reflection helps when the reward goes wrong",
                "our positive control",
                [advantage(FARMABLE, NO_REFLECTION)],
            )
        )
    watched = [f"{world}: {method}" for world in WORLDS for method in (FULL, NO_PROPOSAL)] + [f"{FARMABLE}: {FULL}"]
    rows = [
        [label, *(alarm_counts(list(results.records[label].values()), name) for name in FAILURES)]
        for label in watched
        if label in results.labels
    ]
    raised = Table(
        "Alarms", "Raised, in all reflections. In the steady world they count as false.", ["arm", *FAILURES], rows
    )
    panels = [panel(world, list(dict.fromkeys([FULL, SYLLABUS, "magellan", best(world)])), world) for world in WORLDS]
    panels += [panel(world, list(_LOOPS), f"{world}: the loop's parts") for world in WORLDS]
    about = "In the shifting world the names change, then the food chain, and then the goals on offer."
    tables = [*(table(world) for world in (*WORLDS, SCARCE, FARMABLE) if methods(world)), raised]
    shifting = {method: f"shifting: {method}" for method in methods("shifting")}
    rivals = [f"shifting: {method}" for method in methods("shifting", everything) if _is_rival(method)]
    tables += [*phase_tables(results, shifting), *oracle_tables(everything, rivals)]
    return Findings(claims, tables, [Figure("success", "Success", about, panels)])


STUDY = Study(
    "Does regulating its own learning make an agent learn faster, as the world changes?", arms, record, analyse
)
