"""Q1: how well each method knows the agent's competence as goals grow in number, and what that knowledge costs."""

from magellax.engine.curricula import EKEvalALP
from magellax.experiments.studies.findings import Cell, Claim, Figure, Findings, Table, Test, gap, rate
from magellax.experiments.studies.paper.errors import (
    EQUIVALENCE_MARGIN,
    ESTIMATORS,
    error_curves,
    error_panel,
    mean_error,
)
from magellax.experiments.studies.protocol import QUICK, QUICK_LEARNER, Arm, Options, Study
from magellax.experiments.studies.records import Finished, Record, Results

GOALS = {"25k": 24_992, "50k": 49_984, "100k": 99_968, "full": 19_531_250}
EVAL_ALP_EPISODES = EKEvalALP().evaluation_size
"""Episodes per goal and evaluation, from which the paper computes Eval-ALP's cost."""

# The watcher `uniform` reports the estimator, and scores no goals.
_WATCHERS = dict(zip(ESTIMATORS, ("uniform", "online-alp", "ek-online-alp"), strict=True))


def arms(options: Options) -> list[Arm]:
    defaults = {"episodes": 50_000, "evaluation.every": 1_000, "evaluation.train": 64, "evaluation.held_out": 0}
    quick = QUICK | QUICK_LEARNER | {"curriculum.evaluation_size": 8, "curriculum.evaluate_every": 40}
    each = {
        goals: {
            "goals": goals,
            "curriculum": "ek-eval-alp",
            # Online-ALP needs a record for every goal.
            "watch": [name for name in _WATCHERS.values() if (goals, name) != ("full", "online-alp")],
        }
        for goals in (["25k", "50k"] if options.quick else GOALS)
    }
    return options.arms(options.with_defaults(defaults, quick), each)


def record(run: Finished) -> Record:
    watching = run.run.variant.value("watch")
    metrics = {name: f"watch/{watcher}/competence" for name, watcher in _WATCHERS.items() if watcher in watching}
    episodes, every = map(run.run.variant.value, ("episodes", "curriculum.evaluate_every"))
    return run.grid() | {
        "error": error_curves(run, metrics, "competence"),
        "ek_eval_alp_cost": run.lines[-1]["evaluation_episodes"],
        "evaluations": 1 + episodes // every,  # the first follows the first step
    }


def analyse(results: Results) -> Findings:
    def against(other: str, labels: list[str], **bounds: float) -> list[Test]:
        return [
            Test(
                f"error on {label}, magellan minus {other}",
                gap(mean_error(results, label, "magellan"), mean_error(results, label, other)),
                **bounds,
            )
            for label in labels
        ]

    def row(label: str) -> list[Cell]:
        first = results.first(label)
        errors = [rate(mean_error(results, label, name)) for name in ESTIMATORS]
        costs = first["ek_eval_alp_cost"], GOALS[label] * EVAL_ALP_EPISODES * first["evaluations"]
        return [label, *(error if error.seeds else "cannot run" for error in errors), *costs]

    papers = [label for label in results.settings if label != "full"]
    claims = [
        Claim(
            "MAGELLAN is as accurate as the expert groups, with no evaluation episodes",
            "paper: at 25k, 50k and 100k goals",
            against("ek-online-alp", papers, below=EQUIVALENCE_MARGIN),
        ),
        Claim("Online-ALP is less accurate", "paper: at all three sizes", against("online-alp", papers, below=0)),
    ]
    about = (
        "All watch the episodes that EK-Eval-ALP draws, and its evaluations are the reference. The three on the left "
        f"play no extra episode. Eval-ALP's cost is computed, at {EVAL_ALP_EPISODES:,} episodes a goal."
    )
    header = ["goals", *ESTIMATORS, "extra episodes of ek-eval-alp", "of eval-alp"]
    table = Table("Error over training, and cost", about, header, [row(label) for label in results.labels])
    panels = [error_panel(results, label) for label in results.labels]
    return Findings(claims, [table], [Figure("error", "Error", "The mean of the four categories.", panels)])


STUDY = Study("How well does each method estimate competence, and at what cost?", arms, record, analyse)
