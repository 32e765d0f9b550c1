"""Finds a text's final answer. It is told what kind of value to look for, and never the right one."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple

from magellax.experiments.goals.matching.notation import BOLD, plain

Spans = Callable[[str], Iterable[tuple[int, int]]]  # where a text has values of one kind

_THINKING = r"(?:\w+:)?(?:think|thinking|thoughts?|reasoning|scratchpad)"
_OPENS_THINKING = re.compile(
    rf"(?i)<{_THINKING}>|\[THINK\]|<\|(?:begin_of|start)_{_THINKING}\|>"
    rf"|<\|channel\|?> ?(?:analysis|{_THINKING})(?: ?<\|message\|>)?"
)
_CLOSES_THINKING = re.compile(
    rf"(?i)</{_THINKING}>|\[/THINK\]|<\|end_(?:of_)?{_THINKING}\|>|<\|channel\|> ?final(?: ?<\|message\|>)?|<channel\|>"
)
_LONGEST = 20_000  # characters that are read, from the end

# The words that offer another answer, withdraw one, deny one, or give only a bound. Every pattern takes them from here.
_GUESS = r"maybe|perhaps|possibly|alternatively|otherwise|unless|it(?: is|'s) also|(?:could|might|may) (?:\w+ )?be"
_OR = rf"or|{_GUESS}"
_RETRACTION = r"actually|no, (?:it|wait)|i mean|(?:that|this)(?: is|'s| was) (?:wrong|incorrect|not right)"
_DENIAL = r"not|\w*n't|cannot|never|neither|nor|than|except|(?:anything|everything|all) but|twice"
_BOUND = r"at least|at most|up to|over|under|above|below|half of|double"
HEDGE = re.compile(rf"(?i)\b(?:{_OR}|{_RETRACTION})\b|\?")
QUALIFIER = re.compile(rf"(?i)\b(?:(?:{_DENIAL}|{_BOUND})\s[\s(]*[-\d\\]|or (?:more|less|fewer)|and a half|not\b)|\?")

_BOX = re.compile(r"(?:(?:(?<=, )|(?<=and )|(?<=or ))\w(?:_\{?\w\}?)? ?= ?)?(-?)\\(?:boxed|fbox) ?(\{)?|(?i:<answer>)")
_REMARK = r" (?:correct|consistent|unique|reasonable|based|verified)\b"
_SAYS = (  # the words that announce an answer
    r"(?im:(?:\b(?:(?:final_)?answers?|(?:correct|right|best) (?:option|choice))(?: to (?:the|this|your) \w+)?"
    rf"(?: (?:is|are|(?:would|should|must|will) be)\b(?!{_REMARK})"
    r"|[\s\"]?:|(?=\n))|final answer:[^\n\d]{1,100} is\b|####|^A:|答案[是为:])"
    r"[\s:]{0,9}(?:(?:about|approximately|therefore|thus|then|indeed|actually|option|choice),?\s){0,2})"
)
_SAID = re.compile(rf"{_SAYS}[\s\"'(]*\Z")
_DENIED = re.compile(rf"(?i)\b(?:{_DENIAL})(?: be| equal to| option)?[\s(]*\Z")
_BOUNDED = re.compile(rf"(?i)(?:\A|{_SAYS}|\bit is |\bit's )(?:{_BOUND})[\s(]*\Z")
_DISMISSED = re.compile(r"[.)]? is (?:wrong|incorrect|too|not (?:the|correct|right))")
_ALTERNATIVE = re.compile(rf"(?i)\W*(?:\w+\W+){{0,2}}(?:{_OR})\b[^.\n]{{0,25}}")
_DOUBT = re.compile(rf"(?i)\b(?:{_GUESS}|{_RETRACTION})")
_UNSETTLED = re.compile(rf"(?i)\?|\W*(?:(?:no|but|wait)\W+)*(?:{_OR}|and a half|{_RETRACTION})\b")
_CHECKS = re.compile(r"(?i)\W*actually,? let(?: me|'s| us)\b")
_SECOND_TRY = re.compile(r"(?i)(?:(?<!,) or(?: the answer is)?|answer is \w+\. the answer is)\W*\Z")
_WORD = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{2}")

# Around a choice that no mark announces: what makes it the text's own, and what only speaks of it.
_CONCLUDES = re.compile(
    r"(?i)\b(?:so|thus|hence|therefore|choose|pick|select|go with|is|it's|be),?(?: option)?[\s(]*\Z"
)
_ENDORSED = re.compile(
    r"\)? (?:is (?:the )?(?:correct|right|best|answer)(?: \w+)?|fits(?: best)?)(?=[.,!:\n]|\Z| because| since| as)"
)
_MENTIONED = re.compile(
    r"\)? (?!(?:because|since|as|and|or)\b)[a-z]{2}|[.):] [^\n.]{1,60}(?: is (?:wrong|incorrect)|\W no\b)"
)
STATES = re.compile(r"(?i)(?<!that )(?<!which )(?:\b(?:is|are|was|were|be)|\b(?:it|that)'s)\s")

_VERDICTS = r"(?:yes|no|true|false)\b"
_FUNCTIONS = r"sqrt|pi|sin|cos|tan|log|ln|exp|abs|inf"
_PROSE = re.compile(  # what is no part of a number or formula
    r"(?im:^#+\s(?![^\n]*answer)(?:\d+[.)] )?[a-z]{2}[^\n]*(?=\n)|^#+ \d+[.)] )"  # a heading
    r"|(?i:\b(?:step|part|case) \d+\b)|[-=]{1,2}>"
    rf"|(?<=[\w%] )\((?![^()]*\b(?:{_OR})\b)"
    r"(?:[^()\n]{0,80} [a-z]{3}[^()\n]{0,80}"
    r"|[\d.]+ ?(?:[-+*/x]|\\times) *[\d.]+)\)(?=[.,\n]|\Z)"  # an aside
    rf"|(?<![\\a-zA-Z\d{{_^])(?!(?:{_FUNCTIONS})\b)(?!(?<=[-+=] )[a-z]{{2}}\b)"
    r"[a-zA-Z]{2}[a-zA-Z\d]*(?:\^\{?[23]\}?|[-/'][a-z]+|-(?=\d))*"  # a word
    r"|\b[aAI](?:'[a-z]+|(?=\s(?:\d|[a-z]{2})|\.\.))|[^\x00-\x7f\d°€£¥₹\u0370-\u03ff]"  # "a", "I" and other scripts
    r"|(?<! ):(?!\d)|[.;!]{1,3}(?!\S)|[\n?#\"]|(?<=\d)(?:[-/]| - )(?!sqrt)(?=[a-z]{3})"  # punctuation
)
_UNIT = re.compile(
    r"(?: (?:feet|foot|ft|hours?|minutes?|pounds?|dollars?)(?: and)? \d+(?= [a-z]))?"  # 6 feet 2 inches is not 6
    rf"(?:[ -](?!(?:{_OR}|and|to|is|are|in|for|of|at|on|a|the|as|so|if|but|because|since|which|not)\b)"
    r"[a-zA-Z]+(?:\^\{?[23]\}?|/[a-z]+)?(?![\w:]|\s?[-+=])){0,2}"
)
_LETTER = re.compile(  # an option's letter, and not that of "A dog", "vitamin C", "e.g." or "x + 1"
    r"(?:(?<!\w )|(?<=\b[A-Z] )"
    rf"|(?i:\b(?:{_OR}|is|it's|be|option|choice|letter|answer|so|thus|choose|pick|select|with|and|but) ))"
    r"(?<![\w\\'^_{+*-])(?<!\w\.)"
    r"(?P<value>(?![AI] (?!(?:or|and|is|because|since|as)\b)[a-z])[A-Z]|[a-z](?=[).,:]|\n|\Z| or | and ))"
    r"(?![\w'^({]|\.\w|-\w|\s?(?:[+*=<>\\]|- ?\w\b(?!\d)))"
)
_SHORT_LINE = r"(?![^\n]*(?:[.!?:]$|[a-z]{2}(?: [a-z]+){3}|answer|#)|A:)[^\n]+"
_PASSAGE = re.compile(
    rf"(?im)(?:[^\n]*{_SAYS}(?<!#### )(?<!####)|[^\n]*#### ?(?=[^\n]*\Z))?"  # before the last line, #### is a heading
    rf"(?P<value>{_SHORT_LINE}(?:\n{_SHORT_LINE})*|[^\n]+)"
)


class _Value(NamedTuple):
    start: int
    end: int
    text: str
    mark: Literal["box", "words"] | None


def final_answers(completion: str, spans: Spans, *, in_order: bool = False) -> list[str]:
    """The final answer, followed by any that are offered beside it. There is none if it is withdrawn or unfinished."""
    text = spoken(completion)
    values = list(_values(text, spans))
    finals = _finals(text, values, spans) if values else []
    if not finals:
        return []
    first, last = _offered_with(text, values, final := finals[-1])
    before, after = text[: values[first].start][-60:], text[values[last].end :][:80]
    later = range(last + 1, len(values))
    checked = later[-1:] if _CHECKS.match(after) else []  # a second look must end where the first did
    if (_UNSETTLED.match(after) and not checked) or any(one.search(before) for one in (_SECOND_TRY, _DENIED, _BOUNDED)):
        return []
    if not values[final].mark and re.search(rf"(?i)answer is(?!{_REMARK})", text[values[final].end :]):
        return []  # the answer is something of another kind, such as "none of these"
    doubts = [i for i in later if _DOUBT.search(_gap(text, values, i)[-60:])]
    offered = dict.fromkeys([final, *finals, *range(first, last + 1), *doubts, *checked])
    return [values[i].text for i in (sorted(offered) if in_order else offered)]


def opening_answer(completion: str) -> str:
    """The first line, if the rest only explains it: whole sentences, none of which hedges or states another answer."""
    opening, _, rest = spoken(completion).partition("\n")
    lines = [line.strip() for line in rest.split("\n") if line.strip()]
    explains = all(line.endswith((".", "!")) and line.count(" ") > 2 for line in lines)
    rival = rf"(?i){_SAYS}|\\boxed|<answer>|\b(?:but|however|though|wait|instead|rather|better|wrong|no(?=,))\b"
    states = any(STATES.search(" ".join(sentence.split()[-4:])) for sentence in re.split(r"[.!,]", rest))
    return opening if explains and not (states or HEDGE.search(rest) or re.search(rival, rest)) else ""


def spoken(completion: str) -> str:
    """What follows the thinking, in one spelling. There is nothing if the thinking never ends."""
    text = _CLOSES_THINKING.split(completion)[-1]
    return "" if _OPENS_THINKING.search(text) else _readable(text)


def marked_answers(solution: str) -> list[str]:
    """What a file's worked solution marks as its answer. Its box counts, whatever remarks follow."""
    text = _readable(_CLOSES_THINKING.split(solution)[-1])
    values = list(_boxes(text)) or [value for value in _values(text, passages) if value.mark][-1:]
    return [value.text for value in values[_offered_with(text, values, len(values) - 1)[0] :]] if values else []


def open_thinking(prompt: str) -> str:
    """The tag with which a chat template has begun the model's thinking, if it has."""
    last = prompt.rstrip()[-40:]
    return next((tag[0] for tag in _OPENS_THINKING.finditer(last) if tag.end() == len(last)), "")


def terms(text: str) -> Iterator[tuple[int, int]]:
    """Each whole stretch of mathematics between words, with its unit."""
    masked = _PROSE.sub(lambda prose: "\n" * len(prose[0]), text)
    if re.search(r"(?m)^1[.)]\s", text) and "\n" in text:
        for item in re.finditer(r"(?m)^\d+[.)](?=[ \t])", text):
            masked = masked[: item.start()] + "\n" * len(item[0]) + masked[item.end() :]
    for found in re.finditer(r"[^\s,:')\]}][^\n]*", masked):
        term = found[0].rstrip(" \t,('")
        start, end = found.start(), found.start() + len(term)
        start += term.startswith("(") and not re.search(r"[])]", term)
        end -= term.endswith((")", "}")) and not re.search(r"[\[({]", term)
        if re.search(r"[\d\\]|[-+*/^=<>] ?\w|\w\(", term) and not re.fullmatch(r"\\end\{\S*", term):
            yield start, _UNIT.match(text, end).end()  # type: ignore[union-attr]


def numbers(text: str) -> Iterator[tuple[int, int]]:
    return (span for span in terms(text) if re.search(r"\d", text[slice(*span)]))


def letters(text: str) -> Iterator[tuple[int, int]]:
    def on_its_own_line(option: re.Match[str]) -> str:  # as the B of "A) Rome B) Paris" would be
        return option[0][:-1] + ("\n" if ord(option[3]) == ord(option[1]) + 1 else " ")

    text = re.sub(r"\b([A-J])([.):]) [^\n]{1,80}? (?=\(?([A-J])\2 \S)", on_its_own_line, text)
    return (found.span("value") for found in _LETTER.finditer(text))


def verdicts(text: str) -> Iterator[tuple[int, int]]:
    follows = rf"(?:{_OR}|and|but|because|since|as|it|he|she|they)\b|{_VERDICTS}"
    always = rf"(?:for (?:all|every)|in general)\b(?![^.]{{0,200}}\b(?:but|only|if|{_OR}|{_DENIAL})\b)"
    pattern = rf"(?i)\b{_VERDICTS}(?=\s?[^\w\s]|\n|\Z| (?:{follows}|{always}))"
    return (found.span() for found in re.finditer(pattern, text))


def passages(text: str) -> Iterator[tuple[int, int]]:
    """Each line, or the rest of it after "the answer is". Short lines in a row are one list."""
    return (found.span("value") for found in _PASSAGE.finditer(text) if found["value"].strip(" .,\t"))


def _readable(text: str) -> str:
    def unwrapped(tagged: re.Match[str]) -> str:
        return f"\n{tagged[1]}\n" if re.search(rf"\\boxed|{_SAYS}", tagged[1]) else tagged[0]

    text = re.sub(r"(?i)<(/?)final[_ -]?answer>", r"<\1answer>", text[-_LONGEST:])
    text = re.sub(r"(?i)</?(?:solution|result|final|output|response)>|<\|(?:begin|end)_of_solution\|>", "\n", text)
    return re.sub(r"(?is)<answer>((?:(?!<answer>).)*?)</answer>", unwrapped, plain(text))


def _boxes(text: str) -> Iterator[_Value]:
    """Each outermost box or pair of answer tags. One that is never closed is empty."""
    end = 0
    while opened := _BOX.search(text, end):
        start, closed = opened.end(), None
        if opened[0].endswith(">"):
            closed = re.compile(r"(?i)</answer>|(?=<answer>)").search(text, start)
        elif not opened[2]:
            closed = re.compile(r"[.,]?(?:\s|\Z)").search(text, start)
        elif brackets := re.compile(r"[][(){}<> ]*\}(?![^\s.])").match(text, start):  # they need not be balanced
            closed = re.compile(r"\}").match(text, brackets.end() - 1)
        else:
            closed = _closing_brace(text, start)
        inside, end = (text[start : closed.start()], closed.end()) if closed else ("", len(text))
        inside = (opened[1] or "") + re.sub(r"\\boxed ?\{([^{}]*)\}|\\boxed", r"\1", inside).strip()
        yield _Value(opened.start(), end, re.sub(rf"\A(?i:the |final )*(?!A:){_SAYS}", "", inside), "box")


def _closing_brace(text: str, start: int) -> re.Match[str] | None:
    depth = 1
    for brace in re.compile(r"\\.|[{}]").finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return brace
    return None


def _values(text: str, spans: Spans) -> Iterator[_Value]:
    """The boxes, and the values between them that the text does not deny."""
    end = 0
    for box in [*_boxes(text), None]:
        between = text[end : box.start if box else None]
        for start, stop in spans(between):
            before, after = between[max(start - 140, 0) : start], between[stop : stop + 40]
            is_heading = before.rstrip().endswith("#") and re.match(r"[^\n]*\w", after)
            is_working = before.endswith("\n") and re.search(r"\d.*=", between[start:stop][:200])
            if not _DENIED.search(before) and not _DISMISSED.match(after):
                mark = "words" if _SAID.search(before) and not is_heading and not is_working else None
                # Words may have cut off the start of an equation's first side, as in "20% of 90 = 18".
                is_cut = spans is numbers and not mark and before.rpartition("\n")[2].strip()
                value = re.sub(r"\A[\d.,]+ ?=", "", between[start:stop]) if is_cut else between[start:stop]
                yield _Value(end + start, end + stop, value, mark)  # type: ignore[arg-type]
        if box:
            yield box
            end = box.end


def _finals(text: str, values: list[_Value], spans: Spans) -> list[int]:
    """The last marked value, else one that is then explained, else the choices made, else the last line's."""
    if marked := [i for i, value in enumerate(values) if value.mark]:
        return marked[-1:]
    opening, rest = text[: values[0].end], text[values[0].end :]
    is_explained = values[0].start < 2 and opening.count(" ") < 4 and re.match(r"\.?\n\s*Explanation\b", rest)
    if is_explained and spans is not letters and not _DOUBT.search(rest):
        return [0]
    is_choice = spans in (letters, verdicts)
    if is_choice and (made := _choices_made(text, values, spans)):
        return made
    line = text.rfind("\n", 0, values[-1].start) + 1
    in_line = [i for i, value in enumerate(values) if value.start >= line]
    bold = [i for i in in_line if text[: values[i].start].rstrip(" (").endswith(BOLD)]
    leads = is_choice and not text[line : values[in_line[0]].start].strip("( ")
    final = bold[-1] if bold else in_line[0] if leads else in_line[-1]
    return [] if spans is letters and _MENTIONED.match(text, values[final].end) else [final]


def _choices_made(text: str, values: list[_Value], spans: Spans) -> list[int]:
    """The choice that opens a text, those that it calls right, and the one that it concludes with. All must agree."""
    opens = re.fullmatch(r"(?i)[\s(]*(?:option[\s(]*)?", text[: values[0].start])
    if spans is verdicts:
        return [0, len(values) - 1] if opens else []
    is_survey = values[0].text in "Aa" and re.search(r"(?im)^[\s(]{0,3}(?:option )?B\b", text)  # of each option in turn
    made = [0] if opens and not is_survey and not _MENTIONED.match(text, values[0].end) else []
    concluded = []
    for i, value in enumerate(values):
        before, after = text[max(value.start - 30, 0) : value.start], text[value.end : value.end + 40]
        is_alone = re.search(r"[.,!?\n][\s(]*\Z", before) and re.match(r"[.)]*(?:\n|\Z)", after)
        if _ENDORSED.match(after):
            made.append(i)
        elif is_alone or (_CONCLUDES.search(before) and not _MENTIONED.match(after)):
            concluded = [i]
    return sorted(made + concluded)


def _offered_with(text: str, values: list[_Value], final: int) -> tuple[int, int]:
    first = last = final
    while first > 0 and _are_joined(text, values, first, first - 1):
        first -= 1
    while last + 1 < len(values) and _are_joined(text, values, last, last + 1):
        last += 1
    return first, last


def _are_joined(text: str, values: list[_Value], known: int, other: int) -> bool:
    """Whether two values in a row are offered together, as in "12 or 13", and are not steps of the working."""
    gap, neighbour = _gap(text, values, max(known, other)), values[other]
    if len(gap) > 200:
        return False
    if _ALTERNATIVE.fullmatch(gap):
        return True
    if re.fullmatch(r"[\s,)]*(?:and|but|to|[/&|])[\s(]*", gap):  # but not "3 cats and 4 dogs", or "4, and 2 are left"
        unit = re.search(r"\d ([a-z]{3,})", neighbour.text[-40:])
        return (not unit or unit[1] in values[known].text) and not text.startswith((" is ", " are "), neighbour.end)
    if neighbour.mark and neighbour.mark == values[known].mark:
        return not _WORD.search(re.sub(rf"(?i:the |final )*{_SAYS}", "", gap)) or gap.endswith(" and ")
    if len(neighbour.text) == len(values[known].text) == 1 and neighbour.text.isalpha():  # a list of the options
        is_label = re.match(r"[.):]\s\w", text[values[max(known, other)].end :][:3])
        if is_label and re.fullmatch(r"[.):][^\n]*[\n ]\(?", gap) and not _SAID.search(gap):
            return True
    beyond = (
        text[neighbour.end : neighbour.end + 2]
        if other > known
        else text[max(neighbour.start - 3, 0) : neighbour.start]
    )
    stands_alone = not re.search(
        rf"(?i)\b(?!{_VERDICTS}|frac|sqrt)[a-z]{{2}}|\A (?-i:[a-z])|=", f"{beyond}|{neighbour.text}"
    )
    return stands_alone and not re.search(r"[^\s,;.()]", gap)


def _gap(text: str, values: list[_Value], number: int) -> str:
    return text[values[number - 1].end : values[number].start]
