"""Parsing and formatting of goals: "put a red ball next to a blue key", or "go to a red ball (level 17)"."""

import difflib
import re

import numpy as np

from magellax.envs.babyai_text.text import WORDINGS
from magellax.envs.babyai_text.things import (
    COLOURS,
    FAMILIES,
    FIRST_DOOR,
    KINDS,
    NOTHING,
    OPEN,
    PICKUP_THEN_GOTO,
    PUTNEXT,
    TYPES,
    Goal,
)

LAST_LEVEL = 2**31 - 1

_FORMS = "go to A; pick up A; open the door; put A next to B; pick up A, then go to B; go to B after you pick up A"
_ARTICLE = re.compile(r"^(a|an|the) ")
_LEVEL = re.compile(r"(.*?) ?\( ?level ([^()]*?) ?\)")


def parse_goal(text: str) -> np.ndarray:
    """Parse a mission, ignoring case, spacing, commas and articles (the level decides between "a" and "the")."""
    normalized, level = " ".join(text.lower().replace(",", " ").split()).removesuffix("."), 0
    if numbered := _LEVEL.fullmatch(normalized):
        normalized, number = numbered.groups()
        if not (re.fullmatch(r"[0-9]{1,10}", number) and 1 <= (level := int(number)) <= LAST_LEVEL):
            raise ValueError(f"a level is a whole number from 1 to {LAST_LEVEL}, but {text!r} has {number!r}")
    # In reverse, because a wording with two objects can start like a wording with one.
    for wording, (verb, link) in reversed(list(enumerate(WORDINGS))):
        if named := re.fullmatch(f"{verb} (.+) {link} (.+)" if link else f"{verb} (.+)", normalized):
            family, after = min(wording, PICKUP_THEN_GOTO), int(wording > PICKUP_THEN_GOTO)
            kinds = [_kind(name, text) for name in named.groups()]
            a, b = kinds[::-1] if after else [*kinds, NOTHING][:2]
            if (a >= FIRST_DOOR) != (family == OPEN) or b >= FIRST_DOOR:
                raise ValueError(f"{text!r} is not a mission: doors, and only doors, go with 'open'")
            if family == PUTNEXT and a == b:
                raise ValueError(f"{text!r} is not a mission: 'put' needs two different kinds of object")
            return np.array(Goal(family, a, b, after, level), np.int32)
    raise ValueError(f"{text!r} is not a mission; the forms are: {_FORMS}, with A and B such as 'a red ball'")


def format_goal(row: np.ndarray) -> str:
    check_goals(np.asarray(row)[None])
    goal = Goal(*np.asarray(row).tolist())
    verb, link = WORDINGS[goal.family + goal.after]
    first, second = (goal.b, goal.a) if goal.after else (goal.a, goal.b)
    mission = f"{verb} {'the' if goal.family == OPEN else 'a'} {KINDS[first]}"
    if link:
        mission += f"{',' if link.startswith('then') else ''} {link} a {KINDS[second]}"
    return f"{mission} (level {goal.level})" if goal.level else mission


def check_goals(rows: np.ndarray) -> None:
    """Raise a ValueError unless every row is a goal. On the device a bad index would be silently clamped."""
    if rows.shape[1:] != (len(Goal._fields),):
        raise ValueError(f"a BabyAI-Text goal is a row of {len(Goal._fields)} integers, but got shape {rows.shape[1:]}")
    family, a, b, after, level = rows.T
    objects, doors = range(FIRST_DOOR), range(FIRST_DOOR, len(KINDS))
    valid = (
        np.isin(family, range(len(FAMILIES)))
        & np.where(family == OPEN, np.isin(a, doors), np.isin(a, objects))
        & np.where(family >= PUTNEXT, np.isin(b, objects), b == NOTHING)
        & ((family != PUTNEXT) | (a != b))
        & ((after == 0) | ((after == 1) & (family == PICKUP_THEN_GOTO)))
        & (level >= 0)
    )
    if not valid.all():
        raise ValueError(f"{rows[~valid][0].tolist()} is not a BabyAI-Text goal; parse_goal makes one from a mission")


def _kind(words: str, text: str) -> int:
    name = _ARTICLE.sub("", words)
    if name in KINDS:
        return KINDS.index(name)
    close = difflib.get_close_matches(name, KINDS, n=1, cutoff=0.8)
    known = f"give a colour ({', '.join(COLOURS)}) and a type ({', '.join(TYPES)})"
    raise ValueError(f"unknown object {name!r} in {text!r}; {f'did you mean {close[0]!r}?' if close else known}")
