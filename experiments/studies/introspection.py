"""Whether memory, reflection and introspection help people to survive zombies, and to find a party."""

from operator import itemgetter, sub
from typing import Any

import numpy as np

from magellax.envs.town.words import SCORES
from magellax.experiments.studies.curves import series
from magellax.experiments.studies.findings import (
    Cell,
    Claim,
    Figure,
    Findings,
    Panel,
    Series,
    Table,
    Test,
    change,
    estimate,
    gap,
    rate,
)
from magellax.experiments.studies.protocol import Arm, Options, Study
from magellax.experiments.studies.records import BySeed, Finished, Record, Results, episodes_of

OUTCOMES = {"zombies": "survival", "party": "attendance"}
BOTH, INTROSPECTION, REFLECTION, MEMORY, NOTHING, RANDOM = (
    "both",
    "introspection",
    "reflection",
    "memory alone",
    "no memory",
    "random thoughts",
)
UNSTEERED = "both, unsteered"  # tells what thoughts buy from what the hand-built limits on System 1 do
VARIANTS: dict[str, dict[str, Any]] = {
    BOTH: {},
    INTROSPECTION: {"mind.reflection": False},
    REFLECTION: {"mind.introspection": False},
    MEMORY: {"mind.reflection": False, "mind.introspection": False},
    NOTHING: {"mind.memory": False},
    RANDOM: {"mind.thoughts": "random"},
    UNSTEERED: {"mind.steering": False},
}
ADAPTIVE = {"zombies": 0.622, "party": 0.861}  # `scripted_success("adaptive", worlds=16_384)`
EVALUATIONS = 3, 4, 5, 2  # the first that divides the lives. Each costs as much as training on 3,000
_QUICK = {"env": "zombies,map=hamlet,people=3,zombies=1,steps=16,recalled=2", "episodes": 48, "evaluation.train": 8}


def arms(options: Options) -> list[Arm]:
    if options.preset is not None or "env" in options.settings:
        raise ValueError("the study introspection has a preset and an environment for each scenario; leave those out")
    lives, seeds, counts = 11_520, 8, () if options.quick else EVALUATIONS
    common = options.with_defaults({"episodes": lives, "evaluation.train": 1_024}, _QUICK)
    evaluations = next(count for count in (*counts, 1) if common["episodes"] % count == 0)
    common = {"evaluation.every": common["episodes"] // evaluations} | common
    chosen = [("zombies", BOTH)] if options.quick else [(one, variant) for one in OUTCOMES for variant in VARIANTS]
    each = {f"{one}: {variant}": {"preset": one, **VARIANTS[variant]} for one, variant in chosen}
    return options.arms(common, each, seeds)


def record(run: Finished) -> Record:
    last, (goal,) = run.lines[-1], run.categories()
    mind = {name.removeprefix("mind/"): value for name, value in last.items() if name.startswith("mind/")}
    curves = {"curve": run.curve(f"success/train/{goal}"), "calls_curve": run.curve("mind/calls")}
    return {"success": last[f"success/train/{goal}"], **mind, **run.grid(), **curves}


def at_equal_calls(*records: Record) -> list[float]:
    """Each run's success once it had made as many model calls in training as the thriftiest did in all.

    A life's calls between two evaluations are taken to be those of the later one.
    """
    spent = [np.cumsum(np.diff(episodes_of(one), prepend=0) * one["calls_curve"]) for one in records]
    budget = min(calls[-1] for calls in spent)
    return [
        float(np.interp(budget, calls, one["curve"], left=np.nan)) for calls, one in zip(spent, records, strict=True)
    ]


def analyse(results: Results) -> Findings:
    def found(scenario: str, variant: str, name: str = "success") -> BySeed:
        values = results.each(f"{scenario}: {variant}", lambda record: record.get(name))
        return {seed: value for seed, value in values.items() if value is not None}

    def mean(scenario: str, *variants: str) -> BySeed:
        each = [found(scenario, variant) for variant in VARIANTS]
        return {
            seed: sum(one[seed] for one in each) / len(each) for seed in each[0] if all(seed in one for one in each)
        }

    def lift(scenario: str, words: str, having: tuple[str, ...], lacking: tuple[str, ...]) -> list[Test]:
        return [Test(f"{OUTCOMES[scenario]}, {words}", gap(mean(scenario, *having), mean(scenario, *lacking)), above=0)]

    def curves(scenario: str, variant: str) -> dict[int, Record]:
        return {seed: own for seed, own in results.records.get(f"{scenario}: {variant}", {}).items() if "curve" in own}

    def targets(scenario: str) -> list[Claim]:
        outcome, ours, theirs = OUTCOMES[scenario], curves(scenario, BOTH), curves(scenario, MEMORY)
        matched = {seed: sub(*at_equal_calls(ours[seed], theirs[seed])) for seed in ours.keys() & theirs}
        ahead = lift(scenario, "both minus memory alone, at equal lives", (BOTH,), (MEMORY,))
        ahead.append(Test("the same at equal model calls", change(matched), above=0))
        scripted = Test(outcome, rate(found(scenario, BOTH)), above=ADAPTIVE[scenario])
        return [
            Claim(f"The full agent has more {outcome} than the script adaptive", "our target", [scripted]),
            Claim(f"It has more {outcome} than memory alone", "our target", ahead),
        ]

    def claims(scenario: str) -> list[Claim]:
        outcome, paper = OUTCOMES[scenario], "paper: by a model's judgement"
        introspecting = lift(scenario, "with it minus without", (BOTH, INTROSPECTION), (REFLECTION, MEMORY))
        reflecting = lift(scenario, "with it minus without", (BOTH, REFLECTION), (INTROSPECTION, MEMORY))
        remembering = lift(scenario, "memory alone minus none", (MEMORY,), (NOTHING,))
        choosing = lift(scenario, "both minus random thoughts", (BOTH,), (RANDOM,))
        predicting = Test("area under the ROC curve", rate(found(scenario, BOTH, "score_auc"), ".2f"), above=0.5)
        return [
            *targets(scenario),
            Claim(f"Introspection lifts {outcome}", paper, introspecting),
            Claim(f"Reflection lifts {outcome}", paper, reflecting),
            Claim(f"Memory lifts {outcome}", paper, remembering),
            Claim(f"Chosen thoughts give more {outcome} than random ones", "our control", choosing),
            Claim(f"Self-scores predict {outcome}", "our question", [predicting]),
        ]

    def table(scenario: str) -> Table:
        def row(variant: str) -> list[Cell]:
            advantage = "" if variant == MEMORY else gap(found(scenario, variant), found(scenario, MEMORY))
            columns = {"revisions": ".1f", "changes": ".1f", "insights": ".1f", "calls": ".0f"}
            thought = [estimate(found(scenario, variant, name), style) for name, style in columns.items()]
            auc = rate(found(scenario, variant, "score_auc"), ".2f")
            return [variant, rate(found(scenario, variant)), advantage, auc, *thought]

        about = (
            "Every run is evaluated in the same worlds. Both is introspection and reflection. Counts are for one life, "
            "and a change is a revision to another strategy. The AUC is the chance that a self-score from a life that "
            "ended well is above one given at the same step in a life that did not."
        )
        header = ["variant", OUTCOMES[scenario], "minus memory alone", "AUC", "revisions", "changes", "insights"]
        rows = [row(variant) for variant in VARIANTS if f"{scenario}: {variant}" in results.labels]
        return Table(scenario.capitalize(), about, [*header, "model calls"], rows)

    def panel(scenario: str) -> Panel:
        lines = []
        for variant in (BOTH, INTROSPECTION, RANDOM):
            after = {n: found(scenario, variant, f"success_after_score/{n}") for n in range(1, SCORES + 1)}
            seeds = found(scenario, variant).keys()
            if scores := [score for score, own in after.items() if seeds and own.keys() == seeds]:
                lines.append(Series(variant, scores, [[after[score][seed] for score in scores] for seed in seeds]))
        return Panel(scenario, lines, "self-score", OUTCOMES[scenario])

    about = "How lives ended after each score, at any step. Among zombies, late scores come only from survivors."
    figures = [Figure("scores", "Self-scores", about, [panel(one) for one in OUTCOMES])]
    if results.first().get("curve", [])[1:]:
        panels = []
        for one, outcome in OUTCOMES.items():
            lines = series(results, [label for label in results.labels if label.startswith(one)], itemgetter("curve"))
            panels.append(
                Panel(one, [line._replace(label=line.label.partition(": ")[2]) for line in lines], "lives", outcome)
            )
        figures.append(Figure("learning", "Learning", "In the same worlds at each evaluation.", panels))
    return Findings([claim for one in OUTCOMES for claim in claims(one)], [table(one) for one in OUTCOMES], figures)


STUDY = Study("Do memory, reflection and introspection help agents to survive, and to meet?", arms, record, analyse)
