"""Putting the report together."""

import os
from collections.abc import Iterable, Mapping
from html import escape
from importlib import resources
from pathlib import Path
from typing import Any

from magellax.experiments.report import sections, timeline, town
from magellax.experiments.run.display import duration
from magellax.experiments.run.folder import AUDIT, CONFIG, FIRST_EMBEDDINGS, LAST_EVALUATION, REPORT, SUMMARY, RunFolder
from magellax.experiments.run.metrics import IMPOSSIBLE, MASTERY_EPISODES, Line, mastered_at, read_lines
from magellax.experiments.sweep.folder import MANIFEST, STUDY_RESULTS, SweepFolder


def write_report(run: str | os.PathLike[str], baseline: str | None = None) -> Path:
    """Write report.html in the folder of a run, a sweep or a study, for as much as there is.

    `baseline` is the label of the variant that a sweep's others are compared with. None is its first.
    A sweep also gets its results.csv, and a study its results.json.
    """
    folder = RunFolder(Path(run))
    if folder.has(STUDY_RESULTS) and not folder.has(CONFIG) and not folder.has(MANIFEST):
        if baseline is not None:
            raise ValueError(f"{folder.path} is a study, which has its own comparisons; leave --baseline out")
        from magellax.experiments.studies.launch import write_study_report

        return write_study_report(folder.path)
    if folder.has(MANIFEST):
        from magellax.experiments.report.sweep_page import write_sweep_report  # SciPy's statistics load slowly

        return write_sweep_report(SweepFolder(folder.path), baseline)
    record = folder.read_record()
    if baseline is not None:
        raise ValueError(f"{folder.path} is one run, and has nothing to compare; leave --baseline out")
    settings, lines, summary = record["settings"], list(read_lines(folder)), folder.read_json(SUMMARY)
    title = folder.path.resolve().name
    parts = [_heading(title, settings, lines[-1] if lines else {}, finished=summary is not None)]
    if lines and "mind.memory" in settings:
        parts.append(town.thinking(sections.History(lines, record.get("parent", {}).get("episodes", 0), [])))
        parts += [town.replay(evaluation["world"])] if (evaluation := folder.read_json(LAST_EVALUATION)) else []
    elif lines:
        changes = [int(change.partition(":")[0]) for change in settings["goal_changes"]]
        history = sections.History(lines, record.get("parent", {}).get("episodes", 0), changes)
        parts += [
            _tiles(history, settings["evaluation.train"], settings["evaluation.every"]),
            sections.success(history),
        ]
        parts += [sections.curriculum(history), sections.competence(history)]
        if evaluation := folder.read_json(LAST_EVALUATION):
            first = folder.read_json(FIRST_EMBEDDINGS)
            parts += [
                sections.reliability(evaluation),
                sections.embeddings(history, first, evaluation) if first else "",
            ]
            parts += [sections.transcripts(evaluation)]
    if settings["sampler"] == "self-regulated" or folder.has(AUDIT):
        parts.insert(3, _decisions(folder))
    parts.append(_record(record, summary or {}))
    folder.write(REPORT, document(title, parts))
    return folder.path / REPORT


def document(title: str, parts: Iterable[str]) -> str:
    """A whole page around pieces of HTML."""
    style = resources.files(__package__).joinpath("style.css").read_text(encoding="utf-8")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)} · magellax</title><style>{style}</style></head>"
        f"<body><main>{''.join(parts)}</main></body></html>\n"
    )


def _decisions(folder: RunFolder) -> str:
    entries = list(read_lines(folder, AUDIT))
    if not entries:
        return sections.section("Decisions", f"{AUDIT} is missing or empty, so there are none to show.")
    try:
        return timeline.regulation(entries)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"an entry of {folder.path / AUDIT} cannot be read ({error!r}); restore the file") from error


def _heading(title: str, settings: Mapping[str, Any], last: Line, *, finished: bool) -> str:
    shown = {name: settings[name] for name in ("env", "goals", "model", "sampler", "learner", "seed")}
    shown |= {"goal changes": ", ".join(settings["goal_changes"]) or None, "branch of": settings["branch_from"]}
    chips = "".join(
        f"<li>{name} <b>{escape(str(value))}</b></li>" for name, value in shown.items() if value is not None
    )
    status = "No evaluation yet."
    if last:
        status = f"{last['episodes']:,} episodes and {last['env_steps']:,} steps in {duration(last['seconds'])}."
    if not finished:
        status += f" Unfinished: the run is set to reach {settings['episodes']:,} episodes."
    name = f'<p class="brand">magellax run</p><h1>{escape(title)}</h1>'
    return f'<header>{name}<p>{status}</p><ul class="chips">{chips}</ul></header>'


def _tiles(history: sections.History, episodes_each: int, every: int) -> str:
    last = history.lines[-1]
    categories = [name for name in history.colors if name != IMPOSSIBLE and f"success/train/{name}" in last]
    unmastered = "not mastered" if episodes_each >= MASTERY_EPISODES else "evaluations too small to judge mastery"
    tiles = (
        f'<div style="border-color:{history.colors[name]}">{escape(name)}: success'
        f"<b>{last[f'success/train/{name}']:.0%}</b>"
        f"<small>{unmastered if episodes is None else f'mastered at {episodes:,} episodes'}</small></div>"
        for name, episodes in mastered_at(history.lines, categories, episodes_each, every).items()
    )
    return f'<div class="tiles">{"".join(tiles)}</div>'


def _record(record: Mapping[str, Any], summary: Line) -> str:
    def table(title: str, rows: Iterable[tuple[str, Any]]) -> str:
        cells = "".join(f"<tr><th>{escape(name)}</th><td>{escape(str(value))}</td></tr>" for name, value in rows)
        return f"<details><summary>{title}</summary><table>{cells}</table></details>"

    facts = record["versions"] | {"devices": ", ".join(record["devices"])}
    facts |= {f"parent {name}": value for name, value in record.get("parent", {}).items()}
    facts |= {name: summary[name] for name in ("compile_seconds", "state_digest") if name in summary}
    tables = table("Settings", record["settings"].items()), table("Versions and hardware", facts.items())
    return sections.section("Record", "What it takes to repeat this run.", *tables)
