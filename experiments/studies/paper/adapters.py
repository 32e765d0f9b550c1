"""The ablation of what the competence estimator shares with the policy."""

from magellax.experiments.studies import curves
from magellax.experiments.studies.curves import ALL_FOUR
from magellax.experiments.studies.findings import Claim, Findings, Test
from magellax.experiments.studies.paper.curricula import long_runs
from magellax.experiments.studies.protocol import Arm, Options, Study
from magellax.experiments.studies.records import Results

A, B, C, D = LABELS = ("A: separate", "B: shared", "C: policy", "D: frozen")


def arms(options: Options) -> list[Arm]:
    options.require_mastery()
    labels = (A, D) if options.quick else LABELS
    each = {label: {"curriculum": "magellan", "estimator.adapters": label.partition(" ")[2]} for label in labels}
    return options.arms(long_runs(options), each)


def analyse(results: Results) -> Findings:
    def masters(label: str, count: int) -> Test:
        bounds = {"above": ALL_FOUR} if count == 4 else {"above": count - 0.5, "below": count + 0.5}
        return Test(f"categories mastered under {label}", curves.categories_mastered(results, label), **bounds)

    advantages = [
        Test(f"success over training, A minus {one[0]}", curves.area_gap(results, A, one), above=0) for one in (B, C, D)
    ]
    claims = [
        Claim("Separate adapters (A) master all four categories", "paper: all four", [masters(A, 4)]),
        Claim("Shared adapters (B, C) stop at herbivores", "paper: three categories", [masters(B, 3), masters(C, 3)]),
        Claim("An estimator on the frozen model (D) stops at plants", "paper: two categories", [masters(D, 2)]),
        Claim("Separate adapters learn fastest", "paper: its curves", advantages),
    ]
    figure = curves.success_figure(results, LABELS, "success", "MAGELLAN under each estimator")
    return Findings(claims, [curves.success_table(results, A), curves.mastery_table(results)], [figure])


STUDY = Study("Does the competence estimator need adapters of its own?", arms, curves.learning, analyse)
