"""The report of one run. It has a section for whatever the run's files hold, and never asks what kind of run it is."""

import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from magellax.experiments.formatting import counted, duration
from magellax.experiments.pages import sections, timeline
from magellax.experiments.pages.document import as_html, document
from magellax.experiments.pages.parts import (
    Chart,
    Fold,
    Page,
    Part,
    Point,
    Replay,
    Row,
    Section,
    Series,
    Table,
    Transcript,
    words,
)
from magellax.experiments.parsing import whole_number
from magellax.experiments.storage.budget import Budget, check_axis
from magellax.experiments.storage.folder import (
    AUDIT,
    FIRST_EMBEDDINGS,
    FIRST_EVALUATION,
    LAST_EVALUATION,
    REPORT,
    SAMPLES,
    SUMMARY,
    RunFolder,
    warn,
)
from magellax.experiments.storage.metrics import Line, read_lines

_HEADLINE = ("env", "goals", "model", "curriculum", "learner", "seed", "branch_from", "init_from")
_FACTS = ("trained_parameters", "frozen_parameters", "tokens", "flops", "compile_seconds", "state_digest")
_ROLLOUTS = {"best": "Best rewarded", "worst": "Worst rewarded", "random": "At random"}
_ENDS = 4  # steps shown at each end of a long episode from earlier in training


def write_run_report(folder: RunFolder) -> Path:
    folder.write(REPORT, document(run_page(folder)))
    return folder.path / REPORT


def run_page(folder: RunFolder, against: str | None = None) -> Page:
    record = folder.read_full_record()
    settings, lines, summary = record["settings"], list(read_lines(folder)), folder.read_json(SUMMARY)
    parts: list[Part] = []
    clock, length = budget = Budget.of(settings.get)
    if lines:
        changes = [whole_number(change.partition(":")[0]) for change in settings["goal_changes"]]
        start, first = record.get("parent", {}).get(clock, 0), folder.read_json(FIRST_EVALUATION) or {}
        check_axis(against, lines[-1])
        history = sections.History(lines, start, changes, first, budget, against)
        parts += [sections.success(history, record.get("captions", {}), settings), *sections.draws(history)]
        parts += [sections.optimization(history), sections.competence(history), *_diagnostics(history, folder)]
    try:
        parts[1:1] = timeline.regulation(list(read_lines(folder, AUDIT)))
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"an entry of {folder.path / AUDIT} cannot be read ({error!r}); restore the file") from error

    about = ", ".join(f"{name} {settings[name]}" for name in _HEADLINE if settings.get(name) is not None)
    last = lines[-1] if lines else {clock: 0}
    if lines:
        about += f". {last['episodes']:,} episodes and {last['env_steps']:,} steps in {duration(last['seconds'])}."
    else:
        about += ". No evaluation yet."
    if summary is None and last[clock] < length:
        about += f" Unfinished: the run is set to reach {budget}."
    return Page("run", folder.path.resolve().name, about, [*parts, _record(record, summary or {})])


def _diagnostics(history: sections.History, folder: RunFolder) -> Iterator[Section]:
    """Yield a section for each entry of the last evaluation. One that is damaged is skipped with a warning."""
    first, last = folder.read_json(FIRST_EMBEDDINGS), folder.read_json(LAST_EVALUATION) or {}
    for name in (FIRST_EMBEDDINGS, LAST_EVALUATION):
        if folder.has(SUMMARY) and not folder.has(name):
            warn(f"{folder.path / name} is missing, so the report lacks its sections")
    replay = "The first world of the latest evaluation. Circles are people and squares zombies. The haven is green."
    makers: dict[str, Callable[[], Section | None]] = {
        "charts": lambda: sections.more_metrics(history, last["charts"]),
        "calibration": lambda: _reliability(last),
        "embeddings": lambda: _embeddings(history, first, last) if first and first["variance"] else None,
        "transcripts": lambda: _samples(folder, last),
        "rollouts": lambda: _rollouts(folder, last),
        "world": lambda: Section("Replay", replay, [Replay(last["world"])]),
    }
    for name in filter(last.get, makers):
        try:
            if section := makers[name]():
                as_html([section])  # some damage shows only here
                yield section
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            warn(f"the report lacks its {name}, as {(folder.path / LAST_EVALUATION).parent} is damaged ({error!r})")


def _reliability(evaluation: Mapping[str, Any]) -> Section:
    def diagram(split: str, scores: Mapping[str, Any]) -> Chart:
        total = sum(count for *_, count in scores["bins"])
        dots = [
            Point(predicted, observed, about=f"{count:,} episodes", radius=2.5 + 7 * math.sqrt(count / total))
            for predicted, observed, count in scores["bins"]
        ]
        title, note = words(split), f"Brier score {scores['brier']:.3f}, calibration error {scores['error']:.3f}"
        axes: dict[str, Any] = {"x": (0, 1), "y": (0, 1), "rules": [(Point(0, 0), Point(1, 1))], "square": True}
        return Chart(title, [Series(title, dots)], "observed success", "predicted competence", note, "dots", **axes)

    about = (
        f"The evaluation at {evaluation['episodes']:,} episodes, in ten bins of prediction; a larger dot holds more "
        "episodes. Evaluation goals are balanced by category, so the scores do not reflect the training set's mix."
    )
    return Section("Reliability", about, [Row([diagram(*entry) for entry in evaluation["calibration"].items()])])


def _embeddings(history: sections.History, first: Mapping[str, Any], last: Mapping[str, Any]) -> Section:
    projections = {
        f"At the branch, {history.budget.words(history.start)}" if history.start else "Before training": first,
        f"After {last['episodes']:,} episodes": last["embeddings"],
    }
    charts = [
        sections.scatter(
            title, {name: [] for name in history.categories} | one["points"], f"{one['variance']:.0%} of the variance"
        )
        for title, one in projections.items()
    ]
    about = (
        "The vectors that the competence head reads, for the same goals, each time on their own principal components."
    )
    return Section("Goal embeddings", about, [Row(charts)])


def _episode(one: Mapping[str, Any], about: str, *, whole: bool) -> Fold:
    count = len(one["steps"])
    shown = {n: step for n, step in enumerate(one["steps"], 1) if whole or not _ENDS < n <= count - _ENDS}
    note = f"{about}, {counted(count, 'step')}" + f", {len(shown)} shown" * (len(shown) < count)
    return Fold(one["goal"], [Transcript(shown)], badge="reached" if one["success"] else "failed", note=note)


def _kept_evaluations(folder: RunFolder, latest: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    names = (str(path.relative_to(folder.path)) for path in folder.path.glob(SAMPLES.format("*")))
    earlier = [one for one in map(folder.read_json, names) if one and one["episodes"] < latest["episodes"]]
    return [*sorted(earlier, key=lambda one: one["episodes"]), latest]


def _samples(folder: RunFolder, latest: Mapping[str, Any]) -> Section:
    def fold(evaluation: Mapping[str, Any]) -> Fold:
        title = f"After {evaluation['episodes']:,} episodes" if evaluation["episodes"] else "Before training"
        whole = evaluation is latest
        return Fold(title, [_episode(one, one["category"], whole=whole) for one in evaluation["transcripts"]], whole)

    about = "The first success and the first failure of each category, in evaluations on training goals."
    return Section("Sample episodes", about, list(map(fold, _kept_evaluations(folder, latest))))


def _rollouts(folder: RunFolder, latest: Mapping[str, Any]) -> Section:
    def fold(evaluation: Mapping[str, Any]) -> Fold:
        whole = evaluation is latest
        kinds = [
            Fold(_ROLLOUTS[kind], [_episode(one, f"reward {one['reward']:.3g}", whole=whole) for one in kept], whole)
            for kind, kept in evaluation["rollouts"].items()
        ]
        return Fold(f"Up to {evaluation['episodes']:,} episodes", kinds, whole)

    about = "Episodes that the model was trained on, since the evaluation before. Ties in reward are broken at random."
    kept = (one for one in _kept_evaluations(folder, latest) if "rollouts" in one)
    return Section("Training rollouts", about, list(map(fold, kept)))


def _record(record: Mapping[str, Any], summary: Line) -> Section:
    def fold(title: str, values: Mapping[str, Any]) -> Fold:
        return Fold(title, [Table(["name", "value"], [[name, str(value)] for name, value in values.items()])])

    facts = record["versions"] | {"devices": ", ".join(record["devices"])}
    facts |= {f"parent {name}": value for name, value in record.get("parent", {}).items()}
    if "episodes" in (corrected := record.get("corrected", {})):
        facts[f"corrected {' and '.join(corrected['parts'])}"] = f"from {corrected['episodes']:,} episodes on"
    facts |= {name: summary[name] for name in _FACTS if name in summary}
    folds = fold("Settings", record["settings"]), fold("Versions and hardware", facts)
    return Section("Record", "What it takes to repeat this run.", folds)
