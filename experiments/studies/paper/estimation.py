"""Q1: how well each method knows the agent's competence as goals grow in number, and what that knowledge costs.

As in the paper, an error is taken for each category first, and then averaged over training.
"""

from collections.abc import Iterator

from magellax.engine.curricula import EKEvalALP
from magellax.experiments.pages.parts import Cell, Chart, Section, section
from magellax.experiments.statistics import gap
from magellax.experiments.studies.findings import Claim, Results, Test
from magellax.experiments.studies.records import Finished, Record, entry, mean
from magellax.experiments.studies.study import LONG_RUN, QUICK, Arm, Study

GOALS = {"25k": 24_992, "50k": 49_984, "100k": 99_968, "full": 19_531_250}
ESTIMATORS = "magellan", "online-alp", "ek-online-alp"
EVAL_ALP_EPISODES = EKEvalALP().evaluation_size
"""Episodes per goal and evaluation, from which the paper computes Eval-ALP's cost."""
EQUIVALENCE_MARGIN = 0.05
"""Errors that differ by less count as equal. It is about the spread of the paper's own errors."""

# The watcher `uniform` reports the estimator, and scores no goals.
_WATCHERS = {"uniform": "magellan", "online-alp": "online-alp", "ek-online-alp": "ek-online-alp"}
ARMS = [
    *(
        Arm(goals, {"goals": goals, "curriculum": "ek-eval-alp", "watch": [*_WATCHERS]})
        for goals in ("25k", "50k", "100k")
    ),
    # Online-ALP needs a record for every goal.
    Arm("full", {"goals": "full", "curriculum": "ek-eval-alp", "watch": ["uniform", "ek-online-alp"]}),
]


def record(run: Finished) -> Record:
    watch, episodes, every = map(run.run.variant.value, ("watch", "episodes", "curriculum.evaluate_every"))
    return run.grid() | {
        "error": {_WATCHERS[name]: run.errors(f"watch/{name}/competence", "competence").mean(axis=0) for name in watch},
        "ek_eval_alp_cost": run.lines[-1]["evaluation_episodes"],
        "evaluations": 1 + episodes // every,  # the first follows the first step
    }


def less_error(results: Results, label: str, other: str, below: float = 0) -> Test:
    """MAGELLAN's error against that of another estimator in the same runs."""
    found = gap(results.each(label, mean("error", "magellan")), results.each(label, mean("error", other)))
    return Test(f"error on {label}, magellan minus {other}", found, below=below)


def error_cells(results: Results, label: str) -> dict[str, Cell]:
    return {"arm": label} | {name: results.rate(label, mean("error", name)) for name in ESTIMATORS}


def error_charts(results: Results) -> Iterator[Chart]:
    for label in results.labels:
        yield Chart(
            label, [results.curve(label, entry("error", one))._replace(name=one) for one in ESTIMATORS], "error"
        )


def analyse(results: Results) -> Iterator[Claim | Section]:
    def row(label: str) -> dict[str, Cell]:
        return error_cells(results, label) | {
            "extra episodes of ek-eval-alp": results.first(label)["ek_eval_alp_cost"],
            "of eval-alp": GOALS[label] * EVAL_ALP_EPISODES * results.first(label)["evaluations"],
        }

    papers = [label for label in results.settings if label != "full"]
    alike = [less_error(results, label, "ek-online-alp", EQUIVALENCE_MARGIN) for label in papers]
    better = [less_error(results, label, "online-alp") for label in papers]
    source = "paper: at 25k, 50k and 100k goals"
    yield Claim("MAGELLAN is as accurate as the expert groups, with no evaluation episodes", source, alike)
    yield Claim("Online-ALP is less accurate", source, better)
    about = (
        "All watch the episodes that EK-Eval-ALP draws, and its evaluations are the reference. The three on the left "
        f"play no extra episode. Eval-ALP's cost is computed, at {EVAL_ALP_EPISODES:,} episodes a goal."
    )
    yield section("Error over training, and cost", about, map(row, results.labels), error_charts(results))


STUDY = Study(
    "How well does each method estimate competence, and at what cost?",
    LONG_RUN | {"episodes": 50_000, "evaluation.every": 1_000, "evaluation.train": 64, "evaluation.held_out": 0},
    ARMS,
    record,
    analyse,
    quick=QUICK | {"curriculum.evaluation_size": 8, "curriculum.evaluate_every": 40},
    no_curriculum="its errors are measured against the evaluations of ek-eval-alp",
)
