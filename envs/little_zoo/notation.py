"""Parsing and formatting of goals: "Grow cow: water, carrot, cow, door"."""

import difflib
import re

import numpy as np

from magellax.envs.little_zoo.objects import FIRST_LABEL, LABELS, NAMES
from magellax.envs.little_zoo.rules import SLOTS, VERBS

_EXAMPLE = "Grow cow: water, carrot, cow, door"
_OBJECTS = {label: i for i, name in enumerate(NAMES) for label in (name, LABELS[FIRST_LABEL[i]])}
_VERBS = {verb.lower(): i for i, verb in enumerate(VERBS)}
_FIRST_PROMPT = re.compile(r"goal: (.*) you see: (.*) you are standing on: nothing inventory \(0/2\): empty( action:)?")


def parse_goal(text: str) -> np.ndarray:
    """Parse a goal or its first prompt, ignoring case and spacing. Objects may go by their labels ("baby cow")."""
    normalized = " ".join(text.lower().split())
    if prompt := _FIRST_PROMPT.fullmatch(normalized):
        normalized = f"{prompt[1]}: {prompt[2]}"
    elif "you see:" in normalized:
        raise ValueError(f"{text!r} is not a goal's first prompt, in which nothing is underfoot or held")
    task, colon, scene = normalized.removeprefix("goal:").strip().partition(":")
    verb, _, target = task.strip().partition(" ")
    if not (colon and target):
        raise ValueError(f"{text!r} is not a verb, a target, a colon and {SLOTS} objects, as in {_EXAMPLE!r}")
    if verb not in _VERBS:
        raise ValueError(f"unknown verb {verb!r} in {text!r}; use {' or '.join(VERBS)}")
    names = [name.strip() for name in scene.split(",") if name.strip()]
    if len(names) != SLOTS:
        raise ValueError(f"a goal has {SLOTS} objects with commas between them, but {text!r} has {len(names)}")
    return np.array([_VERBS[verb], *(_object(name, text) for name in (target, *names))], np.int32)


def format_goal(goal: np.ndarray) -> str:
    check_goals(np.asarray(goal)[None])
    verb, target, *objects = np.asarray(goal)
    return f"{VERBS[verb]} {NAMES[target]}: {', '.join(NAMES[i] for i in objects)}"


def check_goals(rows: np.ndarray) -> None:
    """Raise a ValueError unless every row is a goal. On the device a bad index would be silently clamped."""
    if rows.shape[1:] != (2 + SLOTS,):
        raise ValueError(f"a Little-Zoo goal is a row of {2 + SLOTS} integers, but got shape {rows.shape[1:]}")
    bad = ((rows < 0) | (rows >= len(NAMES))).any(axis=1) | (rows[:, 0] >= len(VERBS))
    if bad.any():
        raise ValueError(
            f"{rows[bad][0].tolist()} is not a Little-Zoo goal: a verb is 0 or 1, and an object 0 to {len(NAMES) - 1}"
        )


def _object(name: str, text: str) -> int:
    if name in _OBJECTS:
        return _OBJECTS[name]
    close = difflib.get_close_matches(name, _OBJECTS, n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"the objects are {', '.join(NAMES)}"
    raise ValueError(f"unknown object {name!r} in {text!r}; {hint}")
