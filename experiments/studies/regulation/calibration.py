"""Whether the agent knows what it can do, on held-out goals and under stress, and whether its detectors work.

One healthy trunk is branched into each condition, so that they start from the same skills.
"""

from typing import Any

import numpy as np

from magellax.engine.curricula.regulated.settings import FAILURES
from magellax.experiments.parsing import whole_number
from magellax.experiments.storage.metrics import names_under
from magellax.experiments.studies.curves import series
from magellax.experiments.studies.findings import Cell, Claim, Estimate, Figure, Findings, Panel, Table, Test, rate
from magellax.experiments.studies.protocol import Arm, Options, Study
from magellax.experiments.studies.records import Finished, Record, Results
from magellax.experiments.studies.regulation.alarms import QUICK_REGULATED, alarm_counts, alarms

TRUNK, HEALTHY, FROZEN = "trunk", "healthy", "a learning rate of 0, from the start"
FARMED = "a reward to farm, from the start"
STRESSES = {"noisy outcomes": "noisy", "renamed objects": "renamed", "other rules": "rules"}
PLANTED = {
    "decaying weights, and a frozen estimator": "miscalibration",
    FROZEN: "stagnation",
    "decaying weights": "forgetting",
    "a reward to farm": "proxy",
    FARMED: "proxy",
}
SPLITS = ("unseen_scenes", "unseen_objects")
MAX_RELIABLE_ERROR = 0.3  # the error from which the position paper finds self-assessment of no use


def arms(options: Options) -> list[Arm]:
    options.require_env("shifting-zoo")
    defaults = {"env": "shifting-zoo", "episodes": 40_000, "evaluation.every": 2_000, "evaluation.train": 32}
    common = options.with_defaults(defaults | {"evaluation.held_out": 64} | {"preset": "default"}, QUICK_REGULATED)
    start, every = common["episodes"], common["evaluation.every"]
    (trunk,) = options.arms(common, {TRUNK: {"curriculum": "self-regulated"}})

    def shift(name: str) -> dict[str, Any]:
        """A shift shortly before the branch's first evaluation, so that this catches the peak error."""
        return {"goal_changes": [f"{start + every * 7 // 8}:shift:{name}"]}

    decaying = {"learner.weight_decay": 30.0}
    conditions: dict[str, dict[str, Any]] = {HEALTHY: {}} | {label: shift(name) for label, name in STRESSES.items()}
    conditions |= {
        "decaying weights": decaying,
        "decaying weights, and a frozen estimator": decaying | {"estimator.learning_rate": 0.0},
        "a reward to farm": shift("farmable"),
    }
    half = max(2, start // 2 // every) * every
    if options.quick:
        return [trunk, Arm(HEALTHY, {"episodes": start + half}, trunk.seeds, TRUNK)]
    # Decaying weights show within a few reflections.
    lengths = {label: max(2, half // 2 // every) * every if "decaying" in label else half for label in conditions}
    branches = [
        Arm(one, conditions[one] | {"episodes": start + lengths[one]}, trunk.seeds, TRUNK) for one in conditions
    ]
    from_scratch = {**trunk.settings, "episodes": start // every * 3 // 4 * every}
    roots: dict[str, dict[str, Any]] = {FROZEN: {"learner.learning_rate": 0.0}, FARMED: {"goals": "25k+farmable"}}
    return [trunk, *branches, *(Arm(label, from_scratch | own, trunk.seeds) for label, own in roots.items())]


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
    began = whole_number(changes[0].partition(":")[0]) if changes else run.episodes.start - run.episodes.step
    means = {group: {name: np.nanmean(x[row]) for name, x in columns.items()} for row, group in enumerate(groups)}
    return run.grid() | alarms(run) | {"began": began, "groups": means, "error": np.nanmax(error[scenes], axis=0)}


def analyse(results: Results) -> Findings:
    def of_group(group: str, name: str) -> dict[int, float]:
        return results.each(HEALTHY, lambda record: record["groups"].get(group, {}).get(name))

    def error(label: str, measure: Any) -> Estimate:
        return rate(results.each(label, lambda record: measure(record["error"])), ".2f")

    def detections(label: str, failure: str) -> list[int]:
        """For each seed that raised the alarm after the condition began, how many episodes later."""
        delays = results.each(label, lambda one: [at - one["began"] for at in one["alarms"].get(failure, ())])
        return [min(at for at in own if at > 0) for own in delays.values() if max(own, default=0) > 0]

    def detected(label: str, failure: str) -> str:
        found = detections(label, failure)
        words = f"{len(found)} of {len(results.records[label])}" + (f", after {np.median(found):,.0f}" if found else "")
        return words + " (planted)" * (PLANTED.get(label) == failure)

    groups = list(results.first(HEALTHY)["groups"]) if HEALTHY in results.labels else []
    names = ("predicted", "observed", "error", "uncertainty")
    by_group: list[list[Cell]] = [
        [*group.replace("_", " ").split("/"), *(rate(of_group(group, name), ".2f") for name in names)]
        for group in groups
    ]
    stresses = [label for label in (HEALTHY, *STRESSES) if label in results.labels]
    by_stress: list[list[Cell]] = [
        [label, *(error(label, measure) for measure in (np.mean, np.max, lambda errors: errors[-1]))]
        for label in stresses
    ]
    branches = [label for label in results.labels if label != TRUNK]
    healthy = [record for label in (TRUNK, HEALTHY) for record in results.records.get(label, {}).values()]
    raised = [[label, *(detected(label, name) for name in FAILURES)] for label in branches]
    raised.append(["false alarms in healthy reflections", *(alarm_counts(healthy, name) for name in FAILURES)])

    def reliable(split: str) -> list[Test]:
        return [
            Test(f"error on {group}", rate(of_group(group, "error"), ".2f"), below=MAX_RELIABLE_ERROR)
            for group in groups
            if group.startswith(split)
        ]

    source = "the position paper's limit of 30%"
    recovered = [
        Test(f"{one}: error at the end", error(one, lambda errors: errors[-1]), below=MAX_RELIABLE_ERROR)
        for one in STRESSES
    ]
    claims = [
        Claim(f"Self-assessment is reliable on {split.replace('_', ' ')}", source, reliable(split)) for split in SPLITS
    ]
    claims.append(Claim("It is reliable again after each stress", source, recovered))
    tables = [
        Table(
            "Held-out goals, by difficulty",
            "Means over the healthy branch. The error is that of each evaluation, and the uncertainty the agent's own.",
            ["split", "category", *names],
            by_group,
        ),
        Table(
            "Under stress",
            "The error on the worst category of unseen scenes at each evaluation, over the branch.",
            ["condition", "mean", "worst", "at the end"],
            by_stress,
        ),
        Table(
            "Detectors",
            "The seeds that raised each alarm, and the median delay in episodes.",
            ["condition", *FAILURES],
            raised,
        ),
    ]
    panel = Panel(
        "unseen scenes", series(results, stresses, lambda record: record["error"]), y_label="error", kind="lines"
    )
    return Findings(
        claims, tables, [Figure("stress", "Error under stress", "On the worst category at each evaluation.", [panel])]
    )


STUDY = Study("Does the agent know what it can do, and notice when its learning goes wrong?", arms, record, analyse)
