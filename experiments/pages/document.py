"""A report as one HTML page, with nothing to fetch."""

from collections.abc import Iterable
from html import escape
from importlib import resources
from urllib.parse import quote

from magellax.experiments.pages import charts
from magellax.experiments.pages.parts import Cell, Drawing, Fold, Legend, Page, Part, Row, Section, Table


def document(page: Page) -> str:
    style = resources.files(__package__).joinpath("style.css").read_text(encoding="utf-8")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(page.title)} · magellax</title><style>{style}</style></head>"
        f"<body><main>{as_html(page.parts)}</main></body></html>\n"
    )


def header(kind: str, title: str, about: str, more: str = "") -> str:
    name = f'<p class="brand">magellax {kind}</p><h1>{escape(title)}</h1>'
    return f"<header>{name}<p>{escape(about)}</p>{more}</header>"


def as_html(parts: Iterable[Part]) -> str:
    return "".join(map(_part, parts))


def _part(part: Part) -> str:
    match part:
        case Section(title, about, parts):
            return f"<section><h2>{escape(title)}</h2><p>{escape(about)}</p>{as_html(parts)}</section>"
        case Fold(title, parts, shown):
            return f"<details{' open' * shown}><summary>{escape(title)}</summary>{as_html(parts)}</details>"
        case Row(each):
            return f'<div class="figures">{"".join(map(charts.figure, each))}</div>'
        case Drawing(svg):
            return f'<div class="plot">{svg}</div>'
        case Legend(series):
            return charts.legend(series)
        case Table(names, rows):
            head = "".join(f"<th>{escape(name)}</th>" for name in names)
            body = "".join(f"<tr>{''.join(map(_cell, cells))}</tr>" for cells in rows)
            return f'<div class="results"><table><tr>{head}</tr>{body}</table></div>'
    return part


def _cell(cell: Cell) -> str:
    if isinstance(cell, str):
        return f"<td>{escape(cell)}</td>"
    links = (f'<a href="{quote(path, errors="surrogateescape")}">{escape(text)}</a>' for text, path in cell)
    return f"<td>{' '.join(links)}</td>"
