"""The default reward for a file of problems: whether a completion's final answer is the file's."""

import re
import threading
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from magellax.experiments.chat import message_text
from magellax.experiments.goals.entries import find_columns

ANSWER_NAMES = ("answer", "reward_model.ground_truth", "ground_truth", "solution")  # the first that a file has

_SECONDS = 5  # for SymPy to parse or to compare
_MARKED = re.compile(
    r"<answer>(.*?)</answer>|\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}|(?:####|answer(?: is)?:|answer is)[ \t*]*([^\n]+)",
    re.IGNORECASE | re.DOTALL,
)


def answer_column(rows: Sequence[Mapping[str, Any]], given: str | None) -> tuple[str, ...] | None:
    """Returns the column, and any keys below it, that first has a value. Dots separate those in `given`."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    for name in ANSWER_NAMES if given is None else (given,):
        for first, *keys in ([name], name.split(".")):
            for column in find_columns(columns, first, ()):
                if any(answers_in(row, (columns[column], *keys)) for row in rows):
                    return columns[column], *keys
    return None


def answers_in(row: Mapping[str, Any], path: Sequence[str]) -> list[str]:
    """A list in the cell holds several answers that are all right."""
    value: Any = row
    for key in path:
        value = value.get(key) if isinstance(value, Mapping) else None
    listed = value if isinstance(value, list) else [value]
    return [str(one) for one in listed if isinstance(one, str | int | float) and one == one and str(one).strip()]


def match_answers(path: Sequence[str], /, completions: Sequence[Any], **columns: Sequence[Any]) -> list[float]:
    """A reward function: 1 for a right final answer, and otherwise 0."""
    texts = (one if isinstance(one, str) else message_text(one[0]) for one in completions)
    wanted = (answers_in({path[0]: cell}, path) for cell in columns[path[0]])
    return [float(any(is_right(one, text) for one in answers)) for answers, text in zip(wanted, texts, strict=True)]


def is_right(answer: str, completion: str) -> bool:
    """Words are compared as text, and mathematics by math-verify."""
    wanted, given = _marked(answer), _marked(completion)
    if _plain(wanted or answer) == _plain(given or completion.strip().rpartition("\n")[2]):
        return True
    if _plain(wanted or answer).replace(" ", "").isalpha() and len(wanted or answer) > 2:
        return False  # SymPy would read a word as a product, and find its anagrams equal
    is_worked = wanted is None and (len(answer.split()) > 8 or "$" in answer)
    gold = _parsed(answer if is_worked else f"\\boxed{{{wanted or answer}}}")
    return bool(require_verifier().verify(gold, _parsed(_boxed(completion)), timeout_seconds=_timeout()))


def require_verifier() -> Any:
    try:
        import math_verify
    except ImportError as error:
        raise ValueError(
            "matching answers needs math-verify: pip install 'magellax[math]', or give --reward"
        ) from error
    return math_verify


def _marked(text: str) -> str | None:
    """The last answer that is marked as one."""
    found = _MARKED.findall(text)
    if not found:
        return None
    inner = "".join(found[-1]).strip()
    return _marked(inner) or inner


def _boxed(completion: str) -> str:
    """math-verify knows boxes and phrases, but not tags."""
    tagged = re.findall(r"<answer>(.*?)</answer>", completion, re.DOTALL)
    return f"\\boxed{{{tagged[-1].strip().strip('$')}}}" if tagged and "boxed" not in tagged[-1] else completion


def _plain(text: str) -> str:
    return " ".join(re.sub(r"\\text\{(.*?)\}", r"\1", text).casefold().split()).strip("*$\"' ").rstrip(".!*")


@lru_cache(maxsize=4096)  # a group shares its answer
def _parsed(text: str) -> list[Any]:
    return require_verifier().parse(text, parsing_timeout=_timeout())


def _timeout() -> int | None:
    """math-verify's limit is an alarm signal, which only the main thread gets."""
    return _SECONDS if threading.current_thread() is threading.main_thread() else None
