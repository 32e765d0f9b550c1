"""The HTML page around a report's sections."""

from collections.abc import Iterable
from html import escape
from importlib import resources


def document(title: str, parts: Iterable[str]) -> str:
    """A whole page around pieces of HTML."""
    style = resources.files(__package__).joinpath("style.css").read_text(encoding="utf-8")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)} · magellax</title><style>{style}</style></head>"
        f"<body><main>{''.join(parts)}</main></body></html>\n"
    )
