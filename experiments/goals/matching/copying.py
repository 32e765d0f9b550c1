"""What a completion copies from its question. Saying the question again answers nothing."""

import re
from functools import lru_cache
from itertools import pairwise

CHAT_TOKEN = r"<\|\w+\|>|\[/?INST\]|<(?:start|end)_of_turn>"
_BREAK = re.compile(rf"((?:(?<=[.?!])(?<!\b[A-Ja-j]\.)\s|\n|{CHAT_TOKEN})\s*)")  # but not after "B."
_OPTION = re.compile(r"(?i)\W*[A-J][.):]\s")
_ANSWERS = re.compile(r"(?i)answer(?: is|:)|\\boxed\{[^}]|####")


def without_copies(completion: str, question: str, answer: str, *, lone: bool) -> str:
    """Removes each sentence of the question, with the lines and sentences that follow it in both texts.

    Without `lone`, one sentence alone is a copy only if it is the last, as an example may show "It is true."
    """
    sentences, pairs = _read(question)
    sentences = {key: sentence for key, sentence in sentences.items() if key not in _key(answer)}
    alone = sentences if lone else list(sentences)[-1:]
    parts = _BREAK.split(completion)
    keys = ["", *map(_key, parts[::2]), ""]
    is_copy = False
    for i, (before, key, after) in enumerate(zip(keys, keys[1:], keys[2:], strict=False)):
        is_copy = (is_copy and (before, key) in pairs) or key in alone or (key in sentences and (key, after) in pairs)
        if is_copy:
            parts[2 * i] = ""
    completion = "".join(parts)
    for sentence in sentences.values() if lone else ():  # also within a longer one
        completion = completion.replace(sentence, "")
    return completion


@lru_cache(maxsize=256)
def _read(question: str) -> tuple[dict[str, str], set[tuple[str, str]]]:
    """A question's sentences by their keys, and the keys of each two lines or sentences in a row."""
    parts = [part.strip() for part in _BREAK.split(question)[::2] if _key(part)]
    prose = (part for part in parts if len(re.findall(r"\b[^\W\d_]{2,} ", part)) > 1 or part.endswith("?"))
    sentences = [part for part in prose if not _OPTION.match(part) and not _ANSWERS.search(part)]
    # A reply may rightly end as a worked example before the last sentence does.
    last = max((i for i, part in enumerate(parts) if part in sentences[-1:]), default=0)
    pairs = (pair for i, pair in enumerate(pairwise(parts)) if i >= last or not _ANSWERS.search(pair[1]))
    return {_key(part): part for part in sentences}, {(_key(first), _key(second)) for first, second in pairs}


def _key(text: str) -> str:
    return "".join(text.casefold().split()).strip(".?!:*\"'")
