"""The full loop against fixed ways of choosing goals, in a steady world and in one that shifts."""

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
from magellax.experiments.studies.regulation.alarms import QUICK_REGULATED, alarm_counts, alarms

WORLDS = ("steady", "shifting")
SCARCE = "500-goal"  # steady, but with few goals to start from
FULL = "full loop"
_LOOP: dict[str, Any] = {"sampler": "self-regulated"}
_NO_PROPOSAL = {"curriculum.proposal_share": 0.0}
_PLAIN = _LOOP | _NO_PROPOSAL | {"curriculum.reflection": False}


def _only(strategy: str) -> dict[str, Any]:
    """Settings that fix the loop to one strategy, with no probes and no changes to the learner."""
    bounds: dict[str, Any] = {"may_choose": [strategy], "autonomy_floor": 1.0, "probe_share": 0.0}
    bounds |= dict.fromkeys(("rate_low", "rate_high", "rehearsal_low", "rehearsal_high"), 1.0)
    return _PLAIN | {f"curriculum.{name}": value for name, value in bounds.items()}


def fixed_methods(episodes: int) -> dict[str, dict[str, Any]]:
    # The syllabus selects goals by words that no shift changes, from easy to hard, and repeats three times.
    turn = {0: "Grasp", 1: "Grow & water & seed", 3: "Grow & water & seed & baby"}
    stages = {episodes * (7 * lap + start) // 21: words for lap in range(3) for start, words in turn.items()}
    syllabus = {
        "curriculum.syllabus": [f"{at}:{words}" for at, words in stages.items()],
        "curriculum.autonomy_cap": 0.0,
    }
    return {
        "fixed curriculum": _PLAIN | syllabus,
        "magellan": {"sampler": "magellan", "curriculum.pool_size": 2048},  # as many passes as the others make
        "frontier": {"sampler": "frontier"},
        **{f"always {strategy.replace('_', ' ')}": _only(strategy) for strategy in STRATEGIES},
    }


_LOOPS = {FULL: _LOOP, "no reflection": _LOOP | {"curriculum.reflection": False}, "no proposal": _LOOP | _NO_PROPOSAL}


def arms(options: Options) -> list[Arm]:
    options.require_env("shifting-zoo")
    defaults = {"env": "shifting-zoo", "episodes": 72_000, "evaluation.every": 4_000, "evaluation.train": 64}
    common = options.with_defaults(defaults | {"evaluation.held_out": 32}, QUICK_REGULATED)
    episodes = common["episodes"]
    # Each falls midway between two evaluations, so that the area under the curve counts its dip fairly.
    changes = {11: "shift:renamed", 21: "shift:rules", 29: "replace:unseen-objects+renamed+rules"}
    worlds = {"steady": [], "shifting": [f"{episodes * part // 36}:{change}" for part, change in changes.items()]}
    methods = _LOOPS | fixed_methods(episodes)
    chosen = [(world, method) for method in methods for world in worlds]
    if options.quick:
        chosen = [("shifting", FULL), ("shifting", "frontier")]
    each = {f"{world}: {method}": methods[method] | {"goal_changes": worlds[world]} for world, method in chosen}
    if not options.quick:
        each |= {f"{SCARCE}: {method}": _LOOPS[method] | {"goals": "500"} for method in (FULL, "no proposal")}
    return options.arms(common, each)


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


def analyse(results: Results) -> Findings:
    def area(world: str, method: str) -> BySeed:
        return results.each(f"{world}: {method}", lambda record: float(np.mean(record["success"])))

    def held_out(label: str) -> BySeed:
        return results.each(label, lambda record: record["unseen_scenes"])

    def methods(world: str) -> list[str]:
        return [label.removeprefix(f"{world}: ") for label in results.labels if label.startswith(f"{world}: ")]

    def best(world: str) -> str:
        """The best fixed method. It is picked on the seeds that it is compared on, a bias against the loop."""
        fixed = [method for method in methods(world) if method not in _LOOPS]
        return max(fixed, key=lambda method: estimate(area(world, method)).mean, default="a fixed strategy")

    def advantage(world: str, other: str) -> Test:
        return Test(f"{world}: area, full loop minus {other}", gap(area(world, FULL), area(world, other)), above=0)

    def table(world: str) -> Table:
        def row(method: str) -> list[Cell]:
            label = f"{world}: {method}"
            counts = [estimate(results.each(label, itemgetter(name)), ".2f") for name in ("skills", "variety")]
            behind = "" if method == FULL else gap(area(world, FULL), area(world, method))
            return [method, rate(area(world, method)), behind, *counts, rate(held_out(label))]

        about = (
            "Speed is the area under the success curve. Skills are the categories above 0.5, averaged over training. "
            "Variety is the effective number of categories among its successful training episodes."
        )
        header = ["method", "speed", "full loop minus it", "skills", "variety", "unseen scenes, over training"]
        return Table(f"The {world} world", about, header, [row(method) for method in methods(world)])

    def panel(world: str, shown: list[str], title: str) -> Panel:
        lines = series(results, [f"{world}: {method}" for method in shown], lambda record: record["success"])
        return Panel(title, [one._replace(label=one.label.partition(": ")[2]) for one in lines], y_label="success")

    ours, theirs = area("steady", FULL), area("steady", best("steady"))
    ratio = estimate({seed: ours[seed] / theirs[seed] for seed in ours if theirs.get(seed)})
    target, proposing = "our target", (held_out(f"{SCARCE}: {FULL}"), held_out(f"{SCARCE}: no proposal"))
    claims = [
        Claim(
            "In the shifting world the full loop beats the best fixed strategy",
            target,
            [advantage("shifting", best("shifting"))],
        ),
        Claim(
            "In the steady world it is within 10% of the best",
            target,
            [Test(f"area, full loop over {best('steady')}", ratio, above=0.9)],
        ),
        Claim("Reflection helps", "the position paper", [advantage(world, "no reflection") for world in WORLDS]),
        Claim("Proposing goals helps", "the position paper", [advantage(world, "no proposal") for world in WORLDS]),
        Claim(
            "From 500 goals, proposing helps on unseen scenes",
            "our question",
            [Test("success there over training, full loop minus no proposal", gap(*proposing), 0)],
        ),
    ]
    watched = [f"{world}: {method}" for world in WORLDS for method in (FULL, "no proposal")]
    rows = [
        [label, *(alarm_counts(list(results.records[label].values()), name) for name in FAILURES)]
        for label in watched
        if label in results.labels
    ]
    raised = Table(
        "Alarms", "Raised, in all reflections. In the steady world they count as false.", ["arm", *FAILURES], rows
    )
    panels = [panel(world, [FULL, "fixed curriculum", "magellan", best(world)], world) for world in WORLDS]
    panels += [panel(world, list(_LOOPS), f"{world}: the loop's parts") for world in WORLDS]
    about = "In the shifting world the names change, then the food chain, and then the goals on offer."
    tables = [*(table(world) for world in (*WORLDS, SCARCE) if methods(world)), raised]
    return Findings(claims, tables, [Figure("success", "Success", about, panels)])


STUDY = Study(
    "Does regulating its own learning make an agent learn faster, as the world changes?", arms, record, analyse
)
