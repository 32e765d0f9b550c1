"""Q2: which curriculum masters Little-Zoo, and how soon."""

from collections.abc import Iterator

from magellax.experiments.pages.parts import Section
from magellax.experiments.studies import learning
from magellax.experiments.studies.findings import Claim, Results, Test
from magellax.experiments.studies.study import LONG_RUN, MASTERY, Arm, Study

PAPER_CURRICULA = "magellan", "uniform", "online-alp", "ek-online-alp"
RIVALS = "learnability", "target-difficulty", "plr"


def analyse(results: Results) -> Iterator[Claim | Section]:
    def mastered(label: str, **bounds: float) -> Test:
        return Test(f"categories that {label} masters", learning.categories_mastered(results, label), **bounds)

    def ahead(label: str, other: str) -> Test:
        return results.ahead(label, other, learning.area, "success over training")

    baselines = "uniform", "online-alp"
    masters = mastered("magellan", above=learning.ALL_FOUR)
    fall_short = [mastered(label, below=learning.ALL_FOUR) for label in baselines]
    yield Claim("MAGELLAN masters all four categories", "paper: within 500,000 episodes", [masters])
    yield Claim("Uniform and Online-ALP do not", "paper: not within 500,000 episodes", fall_short)
    yield Claim("MAGELLAN learns faster than both", "paper: its curves", [ahead("magellan", one) for one in baselines])
    yield Claim("EK-Online-ALP is faster still", "paper: its curves", [ahead("ek-online-alp", "magellan")])
    yield learning.success_section(results, "uniform")
    yield learning.mastery_section(results)


STUDY = Study(
    "Which curriculum masters Little-Zoo, and how soon?",
    LONG_RUN | MASTERY,
    [Arm(name, {"curriculum": name}, range(3 if name in RIVALS else 5)) for name in (*PAPER_CURRICULA, *RIVALS)],
    learning.record,
    analyse,
    needs=MASTERY,
    rival="uniform",
)
