"""Whether the default curriculum, with the same settings, also serves other environments.

Two of them are in the repository's `examples` folder, which must be on PYTHONPATH.
"""

from collections.abc import Iterator

import numpy as np

from magellax.experiments.pages.parts import Cell, Section, section
from magellax.experiments.studies import learning
from magellax.experiments.studies.findings import Claim, Results
from magellax.experiments.studies.records import Record
from magellax.experiments.studies.study import QUICK_LENGTHS, Arm, Settings, Study

MARGIN = 0.03  # of success over training; a smaller loss counts as none
FAR = "counting, far"
CURRICULA = "balanced", "uniform"
TASKS: dict[str, Settings] = {
    "paint shop": {"env": "paint_shop:PaintShop"},
    "counting, near": {"env": "counting:Counting"},
    FAR: {"env": "counting:Counting", "goals": "far", "episodes": 18_000},
    "BabyAI-Text": {"preset": "babyai", "goals": "train", "evaluation.every": 2_000},
}


def analyse(results: Results) -> Iterator[Claim | Section]:
    def claim(text: str, task: str, by: float) -> Claim:
        test = results.within(task).ahead(*CURRICULA, learning.area, f"{task}: success over training", by)
        return Claim(text, "our target", [test])

    def wasted(record: Record) -> float | None:
        shares = record.get("impossible")
        return float(np.mean(shares[len(shares) // 2 :])) if shares else None

    def row(label: str) -> dict[str, Cell]:
        return {
            "arm": label,
            "success over training": results.rate(label, learning.area, ".2f"),
            "at the end": results.rate(label, lambda record: learning.success(record)[-1], ".2f"),
            "share impossible, second half": results.rate(label, wasted, ".2f"),
        }

    for task in TASKS:
        yield claim(f"On {task}, balanced is at most {MARGIN} worse than uniform", task, -MARGIN)
    yield claim("It is better where most goals are out of reach", FAR, 0)
    charts = [results.within(task).chart(task, learning.success, "success") for task in TASKS]
    yield section("Success", "The mean of the categories that can be reached.", map(row, results.labels), charts)


STUDY = Study(
    "Does the default curriculum also serve other environments?",
    {
        "preset": "default",
        "episodes": 12_000,
        "evaluation.every": 1_000,
        "evaluation.train": 128,
        "evaluation.held_out": 0,
    },
    [Arm(f"{task}: {name}", {**TASKS[task], "curriculum": name}, range(5)) for task in TASKS for name in CURRICULA],
    learning.record,
    analyse,
    fixed=["preset", "episodes"],
    quick=QUICK_LENGTHS,
    quick_arms=[f"BabyAI-Text: {name}" for name in CURRICULA],
)
