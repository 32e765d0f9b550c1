"""One spelling for what LaTeX, Markdown and Unicode write in several ways, and the numbers that it holds."""

import re
import unicodedata
from fractions import Fraction
from typing import NamedTuple

BOLD = "\t"  # where bold text starts. It is a space to every pattern that does not look for it

_SYMBOLS = str.maketrans(
    dict.fromkeys("\u2212\u2010\u2011\u2012\u2013", "-")
    | dict.fromkeys("\u2018\u2019", "'")
    | dict.fromkeys("\u201c\u201d", '"')
    | dict.fromkeys("\u200b\u200c\u200d\ufeff\r", "")
    | dict.fromkeys("\u2044\u00f7", "/")
    | {"\u00d7": r"\times ", "·": r"\cdot ", "π": r"\pi ", "±": r"\pm ", "≈": r"\approx ", "∞": r"\infty "}
    | {"≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "\u222a": r"\cup ", "∈": r"\in ", "∛": r"\sqrt[3]"}
    | {"。": ". "}
)
_OPERATORS = {"plus": "+", "minus": "-", "times": "*", "divided by": "/", "over": "/", "out of": "/"}
_NUMERALS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"]
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"<<[^<>=\n]*=[^<>\n]*>>|```(?:\w+\n)?|`", ""),  # GSM8K's calculator notes, and code marks
        (r"</?(?:b|strong)>", "**"),
        (r"\\\\(?=boxed|d?frac|sqrt|left|right|text|(?:pi|[lg]eq?)\b)", r"\\"),  # escaped once too often
        (r" ?\{ ?, ?\}|,\\! ?", ","),
        (r"\\?\$|(?<!\\)\\(?:[][()!\"]|(?:left|right|displaystyle)(?![a-zA-Z]))", ""),
        (r"(?<!\\)\\(?:[,;: ]|q?quad)|~", " "),
        (r"\\(?:text(?:bf|it|rm|tt|normal)?|math(?:rm|bf|it)|mbox|boldsymbol) ?\{([^{}]*)\}", r" \1"),
        (r"\\(?:text(?:bf)?|mathbf) ?(?=\{)", ""),
        (r"\\[dtc]frac|\\?\frac", r"\\frac"),  # JSON reads an unescaped \f as a form feed
        (r"[^\S\n]+", " "),
        (r"\\frac ?(\d)", r"\\frac{\1}"),
        (r"(\\frac\{[^{}]*\}) ?(\d)", r"\1{\2}"),
        (r"(?:√|(?:the )?square root of) ?(?:\(([^()]{0,80})\)|([\d.]*\w))?", r"\\sqrt{\1\2}"),
        (r"\^ ?(?:\\circ|\{\\circ\})|\\degree", "°"),
        (r"\\%|(?<=\d) ?(?:per ?cent(?:age)?|pct)\b", "%"),
        (r"\\([_&#])", r"\1"),
        (rf"(?<=\d) ({'|'.join(_OPERATORS)}) (?=[\d\\]|[b-z]\b)", lambda sign: _OPERATORS[sign[1]]),
        (r"(?i)\b([ap])\.m\b\.?", r"\1m"),
        (r"(?i)(?:\b(?:negative|minus) |(?<!\w)\u2014)(?=\d)", "-"),
        (r"(?<![\\a-zA-Z])pi\b", r"\\pi"),
        (r"\binfinity\b(?! [a-z])", r"\\infty"),
        (r"(?m)^ ?(?:[-*•>]) (?=[^<>)\]}\s])", ""),  # a bullet
        (r"(?<![\w)])(\*\*\*?|__)(?=[^*_])([^\n]{1,200}?)\1", BOLD + r"\2"),
        (r"(?<![\w)\]}])([*_])(?=[^\s{])([^*_\n]{1,200})\1(?!\w)", r"\2"),
        (r"(?<=[\w)]) ?\*\* ?(?=[\w(])", "^"),
        (r"\*\*", ""),
        (r" ?\n ?", "\n"),
        (  # a number in words, where it is the whole answer
            rf"(?ai)(\A|(?:\bis|[:{{>])\s{{0,2}})({'|'.join(_NUMERALS)})(?=\.?(?:[\n}}<]|\Z))",
            lambda word: word[1] + str(_NUMERALS.index(word[2].casefold())),
        ),
    )
]

SCALES: dict[str, int | Fraction] = {"dozen": 12, "hundred": 100, "thousand": 10**3, "lakh": 10**5, "crore": 10**7}
SCALES |= {f"{stem}illion": 1000**power for power, stem in enumerate(("m", "b", "tr", "quadr", "quint"), 2)}
SCALES |= {f"{word}th": Fraction(1, value) for word, value in {"ten": 10, **SCALES}.items()}
SCALES |= {"half": Fraction(1, 2), "third": Fraction(1, 3), "k": 10**3, "lac": 10**5, "mn": 10**6, "bn": 10**9}
_UNIT_NAMES = (
    "mm millimeter millimetre, cm centimeter centimetre, m meter metre, km kilometer kilometre, inch inche, "
    "ft foot feet, yd yard, mi mile, mg milligram, g gram, kg kilogram, lb pound, oz ounce, ml milliliter millilitre, "
    "l liter litre, s sec second, min minute, h hr hour, day, week, month, yr year, dollar usd, cent, euro eur, "
    "° degree deg, rad radian, mph, am, pm, bc bce, ad ce"
)
UNITS = {name: names.split()[0] for names in _UNIT_NAMES.split(", ") for name in names.split()}

_DECIMAL = (
    r"[1-9]\d{0,2}(?:(?:,\d{3})+|(?:,\d\d)+,\d{3})(?:\.\d+)?(?![\d,])"  # 1,200.5 and India's 1,20,000
    r"|[1-9]\d{0,2}(?:[ ']\d{3})+(?:[.,]\d+)?(?![\d/])"  # 1 200,5
    r"|[1-9]\d{0,2}(?:\.\d{3})+(?:,\d+|\.\d{3})"  # 1.200,5
    r"|\d+(?:[.,]\d+)?|\.\d+"
)
_NUMBER = re.compile(
    r"(?P<sign>[-+]?) ?[€£¥₹]? ?"
    r"(?:(?:(?P<whole>\d+)(?: and | |(?=\\)))?(?:\\frac\{(?P<top>-?\d+)\}\{(?P<bottom>-?\d+)\}"
    r"|(?P<over>\d+) ?/ ?(?P<under>-?\d+))"
    rf"|(?P<decimal>{_DECIMAL})(?:(?:[eE]| ?(?:\\times|\\cdot|[x*]) ?10\^[{{(]?)(?P<power>[-+]?\d{{1,3}})[}})]?)?)"
    r"(?: ?[€£¥₹])?(?P<percent> ?%)?(?P<unit>(?:[ -]?(?:°|[^\W\d_]+(?![^\W\d_]))(?:\^\{?-?[123]\}?|[/.])?)*)"
)


class Number(NamedTuple):
    value: Fraction
    percent: bool
    quotient: bool  # written as one number over another
    units: tuple[str, ...]  # the words after it, in the singular, and those of `UNITS` under their short names


def plain(text: str) -> str:
    text = re.sub("[⁰¹²³⁴-⁹⁻]+", r"^{\g<0>}", text)  # NFKC alone would turn 6³ into 63, and 3½ into 31/2
    text = unicodedata.normalize("NFKC", re.sub("(?=[¼-¾⅐-⅞])", " ", text)).translate(_SYMBOLS)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text.strip(" \n")


def bare(text: str) -> str:
    """`text` on one line, without the punctuation around it."""
    text = " ".join(text.split())
    return text.lstrip("\"' ").rstrip(".,;\"' ") or text


def read_number(text: str) -> Number | None:
    """Reads a number that is written out, with any unit. `87 + 26` and `2x` are none."""
    text = bare(text)
    while len(text) < 1000 and "," not in text and text[:1] + text[-1:] in ("()", "{}", "[]"):
        text = text[1:-1].strip()
    found = len(text) < 1000 and _NUMBER.fullmatch(re.sub(r"\A-?(?=10\^)", r"\g<0>1*", text))
    if not found:
        return None
    top, bottom = found["top"] or found["over"], int(found["bottom"] or found["under"] or 1)
    if bottom == 0:
        return None
    value = int(found["whole"] or 0) + Fraction(int(top), bottom) if top else _decimal(found["decimal"])
    value *= Fraction(10) ** int(found["power"] or 0) * (-1 if found["sign"] == "-" else 1)
    words = re.findall(r"°|[^\W\d_]+", found["unit"])
    units = [word.lower() if len(word) < 3 else word.lower().removesuffix("s") for word in words]
    while units and units[0] in SCALES and words[0] != "K":
        value *= SCALES[units.pop(0)]
    if units and units[0] not in UNITS and _is_factor(words[0], attached=not found["unit"].startswith((" ", "-"))):
        return None
    return Number(value, bool(found["percent"]), bool(top), tuple(UNITS.get(unit, unit) for unit in units))


def _is_factor(word: str, *, attached: bool) -> bool:
    """Whether a word after a number changes its value, as the `x` of `2x` does."""
    if word in ("st", "nd", "rd", "th"):
        return False
    factors = r"[A-Z]|[a-z]{1,3}|sqrt" if attached else r"[b-z]|pi|sqrt|squared|cubed|factorial"
    return bool(re.fullmatch(factors, word))


def _decimal(text: str) -> Fraction:
    if re.fullmatch(r"[1-9]\d{0,2}(?:,\d\d)*(?:,\d{3})+(?:\.\d+)?", text):
        text = text.replace(",", "")
    elif "," in text or text.count(".") > 1:
        text = text.replace(".", "").replace(",", ".")
    return Fraction(re.sub("[ ']", "", text))
