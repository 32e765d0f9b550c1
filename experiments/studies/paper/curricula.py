"""Q2: which sampler masters Little-Zoo, and how soon."""

from typing import Any

from magellax.experiments.storage.metrics import MASTERY_EPISODES
from magellax.experiments.studies import curves
from magellax.experiments.studies.curves import MAJORITY_MASTER_ALL
from magellax.experiments.studies.findings import Claim, Findings, Test
from magellax.experiments.studies.protocol import Arm, Options, Study
from magellax.experiments.studies.records import Results

PAPERS = ("magellan", "uniform", "online-alp", "ek-online-alp")
HEADLINE, RIVALS = (*PAPERS, "frontier"), ("learnability", "target-difficulty", "plr")


def long_runs(options: Options) -> dict[str, Any]:
    """The studies that use these settings share their runs."""
    return options.over({"evaluation.train": MASTERY_EPISODES})


def sampler_arms(options: Options, samplers: tuple[str, ...], seeds: int) -> list[Arm]:
    return options.arms(long_runs(options), {name: {"sampler": name} for name in samplers}, seeds)


def arms(options: Options) -> list[Arm]:
    options.need_mastery()
    if options.quick:
        return sampler_arms(options, PAPERS[:2], 2)
    return sampler_arms(options, HEADLINE, 5) + sampler_arms(options, RIVALS, 3)


def analyse(results: Results) -> Findings:
    def mastered(label: str, **bounds: float) -> Test:
        return Test(f"categories that {label} masters", curves.categories_mastered(results, label), **bounds)

    def ahead(label: str, other: str) -> Test:
        return Test(f"success over training, {label} minus {other}", curves.ahead(results, label, other), above=0)

    baselines = ("uniform", "online-alp")
    claims = [
        Claim(
            "MAGELLAN masters all four categories",
            "paper: within 500,000 episodes",
            [mastered("magellan", above=MAJORITY_MASTER_ALL)],
        ),
        Claim(
            "Uniform and Online-ALP do not",
            "paper: not within 500,000 episodes",
            [mastered(label, below=MAJORITY_MASTER_ALL) for label in baselines],
        ),
        Claim("MAGELLAN learns faster than both", "paper: its curves", [ahead("magellan", one) for one in baselines]),
        Claim("EK-Online-ALP is faster still", "paper: its curves", [ahead("ek-online-alp", "magellan")]),
    ]
    figures = [curves.success_figure(results, HEADLINE, "success", "The paper's samplers, and ours")]
    if set(RIVALS) & set(results.labels):
        figures.append(curves.success_figure(results, ("magellan", "uniform", *RIVALS), "rivals", "The rivals"))
    return Findings(claims, [curves.success_table(results, "uniform"), curves.mastery_table(results)], figures)


STUDY = Study("Which sampler masters Little-Zoo, and how soon?", arms, curves.learning, analyse)
