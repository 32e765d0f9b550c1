"""Whether a curriculum saves completions under GRPO."""

from typing import Any

import numpy as np

from magellax.experiments.presets import PRESETS
from magellax.experiments.statistics import mean_success
from magellax.experiments.studies import curves
from magellax.experiments.studies.findings import Cell, Claim, Figure, Findings, Panel, Table, Test, gap, rate
from magellax.experiments.studies.protocol import Arm, Options, Study
from magellax.experiments.studies.records import BySeed, Finished, Record, Results, episodes_of, rounded

OURS, UNIFORM = PRESETS["reasoning"]["curriculum"], "uniform"
ARMS: dict[str, dict[str, Any]] = {
    OURS: {},
    UNIFORM: {"curriculum": UNIFORM},
    "magellan": {"curriculum": "magellan", "curriculum.pool_size": 1024},
    "target-difficulty": {"curriculum": "target-difficulty", "curriculum.pool_size": 1024},
    "DAPO": {"curriculum": UNIFORM, "learner.dynamic_sampling": True},
}
_QUICK = {"episodes": 64, "evaluation.every": 32, "rollout.envs": 4, "learner.supervised_steps": 2}
_QUICK |= {"evaluation.train": 1, "evaluation.held_out": 1}


def arms(options: Options) -> list[Arm]:
    options.require_env("reasoning")
    common = options.with_defaults({"preset": "reasoning", "model": PRESETS["reasoning"]["model"]}, _QUICK)
    return options.arms(common, {UNIFORM: ARMS[UNIFORM]} if options.quick else ARMS, 5)


def record(run: Finished) -> Record:
    held_out = run.curve(lambda line: mean_success(line, "test"))
    final = {name: run.lines[-1][f"success/test/{name}"] for name in run.categories()}
    return run.grid() | {"held_out": held_out, "no_signal": run.curve("no_signal"), "final": rounded(final)}


def analyse(results: Results) -> Findings:
    def at(label: str, share: float) -> BySeed:
        """Success at the last evaluation within this share of the budget."""

        def success(record: Record) -> float:
            episodes = episodes_of(record)
            return record["held_out"][max(np.sum(episodes <= share * episodes[-1]) - 1, 0)]

        return results.each(label, success)

    def row(label: str) -> list[Cell]:
        gaps = ["" if label == UNIFORM else gap(at(label, share), at(UNIFORM, 1)) for share in (0.5, 1)]
        signal = results.each(label, lambda record: 1 - np.mean(record["no_signal"]))
        return [label, rate(at(label, 0.5)), rate(at(label, 1)), *gaps, rate(signal, ".2f")]

    def panel(title: str, name: str) -> Panel:
        return Panel(
            title, curves.series(results, results.labels, lambda record: record[name]), "completions", "", "lines"
        )

    half = Test(f"{OURS} at half the budget, minus uniform at the end", gap(at(OURS, 0.5), at(UNIFORM, 1)), above=0)
    end = Test(f"{OURS} minus uniform, both at the end", gap(at(OURS, 1), at(UNIFORM, 1)), above=0)
    claims = [
        Claim("The default sampler reaches uniform's final success with half the completions", "our target", [half]),
        Claim("It ends ahead of uniform", "our target", [end]),
    ]
    header = [
        "arm",
        "at half",
        "at the end",
        "half minus uniform's end",
        "end minus uniform's end",
        "groups with a signal",
    ]
    about = "On held-out problems, over all families and levels. DAPO's dropped groups count toward its budget."
    panels = [panel("held-out success", "held_out"), panel("groups with no signal", "no_signal")]
    table = Table("Success", about, header, list(map(row, results.labels)))
    return Findings(claims, [table], [Figure("success", "Learning by completions", about, panels)])


STUDY = Study("Does a curriculum save completions under GRPO?", arms, record, analyse)
