"""The options of a multiple-choice problem: how a file lists them, and which of them its answer means."""

import re
from collections.abc import Callable, Mapping, Sequence
from string import ascii_uppercase as LETTERS
from typing import Any

from magellax.experiments.formatting import quoted

Options = dict[str, str]  # each option's text, under the file's label for it, or else under its letter

_LABEL = r"\(?([A-Za-z]) ?[).:]\s*"  # as in "A)", "(b) " or "C. "


def read_options(cell: Any) -> Options:
    """Reads a list, labels with their texts, or one string with labels or separators. Anything else has no options."""
    pairs: list[tuple[Any, Any]] = []
    if isinstance(cell, str):
        texts = next((cell.split(mark) for mark in "\n|;" if mark in cell), [])
        pairs = _labelled(cell, r"[\s,;|]+") or (list(zip(LETTERS, texts, strict=False)) if all(texts) else [])
    elif isinstance(cell, Mapping) and all(isinstance(cell.get(key), list) for key in ("label", "text")):
        pairs = list(zip(cell["label"], cell["text"], strict=True))
    elif isinstance(cell, Mapping):
        pairs = list(cell.items())
    elif isinstance(cell, list) and all(isinstance(one, Mapping) for one in cell):
        pairs = [(one.get("label"), one.get("text")) for one in cell]
    elif isinstance(cell, list) and len(cell) <= len(LETTERS):
        labelled = _labelled("\0".join(map(str, cell)), "\0")
        pairs = labelled if len(labelled) == len(cell) else list(zip(LETTERS, cell, strict=False))
    options = {str(label).upper(): "" if text is None or text != text else str(text).strip() for label, text in pairs}
    while options and not options[last := next(reversed(options))]:  # a table pads a problem that has fewer
        del options[last]
    return options if 1 < len(options) <= len(LETTERS) and all(len(label) == 1 for label in options) else {}


def lettered(options: Options) -> str:
    return "\n".join(f"{letter}. {text}" for letter, text in zip(LETTERS, options.values(), strict=False))


def are_shown(options: Options, text: str) -> bool:
    """Says whether `text` already lists the options under their letters."""
    pairs = zip(LETTERS, options.values(), strict=False)
    return all(
        option in text and re.search(rf"(?i)\b{letter}\W{{1,4}}{re.escape(option)}", text) for letter, option in pairs
    )


def right_options(
    places: Sequence[str], options: Sequence[Options], answers: Sequence[list[str]], *, indices: bool
) -> list[list[str]]:
    """Returns each problem's right letters, then their texts. The answers must all name an option in one way.

    `indices` says that the answers are typed as integers, which count from 0 unless the file shows otherwise.
    """
    found = {
        name: [[read(answer.strip(), own) for answer in given] for own, given in zip(options, answers, strict=True)]
        for name, read in _READINGS.items()
    }
    fitting = {name: chosen for name, chosen in found.items() if not any(None in row for row in chosen)}
    if not fitting:
        name = min(found, key=lambda name: sum(None in row for row in found[name]))
        row = next(row for row, chosen in enumerate(found[name]) if None in chosen)
        raise ValueError(
            f"{places[row]}: the answer {quoted(', '.join(answers[row]))} is not the {name} of one of its options; "
            "write every answer as its option's letter, or rename a column that holds no options"
        )
    if "label" in fitting:
        fitting.pop("index from 0", None)
    if "label" in fitting or (indices and "index from 0" in fitting):
        fitting.pop("index from 1", None)
    (name, chosen), *others = fitting.items()
    for other, differing in others:
        for place, given, first, second in zip(places, answers, chosen, differing, strict=True):
            if first != second:
                raise ValueError(
                    f"{place}: the answer {quoted(given[0])} could be its option's {name} or its {other}; "
                    "write every answer as its option's letter"
                )
    return [_names(place, list(own.values()), row) for place, own, row in zip(places, options, chosen, strict=True)]


def _labelled(text: str, separator: str) -> list[tuple[str, str]]:
    """Splits a text at labels that run from A."""
    before, *pieces = re.split(rf"(?:^|{separator}){_LABEL}", text.strip())
    in_order = not before and LETTERS.startswith("".join(pieces[::2]).upper())
    return list(zip(pieces[::2], pieces[1::2], strict=True)) if in_order else []


def _by_label(answer: str, options: Options) -> int | None:
    """Reads "B", "(b)", "B. Paris", or a worked solution that ends in a boxed letter."""
    boxed = re.findall(r"\\boxed\{(?:\\text\w*\{)?\(?(\w)\b", answer)
    marked = re.fullmatch(r"\(?(\w)(?: ?[).:]\s*(.*))?", boxed[-1] if boxed else answer, re.DOTALL)
    if marked and (label := marked[1].upper()) in (labels := options if marked[1].upper() in options else LETTERS):
        index = list(labels).index(label)
        if index < len(options) and marked[2] in (None, "", list(options.values())[index]):
            return index
    return None


def _by_text(answer: str, options: Options) -> int | None:
    """Prefers an exact match. A spreadsheet may have changed the case, or written 4 as 4.0."""
    texts = list(options.values())
    alike = [index for index, text in enumerate(texts) if _plain(text) == _plain(answer)]
    return texts.index(answer) if answer in texts else alike[0] if len(alike) == 1 else None


def _by_index(first: int) -> Callable[[str, Options], int | None]:
    return lambda answer, options: {str(first + index): index for index in range(len(options))}.get(_plain(answer))


def _plain(text: str) -> str:
    return re.sub(r"\.0*$", "", text.casefold())


def _names(place: str, texts: list[str], chosen: list[Any]) -> list[str]:
    """An option that has a right one's text is right too. A text that is a letter would name another option."""
    right = list(dict.fromkeys(texts[index] for index in chosen))
    if len(right) > 1:
        raise ValueError(
            f"{place}: the answer lists several options, and each alone would earn 1; give --reward or, if all are "
            "needed, move the options into the problem's text and write one answer, as "
            f"{quoted(', '.join(LETTERS[index] for index in sorted(set(chosen))))}"
        )
    letters = [letter for letter, text in zip(LETTERS, texts, strict=False) if text in right]
    return letters + [text for text in right if not re.fullmatch(r"\W*[A-Za-z]?\W*", text)]


_READINGS = {"label": _by_label, "text": _by_text, "index from 0": _by_index(0), "index from 1": _by_index(1)}
