"""Whether a completion's final answer is the right one. The right answer's kind decides how all of it is compared."""

import re
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Literal, NamedTuple, cast

from magellax.experiments.goals.matching import finding
from magellax.experiments.goals.matching.copying import CHAT_TOKEN, without_copies
from magellax.experiments.goals.matching.finding import HEDGE, QUALIFIER, STATES, final_answers
from magellax.experiments.goals.matching.formulas import are_equal
from magellax.experiments.goals.matching.notation import SCALES, UNITS, Number, bare, plain, read_number

_MONTH = r"(?i)\b(?:jan|febr)uary|\b(?:march|april|may|june|july|august|october|(?:sept|nov|dec)ember)\b"
_DIGITS_AS_TEXT = r"\d+(?::\d+)+(?: ?[apAP]\.?[mM])?|\d+([-/.])\d+(?:\1\d+)+|\[?-?[\d.]+(?:,? -?[\d.]+|,-?[\d.]+)+\]?"
_GRAMMAR = (  # what a sentence has and a list of other answers lacks
    r"the|an?|of|in|on|at|to|for|by|with|from|as|is|are|was|were|ha[sd]|have|its?|this|that|i|you|we|they|s?he|(?<=')s"
)
_REASON = re.compile(  # where the explanation of an answer starts
    r"(?i),? \(?(?:because|since)\b|, (?:as|which|it|so)\b"
    rf"|(?: - |\. | \(|, (?=the |an? ))(?=[^\s,]+ [^\s,]+ [^\s,]+ ?\w)(?=[^.)]{{0,200}}\b(?:{_GRAMMAR})\b)"
)
_WORKING = re.compile(r"\d ?(?:[-+*/x]|\\times) *\d[\d.,]* ?=|\d[^\n.]{0,200}[.\n]\s?[A-Z]|\b(?:is|are) -?[\d.,/]+\Z")
_CODE = r"[A-Z](?:-[A-Z])+|\d+-\d+|(?:[a-zA-Z]+\d+){2,}[a-zA-Z]*"  # such as A-B-C, 1990-1995 or a1b2
_NAMED_UNITS = r"celsius|fahrenheit|kelvin|joule|newton|watt|volt|ohm|amp|hertz|pascal"  # often with a capital
_FACTORS = {3, 7, 12, 16, 24, 36, 52, 60, 365, 1440, 3600, 5280, *(10**power for power in range(1, 7))}  # between units
_ASKED_SCALE = re.compile("|".join(word for word, value in SCALES.items() if value > 1 and len(word) > 3))
_OPPOSITES = {"yes": "no", "no": "yes", "true": "false", "false": "true"}
_ENORMOUS = re.compile(r"\^[{( ]*\d+[ )}]*\^[{( ]*\d|\^[{( ]*\d{5}|\d{5}!|!\W*!\W*!|!\)!|[({]{8}")


class RightAnswer(NamedTuple):
    text: str  # without the working around it
    kind: Literal["number", "formula", "letter", "verdict", "text"]
    prose: str  # the whole cell, if `text` is only the last value in its sentences


def is_right(answer: str, completion: str, question: str = "") -> bool:
    """Whether the final answer of `completion` is `answer`, and is not copied from `question`."""
    right, kind, prose = read_answer(answer)
    if prose and list(map(_items, final_answers(completion, finding.passages))) == [_items(prose)]:
        return True
    completion = without_copies(completion, question, right, lone=kind in ("number", "formula"))
    if kind == "letter":
        return _chosen(completion, finding.letters) == {right.casefold()}
    if kind == "verdict":
        return _is_verdict(right.casefold(), completion)
    if kind == "text":
        return bool(right) and _is_text(right, completion, question)
    given = final_answers(completion, finding.numbers if kind == "number" else finding.terms)
    if not given or sum(map(len, given)) > 1000 + 4 * len(right):
        return False
    stated, value = given[0].rpartition("=")[2], right.rpartition("=")[2]
    if _spelling(stated) in _expressions(question) and _symbols(stated, kind) != _symbols(value, kind):
        return False  # such as the 6/8 that was to be simplified
    if kind == "formula":
        if _is_latex(answer) or re.search(r"[=<>(\[]", right) or ", " not in right:
            return _is_formula(right, given)
        listed = ", ".join(dict.fromkeys(final_answers(completion, finding.terms, in_order=True)))
        wanted, items = right.split(", "), re.split(r",? and |, ?", listed)
        return len(wanted) == len(items) and all(map(_is_formula, wanted, ([item] for item in items)))
    scale = _ASKED_SCALE.search(question)  # "How many dozen?" "7 dozen" is 7
    return _is_number(right, given) or bool(scale and _is_number(right, [one.replace(scale[0], "") for one in given]))


def is_any_right(answers: Sequence[str], completion: str, question: str = "") -> bool:
    """Where the answers are an option's letter and its text, a completion that names a letter is judged by that."""
    options = [answer for answer in answers if read_answer(answer).kind == "letter"]
    if options and any(_chosen(completion, finding.letters)):
        answers = options
    return any(is_right(answer, completion, question) for answer in answers)


def stated_answer(completion: str, like: Sequence[str]) -> str:
    """A completion's final answer, of the same kind as one of `like`. It is "" if there is none, or several."""
    spans = {
        "letter": finding.letters,
        "verdict": finding.verdicts,
        "number": finding.numbers,
        "formula": finding.terms,
    }
    kinds = {read_answer(answer).kind for answer in like} or {"text"}
    for kind in (kind for kind in (*spans, "text") if kind in kinds):
        if kind in ("letter", "verdict"):
            given = _chosen(completion, spans[kind]) - {""}
        else:
            given = set(map(bare, final_answers(completion, spans.get(kind, finding.passages))))
        if kind == "number":
            right = next(text for text, own, _ in map(read_answer, like) if own == kind)
            given = {_value_alone(one, cast(Number, read_number(right.rpartition("=")[2]))) for one in given}
        if given:
            return given.pop() if len(given) == 1 else ""
    return ""


def accepts(answer: str, other: str) -> bool:
    """Whether a file's `answer` pays for its `other` answer, written in a box."""
    return is_right(answer, rf"\boxed{{{read_answer(other).text}}}")


def are_different(one: str, other: str) -> bool:
    """Whether two answers cannot be spellings of one. Only numbers, letters and verdicts show that."""
    first, second = read_answer(one), read_answer(other)
    if first.kind != second.kind or first.kind in ("text", "formula"):
        return False
    for a, b in ((first.text, second.text), (second.text, first.text)):
        exact, rounded = read_number(a), read_number(b)
        if ("." in b and _rounds_to(a, b)) or (exact and rounded and _are_conversions(exact, rounded)) or accepts(a, b):
            return False
    return True


@lru_cache(maxsize=4096)  # a group shares its answer
def read_answer(answer: str) -> RightAnswer:
    """Reads a file's answer, which may be a worked solution."""
    text, prose = plain(answer), ""
    if marked := finding.marked_answers(answer):
        text = ", ".join(dict.fromkeys(marked)) if "\\boxed" in answer else _REASON.split(marked[-1])[0]
    elif len(re.findall(r"\b[A-Za-z]{2,} (?=[a-z]{2})", text)) > 1 and _WORKING.search(text):
        text, prose = ", ".join(final_answers(text, finding.terms)) or text, text
    text = bare(text)
    if letter := re.fullmatch(r"\(?([A-Za-z])\)?|\(?([A-J])(?:\) .+|[.:] -?\d\S*(?: \w+)?)", text):
        return RightAnswer(letter[1] or letter[2], "letter", prose)
    if text.casefold() in ("yes", "no", "true", "false"):
        return RightAnswer(text, "verdict", prose)
    is_latex = _is_latex(answer)
    number = read_number(re.sub(r"\A(?:[a-zA-Z] ?|(?:[^a-zA-Z<>!]|\\times| x )+)=", "", text))
    is_list = is_latex and re.fullmatch(r"-?[1-9]\d*,(?:\d\d?|\d{4,})", text) and "{,}" not in answer
    capitals = (word.lower().removesuffix("s") for word in re.findall(r"\b[A-Z][a-z]{2,}", text))
    is_name = any(not re.match(_NAMED_UNITS, word) and _is_unknown(word) for word in capitals)  # as "12 Angry Men" is
    if number and len(number.units) < 4 and not (is_list or is_name or re.search(rf"{_MONTH}|\A0\d{{3}}", text)):
        return RightAnswer(text, "number", prose)
    return RightAnswer(text, "formula" if _looks_like_formula(text, is_latex=is_latex) else "text", prose)


def _is_latex(answer: str) -> bool:
    return bool(re.search(r"\$.*\$|\\[a-z(\[]", answer, re.DOTALL))


def _is_unknown(word: str) -> bool:
    """Whether a word is neither a unit nor a scale such as "million"."""
    return word not in UNITS and read_number(f"1 {word}") == (1, False, False, (word,))


def _looks_like_formula(text: str, *, is_latex: bool) -> bool:
    if re.fullmatch(_CODE, text) and not is_latex:
        return False
    if re.fullmatch(_DIGITS_AS_TEXT, text):  # a time, a date or a list. In LaTeX, a list is a set of solutions
        return is_latex and "," in text
    if re.search(r"\\[a-zA-Z{]", text):
        return True
    has_words = re.search(r"(?<!\{)\b(?!sqrt|sin|cos|tan|log|exp|abs|inf|and\b)[^\W\d_]{3}", _without_unit(text))
    has_signs = re.search(r"[\w)] ?(?:[-+*/^_=<>]|[<>!]=) ?[-\w({]|\d[a-z!(]|[(\[{|].{0,80}\d|\A-[a-z]|[a-z]\(", text)
    return not has_words and bool(has_signs or (is_latex and re.search(r"\d\D|\D\d", text)))


def _chosen(completion: str, spans: finding.Spans) -> set[str]:
    """The choices that a completion ends with. A box may go on with its option's text; one with no choice gives ""."""
    chosen = set()
    for given in final_answers(completion, spans):
        given = re.sub(r"(?i)\A(?:option|choice) ", "", bare(given).lstrip("([{ ")).rstrip("]}")
        opens_with_one = any(start == 0 for start, _ in spans(given))
        chosen |= set((opens_with_one and final_answers(f"Answer: {given}", spans)) or [""])
    return {choice.casefold() for choice in chosen}


def _is_verdict(right: str, completion: str) -> bool:
    """Yes stands for true, unless the completion also says false: "It is false. Did I check? Yes." """
    chosen = _chosen(completion, finding.verdicts)
    alike = {"yes", "true"} if right in ("yes", "true") else {"no", "false"}
    is_plain = right in chosen or not re.search(rf"(?i)\b{_OPPOSITES[right]}\b", finding.spoken(completion))
    return bool(chosen) and chosen <= alike and is_plain


def _is_text(right: str, completion: str, question: str) -> bool:
    wanted, text = _items(right), finding.spoken(completion)
    given = final_answers(completion, finding.passages)
    if given and all(_states(wanted, one, text) for one in given):
        return True
    if turned := re.fullmatch(r"([^\n]{1,200}?) ((?:is|are|was|were) [^\n.]+)\.?", text):  # "Paris is the capital."
        asked = re.search(rf"(?i)\b(?:what|which|who)(?: \w+)? {re.escape(turned[2])}\?", question)
        return bool(asked) and _items(turned[1]) == wanted
    return "\n" in text and _items(finding.opening_answer(completion)) == wanted


def _states(wanted: list[str], given: str, text: str) -> bool:
    """The answer may be followed by its reason, or end a sentence, as in "The capital is Paris, because"."""
    if _items(given) == wanted:
        return True
    stated = _REASON.split(given)[0]
    unlabelled = re.split(r"[a-z]:\s", stated, maxsplit=1)[-1]
    ending = STATES.split(unlabelled, maxsplit=1)[-1]
    frame = unlabelled.removesuffix(ending).strip()  # "It is", which must not go on to say another answer too
    rivals = re.findall(rf"(?im)\b{re.escape(frame)}\s+(\w+)(?:\.|$)", text) if frame else []
    is_hedged = HEDGE.search(given) or any(_items(rival) != wanted for rival in rivals)
    return not is_hedged and wanted in map(_items, (stated, unlabelled, ending))


def _items(text: str) -> list[str]:
    """Words, numbers and signs in their order, without case or what only separates them."""
    text = bare(text).casefold().replace("\\{", "{").replace("\\}", "}")
    if not re.search(r"\w", text):
        return list(text.replace(" ", ""))
    text = re.sub(r"\A(?:the|an?) (?=[a-z]{2})|\A[\[(](?=.*[])]\Z)|(?<=\w)!\Z|(?<=\b[a-z])\.|\.0+\b", "", text)
    items = re.findall(r"-?\d+(?:\.\d+)*(?![a-z]{3})|[^\W_]+|[^\s,;.\"'()\[\]_-]", re.sub(r"(?<=\w)-", " ", text))
    return [item for item in items if item != "and"] or items


def _value_alone(given: str, wanted: Number) -> str:
    """Where the right answer has no unit, neither `18 eggs` nor `$18 a day` differs from `18`."""
    first, *others = _numbers_in(given, wanted) or [None]
    return given if wanted.units or first is None or others else f"{float(first.value):.12g}" + "%" * first.percent


def _is_number(right: str, given: list[str]) -> bool:
    wanted = read_number(right.rpartition("=")[2])
    assert wanted is not None
    if re.fullmatch(r"-?\d+(?:,\d\d?|(?: \d{3})+)", right) and _items(", ".join(given)) == _items(right):
        return True  # `3,5` and `1 200` may be lists, too
    stated = [number for one in given for number in _numbers_in(one, wanted) or [None]]
    first, *others = stated
    if first is None:
        return False
    others = [other for other in others if not (other and _are_conversions(first, other))]
    return all(number is not None and _same_number(wanted, number) for number in [first, *others])


def _numbers_in(given: str, wanted: Number) -> list[Number | None]:
    """What an answer states after its working, with None for anything that is not a written-out number."""
    *sides, last = re.split(r"=|\\approx", given)
    # A bare number is no working, so it must be the last side, rounded or as a percentage. `17 = 18` is two tries.
    for side in filter(re.compile(r" ?-?\d[\d.,]* ?").fullmatch, sides):
        if not (_rounds_to(side, last) or _rounds_to(last, side) or _rounds_to(f"{side} hundred", last)):
            return [None]
    given = re.sub(r"(?s)\A.*(?<![_{])\d[^,=]*(?<![<>!])=", "", given) if " or " not in given else given
    given = re.sub(r"(\A|, | or | and )(?:(?!, | or | and ).)*(?<![<>!])=", r"\1", given).strip(" |")
    exact, _, rounded = given.rpartition("\\approx")
    before, after = read_number(exact), read_number(rounded)
    if before and after:  # either side of 1/3 ≈ 0.33 may be the right one, but 12 ≈ 13 is not two tries
        return [after if _rounds_to(exact, rounded) and _same_number(wanted, after) else before]
    if QUALIFIER.search(rounded) or re.search(r"\d!", rounded):
        return [None]
    if after:
        return [None if HEDGE.search(rounded) else after]
    parts = (part for span in finding.numbers(rounded) for part in re.split(r",\s", rounded[slice(*span)]))
    return list(map(read_number, parts))


def _rounds_to(exact: str, rounded: str) -> bool:
    long, short = read_number(exact), read_number(rounded)
    return bool(long and short and round(long.value, len(re.sub(r"\A[^.]*|\D", "", rounded))) == short.value)


def _are_conversions(one: Number, other: Number) -> bool:
    units = {number.units[0] for number in (one, other) if number.units}
    small, large = sorted((abs(one.value), abs(other.value)))
    return len(units & UNITS.keys()) == 2 and any(small * factor == large for factor in _FACTORS)


def _same_number(wanted: Number, given: Number) -> bool:
    if given.quotient and not wanted.quotient and wanted.value.denominator == 1 and abs(wanted.value) > 1:
        return False  # 84/4 is a sum that was not worked out
    if {*wanted.units} - {*given.units} and {*given.units} - {*wanted.units}:
        return False  # each has a word that the other lacks, as "5 km north" and "5 km south" do
    values = [given.value]
    if wanted.percent and not given.percent:
        values.append(given.value * 100)
    elif given.percent and not wanted.percent:
        values = [given.value / 100] * (abs(wanted.value) <= 1) + values * (abs(wanted.value) >= 1)
    # As in math-verify, six decimals stand for a number that has more.
    slack = 0 if wanted.value.denominator == 1 else min(abs(wanted.value) / 10**5, Fraction(1, 2 * 10**6))
    return any(abs(value - wanted.value) <= slack for value in values)


def _is_formula(right: str, given: list[str]) -> bool:
    if _spelling(", ".join(given)) == _spelling(right):
        return True
    parts = (_without_unit(re.sub(r"\A(?:[A-Za-z]{2,},?\s){2,}", "", bare(one))) for one in given)
    right, stated = _without_unit(right), ", ".join(dict.fromkeys(parts))
    if (_ENORMOUS.search(stated) and not _ENORMOUS.search(right)) or re.search(r"\bnot\b", " ".join(given)):
        return False
    if re.fullmatch(r"-?0?\.(?:0+|0{6}\d+)", stated):
        return False  # math-verify rounds to six decimals, so this would equal every tiny answer
    return are_equal(*(text.replace("°", r"^\circ").replace("%", r"\%") for text in (right, stated)))


def _without_unit(text: str) -> str:
    def kept(unit: re.Match[str]) -> str:
        word = unit[1].removesuffix("s")
        is_unit = word in UNITS or (len(word) > 3 and _is_unknown(word))
        return "" if is_unit else unit[0]

    return re.sub(r"(?<=[\d})a-z]) ([a-z]{2,})(?: [a-z]{2,}){0,2}(?:\^\{?[23]\}?|/[a-z]+)?\Z", kept, text)


def _spelling(text: str) -> str:
    text = re.sub(r"\\frac\{(-?\w+)\}\{(\w+)\}", r"(\1/\2)", _without_unit(bare(text)))
    return re.sub(r"\A(-?)\((-?\w+/\w+)\)\Z", r"\1\2", re.sub(r"(?<!\d) | (?!\d)|\{(\w)\}", r"\1", text))


def _symbols(text: str, kind: str) -> list[str]:
    """What an answer is written with, in any order."""
    text = re.sub(r"(?<=\d),(?=\d{3})|\.0+\b", "", _spelling(text))
    return sorted(re.findall(r"[\d.]+" if kind == "number" else r"[\d.]+|[a-zA-Z]+", text))


@lru_cache(maxsize=256)
def _expressions(question: str) -> set[str]:
    text = plain(re.sub(CHAT_TOKEN, "\n", question))
    return {_spelling(side) for span in finding.terms(text) for side in text[slice(*span)].split("=")}
