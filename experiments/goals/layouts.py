"""Puts a goal together from the columns of its row: by a usual layout, or by the user's template."""

import ast
import contextlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from magellax.experiments.chat import is_chat, message_text, unanswered, with_usual_roles, without_nulls
from magellax.experiments.formatting import quoted
from magellax.experiments.goals.options import Options, are_shown, lettered, read_options
from magellax.experiments.goals.rows import DATA_SOURCE, Row, choose_columns, clean, find_columns, name_key, one_column
from magellax.experiments.goals.settings import TextSettings

# The columns that join the text column, in the order in which they are posed.
_BEFORE = ("instruction", "context", "passage", "article", "paragraph", "story", "body", "premise")
_AFTER = ("question", "input", "hypothesis")
_OPTIONS = ("choices", "options", "answer_choices", "endings")
_SYSTEM, _TOOLS = ("system", "system_prompt", "system_message"), ("tools", "functions")
_ONE_OPTION = re.compile(r"(?:option|choice|ending|sol)(\d)|(?:option|choice|answer|op)([a-j])")
_PASSAGE = re.compile(r".{40}|.*\s.*[.?!]\Z", re.DOTALL)  # too much to be in another text by chance
_WORD = re.compile(r"\d+|[^\W\d]+")
# What NumPy writes around an array, or else the end of a value, and any gap that it leaves for a comma.
_NUMPY = re.compile(
    r"""(?:array|np\.\w+)(?=\()|,\s*dtype=[^)]*"""
    r"""|('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[\w.]+|[\]})])(\s+(?=[^\s,:\]})]))?"""
)
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(slots=True)
class Goal:
    """One goal, with its place in its source."""

    source: str  # with the unit of `number`, as in "goals.csv, line"
    number: int
    text: str
    group: str | None = None  # None where the source has no group column, and "" in an empty cell of one
    by_source: bool = False  # whether the group is only the data set that the goal came from

    @property
    def place(self) -> str:
        return f"{self.source} {self.number}"


@dataclass(slots=True, kw_only=True)
class Problem(Goal):
    """A goal with all that its source says of it."""

    row: dict[str, Any]  # every column, and as "prompt" the text or chat that a reward function is given
    chat: Any  # that text or chat, after any system message and earlier turns from other columns
    tools: Any
    options: Options
    used: set[str]  # the columns that make up the goal and its group
    reply: str | None  # the last message of a chat, if it is the assistant's


def lay_out(rows: Iterable[Row], settings: TextSettings, *, whole: bool = False) -> Iterator[Any]:
    """Yields each row's `Goal` or, with `whole`, its `Problem`."""
    layouts: dict[tuple[str, ...], Layout] = {}
    for row in rows:
        if (names := tuple(row.cells)) not in layouts:
            layouts[names] = Layout(f"{row.source} {row.number}", names, settings)
        try:
            yield layouts[names].goal(row, whole=whole)
        except ValueError as error:
            raise ValueError(f"{row.source} {row.number}: {error}") from None


class Layout:
    """What each column is for, in rows that have these `names`."""

    def __init__(self, place: str, names: Sequence[str], settings: TextSettings) -> None:
        self.settings = settings
        flag = "--text.prompt-template, in which braces that are text are doubled,"
        self._fields = {one: one_column(place, names, flag, [one], one.split(".")[:1]) for one in settings.fields}
        self.text, self._group = choose_columns(place, names, settings)
        self._by_source = settings.group_column is None and name_key(self._group or "") == name_key(DATA_SOURCE)
        main = [*self._fields.values(), self.text, *filter(None, [self._group])]
        taken = {*main, name_key(settings.answer_column or "")}
        free = [] if settings.verbatim else [name for name in names if not taken & {name, name_key(name)}]
        self._system, self._tools = find_columns(free, *_SYSTEM), find_columns(free, *_TOOLS)
        self._history = find_columns(free, "history")
        free = [] if self._fields else free
        self._before = find_columns(free, *_BEFORE)
        # Beside a whole problem, a question is another version of it.
        self._after = find_columns(free, *_AFTER if find_columns([self.text], *_BEFORE) else _AFTER[1:])
        self._options, self._one_each = find_columns(free, *_OPTIONS)[:1], _option_columns(free)
        self._parts = [*self._before, *self._after, *self._options, *self._one_each.values()]
        self._used = {*main, *self._parts, *self._system, *self._tools, *self._history}
        self._is_alone = not self._fields and self._used == {*main}  # the text column is all of a goal
        # Only the whole row shows whether bare letters name options.
        self.columns = [name for name in names if self._one_each or name in self._used]

    def goal(self, row: Row, *, whole: bool) -> Goal:
        cells = row.cells
        group = None if self._group is None else clean(_text(_whole_number(cells[self._group])))
        if self._is_alone and not whole and isinstance(cell := cells[self.text], str) and cell[:1] not in "[{":
            return Goal(row.source, row.number, clean(_text(cell)), group, self._by_source)  # saves a fifth of a read
        prompt, options = self._filled(cells) if self._fields else self._joined(cells)
        chat, tools = self._conversation(cells, prompt)
        text = _goal_text(chat, tools) if _text(prompt).strip() else ""
        goal = row.source, row.number, text, group, self._by_source
        if not whole:
            return Goal(*goal)
        used = self._used if options or not self._one_each else self._used - {*self._one_each.values()}
        turns = with_usual_roles(parsed(cells[self.text]))
        reply = message_text(turns[-1]) if is_chat(turns) and len(unanswered(turns)) < len(turns) else None
        cells = cells | {"prompt": prompt}
        return Problem(*goal, row=cells, chat=chat, tools=tools, options=options, used=used, reply=reply)

    def _joined(self, cells: Mapping[str, Any]) -> tuple[Any, Options]:
        """Returns the text column's text or chat, with the other parts around the text or the user's last message."""
        cell, listed = cells[self.text], None
        chat = cell if self.settings.verbatim else with_usual_roles(parsed(cell))
        if isinstance(chat, dict) and "stem" in chat:  # ARC keeps the options inside the question
            cell, listed = chat["stem"], chat.get("choices")
        elif cell in ("cause", "effect") and self._before:  # COPA's whole question
            cell = f"What was the {cell}?"
        prompt = unanswered(chat) if chat and is_chat(chat) else _text(cell)
        if not self._parts and not listed:
            return prompt, {}
        shown = _text(prompt)
        before, after = (_missing(cells, names, shown) for names in (self._before, self._after))
        one_each = {} if _are_operands(cells, self._one_each, shown) else self._one_each
        listed = listed or {label: cells[name] for label, name in one_each.items()}
        options = read_options(cell := parsed(cells[self._options[0]]) if self._options else listed)
        if not options and cell:
            names = [*self._options, *one_each.values()]
            after += _missing(cells, names, shown) if names else [_part(cell)]
        elif (asked := "\n".join([shown, *before, *after])).strip() and not are_shown(options, asked):
            after.append(lettered(options))
        if not before and not after:
            return prompt, options
        if isinstance(prompt, str):
            return "\n\n".join(filter(str.strip, [*before, prompt, *after])), options
        if not prompt or prompt[-1].get("role") != "user" or not isinstance(prompt[-1].get("content"), str):
            raise ValueError(f"no text from the user ends this chat, to take {self._parts[0]!r}; write it in the chat")
        return [*prompt[:-1], {**prompt[-1], "content": "\n\n".join([*before, prompt[-1]["content"], *after])}], options

    def _filled(self, cells: Mapping[str, Any]) -> tuple[str, Options]:
        values, options = {}, Options()
        for field, name in self._fields.items():
            cell = cells[name]
            for key in () if name_key(field) == name_key(name) else field.split(".")[1:]:
                if not isinstance(cell, Mapping) or key not in cell:
                    raise ValueError(f"{name} has no key {key!r}; correct text.prompt_template")
                cell = cell[key]
            own = read_options(parsed(cell)) if find_columns([field.rpartition(".")[2]], *_OPTIONS) else {}
            values[field], options = lettered(own) or _part(cell), own or options
        return self.settings.filled(values) if any(values.values()) else "", options

    def _conversation(self, cells: Mapping[str, Any], prompt: Any) -> tuple[Any, Any]:
        """Returns the prompt after its system message and earlier turns, if it has any, and its tools."""
        if not (self._system or self._history or self._tools):
            return prompt, None
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        earlier = [{"role": "system", "content": text} for text in _missing(cells, self._system, _text(prompt))]
        for name in self._history:
            earlier += _history(parsed(cells[name]))
        tools = next((without_nulls(parsed(cells[name])) for name in self._tools if _part(cells[name])), None)
        return [*earlier, *turns] if earlier else prompt, tools or None


def _goal_text(chat: Any, tools: Any) -> str:
    """The text that names a goal. It has any tools and calls of them, as goals may differ only in those."""
    calls = [] if isinstance(chat, str) else [turn["tool_calls"] for turn in chat if turn.get("tool_calls")]
    return clean(_text(chat)) if tools is None else clean("\n".join([_text(chat), *map(_part, [*calls, tools])]))


def _option_columns(names: Sequence[str]) -> dict[str, str]:
    """Finds columns such as option_a or choice1, or else A, B and so on, by their labels."""
    keys = {name_key(name): name for name in names}
    found = {match[1] or match[2]: name for key, name in keys.items() if (match := _ONE_OPTION.fullmatch(key))}
    found = found or {label: keys[label] for label in takewhile(keys.__contains__, "abcdefghij")}
    return dict(sorted(found.items())) if len(found) > 1 else {}


def _are_operands(cells: Mapping[str, Any], columns: Mapping[str, str], shown: str) -> bool:
    """Says whether columns with bare letters hold, say, the terms of a sum, and not options."""
    if not columns or any(len(name) > 1 for name in columns.values()) or ("A" in columns.values() and len(columns) > 2):
        return False
    others = (cell for name, cell in cells.items() if name not in columns.values() and isinstance(cell, str))
    if any(name_key(one) in columns for one in others):
        return False
    words = {word for name in columns.values() for word in _WORD.findall(_part(cells[name]))}
    in_text = words <= set(_WORD.findall(shown))
    return (in_text or len(columns) < 4) if all(map(str.isdigit, words)) else (in_text and len(columns) < 3)


def _missing(cells: Mapping[str, Any], names: Sequence[str], shown: str) -> list[str]:
    """Returns the cells that `shown` does not have already. A few words count only if they stand apart."""
    apart = {"", shown.partition("\n")[0], *shown.strip().split("\n\n")}
    parts = (_part(cells[name]) for name in names)
    return [part for part in parts if part not in apart and not (part in shown and _PASSAGE.match(part))]


def _history(cell: Any) -> list[Any]:
    """Reads earlier turns: messages, or pairs of a question and its reply."""
    if not _part(cell) and not is_chat(cell):
        return []
    if is_chat(chat := with_usual_roles(cell)):
        return list(chat)
    if isinstance(cell, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in cell):
        turns = (zip(("user", "assistant"), pair, strict=True) for pair in cell)
        return [{"role": role, "content": _text(text)} for pair in turns for role, text in pair]
    return [{"role": "system", "content": _part(cell)}]


def parsed(cell: Any) -> Any:
    """A table holds a list or a mapping as text: in JSON or, from pandas, in Python's or NumPy's notation."""
    for parse in (json.loads, _literal) if isinstance(cell, str) and cell.startswith(("[", "{")) else ():
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(cell)
    return cell


def _literal(text: str) -> Any:
    return ast.literal_eval(_NUMPY.sub(lambda match: f"{match[1]}," if match[2] else match[1] or "", text))


def _part(cell: Any) -> str:
    """Converts any cell to text: a list of texts to lines, and other structures to JSON."""
    if isinstance(cell, list) and all(isinstance(one, str) for one in cell):
        cell = "\n".join(cell)
    elif is_chat(chat := with_usual_roles(cell)):
        cell = unanswered(chat)
    elif isinstance(cell, list | dict):
        cell = json.dumps(cell, ensure_ascii=False, default=str) if cell else ""
    return _text(cell).rstrip().lstrip("\r\n")  # code keeps its indentation


def _whole_number(cell: Any) -> Any:
    return int(cell) if isinstance(cell, float) and cell.is_integer() else cell  # pandas may write the group 1 as 1.0


def _text(cell: Any) -> str:
    """Converts a string, a number or chat messages to text."""
    if not isinstance(cell, str):
        cell = "\n".join(map(message_text, cell)) if is_chat(cell) else cell
        if isinstance(cell, list | dict | bytes):
            raise ValueError(f"{quoted(str(cell))} is not text; choose another column")
        cell = "" if cell is None or cell != cell else str(cell)  # pandas writes an empty cell as NaN
    if not cell.isascii() and _SURROGATE.search(cell):
        raise ValueError(f"{quoted(cell)} holds half of a character; correct its \\u escape")
    return cell
