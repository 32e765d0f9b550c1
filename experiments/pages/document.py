"""A report as one HTML page, with nothing to fetch. All of a report's text is escaped here and in `charts`."""

import json
from collections.abc import Iterable, Mapping
from html import escape
from importlib import resources
from typing import Any
from urllib.parse import quote

from magellax.experiments.pages.charts import as_svg
from magellax.experiments.pages.parts import (
    Cell,
    Chart,
    Fold,
    Page,
    Part,
    Replay,
    Row,
    Section,
    Table,
    Transcript,
    cell_text,
)


def document(page: Page) -> str:
    title = escape(page.title)
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{title} · magellax</title><style>{_resource('style.css')}</style></head><body><main>"
        f'<header><p class="brand">magellax {page.kind}</p><h1>{title}</h1><p>{escape(page.about)}</p></header>'
        f"{as_html(page.parts)}</main></body></html>\n"
    )


def as_html(parts: Iterable[Part]) -> str:
    return "".join(map(_part, parts))


def _part(part: Part) -> str:
    match part:
        case Section(title, about, parts):
            return f"<section><h2>{escape(title)}</h2><p>{escape(about)}</p>{as_html(parts)}</section>"
        case Fold(title, parts, shown, ""):
            return f"<details{' open' * shown}><summary>{escape(title)}</summary>{as_html(parts)}</details>"
        case Fold(title, parts, shown, badge, note):
            badge = f'<span class="badge" data-badge="{escape(badge)}">{escape(badge)}</span>'
            summary = f"<summary>{badge}{escape(title)}<small>{escape(note)}</small></summary>"
            return f'<details class="episode"{" open" * shown}>{summary}{as_html(parts)}</details>'
        case Table(names, rows):
            head = "".join(f"<th>{escape(name)}</th>" for name in names)
            body = "".join(f"<tr>{''.join(map(_cell, cells))}</tr>" for cells in rows)
            return f'<div class="results"><table><tr>{head}</tr>{body}</table></div>'
        case Transcript(steps):
            return f"<ol>{''.join(map(_step, steps, steps.values()))}</ol>"
        case Replay(world):
            return _replay(world)
        case Row():
            return _row(part)


def _row(row: Row) -> str:
    """Charts that all have the same series share a legend."""
    shared = len({tuple(one.name for one in chart.series) for chart in row.charts}) == 1
    figures = (
        f"<figure><figcaption>{escape(chart.title)}<small>{escape(chart.note)}</small></figcaption>"
        f"{as_svg(chart, row.colors)}{'' if shared else _legend([chart], row.colors)}</figure>"
        for chart in row.charts
    )
    return f'{_legend(row.charts, row.colors) if shared else ""}<div class="figures">{"".join(figures)}</div>'


def _legend(charts: Iterable[Chart], colors: Mapping[str, str]) -> str:
    styles = {one.name: "dotted" if one.dashed else "solid" for chart in charts for one in chart.legend}
    items = (
        f'<li><i style="border-top:3px {style} var(--{colors[name]})"></i>{escape(name)}</li>'
        for name, style in styles.items()
    )
    return f'<ul class="legend">{"".join(items)}</ul>'


def _cell(cell: Cell) -> str:
    if not isinstance(cell, list):
        return f"<td>{escape(cell_text(cell))}</td>"
    links = (f'<a href="{quote(path, errors="surrogateescape")}">{escape(text)}</a>' for text, path in cell)
    return f"<td>{' '.join(links)}</td>"


def _step(number: int, step: Mapping[str, Any]) -> str:
    closing = f"\n{escape(step['closing'])}" if "closing" in step else ""
    text = f"<pre>{escape(step['prompt'])} <b>{escape(step['action'])}</b>{closing}</pre>"
    notes = [*step["candidates"], *([f"reward {step['reward']:g}"] if step.get("reward") else [])]
    return f'<li value="{number}">{text}<small>{escape(" · ".join(notes))}</small></li>'


def _replay(world: Mapping[str, Any]) -> str:
    data = json.dumps(world, separators=(",", ":")).replace("<", "\\u003c")  # so that no text can close the script
    return (
        '<div id="replay"><p class="controls"><button data-move="-1">Back</button><button data-play>Play</button>'
        '<button data-move="1">Next</button><input type="range" value="0" aria-label="Step"><output></output></p>'
        '<div class="stage"><svg role="img" aria-label="The map"></svg><ol></ol></div></div>'
        "<noscript>The replay needs JavaScript.</noscript>"
        f'<script type="application/json" id="world">{data}</script><script>{_resource("replay.js")}</script>'
    )


def _resource(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
