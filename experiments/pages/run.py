"""The report of one run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

from magellax.experiments.formatting import duration
from magellax.experiments.pages import samples, sections, timeline, town
from magellax.experiments.pages.document import as_html, document, header
from magellax.experiments.pages.parts import Fold, Page, Part, Row, Section, Table
from magellax.experiments.parsing import whole_number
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
from magellax.experiments.storage.metrics import IMPOSSIBLE, MASTERY_EPISODES, Line, mastered_at, read_lines


def write_run_report(folder: RunFolder) -> Path:
    folder.write(REPORT, document(run_page(folder)))
    return folder.path / REPORT


def run_page(folder: RunFolder) -> Page:
    record = folder.read_full_record()
    settings, lines, summary = record["settings"], list(read_lines(folder)), folder.read_json(SUMMARY)
    title = folder.path.resolve().name
    finished = summary is not None or (bool(lines) and lines[-1]["episodes"] >= settings["episodes"])
    parts: list[Part] = [_heading(title, settings, lines[-1] if lines else {}, finished=finished)]
    if lines:
        changes = [whole_number(change.partition(":")[0]) for change in settings["goal_changes"]]
        start, first = record.get("parent", {}).get("episodes", 0), folder.read_json(FIRST_EVALUATION) or {}
        history = sections.History(lines, start, changes, first)
        parts += [
            _tiles(history, settings["evaluation.train"], settings["evaluation.every"]),
            sections.success(history, record.get("captions", {})),
        ]
        parts += [sections.curriculum(history)] if len(history.colors) > 1 else []
        parts += [sections.optimization(history), sections.competence(history), *town.thinking(history)]
        parts += _diagnostics(history, folder)
    if settings["curriculum"] == "self-regulated" or folder.has(AUDIT):
        parts[3:3] = _decisions(folder)
    parts.append(_record(record, summary or {}))
    return Page(title, parts)


def _diagnostics(history: sections.History, folder: RunFolder) -> Iterator[Part]:
    """Yield a section for each entry of the last evaluation. One that is damaged is skipped with a warning."""
    first, evaluation = folder.read_json(FIRST_EMBEDDINGS), folder.read_json(LAST_EVALUATION) or {}
    for name in (FIRST_EMBEDDINGS, LAST_EVALUATION):
        if folder.has(SUMMARY) and not folder.has(name):
            warn(f"{folder.path / name} is missing, so the report lacks its sections")
    renderers: dict[str, Callable[[], Part]] = {
        "charts": lambda: _charts(history, evaluation["charts"]),
        "calibration": lambda: sections.reliability(evaluation),
        "embeddings": lambda: sections.embeddings(history, first, evaluation) if first and first["variance"] else "",
        "transcripts": lambda: samples.transcripts(evaluation, _earlier_samples(folder, evaluation["episodes"])),
        "world": lambda: town.replay(evaluation["world"]),
    }
    for name in filter(evaluation.get, renderers):
        try:
            as_html([part := renderers[name]()])  # some damage shows only here
            yield part
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            warn(f"the report lacks its {name}, as {(folder.path / LAST_EVALUATION).parent} is damaged ({error!r})")


def _charts(history: sections.History, wanted: Mapping[str, Sequence[str]]) -> Section:
    charts = [history.metrics_chart(title, {name: name for name in names}) for title, names in wanted.items()]
    return Section("More metrics", "Those that this run's parts add.", [Row(charts)])


def _earlier_samples(folder: RunFolder, episodes: int) -> list[Any]:
    names = (str(path.relative_to(folder.path)) for path in folder.path.glob(SAMPLES.format("*")))
    found = [one for one in map(folder.read_json, names) if one and one["episodes"] < episodes]
    return sorted(found, key=lambda one: one["episodes"])


def _decisions(folder: RunFolder) -> list[Section]:
    entries = list(read_lines(folder, AUDIT))
    if not entries:
        return [Section("Decisions", f"{AUDIT} is missing or empty, so there are none to show.")]
    try:
        return timeline.regulation(entries)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"an entry of {folder.path / AUDIT} cannot be read ({error!r}); restore the file") from error


def _heading(title: str, settings: Mapping[str, Any], last: Line, *, finished: bool) -> str:
    shown = {name: settings[name] for name in ("env", "goals", "model")} | {"curriculum": settings["curriculum"]}
    shown |= {name: settings[name] for name in ("learner", "seed")}
    shown |= {"goal changes": ", ".join(settings["goal_changes"]) or None, "branch of": settings["branch_from"]}
    chips = "".join(
        f"<li>{name} <b>{escape(str(value))}</b></li>" for name, value in shown.items() if value is not None
    )
    status = "No evaluation yet."
    if last:
        status = f"{last['episodes']:,} episodes and {last['env_steps']:,} steps in {duration(last['seconds'])}."
    if not finished:
        status += f" Unfinished: the run is set to reach {settings['episodes']:,} episodes."
    return header("run", title, status, f'<ul class="chips">{chips}</ul>')


def _tiles(history: sections.History, episodes_each: int, every: int) -> str:
    last = history.lines[-1]
    categories = [name for name in history.colors if name != IMPOSSIBLE and f"success/train/{name}" in last]
    unmastered = "not mastered" if episodes_each >= MASTERY_EPISODES else "evaluations too small to judge mastery"
    tiles = (
        f'<div style="border-color:var(--{history.colors[name]})">{escape(name)}: success'
        f"<b>{last[f'success/train/{name}']:.0%}</b>"
        f"<small>{unmastered if episodes is None else f'mastered at {episodes:,} episodes'}</small></div>"
        for name, episodes in mastered_at(history.lines, categories, episodes_each, every).items()
    )
    return f'<div class="tiles">{"".join(tiles)}</div>'


def _record(record: Mapping[str, Any], summary: Line) -> Section:
    def table(title: str, values: Mapping[str, Any]) -> Fold:
        return Fold(title, [Table(["name", "value"], [[name, str(value)] for name, value in values.items()])])

    facts = record["versions"] | {"devices": ", ".join(record["devices"])}
    facts |= {f"parent {name}": value for name, value in record.get("parent", {}).items()}
    if "episodes" in (corrected := record.get("corrected", {})):
        facts[f"corrected {' and '.join(corrected['parts'])}"] = f"from {corrected['episodes']:,} episodes on"
    facts |= {name: summary[name] for name in ("compile_seconds", "state_digest") if name in summary}
    tables = table("Settings", record["settings"]), table("Versions and hardware", facts)
    return Section("Record", "What it takes to repeat this run.", tables)
