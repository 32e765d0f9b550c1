"""Whether memory, reflection and introspection help people to survive zombies, and to find a party."""

from typing import Any

from magellax.envs.town.words import SCORES
from magellax.experiments.studies.findings import (
    Cell,
    Claim,
    Figure,
    Findings,
    Panel,
    Series,
    Table,
    Test,
    estimate,
    gap,
    rate,
)
from magellax.experiments.studies.protocol import Arm, Options, Study
from magellax.experiments.studies.records import BySeed, Finished, Record, Results

OUTCOMES = {"zombies": "survival", "party": "attendance"}
BOTH, INTROSPECTION, REFLECTION, MEMORY, NOTHING, RANDOM = (
    "both",
    "introspection",
    "reflection",
    "memory alone",
    "no memory",
    "random thoughts",
)
VARIANTS: dict[str, dict[str, Any]] = {
    BOTH: {},
    INTROSPECTION: {"mind.reflection": False},
    REFLECTION: {"mind.introspection": False},
    MEMORY: {"mind.reflection": False, "mind.introspection": False},
    NOTHING: {"mind.memory": False},
    RANDOM: {"mind.thoughts": "random"},
}
_QUICK = {"env": "zombies,map=hamlet,people=3,zombies=1,steps=16,recalled=2", "episodes": 48, "evaluation.train": 8}


def arms(options: Options) -> list[Arm]:
    if options.preset is not None or "env" in options.settings:
        raise ValueError("the study introspection has a preset and an environment for each scenario; leave those out")
    common = options.with_defaults({"episodes": 3_840, "evaluation.train": 1_024}, _QUICK)
    common = {"evaluation.every": common["episodes"]} | common  # once, as it costs half as much as the training
    chosen = [("zombies", BOTH)] if options.quick else [(one, variant) for one in OUTCOMES for variant in VARIANTS]
    return options.arms(common, {f"{one}: {variant}": {"preset": one, **VARIANTS[variant]} for one, variant in chosen})


def record(run: Finished) -> Record:
    last, (goal,) = run.lines[-1], run.categories()
    mind = {name.removeprefix("mind/"): value for name, value in last.items() if name.startswith("mind/")}
    return {"success": last[f"success/train/{goal}"], **mind}


def analyse(results: Results) -> Findings:
    def found(scenario: str, variant: str, name: str = "success") -> BySeed:
        values = results.each(f"{scenario}: {variant}", lambda record: record.get(name))
        return {seed: value for seed, value in values.items() if value is not None}

    def mean(scenario: str, *variants: str) -> BySeed:
        each = [found(scenario, variant) for variant in variants]
        return {
            seed: sum(one[seed] for one in each) / len(each) for seed in each[0] if all(seed in one for one in each)
        }

    def lift(scenario: str, words: str, having: tuple[str, ...], lacking: tuple[str, ...]) -> list[Test]:
        return [Test(f"{OUTCOMES[scenario]}, {words}", gap(mean(scenario, *having), mean(scenario, *lacking)), above=0)]

    def claims(scenario: str) -> list[Claim]:
        outcome, paper = OUTCOMES[scenario], "paper: by a model's judgement"
        introspecting = lift(scenario, "with it minus without", (BOTH, INTROSPECTION), (REFLECTION, MEMORY))
        reflecting = lift(scenario, "with it minus without", (BOTH, REFLECTION), (INTROSPECTION, MEMORY))
        remembering = lift(scenario, "memory alone minus none", (MEMORY,), (NOTHING,))
        choosing = lift(scenario, "both minus random thoughts", (BOTH,), (RANDOM,))
        predicting = Test("area under the ROC curve", rate(found(scenario, BOTH, "score_auc"), ".2f"), above=0.5)
        return [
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
    figure = Figure("scores", "Self-scores", about, [panel(one) for one in OUTCOMES])
    return Findings([claim for one in OUTCOMES for claim in claims(one)], [table(one) for one in OUTCOMES], [figure])


STUDY = Study("Do memory, reflection and introspection help agents to survive, and to meet?", arms, record, analyse)
