"""A table as LaTeX, in which every cell stays text. It needs the package booktabs."""

from collections.abc import Iterable

from magellax.experiments.formatting import printable
from magellax.experiments.pages.parts import Table, plain_cell

_MAX_LETTERS = 32  # a column with a longer cell wraps
_NAMED = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "<": "less", ">": "greater", "|": "bar"}
_ESCAPES = str.maketrans(
    {letter: f"\\text{name}{{}}" for letter, name in _NAMED.items()}
    | {letter: f"\\{letter}" for letter in "&%$#_{}"}
    # A row that starts with [ or * would be read as an argument of the line break before it. The rest form ligatures.
    | {letter: f"{{{letter}}}" for letter in "[*`'"}
    | {"-": "-{}", '"': "{\\ttfamily\\char34}", "±": "$\\pm$", "·": "$\\cdot$"}
)


def as_latex(table: Table) -> str:
    header, *rows = [list(map(plain_cell, cells)) for cells in (table.header, *table.rows)]
    longest = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    columns = "".join("l" if letters <= _MAX_LETTERS else "p{0.4\\linewidth}" for letters in longest)
    lines = [f"\\begin{{tabular}}{{{columns}}}", "\\toprule", _row(header), "\\midrule", *map(_row, rows)]
    return "\n".join([*lines, "\\bottomrule", "\\end{tabular}", ""])


def escaped(text: str) -> str:
    return printable(text).translate(_ESCAPES)


def _row(cells: Iterable[str]) -> str:
    return " & ".join(map(escaped, cells)) + " \\\\"
