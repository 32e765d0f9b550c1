"""106 tasks in sequence: how much of each is known beforehand, learned in its turn, and kept to the end."""

from collections.abc import Callable
from typing import Any

import numpy as np

from magellax.envs.little_zoo.tasks import KINDS, TASKS
from magellax.experiments.studies.curves import series
from magellax.experiments.studies.findings import (
    Cell,
    Claim,
    Estimate,
    Figure,
    Findings,
    Panel,
    Table,
    Test,
    change,
    gap,
    rate,
)
from magellax.experiments.studies.protocol import Arm, Options, Study
from magellax.experiments.studies.records import BySeed, Finished, Record, Results
from magellax.experiments.studies.regulation.alarms import QUICK_REGULATED

NO_REPLAY, NEWEST, UNIFORM, LOOP = (
    "newest task, short replay",
    "newest task",
    "all so far, uniform",
    "all so far, self-regulated",
)
_SHORT_REPLAY = {"learner.replay_size": 2048, "learner.rehearsal_size": 256}


def arms(options: Options) -> list[Arm]:
    options.require_env("task-zoo")
    tasks = TASKS[:3] if options.quick else TASKS
    # A task lasts a few hundred episodes, so updates and reflections must come more often than by default.
    defaults = {"env": "task-zoo", "goals": tasks[0], "episodes": 500 * len(tasks), "rollout.envs": 32}
    defaults |= {"learner.batch_size": 64, "estimator.batch_size": 16, "estimator.refresh_every": 16}
    common = options.with_defaults(defaults | {"evaluation.train": 1, "evaluation.held_out": 6}, QUICK_REGULATED)
    each, left = divmod(common["episodes"], len(tasks))
    if left:
        raise ValueError(f"the study retention has {len(tasks)} tasks; ask for a multiple of that as --episodes")

    def sequence(kind: str, **settings: Any) -> dict[str, Any]:
        changes = [f"{number * each}:{kind}:{task}" for number, task in enumerate(tasks) if number]
        return {"curriculum": "uniform", "evaluation.every": each, "goal_changes": changes} | settings

    small_tables = {"curriculum.pool_size": 256, "curriculum.solved_size": 256, "curriculum.probe_share": 0.2}
    methods = {
        NO_REPLAY: sequence("replace") | _SHORT_REPLAY,
        NEWEST: sequence("replace"),
        UNIFORM: sequence("extend"),
        LOOP: sequence("extend", sampler="self-regulated") | small_tables,
    }
    return options.arms(common, {label: methods[label] for label in ((NEWEST, LOOP) if options.quick else methods)})


def record(run: Finished) -> Record:
    tasks = TASKS[: len(run.episodes)]
    return run.grid() | summary(np.array([run.values(f"success/unseen_scenes/{task}") for task in tasks]))


def summary(success: np.ndarray) -> Record:
    """Summarise success[tasks, evaluations]. Evaluation i ends task i's turn, so task 0 has no earlier value."""
    turn = np.arange(len(success))
    return {
        "first": success[1:, 0],
        "before": success[turn[1:], turn[:-1]],
        "after": success[turn, turn],
        "final": success[:, -1],
        "so_far": [success[: number + 1, number].mean() for number in turn],
    }


def analyse(results: Results) -> Findings:
    def mean(record: Record, name: str) -> float:
        return float(np.mean(record[name]))

    measures: dict[str, Callable[[Record], float]] = {
        "learned": lambda record: mean(record, "after"),
        "retained": lambda record: mean(record, "final"),
        "forgetting": lambda record: mean(record, "after") - mean(record, "final"),
        "transfer": lambda record: mean(record, "before") - mean(record, "first"),
    }

    def found(label: str, measure: str) -> BySeed:
        return results.each(label, measures[measure])

    def of_kind(label: str, kind: str) -> Estimate:
        kept = results.each(label, lambda one: [x for x, own in zip(one["final"], KINDS, strict=False) if own == kind])
        return rate({seed: float(np.mean(values)) for seed, values in kept.items() if values}, ".2f")

    def more(label: str, other: str) -> list[Test]:
        return [Test(f"retained, {label} minus {other}", gap(found(label, "retained"), found(other, "retained")), 0)]

    transfer = [Test(f"transfer: {one}", change(found(one, "transfer")), 0) for one in results.settings]
    claims = [
        Claim("Earlier tasks transfer to later ones", "our question", transfer),
        Claim(
            "With a long replay it ends up knowing more than with a short one", "our question", more(NEWEST, NO_REPLAY)
        ),
        Claim(
            "With self-regulation it ends up knowing more than with uniform practice",
            "our question",
            more(LOOP, UNIFORM),
        ),
    ]
    about = (
        "Success on held-out scenes, as the mean over tasks. Learned is at the end of a task's turn, and retained at "
        "the end of all. Forgetting is the first minus the second. Transfer is just before its turn, minus after the "
        "first task."
    )
    kinds = sorted(set(KINDS), key=("grasp", "grow_plant", "grow_herbivore", "grow_carnivore").index)
    methods = dict(zip(measures, (rate, rate, change, change), strict=True))
    rows: list[list[Cell]] = [[one, *(methods[name](found(one, name)) for name in measures)] for one in results.labels]
    by_kind: list[list[Cell]] = [[one, *(of_kind(one, kind) for kind in kinds)] for one in results.labels]
    tables = [
        Table("Retention", about, ["practice", *measures], rows),
        Table("Retained, by kind of task", "Success at the end.", ["practice", *kinds], by_kind),
    ]
    panel = Panel(
        "the tasks so far", series(results, results.labels, lambda record: record["so_far"]), y_label="success"
    )
    return Findings(claims, tables, [Figure("retention", "Retention", "On held-out scenes.", [panel])])


STUDY = Study("Over a long sequence of tasks, what does the agent keep, forget and carry over?", arms, record, analyse)
