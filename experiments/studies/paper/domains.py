"""Q1 on other text: a simulated learner acquires categories in turn, so every estimate's true error is known."""

from collections.abc import Iterator

from magellax.experiments.pages.parts import Section, section
from magellax.experiments.studies.findings import Claim, Results, Test
from magellax.experiments.studies.paper.estimation import (
    EQUIVALENCE_MARGIN,
    ESTIMATORS,
    error_cells,
    error_charts,
    less_error,
)
from magellax.experiments.studies.records import Finished, Record, mean
from magellax.experiments.studies.study import QUICK_LENGTHS, Arm, Settings, Study

PRETRAINED = "google/flan-t5-small"
GROUPS = {"maths": 3, "babyai": 5}
_TURN = 1_000  # episodes between the onsets of two groups, in a short arm
_SHORT = {
    "learner.speed": [4.0],
    "rollout.envs": 16,
    "estimator.batch_size": 16,
    "estimator.memory": 200,
    "estimator.learning_rate": 1e-3,
    "evaluation.every": 250,
    "evaluation.train": 16,
}


def arms(base: Settings) -> Iterator[Arm]:
    """Each domain at full length, and ten times shorter under both models, which a CPU can afford for Flan-T5."""
    for domain, groups in GROUPS.items():
        whole, onsets = {"preset": f"simulated-{domain}"}, [float(_TURN * group) for group in range(groups)]
        short = {**whole, **_SHORT, "episodes": groups * _TURN, "learner.onset": onsets}
        short |= {"text.longest": 120} if domain == "maths" else {}
        yield Arm(domain, whole)
        yield Arm(f"{domain}, short", short)
        if base["model"] != PRETRAINED:  # or a run would be compared with itself
            yield Arm(f"{domain}, short, flan-t5-small", short | {"model": PRETRAINED})


def record(run: Finished) -> Record:
    metrics = {name: "competence" if name == "magellan" else f"watch/{name}/competence" for name in ESTIMATORS}
    return run.grid() | {"error": {name: run.errors(metrics[name], "true_competence").mean(axis=0) for name in metrics}}


def analyse(results: Results) -> Iterator[Claim | Section]:
    def alike(label: str) -> Test:
        found = results.gap(label, f"{label}, flan-t5-small", mean("error", "magellan"))
        return Test(f"{label}: error, minus that under flan-t5-small", found, -EQUIVALENCE_MARGIN, EQUIVALENCE_MARGIN)

    better = [less_error(results, label, "online-alp") for label in results.settings]
    yield Claim("MAGELLAN tracks the truth better than Online-ALP", "paper: on maths and BabyAI-Text", better)
    source = "paper: Flan-T5-small, -base and Qwen2.5-0.5B do alike"
    yield Claim("The choice of model matters little", source, [alike(f"{domain}, short") for domain in GROUPS])
    about = "The gap between a group's mean estimate and its true competence. All watch the same uniform draws."
    yield section("True error", about, [error_cells(results, label) for label in results.labels], error_charts(results))


STUDY = Study(
    "Does the estimator track a known truth on maths problems and BabyAI-Text missions?",
    {"model": "tiny", "evaluation.held_out": 0, "text.held_out": 0.0},
    arms,
    record,
    analyse,
    fixed=["preset", "episodes"],
    quick=QUICK_LENGTHS,
    quick_arms=["babyai"],  # the maths problems need reasoning-gym, and Flan-T5 a download
    no_curriculum="it compares estimators that watch the same uniform draws",
)
