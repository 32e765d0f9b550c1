"""Q2: which curriculum masters Little-Zoo, and how soon."""

from typing import Any

from magellax.experiments.storage.metrics import MASTERY_EPISODES
from magellax.experiments.studies import curves
from magellax.experiments.studies.curves import ALL_FOUR
from magellax.experiments.studies.findings import Claim, Findings, Test
from magellax.experiments.studies.protocol import Arm, Options, Study
from magellax.experiments.studies.records import Results

PAPER_CURRICULA = ("magellan", "uniform", "online-alp", "ek-online-alp")
HEADLINE, RIVALS = (*PAPER_CURRICULA, "frontier"), ("learnability", "target-difficulty", "plr")


def long_runs(options: Options) -> dict[str, Any]:
    """The settings of the long runs, which several studies share."""
    return options.with_defaults({"evaluation.train": MASTERY_EPISODES})


def curriculum_arms(options: Options, curricula: tuple[str, ...], seeds: int) -> list[Arm]:
    return options.arms(long_runs(options), {name: {"curriculum": name} for name in curricula}, seeds)


def arms(options: Options) -> list[Arm]:
    options.require_mastery()
    if options.quick:
        return curriculum_arms(options, PAPER_CURRICULA[:2], 2)
    return curriculum_arms(options, HEADLINE, 5) + curriculum_arms(options, RIVALS, 3)


def analyse(results: Results) -> Findings:
    def mastered(label: str, **bounds: float) -> Test:
        return Test(f"categories that {label} masters", curves.categories_mastered(results, label), **bounds)

    def ahead(label: str, other: str) -> Test:
        return Test(f"success over training, {label} minus {other}", curves.area_gap(results, label, other), above=0)

    baselines = ("uniform", "online-alp")
    claims = [
        Claim(
            "MAGELLAN masters all four categories",
            "paper: within 500,000 episodes",
            [mastered("magellan", above=ALL_FOUR)],
        ),
        Claim(
            "Uniform and Online-ALP do not",
            "paper: not within 500,000 episodes",
            [mastered(label, below=ALL_FOUR) for label in baselines],
        ),
        Claim("MAGELLAN learns faster than both", "paper: its curves", [ahead("magellan", one) for one in baselines]),
        Claim("EK-Online-ALP is faster still", "paper: its curves", [ahead("ek-online-alp", "magellan")]),
    ]
    figures = [curves.success_figure(results, HEADLINE, "success", "The paper's curricula, and ours")]
    if set(RIVALS) & set(results.labels):
        figures.append(curves.success_figure(results, ("magellan", "uniform", *RIVALS), "rivals", "The rivals"))
    return Findings(claims, [curves.success_table(results, "uniform"), curves.mastery_table(results)], figures)


STUDY = Study("Which curriculum masters Little-Zoo, and how soon?", arms, curves.learning, analyse)
