"""A table as LaTeX, in which every cell stays text. It needs the packages booktabs and graphicx."""

import re
from collections.abc import Iterable

from magellax.experiments.formatting import printable
from magellax.experiments.pages.parts import Table, cell_text

_MAX_LETTERS = 32  # a column with a longer cell wraps
_NAMED = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "<": "less", ">": "greater", "|": "bar"}
_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi circ pi rho varsigma sigma tau upsilon"
)
_MATHS = {chr(0x3B1 + number): name for number, name in enumerate([*_GREEK.split(), "phi", "chi", "psi", "omega"])}
_MATHS |= dict(zip("ΔΣΩ±·≤≥≠≈→∞", "Delta Sigma Omega pm cdot leq geq neq approx to infty".split(), strict=True))  # noqa: SIM905
_ESCAPES = str.maketrans(
    {letter: f"\\text{name}{{}}" for letter, name in _NAMED.items()}
    | {letter: f"\\{letter}" for letter in "&%$#_{}"}
    # A row that starts with [ or * would be read as an argument of the line break before it. The rest form ligatures.
    | {letter: f"{{{letter}}}" for letter in "[*`'"}
    | {"-": "-{}", '"': "{\\ttfamily\\char34}"}
    | {letter: f"$\\{name}$" for letter, name in _MATHS.items()}
)


def as_latex(table: Table) -> str:
    header, *rows = [list(map(cell_text, cells)) for cells in (table.header, *table.rows)]
    longest = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    columns = "".join("l" if letters <= _MAX_LETTERS else "p{0.4\\linewidth}" for letters in longest)
    lines = [f"\\begin{{tabular}}{{{columns}}}", "\\toprule", _row(header), "\\midrule", *map(_row, rows)]
    shrink = "\\resizebox{\\ifdim\\width>\\linewidth\\linewidth\\else\\width\\fi}{!}{%"  # only a table that is too wide
    return "\n".join([shrink, *lines, "\\bottomrule", "\\end{tabular}}", ""])


def escaped(text: str) -> str:
    return re.sub(r"(?<![^ =}])-\{\}(?=\d)", "$-$", printable(text).translate(_ESCAPES))  # a minus sign


def _row(cells: Iterable[str]) -> str:
    return " & ".join(map(escaped, cells)) + " \\\\"
