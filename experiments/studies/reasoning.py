"""Whether a curriculum saves completions under GRPO."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from magellax.experiments.pages.parts import Cell, Section, section
from magellax.experiments.statistics import Estimate, gap, mean_success
from magellax.experiments.studies.findings import Claim, Results, Test
from magellax.experiments.studies.records import Finished, Record, entry, episodes_of
from magellax.experiments.studies.study import HELD_OUT, Arm, Study

OURS, UNIFORM = "spread", "uniform"
ARMS = [
    Arm(OURS, {"curriculum": OURS}, range(5)),
    Arm(UNIFORM, {"curriculum": UNIFORM}, range(5)),
    Arm("magellan", {"curriculum": "magellan", "curriculum.pool_size": 1024}, range(5)),
    Arm("target-difficulty", {"curriculum": "target-difficulty", "curriculum.pool_size": 1024}, range(5)),
    Arm("DAPO", {"curriculum": UNIFORM, "learner.dynamic_sampling": True}, range(5)),
]
_QUICK = {"episodes": 64, "evaluation.every": 32, "rollout.envs": 4, "learner.supervised_steps": 2}
_QUICK |= {"evaluation.train": 1, "evaluation.held_out": 1}


def record(run: Finished) -> Record:
    curves = {"held_out": run.values(partial(mean_success, split="test")), "no_signal": run.values("no_signal")}
    return run.grid() | curves | {"final": {name: run.lines[-1][f"success/test/{name}"] for name in run.categories()}}


def success(record: Record, share: float = 1) -> float:
    """At the last evaluation within this share of the budget."""
    episodes = episodes_of(record)
    return record["held_out"][max(np.sum(episodes <= share * episodes[-1]) - 1, 0)]


def analyse(results: Results) -> Iterator[Claim | Section]:
    half = partial(success, share=0.5)

    def early(label: str) -> Estimate:
        return gap(results.each(label, half), results.each(UNIFORM, success))

    def row(label: str) -> dict[str, Cell]:
        return {
            "arm": label,
            "at half": results.rate(label, half),
            "at the end": results.rate(label, success),
            "half minus uniform's end": early(label),
            "end minus uniform's end": results.gap(label, UNIFORM, success),
            "groups with a signal": results.rate(label, lambda record: 1 - np.mean(record["no_signal"]), ".2f"),
        }

    sooner = Test(f"{OURS} at half the budget, minus uniform at the end", early(OURS), above=0)
    yield Claim(f"{OURS} reaches uniform's final success with half the completions", "our target", [sooner])
    yield Claim("It ends ahead of uniform", "our target", [results.ahead(OURS, UNIFORM, success, "final success")])
    charts = [
        results.chart("held-out success", entry("held_out"), "success", x_title="completions", y=None),
        results.chart("groups with no signal", entry("no_signal"), "share", x_title="completions"),
    ]
    about = "On held-out problems, over all families and levels. DAPO's dropped groups count toward its budget."
    yield section("Success", about, map(row, results.labels), charts)


STUDY = Study(
    "Does a curriculum save completions under GRPO?",
    {"preset": "reasoning", "model": "decoder-tiny"},
    ARMS,
    record,
    analyse,
    fixed=["env"],
    needs=HELD_OUT,
    quick=_QUICK,
    quick_arms=[UNIFORM],
    rival=UNIFORM,
)
