"""Q1 on other text: a simulated learner acquires categories in turn, so every estimate's true error is known."""

from typing import Any

from magellax.experiments.studies.findings import Cell, Claim, Figure, Findings, Table, Test, gap, rate
from magellax.experiments.studies.paper.errors import (
    EQUIVALENCE_MARGIN,
    ESTIMATORS,
    error_curves,
    error_panel,
    mean_error,
)
from magellax.experiments.studies.protocol import QUICK, Arm, Options, Study
from magellax.experiments.studies.records import Finished, Record, Results

PRETRAINED = "google/flan-t5-small"
GROUPS = {"maths": 3, "babyai": 5}
_METRICS = dict(
    zip(ESTIMATORS, ("competence", "watch/online-alp/competence", "watch/ek-online-alp/competence"), strict=True)
)
_TURN = 10_000  # episodes between the onsets of two groups


def arms(options: Options) -> list[Arm]:
    """Each domain at full length, and ten times shorter under both models, which a CPU can afford for Flan-T5."""
    if options.preset is not None or options.episodes is not None:
        raise ValueError("the study domains has a preset and a length for each domain; leave those options out")
    common = options.with_defaults({"evaluation.held_out": 0, "text.held_out": 0.0}, QUICK)
    if options.quick:  # the maths problems need reasoning-gym, and Flan-T5 a download
        return options.arms(common, {"babyai": {"preset": "simulated-babyai"}})
    each: dict[str, dict[str, Any]] = {}
    for domain, groups in GROUPS.items():
        each[domain] = {"preset": f"simulated-{domain}"}
        each[f"{domain}, short"] = each[domain] | _shortened(groups)
        if common["model"] != PRETRAINED:  # or a run would be compared with itself
            each[f"{domain}, short, flan-t5-small"] = each[f"{domain}, short"] | {"model": PRETRAINED}
    return options.arms(common, each)


def _shortened(groups: int) -> dict[str, Any]:
    turn = _TURN // 10
    return {
        "episodes": groups * turn,
        "learner.onset": [float(turn * group) for group in range(groups)],
        "learner.speed": [4.0],
        "rollout.envs": 16,
        "estimator.batch_size": 16,
        "estimator.memory": 200,
        "estimator.learning_rate": 1e-3,
        "evaluation.every": 250,
        "evaluation.train": 16,
        **({"text.longest": 120} if groups == GROUPS["maths"] else {}),
    }


def record(run: Finished) -> Record:
    return run.grid() | {"error": error_curves(run, _METRICS, "true_competence")}


def analyse(results: Results) -> Findings:
    def error(label: str, estimator: str = "magellan") -> dict[int, float]:
        return mean_error(results, label, estimator)

    better = [
        Test(f"{label}: magellan minus online-alp", gap(error(label), error(label, "online-alp")), below=0)
        for label in results.settings
    ]
    alike = [
        Test(
            f"{domain}, short: magellan's error, minus that under flan-t5-small",
            gap(error(f"{domain}, short"), error(f"{domain}, short, flan-t5-small")),
            -EQUIVALENCE_MARGIN,
            EQUIVALENCE_MARGIN,
        )
        for domain in GROUPS
    ]
    claims = [
        Claim("MAGELLAN tracks the truth better than Online-ALP", "paper: on maths and BabyAI-Text", better),
        Claim("The choice of model matters little", "paper: Flan-T5-small, -base and Qwen2.5-0.5B do alike", alike),
    ]
    rows: list[list[Cell]] = [[label, *(rate(error(label, name)) for name in ESTIMATORS)] for label in results.labels]
    about = "The gap between a group's mean estimate and its true competence. All watch the same uniform draws."
    panels = [error_panel(results, label) for label in results.labels]
    return Findings(
        claims,
        [Table("True error over training", about, ["arm", *ESTIMATORS], rows)],
        [Figure("error", "True error", "The mean of the groups.", panels)],
    )


STUDY = Study(
    "Does the estimator track a known truth on maths problems and BabyAI-Text missions?", arms, record, analyse
)
