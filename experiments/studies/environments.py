"""Whether the default curriculum, with the same settings, also serves other environments.

Two of them are in the repository's `examples` folder, which must be on PYTHONPATH.
"""

from typing import Any

import numpy as np

from magellax.experiments.studies import curves, mastery
from magellax.experiments.studies.findings import Cell, Claim, Figure, Findings, Panel, Table, Test, rate
from magellax.experiments.studies.protocol import QUICK, Arm, Options, Study
from magellax.experiments.studies.records import Record, Results

MARGIN = 0.03  # of success over training; a smaller loss counts as none
FAR = "counting, far"
_SAMPLERS = ("balanced", "uniform")

_COUNTING = {"preset": "default", "env": "counting:Counting", "episodes": 12_000, "evaluation.every": 1_000}
TASKS: dict[str, dict[str, Any]] = {
    "paint shop": {"preset": "default", "env": "paint_shop:PaintShop", "episodes": 12_000, "evaluation.every": 1_000},
    "counting, near": _COUNTING,
    FAR: {**_COUNTING, "goals": "far", "episodes": 18_000},
    "BabyAI-Text": {"preset": "babyai", "goals": "train", "episodes": 12_000, "evaluation.every": 2_000},
}


def arms(options: Options) -> list[Arm]:
    if options.preset is not None or options.episodes is not None:
        raise ValueError("the study environments has a preset and a length for each task; leave those options out")
    tasks = {"BabyAI-Text": TASKS["BabyAI-Text"] | QUICK} if options.quick else TASKS
    each = {f"{task}: {name}": {**own, "curriculum": name} for task, own in tasks.items() for name in _SAMPLERS}
    common = {"evaluation.train": 128, "evaluation.held_out": 0} if not options.quick else {}
    return options.arms(common | dict(options.settings) | ({"model": options.model} if options.model else {}), each, 5)


def analyse(results: Results) -> Findings:
    def gain(task: str, bound: float) -> Test:
        found = curves.area_gap(results, f"{task}: balanced", f"{task}: uniform")
        return Test(f"{task}: success over training, balanced minus uniform", found, above=bound)

    def wasted(record: Record) -> float | None:
        shares = record.get("impossible")
        return float(np.mean(shares[len(shares) // 2 :])) if shares else None

    def row(label: str) -> list[Cell]:
        final = results.each(label, lambda record: curves.success(record)[-1])
        return [label, *(rate(one, ".2f") for one in (curves.area(results, label), final, results.each(label, wasted)))]

    def panel(task: str) -> Panel:
        return Panel(task, curves.series(results, [f"{task}: {name}" for name in _SAMPLERS], curves.success))

    claims = [
        Claim(f"On {task}, balanced is at most {MARGIN} worse than uniform", "our target", [gain(task, -MARGIN)])
        for task in TASKS
    ]
    claims.append(Claim("It is better where most goals are out of reach", "our target", [gain(FAR, 0)]))
    header = ["arm", "success over training", "at the end", "share impossible, second half"]
    table = Table("Success", "The mean of the categories that can be reached.", header, list(map(row, results.labels)))
    panels = [one for one in map(panel, TASKS) if one.series]
    return Findings(claims, [table], [Figure("success", "Success over training", "On training goals.", panels)])


STUDY = Study("Does the default curriculum also serve other environments?", arms, mastery.record, analyse)
