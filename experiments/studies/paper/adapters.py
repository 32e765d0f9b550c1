"""The ablation of what the competence estimator shares with the policy."""

from collections.abc import Iterator

from magellax.experiments.pages.parts import Section
from magellax.experiments.studies import learning
from magellax.experiments.studies.findings import Claim, Results, Test
from magellax.experiments.studies.study import LONG_RUN, MASTERY, Arm, Study

A, B, C, D = "A: separate", "B: shared", "C: policy", "D: frozen"


def analyse(results: Results) -> Iterator[Claim | Section]:
    def masters(label: str, count: int) -> Test:
        bounds = {"above": learning.ALL_FOUR} if count == 4 else {"above": count - 0.5, "below": count + 0.5}
        return Test(f"categories mastered under {label}", learning.categories_mastered(results, label), **bounds)

    advantages = [results.ahead(A, other, learning.area, "success over training") for other in (B, C, D)]
    yield Claim("Separate adapters (A) master all four categories", "paper: all four", [masters(A, 4)])
    yield Claim("Shared adapters (B, C) stop at herbivores", "paper: three categories", [masters(B, 3), masters(C, 3)])
    yield Claim("An estimator on the frozen model (D) stops at plants", "paper: two categories", [masters(D, 2)])
    yield Claim("Separate adapters learn fastest", "paper: its curves", advantages)
    yield learning.success_section(results, A)
    yield learning.mastery_section(results)


STUDY = Study(
    "Does the competence estimator need adapters of its own?",
    LONG_RUN | MASTERY | {"curriculum": "magellan"},
    [Arm(label, {"estimator.adapters": label.split()[1]}) for label in (A, B, C, D)],
    learning.record,
    analyse,
    needs=MASTERY,
    quick_arms=[A, D],
)
