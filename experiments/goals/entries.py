"""The entry type that every format's reader yields, and their shared rules for cleaning text and choosing columns."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from magellax.experiments.formatting import quoted
from magellax.experiments.goals.options import Options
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


class Problem(NamedTuple):
    """All that a file says of one problem."""

    row: dict[str, Any]  # every column, and as "prompt" the text or chat that a reward function is given
    chat: Any  # that text or chat, after any system message and earlier turns from other columns
    tools: Any = None
    options: Options = {}  # noqa: RUF012  # each option's text, by its label
    read: tuple[str, ...] = ()  # the columns that the model reads
    references: dict[str, Any] = {}  # noqa: RUF012  # by column, what serves as the answer if the file names none


class Entry(NamedTuple):
    """One goal, with its place in its file."""

    source: str  # with the unit of `number`, as in "goals.csv, line"
    number: int
    text: str
    group: str | None = None  # None where the file has no group column, and "" in an empty cell of one
    by_source: bool = False  # whether the group is only the data set that the goal came from
    problem: Problem | None = None  # if asked for

    @property
    def place(self) -> str:
        return f"{self.source} {self.number}"


def clean(text: str) -> str:
    """Normalizes accents (NFC), spaces and line ends, and strips the ends, so that texts that look alike are equal."""
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if "\x1b" in text:
        text = _ANSI_COLOUR.sub("", text)
    if not text.isascii():
        text = unicodedata.normalize("NFC", text.translate(_INVISIBLE))
    return text.strip().strip(_EDGES)


def name_key(name: str) -> str:
    """Removes letter case, spacing and punctuation, so that "Problem Type:" matches problem_type."""
    return re.sub(r"[\W_]+", "", clean(name).casefold()) or name.strip()


def find_columns(names: Sequence[str], given: str | None, usual: Sequence[str]) -> list[int]:
    """Returns the indices of the columns named `given` or, with None, of those that have a `usual` name."""
    if given is not None and names.count(given) == 1:
        return [names.index(given)]
    wanted = set(map(name_key, usual if given is None else [given]))
    return [index for index, name in enumerate(names) if name_key(name) in wanted]


def named_column(names: Sequence[str], settings: TextSettings) -> str | None:
    """Returns the text column that the settings name: for a prompt template, its first."""
    if not (fields := settings.fields):
        return settings.column
    return fields[0] if find_columns(names, fields[0], ()) else fields[0].partition(".")[0]


def choose_columns(place: str, names: Sequence[str], settings: TextSettings) -> list[int]:
    """Returns the index of the text column, followed by that of the group column if there is one."""

    def choose(role: str, flag: str, given: str | None, usual: Sequence[str], spare: Sequence[str]) -> list[int]:
        found = next(filter(None, (find_columns(names, given, one) for one in (usual, *zip(spare)))), [])
        if len(found) > 1:
            both = " and ".join(repr(names[column]) for column in found)
            raise ValueError(f"{place}: the {role} could be in {both}; rename one, or choose with {flag}")
        if not found and (given is not None or role == "text"):
            raise ValueError(
                f"{place}: no column is named {given or ' or '.join(usual[:2])}, among "
                f"{', '.join(quoted(name) for name in names[:20] if name.strip()) or 'none'}; "
                f"name the {role}'s column with {flag} or, in a table, put a header above the goals"
            )
        return found

    # Alpaca's text is its instruction, input and output in one.
    is_alpaca = len(find_columns(names, None, ("text", "instruction", "output"))) == 3
    usual = ["instruction"] if is_alpaca else TEXT_NAMES
    text = choose("text", "--text.column", named_column(names, settings), usual, _SPARE_TEXT_NAMES)
    if settings.group_column == "":
        return text
    return text + choose("group", "--text.group-column", settings.group_column, GROUP_NAMES, [DATA_SOURCE])
