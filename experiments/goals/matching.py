"""Whether a completion's final answer is a given one. Equality of numbers and formulas is math-verify's."""

import re
import threading
from functools import lru_cache
from typing import Any

_SECONDS = 5  # for SymPy to parse or to compare
_MARKS = [  # the surest first
    re.compile(pattern, re.IGNORECASE | re.DOTALL)
    for pattern in (
        r"<answer>(.*?)</answer>",
        r"\\boxed\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}",
        r"####\s*([^\n]+)",
        r"answer(?: is\b:?|\**:)[\s*]*([^\n]+)",
    )
]
_NUMBER = r"-?(?:\\d?frac\{\d+\}\{\d+\}|(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:/\d+)?)"
_OPERATOR = r"\s*(?:[-+*/^\u00d7\u00f7]|\\times|\\cdot|\\div|plus|minus|times)\s*"
# A number with any operands around it, and with any variable, root or factorial that is attached.
_TERM = re.compile(rf"{_NUMBER}(?:{_OPERATOR}{_NUMBER}|!(?=\s*$)|[a-z]\b|\\(?:sqrt|pi))*(?:\s*[+*\u00d7]\s*$)?")
_TEXT = re.compile(r"[^\W\d_]+(?:[ '-][^\W\d_]+)*|\d+(?:[ :]\d+)+|\d{4}-\d\d-\d\d")  # words, lists, times and dates


def is_right(answer: str, completion: str) -> bool:
    wanted = _marked(answer) or answer
    completion = completion.rpartition("</think>")[2].strip()
    marked = _marked(completion)
    given, gold = _plain(marked or completion.rpartition("\n")[2]), _plain(wanted)
    if given == gold:
        return True
    if _TEXT.fullmatch(gold) and not re.fullmatch(r"[a-z]+[-'][a-z]", gold):  # x-y is a formula
        # SymPy would read these as products or quotients. A marked answer may go on, as in "B) 42" or "no, because".
        return marked is not None and bool(re.match(rf"\(?{re.escape(gold)}[).,;]", given))
    if re.fullmatch(_NUMBER, gold):
        # math-verify would work out "87 + 26", and so reward a copy of the question.
        terms = _TERM.findall(_plain(marked.rpartition("=")[2]) if marked else completion.rstrip("!"))
        number = terms[0 if marked else -1] if terms else ""
        return bool(re.fullmatch(_NUMBER, number)) and _equal(_boxed(gold), _boxed(number))
    is_worked = wanted == answer and (len(answer.split()) > 8 or "$" in answer)
    return _equal(answer if is_worked else _boxed(wanted), _boxed(marked) if marked else completion)


def require_verifier() -> Any:
    try:
        import math_verify
    except ImportError as error:
        raise ValueError(
            "matching answers needs math-verify: pip install 'magellax[math]', or give --reward"
        ) from error
    return math_verify


def _marked(text: str) -> str | None:
    """The last answer under the surest kind of mark that the text has."""
    for mark in _MARKS:
        if found := mark.findall(text):
            return _marked(found[-1]) or found[-1].strip()
    return None


def _plain(text: str) -> str:
    text = re.sub(r"\\text\{(.*?)\}", r"\1", text).replace("\\$", "").replace("{,}", ",").replace("\\%", "%")
    return re.sub(r"(?<!\d)!$", "", " ".join(text.casefold().split()).lstrip("*$\"' ").rstrip(".%*$\"' "))


def _boxed(text: str) -> str:
    return "\\boxed{" + text.rstrip(".").strip("*$ ") + "}"


def _equal(gold: str, given: str) -> bool:
    return bool(require_verifier().verify(_parsed(gold), _parsed(given), timeout_seconds=_timeout()))


@lru_cache(maxsize=4096)  # a group shares its answer
def _parsed(text: str) -> list[Any]:
    return require_verifier().parse(text, parsing_timeout=_timeout())


def _timeout() -> int | None:
    """math-verify's limit is an alarm signal, which only the main thread gets."""
    return _SECONDS if threading.current_thread() is threading.main_thread() else None
