"""Parsing of hand-written or recorded levels, given in the original's coordinates."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from magellax.envs.babyai_text.notation import check_goals, parse_goal
from magellax.envs.babyai_text.rules import Level, Scene
from magellax.envs.babyai_text.things import (
    ANY_DOOR,
    COLOURS,
    FAMILIES,
    FIRST_DOOR,
    GONE,
    KINDS,
    NOTHING,
    OPEN,
    SIDE,
    SLOTS,
    STEP_LIMIT,
    Goal,
)

_WALL = SIDE - 1  # the x of the wall between two rooms
_FIELDS = ("objects", "doors", "width", "height", "max_steps")


def read_goal(fields: Mapping[str, Any]) -> np.ndarray:
    """Parse a goal from "mission", "goal" as text, or "family" with "goal" as {"a", "b", "form"}. They must agree."""
    family, goal = fields.get("family"), fields.get("goal")
    if family is not None and family not in FAMILIES:
        raise ValueError(f"unknown family {family!r}; choose from {', '.join(FAMILIES)}")
    rows = [parse_goal(str(text)) for text in (fields.get("mission"), goal) if not isinstance(text, Mapping | None)]
    if isinstance(goal, Mapping) and (rows or family is not None):
        b = NOTHING if goal.get("b") is None else _kind(goal["b"])
        number = rows[0][0] if family is None else FAMILIES.index(family)
        rows.append(np.array(Goal(number, _kind(goal.get("a")), b, goal.get("form") == "after"), np.int32))
    if not rows:
        raise ValueError(f"give a 'mission' such as 'go to a red ball'; the options have only {', '.join(fields)}")
    if (rows[0] != rows[-1]).any() or family not in (None, FAMILIES[rows[0][0]]):
        raise ValueError("'mission', 'goal' and 'family' describe different missions; correct them or give only one")
    check_goals(rows[0][None])
    return rows[0]


def read_layout(fields: Mapping[str, Any], goal: Goal) -> tuple[Level, np.int32] | None:
    """Parse a level and its step limit, or return None if the fields describe no level."""
    if not any(name in fields for name in ("agent", *_FIELDS)):
        return None
    if "agent" not in fields or "objects" not in fields:
        raise ValueError("a level needs both 'agent', as [x, y, direction], and 'objects'")
    doors, width = (1, 2 * SIDE - 1) if goal.family == OPEN else (0, SIDE)
    if (fields.get("width", width), fields.get("height", SIDE), len(_list(fields, "doors"))) != (width, SIDE, doors):
        raise ValueError(f"a level of {FAMILIES[goal.family]} is {width} wide and {SIDE} high, with {doors} in 'doors'")
    if len(agent := _list(fields, "agent")) != 3:
        raise ValueError(f"'agent' must be [x, y, direction], but got {agent!r}")
    west = _WALL if _checked_int(agent[0], range(1, width - 1), "the agent's x") > _WALL else 0
    floor = range(west + 1, west + _WALL)

    def cell(x: Any, y: Any, xs: range, what: str) -> int:
        return _checked_int(x, xs, f"{what} x") - west + SIDE * _checked_int(y, range(1, _WALL), f"{what} y")

    kinds, cells = [], []
    for thing in _list(fields, "objects"):
        kinds.append(_kind(thing))
        cells.append(cell(thing.get("x"), thing.get("y"), floor, "in the agent's room, an object's"))
    if len(kinds) > SLOTS - doors or max(kinds, default=0) >= FIRST_DOOR:
        raise ValueError(f"'objects' holds at most {SLOTS - doors} keys, balls and boxes here")
    for door in _list(fields, "doors"):
        if not isinstance(door, Mapping) or door.get("color") not in COLOURS or door.get("state", "locked") != "locked":
            raise ValueError(f"a door starts 'locked' and has a 'color' of {', '.join(COLOURS)}; got {door!r}")
        kinds.append(FIRST_DOOR + COLOURS.index(door["color"]))
        cells.append(cell(door.get("x"), door.get("y"), range(_WALL, SIDE), "the door's"))

    agent_cell = cell(agent[0], agent[1], floor, "the agent's")
    if len({agent_cell, *cells}) <= len(cells):
        raise ValueError("two objects, or an object and the agent, share a cell; move one")
    for kind in {int(goal.a), int(goal.b)} - {NOTHING, ANY_DOOR, *kinds}:
        raise ValueError(f"the mission names a {KINDS[kind]}, and the level has none")
    direction = _checked_int(agent[2], range(4), "the agent's direction")
    limit = _checked_int(fields.get("max_steps", STEP_LIMIT[goal.family]), range(1, 2**31), "max_steps")
    padding = SLOTS - len(kinds)
    scene: Any = np.int32(agent_cell), np.int32(direction), np.array(cells + [GONE] * padding, np.int32)
    return Level(np.array(kinds + [NOTHING] * padding, np.int32), Scene(*scene)), np.int32(limit)  # type: ignore[arg-type]


def _list(fields: Mapping[str, Any], name: str) -> Sequence[Any]:
    value = fields.get(name, [])
    if not isinstance(value, list | tuple | np.ndarray):
        raise ValueError(f"{name!r} must be a list, but got {value!r}")
    return list(value)


def _kind(thing: Any) -> int:
    name = f"{thing.get('color') or ''} {thing.get('type')}".strip() if isinstance(thing, Mapping) else None
    if name not in KINDS:
        raise ValueError(f"{thing!r} needs a 'type' of key, ball or box, and a 'color' of {', '.join(COLOURS)}")
    return KINDS.index(name)


def _checked_int(value: Any, allowed: range, what: str) -> int:
    if not isinstance(value, int | np.integer) or int(value) not in allowed:
        span = f"from {allowed[0]} to {allowed[-1]}" if len(allowed) > 1 else allowed[0]
        raise ValueError(f"{what} must be {span}, but got {value!r}")
    return int(value)
