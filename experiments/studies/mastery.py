"""How soon and how lastingly the default run masters Little-Zoo, on all its goals and on unseen objects."""

from functools import partial

import numpy as np

from magellax.experiments.presets import PRESETS
from magellax.experiments.storage.metrics import IMPOSSIBLE, MASTERY_STREAK, MASTERY_SUCCESS
from magellax.experiments.studies import curves
from magellax.experiments.studies.findings import Cell, Claim, Findings, Table, Test, estimate, rate
from magellax.experiments.studies.paper.errors import category_errors
from magellax.experiments.studies.protocol import Arm, Options, Study
from magellax.experiments.studies.records import BySeed, Finished, Record, Results, episodes_of
from magellax.models.builtin import SIZES

OURS, FULL = "balanced", "all goals"
_VECTORS = {"backbone.word_vectors": PRESETS["semantic"]["backbone.word_vectors"]}


def arms(options: Options) -> list[Arm]:
    options.require_env("little-zoo")
    options.require_mastery()
    common, each = options.with_default_run(), {OURS: {"curriculum": OURS}, "magellan": {"curriculum": "magellan"}}
    if options.quick:
        return options.arms(common, each)
    if common.get("model") in SIZES:  # no other model takes word vectors
        each["semantic"] = _VECTORS
    compared = options.arms(common, each, 10)
    return compared + options.arms({"episodes": 150_000} | common, {FULL: {"goals": "full"}}, 5, stretch=25_000)


def record(run: Finished) -> Record:
    found = curves.learning(run)
    if f"share/{IMPOSSIBLE}" in run.lines[-1]:
        found["impossible"] = run.curve(f"share/{IMPOSSIBLE}")
    if run.categories("unseen_objects"):
        found["unseen_error"] = category_errors(run, "competence", "success", "unseen_objects").mean(axis=0)
    return found


def time_to_mastery(results: Results, label: str) -> BySeed:
    """Episodes to master every category. A run that does not counts with its whole budget, which flatters it."""
    return results.each(label, lambda record: curves.all_mastered(record) or int(episodes_of(record)[-1]))


def lapses(record: Record, *, after_all: bool = False) -> tuple[int, int]:
    """Count the evaluations with a mastered category at the bar or under, and all those after the first mastery.

    `after_all` counts only from when the last category's mastery is confirmed, before which few lapses are possible.
    """
    since = np.array([episodes_of(record) > (at or np.inf) for at in record["mastered"].values()])
    if after_all:
        since &= np.cumsum(since.all(axis=0)) >= MASTERY_STREAK
    low = np.array([record["success"][name] for name in record["mastered"]], float) <= MASTERY_SUCCESS
    return int((since & low).any(axis=0).sum()), int(since.any(axis=0).sum())


def lapse_words(results: Results, label: str, *, after_all: bool = False) -> str:
    lapsed, later = np.sum(list(results.each(label, partial(lapses, after_all=after_all)).values()), axis=0)
    return f"{lapsed} of {later}"


def analyse(results: Results) -> Findings:
    def ends_high(record: Record) -> bool:
        return all(curve[-1] > MASTERY_SUCCESS for curve in record["success"].values())

    def row(label: str) -> list[Cell]:
        ends = list(results.each(label, ends_high).values())
        unseen = results.each(label, lambda record: record["unseen"].get("unseen_objects"))
        errors = results.each(label, lambda record: np.mean(record["unseen_error"]))
        impossible = results.each(label, lambda record: np.mean(record["impossible"]))
        rates = (rate(one, ".2f") for one in (impossible, unseen, errors))
        lapsed = (lapse_words(results, label, after_all=after_all) for after_all in (False, True))
        return [label, f"{sum(ends)} of {len(ends)}", *lapsed, *rates]

    ours, theirs = (time_to_mastery(results, label) for label in (OURS, "magellan"))
    sooner = estimate({seed: theirs[seed] - ours[seed] for seed in ours.keys() & theirs.keys()}, "+,.0f")
    tests = [
        Test("episodes to mastery, magellan minus balanced", sooner, above=0),
        Test("success over training, balanced minus magellan", curves.area_gap(results, OURS, "magellan"), above=0),
    ]
    about = (
        "A lapse is an evaluation at which a category, once mastered, is at 0.9 or under. The error is the gap between "
        "predicted and observed success, averaged over categories and training."
    )
    header = [
        "arm",
        "end with all over 0.9",
        "lapses",
        "lapses once all are mastered",
        "share impossible",
        "unseen objects: success",
        "error",
    ]
    whole = results.only([label for label in results.labels if label != FULL])  # its runs stop at mastery
    tables = [curves.mastery_table(results), Table("Reliability", about, header, list(map(row, results.labels)))]
    figures = []
    if whole.labels:
        tables.append(curves.success_table(whole, "magellan"))
        figures.append(curves.success_figure(whole, whole.labels, "success", "Success over training"))
    return Findings([Claim("balanced learns faster than magellan", "our target", tests)], tables, figures)


STUDY = Study("How soon and how lastingly does the default run master Little-Zoo?", arms, record, analyse)
