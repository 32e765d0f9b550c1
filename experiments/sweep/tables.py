"""The sections that tabulate variants, on the page of a sweep or a comparison."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from magellax.experiments.formatting import counted
from magellax.experiments.pages.parts import Cell, Fold, Link, Section, Table, words
from magellax.experiments.statistics import (
    format_interval,
    format_median,
    mean_success,
    objective,
    paired,
    reachable,
    summary_of,
)
from magellax.experiments.storage.folder import REPORT, RunFolder
from magellax.experiments.storage.metrics import MASTERY_EPISODES, REWARD, Line, names_under
from magellax.experiments.sweep.folder import ENVIRONMENT
from magellax.experiments.sweep.status import SweepRun
from magellax.experiments.sweep.variants import VariantRuns, within

MAX_ROWS = 200
UNLIKE = (*ENVIRONMENT, "episodes", "branch_from", "checkpoint", "evaluation.every")
_MAX_LINKS = 50  # for one variant


def scores(variants: Sequence[VariantRuns], names: Line) -> Section:
    splits = names_under(names, "success/")

    def cells(one: VariantRuns) -> list[str]:
        failed = sum(run.state == "failed" for run in one.runs)
        finals = [summary_of(one.final(partial(mean_success, split=split))) for split in splits]
        count = f"{len(one.done)} of {len(one.runs)}" + f", {failed} failed" * (failed > 0)
        count += f", stopped at {one.variant.value('episodes'):,}" * one.variant.stopped
        rewards = [summary_of(own(REWARD)) for own in (one.average, one.final) if REWARD in names]
        return [one.variant.label, count, summary_of(one.average()), *finals, *rewards]

    columns = ["variant", "finished", "train, over training"]
    columns += [f"{words(split).lower()}, at the end" for split in splits]
    columns += ["reward, over training", "reward, at the end"] * (REWARD in names)
    about = "Success, as the mean of the categories that can be reached: over finished seeds, with 95% intervals."
    return Section("Interquartile means", about, [Table(columns, list(map(cells, variants)))])


def mastery(variants: Sequence[VariantRuns], names: Line) -> Section:
    categories = reachable([names])

    def cell(one: VariantRuns, category: str) -> str:
        if one.variant.value("evaluation.train") < MASTERY_EPISODES:
            return f"not judged: evaluation.train is under {MASTERY_EPISODES}"
        by_seed = one.mastered().values()
        if not by_seed or (any(by_seed) and not any(category in mastered for mastered in by_seed)):
            return "-"
        episodes = [mastered.get(category) for mastered in by_seed]
        reached = [count for count in episodes if count is not None]
        median = format_median(episodes, f"not within {one.variant.value('episodes'):,}")
        spread = f", {min(reached):,} to {max(reached):,}" if len(reached) > 1 else ""
        failed = sum(run.state == "failed" for run in one.runs)
        return f"{median} ({len(reached)} of {len(episodes)}{spread}{f'; {failed} failed' * (failed > 0)})"

    about = (
        "The median over seeds, with its 95% interval from six seeds on, then how many got there and their range. A "
        "run that ended or failed without mastery counts as inf, so there is a median only if more than half got there."
    )
    body = [[one.variant.label, *(cell(one, name) for name in categories)] for one in variants]
    return Section("Episodes to mastery", about, [Table(["variant", *categories], body)])


def comparisons(variants: Sequence[VariantRuns], reference: VariantRuns, environment: str) -> Section:
    def cells(one: VariantRuns) -> list[str]:
        since = max(min(each.episodes, default=0) for each in (one, reference)) * _has_branch([one, reference])
        found = [
            paired(one.average(objective, since), reference.average(objective, since)),
            paired(one.final(objective), reference.final(objective)),
        ]
        each = [
            ["-"] * 3 if c is None else [format_interval(c.difference, "+.3f"), f"{c.wins} of {c.pairs}", f"{c.p:.3f}"]
            for c in found
        ]
        return [one.variant.label, *each[0], *each[1]]

    maximised = reference.maximises
    about = (
        f"{maximised.capitalize()} on the train split, minus that of {reference.variant.label} under the same seed: "
        "the mean, with its 95% t interval. p is the two-sided sign-flip test, uncorrected; it takes six seeds to fall "
        "under 0.05."
    )
    about += " A branch is compared over the evaluations that both have." * _has_branch(variants)
    columns = ["variant", "over training", "seeds ahead", "p", "at the end", "seeds ahead at the end", "p at the end"]
    body = [cells(one) for one in variants if one is not reference]
    return Section(within("Paired by seed", environment), about, [Table(columns, body)])


def _has_branch(variants: Sequence[VariantRuns]) -> bool:
    return any(one.variant.value("branch_from") for one in variants)


def unlike(variants: Sequence[VariantRuns]) -> list[Section]:
    """A warning if the variants had other tasks, or are measured over other spans."""
    each = [one.variant for one in variants if not one.variant.stopped]
    names = [name for name in UNLIKE if len({repr(variant.value(name)) for variant in each}) > 1]
    about = f"The variants differ in {', '.join(names)}, so their means and mastery do not measure the same thing."
    return [Section("Warning: not like for like", about)] if names else []


def mixed(variants: Sequence[VariantRuns]) -> list[Section]:
    """A warning if a variant's seeds had different weights, goal text or environment versions."""

    def inputs(run: SweepRun) -> tuple[str, int] | None:
        try:
            record = RunFolder(run.folder).read_record()
            return record["frozen_weights"], record["environment_version"]
        except (ValueError, KeyError):
            return None

    labels = [one.variant.label for one in variants if len(set(map(inputs, one.runs)) - {None}) > 1]
    about = (
        f"The seeds of {', '.join(labels)} differ in their model's files, their text or their environment's version."
    )
    return [Section("Warning: runs that are not alike", about)] if labels else []


def corrected(variants: Sequence[VariantRuns]) -> list[Section]:
    """A warning if some results are from before the corrections of evaluation and reward, and others from after."""
    earlier = later = False
    for run in (run for one in variants for run in one.runs):
        with contextlib.suppress(ValueError):  # it has not begun
            record = RunFolder(run.folder).read_record()
            is_earlier = "corrected" in record
            earlier, later = earlier or is_earlier, later or not is_earlier or "episodes" in record["corrected"]
    about = (
        "Some results are from an earlier release, which evaluated every seed with the same luck, and whose default "
        "reward paid for some wrong answers. To compare like with like, train all the runs in a new folder."
    )
    return [Section("Warning: results from before a correction", about)] if earlier and later else []


def settings(variants: Sequence[VariantRuns], varied: Sequence[str], place: Path) -> Section:
    """The settings that differ and those that do not, and links to the runs' reports from a page in `place`."""

    def value(one: VariantRuns, name: str) -> str:
        return str(one.variant.value(name)) if name == "preset" or name in one.variant.settings else "-"

    def links(one: VariantRuns) -> Cell:
        reports = ((run.seed, run.folder / REPORT) for run in one.runs[:_MAX_LINKS])
        return [Link(str(seed), os.path.relpath(path.resolve(), place)) for seed, path in reports if path.exists()]

    grid = [["variant", *varied], *([one.variant.label, *(value(one, name) for name in varied)] for one in variants)]
    if len(varied) > max(len(variants), 4):  # a table is better long than wide
        grid = [list(column) for column in zip(*grid, strict=True)]
        grid[0][0] = "setting"
    common = common_settings([one.variant.settings for one in variants])
    shared = Table(["setting", "value"], [[name, str(value)] for name, value in common.items()])
    runs = Table(["variant", "name", "seeds"], [[one.variant.label, one.variant.name, links(one)] for one in variants])
    about = "A dash marks a setting that a variant lacks. Each seed links to its run's own report."
    differing = [Fold("That differ", [Table(grid[0], grid[1:])], open=True)] * bool(varied)
    return Section("Settings", about, [*differing, Fold("In common", [shared]), Fold("Runs", [runs], open=True)])


def common_settings(each: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The settings on which all agree, apart from the seed."""
    return {
        name: value
        for name, value in each[0].items()
        if name != "seed" and all(name in own and own[name] == value for own in each)
    }


def unfinished(runs: Sequence[SweepRun]) -> list[Section]:
    left = sorted((run for run in runs if run.state != "done"), key=lambda run: run.state != "failed")
    body = [[run.name, run.variant.label, run.state, f"{run.episodes:,}", run.cause] for run in left[:MAX_ROWS]]
    about = counted(len(left), "run") + f", of which these are the first {MAX_ROWS}" * (len(left) > MAX_ROWS) + "."
    table = Table(["run", "variant", "state", "episodes", "cause"], body)
    return [Section("Not finished", about, [table])] if left else []
