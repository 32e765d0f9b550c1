"""The sections that tabulate variants, on the page of a sweep or a comparison."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from magellax.experiments.formatting import counted
from magellax.experiments.pages.parts import Cell, Fold, Link, Section, Table, Tally, section, words
from magellax.experiments.statistics import (
    BySeed,
    Estimate,
    differences,
    gap,
    iqm,
    mean_success,
    median_episodes,
    objective,
    rate,
    reachable,
    sign_flip_p,
)
from magellax.experiments.storage.budget import CLOCKS, axis_title
from magellax.experiments.storage.folder import REPORT, RunFolder
from magellax.experiments.storage.metrics import (
    IMPOSSIBLE,
    MASTERY_EPISODES,
    REWARD,
    TESTED,
    TESTED_TITLE,
    Line,
    names_under,
    tested,
)
from magellax.experiments.sweep.folder import ENVIRONMENT
from magellax.experiments.sweep.status import SweepRun
from magellax.experiments.sweep.variants import VariantRuns, within

MAX_ROWS = 200
UNLIKE = (*ENVIRONMENT, *CLOCKS, "branch_from", "checkpoint", "evaluation.every")
_MAX_LINKS = 50  # for one variant


def scores(variants: Sequence[VariantRuns], names: Line) -> Section:
    def row(one: VariantRuns) -> dict[str, Cell]:
        results = {"train, over training": one.average()}
        for split in names_under(names, "success/"):
            results[f"{words(split).lower()}, at the end"] = one.final(partial(mean_success, split=split))
        if REWARD in names:
            results |= {"reward, over training": one.average(REWARD), "reward, at the end": one.final(REWARD)}
        cells: dict[str, Cell] = {"variant": one.label, "finished": Tally(len(one.done), len(one.runs))}
        cells |= {name: rate(by_seed, statistic=iqm) for name, by_seed in results.items()}
        for split in names_under(names, f"{TESTED[0]}/"):
            last = one.lines[one.done[0]][-1] if one.done else {}
            cells[f"{words(split).lower()}, {TESTED_TITLE}"] = tested(last, split, reachable([last], split))
        if failed := sum(run.state == "failed" for run in one.runs):
            cells["failed"] = failed
        if one.stopped_at:
            cells["stopped at"] = one.stopped_at
        return cells

    about = "Success, as the mean of the categories that can be reached: over finished seeds, with 95% intervals."
    about += " The distinct goals and the episodes are those of one evaluation of one seed."
    return section("Interquartile means", about, map(row, variants))


def mastery(variants: Sequence[VariantRuns]) -> Section:
    def row(one: VariantRuns) -> list[Cell]:
        if one.variant.value("evaluation.train") < MASTERY_EPISODES:
            return [one.label, *[f"not judged: evaluation.train is under {MASTERY_EPISODES}"] * len(categories)]
        seeds = one.mastered.values()
        own = {name: median_episodes([times.get(name) for times in seeds]) for name in set().union(*seeds)}
        return [one.label, *(own.get(name, "-") for name in categories)]

    evaluated = {name: None for one in variants for times in one.mastered.values() for name in times}
    categories = [name for name in evaluated if name != IMPOSSIBLE] or ["mastery"]
    about = (
        "The median over seeds, with its 95% interval from six seeds on, and how many got there. A run that ended or "
        "failed without mastery counts as inf, so there is a median only if more than half got there."
    )
    title = f"{axis_title(one.variant.budget for one in variants).capitalize()} to mastery"
    return Section(title, about, [Table(["variant", *categories], list(map(row, variants)))])


def comparisons(variants: Sequence[VariantRuns], reference: VariantRuns, environment: str) -> Section:
    def paired(ours: BySeed, theirs: BySeed) -> list[Cell]:
        gaps = list(differences(ours, theirs).values())
        return [gap(ours, theirs), Tally(sum(x > 0 for x in gaps), len(gaps)), Estimate(sign_flip_p(gaps))]

    def row(one: VariantRuns) -> list[Cell]:
        since = max(min(each.schedule, default=0) for each in (one, reference)) * _has_branch([one, reference])
        over_training = paired(one.average(objective, since), reference.average(objective, since))
        return [one.label, *over_training, *paired(one.final(objective), reference.final(objective))]

    about = (
        f"{reference.maximises.capitalize()} on the train split, minus that of {reference.label} under the same seed: "
        "the mean, with its 95% t interval. p is the two-sided sign-flip test, uncorrected; it takes six seeds to fall "
        "under 0.05."
    )
    about += " A branch is compared over the evaluations that both have." * _has_branch(variants)
    columns = ["variant", "over training", "seeds ahead", "p", "at the end", "seeds ahead at the end", "p at the end"]
    rows = [row(one) for one in variants if one is not reference]
    return Section(within("Paired by seed", environment), about, [Table(columns, rows)])


def _has_branch(variants: Sequence[VariantRuns]) -> bool:
    return any(one.variant.value("branch_from") for one in variants)


def warnings(variants: Sequence[VariantRuns]) -> Iterator[Section]:
    """A section for each reason why the results cannot simply be compared."""
    records = {one.label: list(_records(one.runs)) for one in variants}
    inputs = {
        label: {(one["frozen_weights"], one.get("environment_version")) for one in own if "frozen_weights" in one}
        for label, own in records.items()
    }
    if mixed := ", ".join(label for label in inputs if len(inputs[label]) > 1):
        about = f"The seeds of {mixed} differ in their model's files, their text or their environment's version."
        yield Section("Warning: runs that are not alike", about)

    corrections = [record.get("corrected") for own in records.values() for record in own]
    if any(corrections) and any(not one or "episodes" in one for one in corrections):
        about = (
            "Some results are from before a correction, which `corrected` in their runs' config.json names, and others "
            "from after it. To compare like with like, train all the runs in a new folder."
        )
        yield Section("Warning: results from before a correction", about)

    whole = [one.variant for one in variants if not one.stopped_at]
    if unlike := ", ".join(name for name in UNLIKE if len({repr(variant.value(name)) for variant in whole}) > 1):
        about = f"The variants differ in {unlike}, so their means and mastery do not measure the same thing."
        yield Section("Warning: not like for like", about)


def _records(runs: Sequence[SweepRun]) -> Iterator[dict[str, Any]]:
    for run in runs:
        with contextlib.suppress(ValueError):  # it has not begun
            yield RunFolder(run.folder).read_record()


def settings(variants: Sequence[VariantRuns], varied: Sequence[str], place: Path) -> Section:
    """The settings that differ and those that do not, and links to the runs' reports from a page in `place`."""

    def value(one: VariantRuns, name: str) -> str:
        return str(one.variant.value(name)) if name == "preset" or name in one.variant.settings else "-"

    def links(one: VariantRuns) -> Cell:
        reports = ((run.seed, run.folder / REPORT) for run in one.runs[:_MAX_LINKS])
        return [Link(str(seed), os.path.relpath(path.resolve(), place)) for seed, path in reports if path.exists()]

    if len(varied) > max(len(variants), 4):  # a table is better long than wide
        labels = [one.label for one in variants]
        differing = Table(["setting", *labels], [[name, *(value(one, name) for one in variants)] for name in varied])
    else:
        differing = Table(
            ["variant", *varied], [[one.label, *(value(one, name) for name in varied)] for one in variants]
        )
    common = common_settings([one.variant.settings for one in variants])
    shared = Table(["setting", "value"], [[name, str(value)] for name, value in common.items()])
    runs = Table(["variant", "name", "seeds"], [[one.label, one.variant.name, links(one)] for one in variants])
    about = "A dash marks a setting that a variant lacks. Each seed links to its run's own report."
    folds = [Fold("That differ", [differing], open=True)] * bool(varied)
    return Section("Settings", about, [*folds, Fold("In common", [shared]), Fold("Runs", [runs], open=True)])


def common_settings(each: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The settings on which all agree, apart from the seed."""
    return {
        name: value
        for name, value in each[0].items()
        if name != "seed" and all(name in own and own[name] == value for own in each)
    }


def unfinished(runs: Sequence[SweepRun]) -> list[Section]:
    left = sorted((run for run in runs if run.state != "done"), key=lambda run: run.state != "failed")
    rows: list[list[Cell]] = [[run.name, run.label, run.state, run.latest(), run.cause] for run in left[:MAX_ROWS]]
    about = counted(len(left), "run") + f", of which these are the first {MAX_ROWS}" * (len(left) > MAX_ROWS) + "."
    header = ["run", "variant", "state", axis_title(run.variant.budget for run in runs), "cause"]
    return [Section("Not finished", about, [Table(header, rows)])] * bool(left)
