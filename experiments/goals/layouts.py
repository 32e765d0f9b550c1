"""Puts a goal together from the columns of its record: by a usual layout, or by the user's template."""

import ast
import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from magellax.experiments.chat import is_chat, message_text, unanswered, with_usual_roles, without_nulls
from magellax.experiments.formatting import quoted
from magellax.experiments.goals.entries import (
    DATA_SOURCE,
    Entry,
    Problem,
    choose_columns,
    clean,
    find_columns,
    name_key,
)
from magellax.experiments.goals.options import Options, are_shown, lettered, read_options
from magellax.experiments.goals.settings import TextSettings

# The columns that join the text column, in the order in which they are posed.
_BEFORE = ("instruction", "context", "passage", "article", "paragraph", "story", "body", "premise")
_AFTER = ("question", "input", "hypothesis")
_OPTIONS = ("choices", "options", "answer_choices", "endings")
_SYSTEM, _TOOLS = ("system", "system_prompt", "system_message"), ("tools", "functions")
_REFERENCES = ("answers", "output", "response", "completion", "target")
_ONE_OPTION = re.compile(r"(?:option|choice|ending|sol)(\d)|(?:option|choice|answer|op)([a-j])")
_PASSAGE = re.compile(r".{40}|.*\s.*[.?!]\Z", re.DOTALL)  # too much to be in another text by chance
_WORD = re.compile(r"\d+|[^\W\d]+")
# What NumPy writes around an array, or else the end of a value, and any gap that it leaves for a comma.
_NUMPY = re.compile(
    r"""(?:array|np\.\w+)(?=\()|,\s*dtype=[^)]*"""
    r"""|('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[\w.]+|[\]})])(\s+(?=[^\s,:\]})]))?"""
)
_SURROGATE = re.compile("[\ud800-\udfff]")


class Layout:
    """What each column is for, in records that have these `names`."""

    def __init__(self, place: str, names: Sequence[str], settings: TextSettings) -> None:
        self.settings = settings
        self._fields = {field: _column(place, names, field) for field in settings.fields}
        self._text, *group = (names[column] for column in choose_columns(place, names, settings))
        self._group = group[0] if group else None
        self._by_source = settings.group_column is None and bool(find_columns(group, None, [DATA_SOURCE]))
        main = list(self._fields.values()) or [self._text]
        taken = {*main, *group, name_key(settings.answer_column or "")}
        free = [] if settings.verbatim else [name for name in names if not taken & {name, name_key(name)}]

        def named(usual: Sequence[str]) -> list[str]:
            return [free[column] for name in usual for column in find_columns(free, None, [name])]

        self._system, self._tools, self._history = named(_SYSTEM), named(_TOOLS), named(["history"])
        self._references = named(_REFERENCES)
        free = [] if self._fields else free
        self._before = named(_BEFORE)
        # Beside a whole problem, a question is another version of it.
        self._after = named(_AFTER if find_columns([self._text], None, _BEFORE) else _AFTER[1:])
        self._options, self._one_each = named(_OPTIONS)[:1], _option_columns(free)
        self._parts = [*self._before, *self._after, *self._options, *self._one_each.values()]
        self.read = (*main, *self._parts, *self._system, *self._tools, *self._history)
        # Only the whole record shows whether bare letters name options.
        self.columns = list(dict.fromkeys(names if self._one_each else [*self.read, *group]))

    def entry(self, unit: str, number: int, record: Mapping[str, Any], *, whole: bool) -> Entry:
        """With `whole`, the entry has its problem."""
        try:
            prompt, options = self._filled(record) if self._fields else self._joined(record)
            chat, tools = self._conversation(record, prompt)
            text = _goal_text(chat, tools) if _text(prompt).strip() else ""
            group = None if self._group is None else clean(_text(_whole_number(record[self._group])))
        except ValueError as error:
            raise ValueError(f"{unit} {number}: {error}") from None
        if not whole:
            return Entry(unit, number, text, group, self._by_source)
        read = tuple(name for name in self.read if options or name not in self._one_each.values())
        problem = Problem({**record, "prompt": prompt}, chat, tools, options, read, self._answers(record))
        return Entry(unit, number, text, group, self._by_source, problem)

    def _answers(self, record: Mapping[str, Any]) -> dict[str, Any]:
        """Returns what a data set for supervised training has its model write, such as a chat's last reply."""
        found = {
            name: _spans(record[name]) if name_key(name) == "answers" else record[name] for name in self._references
        }
        chat = with_usual_roles(_parsed(record[self._text]))
        if chat and is_chat(chat) and len(unanswered(chat)) < len(chat):
            found["last reply"] = message_text(chat[-1])
        return found

    def _joined(self, record: Mapping[str, Any]) -> tuple[Any, Options]:
        """Returns the text column's text or chat, with the other parts around the text or the user's last message."""
        cell, listed = record[self._text], None
        chat = cell if self.settings.verbatim else with_usual_roles(_parsed(cell))
        if isinstance(chat, Mapping) and "stem" in chat:  # ARC keeps the options inside the question
            cell, listed = chat["stem"], chat.get("choices")
        elif cell in ("cause", "effect") and self._before:  # COPA's whole question
            cell = f"What was the {cell}?"
        prompt = unanswered(chat) if chat and is_chat(chat) else _text(cell)
        if not self._parts and not listed:
            return prompt, {}
        shown = _text(prompt)
        before, after = (_missing(record, names, shown) for names in (self._before, self._after))
        one_each = {} if _are_operands(record, self._one_each, shown) else self._one_each
        listed = listed or {label: record[name] for label, name in one_each.items()}
        options = read_options(cell := _parsed(record[self._options[0]]) if self._options else listed)
        if not options and cell:
            names = [*self._options, *one_each.values()]
            after += _missing(record, names, shown) if names else [_part(cell)]
        elif (asked := "\n".join([shown, *before, *after])).strip() and not are_shown(options, asked):
            after.append(lettered(options))
        if not before and not after:
            return prompt, options
        if isinstance(prompt, str):
            return "\n\n".join(filter(str.strip, [*before, prompt, *after])), options
        if not prompt or prompt[-1].get("role") != "user" or not isinstance(prompt[-1].get("content"), str):
            raise ValueError(f"no text from the user ends this chat, to take {self._parts[0]!r}; write it in the chat")
        return [*prompt[:-1], {**prompt[-1], "content": "\n\n".join([*before, prompt[-1]["content"], *after])}], options

    def _filled(self, record: Mapping[str, Any]) -> tuple[str, Options]:
        values, options = {}, Options()
        for field, name in self._fields.items():
            cell = record[name]
            for key in () if name_key(field) == name_key(name) else field.split(".")[1:]:
                if not isinstance(cell, Mapping) or key not in cell:
                    raise ValueError(f"{name} has no key {key!r}; correct text.prompt_template")
                cell = cell[key]
            own = read_options(_parsed(cell)) if find_columns([field.rpartition(".")[2]], None, _OPTIONS) else {}
            values[field], options = lettered(own) or _part(cell), own or options
        return self.settings.filled(values) if any(values.values()) else "", options

    def _conversation(self, record: Mapping[str, Any], prompt: Any) -> tuple[Any, Any]:
        """Returns the prompt after its system message and earlier turns, if it has any, and its tools."""
        if not (self._system or self._history or self._tools):
            return prompt, None
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        earlier = [{"role": "system", "content": text} for text in _missing(record, self._system, _text(prompt))]
        for name in self._history:
            earlier += _history(_parsed(record[name]))
        tools = next((without_nulls(_parsed(record[name])) for name in self._tools if _part(record[name])), None)
        return [*earlier, *turns] if earlier else prompt, tools or None


def _goal_text(chat: Any, tools: Any) -> str:
    """The text that names a goal. It has any tools and calls of them, as goals may differ only in those."""
    calls = [] if isinstance(chat, str) else [turn["tool_calls"] for turn in chat if turn.get("tool_calls")]
    return clean(_text(chat)) if tools is None else clean("\n".join([_text(chat), *map(_part, [*calls, tools])]))


def _column(place: str, names: Sequence[str], field: str) -> str:
    found = find_columns(names, field, ()) or find_columns(names, field.partition(".")[0], ())
    if len(found) != 1:
        raise ValueError(
            f"{place}: text.prompt_template has {{{field}}}, which is not one of the columns "
            f"{', '.join(map(quoted, names[:20]))}; correct it, or double braces that are text"
        )
    return names[found[0]]


def _option_columns(names: Sequence[str]) -> dict[str, str]:
    """Finds columns such as option_a or choice1, or else A, B and so on, by their labels."""
    keys = {name_key(name): name for name in names}
    found = {match[1] or match[2]: name for key, name in keys.items() if (match := _ONE_OPTION.fullmatch(key))}
    found = found or {label: keys[label] for label in takewhile(keys.__contains__, "abcdefghij")}
    return dict(sorted(found.items())) if len(found) > 1 else {}


def _are_operands(record: Mapping[str, Any], columns: Mapping[str, str], shown: str) -> bool:
    """Says whether columns with bare letters hold, say, the terms of a sum, and not options."""
    if not columns or any(len(name) > 1 for name in columns.values()) or ("A" in columns.values() and len(columns) > 2):
        return False
    others = (cell for name, cell in record.items() if name not in columns.values() and isinstance(cell, str))
    if any(name_key(one) in columns for one in others):
        return False
    words = {word for name in columns.values() for word in _WORD.findall(_part(record[name]))}
    in_text = words <= set(_WORD.findall(shown))
    return (in_text or len(columns) < 4) if all(map(str.isdigit, words)) else (in_text and len(columns) < 3)


def _missing(record: Mapping[str, Any], names: Sequence[str], shown: str) -> list[str]:
    """Returns the cells that `shown` does not have already. A few words count only if they stand apart."""
    apart = {"", shown.partition("\n")[0], *shown.strip().split("\n\n")}
    parts = (_part(record[name]) for name in names)
    return [part for part in parts if part not in apart and not (part in shown and _PASSAGE.match(part))]


def _spans(cell: Any) -> Any:
    """Reads the texts of answers that, as in SQuAD, come with their places in a passage."""
    if isinstance(found := _parsed(cell), list):
        return [one.get("text") if isinstance(one, Mapping) else one for one in found]
    return found.get("text") if isinstance(found, Mapping) else found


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


def _parsed(cell: Any) -> Any:
    """A table holds a list or a mapping as text: in JSON or, from pandas, in Python's or NumPy's notation."""

    def literal(text: str) -> Any:
        return ast.literal_eval(_NUMPY.sub(lambda match: f"{match[1]}," if match[2] else match[1] or "", text))

    for parse in (json.loads, literal) if isinstance(cell, str) and cell.startswith(("[", "{")) else ():
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(cell)
    return cell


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
