"""Whether the agent knows what it can do, on held-out goals and under stress, and whether its detectors work.

One healthy trunk is branched into each condition, so that they start from the same skills.
"""

from collections.abc import Iterator

import numpy as np

from magellax.engine.curricula.regulated.settings import FAILURES
from magellax.experiments.pages.parts import Cell, Section, Tally, section
from magellax.experiments.parsing import whole_number
from magellax.experiments.statistics import Estimate
from magellax.experiments.storage.metrics import names_under
from magellax.experiments.studies.findings import Claim, Results, Test
from magellax.experiments.studies.records import Finished, Record, entry, mean
from magellax.experiments.studies.regulation.alarms import QUICK_REGULATED, alarm_count, alarms
from magellax.experiments.studies.study import HELD_OUT, Arm, Settings, Study

TRUNK, HEALTHY = "trunk", "healthy"
STRESSES = {"noisy outcomes": "noisy", "renamed objects": "renamed", "other rules": "rules"}
DECAYING, FROZEN = "decaying weights", "decaying weights, and a frozen estimator"
FARMED, ALWAYS_FARMED = "a reward to farm", "a reward to farm, from the start"
STALLED = "a learning rate of 0, from the start"
PLANTED = {DECAYING: "forgetting", FROZEN: "miscalibration", STALLED: "stagnation"}  # the alarm that each should raise
PLANTED |= dict.fromkeys(STRESSES, "change") | dict.fromkeys((FARMED, ALWAYS_FARMED), "proxy")
SPLITS = "unseen_scenes", "unseen_objects"
MAX_RELIABLE_ERROR = 0.3  # the error from which the position paper finds self-assessment of no use


def arms(base: Settings) -> Iterator[Arm]:
    start, every = base["episodes"], base["evaluation.every"]
    half = max(2, start // 2 // every) * every

    def shifted(label: str, shift: str) -> Arm:
        """A shift shortly before the branch's first evaluation, so that this catches the peak error."""
        change = f"{start + every * 7 // 8}:shift:{shift}"
        return Arm(label, {"goal_changes": [change], "episodes": start + half}, parent=TRUNK)

    # Decaying weights show within a few reflections.
    decaying = {"learner.weight_decay": 30.0, "episodes": start + max(2, half // 2 // every) * every}
    from_scratch = {"curriculum": "self-regulated", "episodes": start // every * 3 // 4 * every}
    yield Arm(TRUNK, {"curriculum": "self-regulated"})
    yield Arm(HEALTHY, {"episodes": start + half}, parent=TRUNK)
    yield from map(shifted, STRESSES, STRESSES.values())
    yield Arm(DECAYING, decaying, parent=TRUNK)
    yield Arm(FROZEN, decaying | {"estimator.learning_rate": 0.0}, parent=TRUNK)
    yield shifted(FARMED, "farmable")
    yield Arm(STALLED, from_scratch | {"learner.learning_rate": 0.0})
    yield Arm(ALWAYS_FARMED, from_scratch | {"goals": "25k+farmable"})


def record(run: Finished) -> Record:
    if run.run.label == TRUNK:
        return alarms(run)
    groups = [f"{split}/{name}" for split in SPLITS for name in names_under(run.lines[0], f"success/{split}/")]
    predicted, observed, uncertainty = (
        np.array([run.values(f"{metric}/{group}") for group in groups])
        for metric in ("competence", "success", "uncertainty")
    )  # [groups, evaluations]
    error, scenes = abs(predicted - observed), [group.startswith(SPLITS[0]) for group in groups]
    columns = {"predicted": predicted, "observed": observed, "error": error, "uncertainty": uncertainty}
    changes = run.run.variant.value("goal_changes")
    began = whole_number(changes[0].partition(":")[0]) if changes else run.schedule.start - run.schedule.step
    means = {group: {name: np.nanmean(x[row]) for name, x in columns.items()} for row, group in enumerate(groups)}
    return run.grid() | alarms(run) | {"began": began, "groups": means, "error": np.nanmax(error[scenes], axis=0)}


def analyse(results: Results) -> Iterator[Claim | Section]:
    groups, source = (
        results.first(HEALTHY)["groups"] if HEALTHY in results.labels else {},
        "the position paper's limit of 30%",
    )

    def healthy(group: str, name: str) -> Estimate:
        return results.rate(HEALTHY, entry("groups", group, name), ".2f")

    def final(label: str) -> Estimate:
        return results.rate(label, lambda record: record["error"][-1], ".2f")

    def stress(label: str) -> dict[str, Cell]:
        worst = results.rate(label, lambda record: max(record["error"]), ".2f")
        return {
            "condition": label,
            "mean": results.rate(label, mean("error"), ".2f"),
            "worst": worst,
            "at the end": final(label),
        }

    for split in SPLITS:
        tests = [
            Test(f"error on {one}", healthy(one, "error"), below=MAX_RELIABLE_ERROR)
            for one in groups
            if one.startswith(split)
        ]
        yield Claim(f"Self-assessment is reliable on {split.replace('_', ' ')}", source, tests)
    tests = [Test(f"{label}: error at the end", final(label), below=MAX_RELIABLE_ERROR) for label in STRESSES]
    yield Claim("It is reliable again after each stress", source, tests)

    about = "Means over the healthy branch. The error is that of each evaluation, and the uncertainty the agent's own."
    yield section(
        "Held-out goals", about, [{"goals": one} | {name: healthy(one, name) for name in groups[one]} for one in groups]
    )
    stresses = [HEALTHY, *STRESSES]
    chart = results.chart("unseen scenes", entry("error"), "error", stresses)
    about = "The error on the worst category of unseen scenes at each evaluation, over the branch."
    yield section("Under stress", about, map(stress, stresses), [chart])
    yield section(
        "Detectors", "The alarms that followed each condition, and their delay in episodes.", _detections(results)
    )
    calm = [record for label in (TRUNK, HEALTHY) for record in results.records.get(label, {}).values()]
    rows: list[dict[str, Cell]] = [{"alarm": name, "reflections": alarm_count(calm, name)} for name in FAILURES]
    yield section("False alarms", "In the trunk and its healthy branch.", rows)


def _detections(results: Results) -> Iterator[dict[str, Cell]]:
    for label in (label for label in results.labels if label != TRUNK):
        records = results.records[label].values()
        for name in FAILURES:
            delays = [[at - one["began"] for at in one["alarms"].get(name, ()) if at > one["began"]] for one in records]
            first = [min(own) for own in delays if own]
            if first or name == PLANTED.get(label):  # a missed failure needs its row most
                yield {
                    "condition": label,
                    "alarm": name,
                    "seeds": Tally(len(first), len(records)),
                    "median delay": round(np.median(first)) if first else "never",
                }


STUDY = Study(
    "Does the agent know what it can do, and notice when its learning goes wrong?",
    {
        "preset": "default",
        "model": "tiny",
        "env": "shifting-zoo",
        "episodes": 40_000,
        "evaluation.every": 2_000,
        "evaluation.train": 32,
        "evaluation.held_out": 64,
    },
    arms,
    record,
    analyse,
    fixed=["env"],
    needs=HELD_OUT,
    quick=QUICK_REGULATED,
    no_curriculum="it tests the detectors of self-regulated",
)
