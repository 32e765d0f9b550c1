"""The rows that every source yields, and the rules by which their text is cleaned and their columns are found."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from magellax.experiments.formatting import quoted
from magellax.experiments.goals.settings import TextSettings

Warn = Callable[[str], None]

TEXT_NAMES = ("text", "goal", "goals", "prompt", "prompts", "problem", "question", "instruction", "mission")
GROUP_NAMES = ("group", "category", "problem_type", "family", "topic")
# Each of these serves only where no other column does, nor one before it.
_SPARE_TEXT_NAMES = (
    *("messages", "conversations", "conversation"),
    *("question_stem", "query", "input", "ctx", "sentence", "premise"),
)
DATA_SOURCE = "data_source"

# Joiners and direction marks stay inside a text, as some scripts and emoji are spelled with them.
_INVISIBLE = {0xA0: " ", 0x202F: " ", 0xAD: None, 0x200B: None, 0x2060: None, 0xFEFF: None}
_ANSI_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_EDGES = "\0\x1a\u200e\u200f\u202a\u202c \t\n"


class Row(NamedTuple):
    source: str  # with the unit of `number`, as in "goals.csv, line"
    number: int
    cells: dict[str, Any]


def clean(text: str) -> str:
    """Normalizes accents (NFC), spaces and line ends, and strips the ends, so that texts that look alike are equal."""
    if not (text.isascii() and text.isprintable()):
        text = _ANSI_COLOUR.sub("", text.replace("\r\n", "\n").replace("\r", "\n"))
        text = unicodedata.normalize("NFC", text.translate(_INVISIBLE))
    return text.strip().strip(_EDGES)


def name_key(name: str) -> str:
    """Removes letter case, spacing and punctuation, so that "Problem Type:" matches problem_type."""
    return re.sub(r"[\W_]+", "", clean(name).casefold()) or name.strip()


def find_columns(names: Sequence[str], *wanted: str) -> list[str]:
    """Returns the `names` that match, in the order of `wanted`. If only one is wanted, its exact spelling wins."""
    if len(wanted) == 1 and names.count(wanted[0]) == 1:
        return [wanted[0]]
    keys = list(map(name_key, names))
    return [name for one in map(name_key, wanted) for name, key in zip(names, keys, strict=True) if key == one]


def choose_columns(place: str, names: Sequence[str], settings: TextSettings) -> tuple[str, str | None]:
    """Returns the text column, and the group column if there is one."""
    # Alpaca's text is its instruction, input and output in one.
    is_alpaca = len(find_columns(names, "text", "instruction", "output")) == 3
    usual = [["instruction"] if is_alpaca else TEXT_NAMES, *zip(_SPARE_TEXT_NAMES)]
    text = one_column(place, names, "--text.column", *(list(zip(settings.text_columns)) or usual))
    if settings.group_column or (settings.group_column is None and find_columns(names, *GROUP_NAMES, DATA_SOURCE)):
        wanted = [[settings.group_column]] if settings.group_column else [GROUP_NAMES, [DATA_SOURCE]]
        return text, one_column(place, names, "--text.group-column", *wanted)
    return text, None


def one_column(place: str, names: Sequence[str], flag: str, *choices: Sequence[str]) -> str:
    """Returns the only column that matches the first of `choices` that any does. `flag` is how a user names it."""
    found = next(filter(None, (find_columns(names, *wanted) for wanted in choices)), [])
    if len(found) > 1:
        raise ValueError(f"{place}: both {found[0]!r} and {found[1]!r} could be meant; rename one, or set {flag}")
    if not found:
        raise ValueError(
            f"{place}: no column is named {' or '.join(choices[0][:2])}, among "
            f"{', '.join(quoted(name) for name in names[:20] if name.strip()) or 'none'}; "
            f"name the column with {flag} or, in a table, put a header above the goals"
        )
    return found[0]
