"""106 tasks in sequence: how much of each is known beforehand, learned in its turn, and kept to the end."""

from collections.abc import Iterator

import numpy as np

from magellax.envs.little_zoo.tasks import TASKS
from magellax.experiments.pages.parts import Cell, Section, section
from magellax.experiments.statistics import Estimate, gap
from magellax.experiments.studies.findings import Claim, Results, Test
from magellax.experiments.studies.records import Finished, Record, entry, mean
from magellax.experiments.studies.regulation.alarms import QUICK_REGULATED
from magellax.experiments.studies.study import HELD_OUT, LONG_RUN, Arm, Settings, Study

NO_REPLAY, NEWEST = "newest task, short replay", "newest task"
UNIFORM, LOOP = "all so far, uniform", "all so far, self-regulated"
BASE = LONG_RUN | {
    "env": "task-zoo",
    "goals": TASKS[0],
    "episodes": 500 * len(TASKS),
    # A task lasts a few hundred episodes, so updates and reflections must come more often than by default.
    "rollout.envs": 32,
    "learner.batch_size": 64,
    "estimator.batch_size": 16,
    "estimator.refresh_every": 16,
    "evaluation.train": 1,
    "evaluation.held_out": 6,
}


def arms(base: Settings) -> Iterator[Arm]:
    """Each task's turn ends with an evaluation. A schedule of evaluations, as the quick form has, limits the tasks."""
    turn = base.get("evaluation.every", base["episodes"] // len(TASKS))
    if not turn or base["episodes"] % turn or base["episodes"] // turn > len(TASKS):
        raise ValueError(f"the study retention has {len(TASKS)} tasks; ask for a multiple of that as --episodes")

    def sequence(kind: str, curriculum: str = "uniform") -> dict[str, object]:
        changes = [f"{number * turn}:{kind}:{TASKS[number]}" for number in range(1, base["episodes"] // turn)]
        return {"curriculum": curriculum, "evaluation.every": turn, "goal_changes": changes}

    small_tables = {"curriculum.pool_size": 256, "curriculum.probe_share": 0.2}
    yield Arm(NO_REPLAY, sequence("replace") | {"learner.replay_size": 2048, "learner.rehearsal_size": 256})
    yield Arm(NEWEST, sequence("replace"))
    yield Arm(UNIFORM, sequence("extend"))
    yield Arm(LOOP, sequence("extend", "self-regulated") | small_tables)


def record(run: Finished) -> Record:
    tasks = TASKS[: len(run.schedule)]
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


def analyse(results: Results) -> Iterator[Claim | Section]:
    def change(label: str, later: str, earlier: str) -> Estimate:
        return gap(results.each(label, mean(later)), results.each(label, mean(earlier)))

    def row(label: str) -> dict[str, Cell]:
        return {
            "practice": label,
            "learned": results.rate(label, mean("after")),
            "retained": results.rate(label, mean("final")),
            "forgetting": change(label, "after", "final"),
            "transfer": change(label, "before", "first"),
        }

    transfer = [Test(f"transfer: {label}", change(label, "before", "first"), above=0) for label in results.settings]
    replay = results.ahead(NEWEST, NO_REPLAY, mean("final"), "retained")
    regulation = results.ahead(LOOP, UNIFORM, mean("final"), "retained")
    yield Claim("Earlier tasks transfer to later ones", "our question", transfer)
    yield Claim("With a long replay it ends up knowing more than with a short one", "our question", [replay])
    yield Claim("With self-regulation it ends up knowing more than with uniform practice", "our question", [regulation])
    about = (
        "Success on held-out scenes, as the mean over tasks. Learned is at the end of a task's turn, and retained at "
        "the end of all. Forgetting is the first minus the second. Transfer is just before its turn, minus after the "
        "first task."
    )
    chart = results.chart("the tasks so far", entry("so_far"), "success")
    yield section("Retention", about, map(row, results.labels), [chart])


STUDY = Study(
    "Over a long sequence of tasks, what does the agent keep, forget and carry over?",
    BASE,
    arms,
    record,
    analyse,
    fixed=["env"],
    needs=HELD_OUT,
    quick=QUICK_REGULATED,
    quick_arms=[NEWEST, LOOP],
    rival="uniform",
)
