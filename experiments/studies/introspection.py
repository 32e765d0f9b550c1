"""Whether memory, reflection and introspection help people to survive zombies, and to find a party."""

from collections.abc import Iterator
from operator import sub

import numpy as np

from magellax.experiments.pages.parts import Cell, Section, section
from magellax.experiments.statistics import RATE_GAPS, differences, estimate
from magellax.experiments.studies.findings import Claim, Results, Test
from magellax.experiments.studies.records import Finished, Record, entry, episodes_of
from magellax.experiments.studies.study import Arm, Settings, Study

OUTCOMES = {"zombies": "survival", "party": "attendance"}
BOTH, MEMORY, NOTHING, RANDOM, UNTIMELY = "both", "memory alone", "no memory", "random thoughts", "random times"
COIN = "a coin for the score"
VARIANTS: dict[str, Settings] = {
    BOTH: {},
    "introspection": {"mind.reflection": False},
    "reflection": {"mind.introspection": False},
    MEMORY: {"mind.reflection": False, "mind.introspection": False},
    NOTHING: {"mind.memory": False},
    RANDOM: {"mind.thoughts": "random"},
    UNTIMELY: {"mind.trigger": "random"},
    COIN: {"mind.trigger": "coin"},  # scores follow news, so this tells what the score buys from what the news does
    "both, unsteered": {"mind.steering": False},  # tells what thoughts buy from what the limits on System 1 do
}
# A little over the trained full agent's, per opportunity and per score.
RANDOM_RATES = {UNTIMELY: {"zombies": 0.025, "party": 0.055}, COIN: {"zombies": 0.25, "party": 0.4}}
FALLIBLE = 0.8  # at a higher success there are too few failures to judge self-scores by
ADAPTIVE = {"zombies": 0.622, "party": 0.861}  # `scripted_success("adaptive", worlds=16_384)`
EVALUATIONS = 3, 4, 5, 2, 1  # the first that divides the lives. Each costs as much as training on 3,000
_COUNTS = "revisions", "changes", "insights", "calls"
_QUICK = {"env": "zombies,map=hamlet,people=3,zombies=1,steps=16,recalled=2", "episodes": 48, "evaluation.train": 8}


def arms(base: Settings) -> Iterator[Arm]:
    evaluations = next(count for count in EVALUATIONS if base["episodes"] % count == 0)
    every = base.get("evaluation.every", base["episodes"] // evaluations)
    for scenario in OUTCOMES:
        for variant, own in VARIANTS.items():
            rate = {"mind.random_rate": RANDOM_RATES[variant][scenario]} if variant in RANDOM_RATES else {}
            yield Arm(
                f"{scenario}: {variant}", {"preset": scenario, "evaluation.every": every, **own, **rate}, range(8)
            )


def record(run: Finished) -> Record:
    last, (goal,) = run.lines[-1], run.categories()
    mind = {name.removeprefix("mind/"): value for name, value in last.items() if name.startswith("mind/")}
    curves = {"curve": run.values(f"success/train/{goal}"), "calls_curve": run.values("mind/calls")}
    fallible = [line for line in run.lines if line["episodes"] and line[f"success/train/{goal}"] < FALLIBLE]
    if "score_auc" in mind and fallible:
        mind["fallible_auc"] = fallible[-1].get("mind/score_auc")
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


def analyse(results: Results) -> Iterator[Claim | Section]:
    for scenario, outcome in OUTCOMES.items():
        yield from _claims(results.within(scenario), outcome, ADAPTIVE[scenario])
        yield _section(results.within(scenario), scenario, outcome)


def _claims(results: Results, outcome: str, scripted: float) -> Iterator[Claim]:
    success, paper = entry("success"), "paper: by a model's judgement"

    def lift(faculty: str, other: str) -> Test:
        """A faculty's mean effect with the other one and without it."""
        beside, alone = (
            differences(results.each(a, success), results.each(b, success))
            for a, b in ((BOTH, other), (faculty, MEMORY))
        )
        effects = {seed: (beside[seed] + alone[seed]) / 2 for seed in beside.keys() & alone}
        return Test(f"{outcome}, with it minus without", estimate(effects, "+.3f", RATE_GAPS), above=0)

    ours, theirs = (results.each(one, lambda record: record if "curve" in record else None) for one in (BOTH, MEMORY))
    matched = {seed: sub(*at_equal_calls(ours[seed], theirs[seed])) for seed in ours.keys() & theirs}
    ahead = [
        results.ahead(BOTH, MEMORY, success, f"{outcome} at equal lives"),
        Test("the same at equal model calls", estimate(matched, "+.3f", RATE_GAPS), above=0),
    ]
    beating = Test(outcome, results.rate(BOTH, success), above=scripted)
    choosing = results.ahead(BOTH, RANDOM, success, outcome)
    timing = results.ahead(BOTH, UNTIMELY, success, outcome)
    scoring = results.ahead(BOTH, COIN, success, outcome)
    predicting = Test("area under the ROC curve", results.rate(BOTH, entry("score_auc"), ".2f"), above=0.5)
    yield Claim(f"The full agent has more {outcome} than the script adaptive", "our target", [beating])
    yield Claim(f"It has more {outcome} than memory alone", "our target", ahead)
    yield Claim(f"Introspection lifts {outcome}", paper, [lift("introspection", "reflection")])
    yield Claim(f"Reflection lifts {outcome}", paper, [lift("reflection", "introspection")])
    yield Claim(f"Memory lifts {outcome}", paper, [results.ahead(MEMORY, NOTHING, success, outcome)])
    yield Claim(f"Chosen thoughts give more {outcome} than random ones", "our control", [choosing])
    yield Claim(f"Thinking on a low score gives more {outcome} than at random times", "our control", [timing])
    yield Claim(f"The score gives more {outcome} than a coin at the same moments", "our control", [scoring])
    yield Claim(f"Self-scores predict {outcome}", "our question", [predicting])


def _section(results: Results, scenario: str, outcome: str) -> Section:
    def row(variant: str) -> dict[str, Cell]:
        return {
            "variant": variant,
            outcome: results.rate(variant, entry("success")),
            "minus memory alone": results.gap(variant, MEMORY, entry("success")),
            "AUC": results.rate(variant, entry("score_auc"), ".2f"),
            f"AUC under {FALLIBLE}": results.rate(variant, entry("fallible_auc"), ".2f"),
            **{name: results.estimate(variant, entry(name), ".1f") for name in _COUNTS},
        }

    about = (
        "Both is introspection and reflection. Counts are for one life, and a change is a revision to another "
        "strategy. The AUC is the chance that a self-score from a life that ended well is above one given at the same "
        f"step in a life that did not. The second is from the last evaluation with a success under {FALLIBLE}, if any."
    )
    chart = results.chart(scenario, entry("curve"), outcome, x_title="lives")
    return section(scenario.capitalize(), about, map(row, results.labels), [chart])


STUDY = Study(
    "Do memory, reflection and introspection help agents to survive, and to meet?",
    {"model": "tiny", "episodes": 11_520, "evaluation.train": 1_024},
    arms,
    record,
    analyse,
    fixed=["preset", "env"],
    quick=_QUICK | {"evaluation.every": 48},
    quick_arms=[f"zombies: {BOTH}"],
    no_curriculum="a town has one goal, so there is nothing to choose",
)
