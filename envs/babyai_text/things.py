"""Constants for object kinds, mission families and room cells."""

from typing import Any, NamedTuple

import numpy as np

COLOURS = ("red", "green", "blue", "purple", "yellow", "grey")
TYPES = ("key", "ball", "box", "door")

# A kind is type * 6 + colour, so a key's kind is its colour. The last, a door of any colour, occurs only in missions.
KINDS = (*(f"{colour} {name}" for name in TYPES for colour in COLOURS), "door")
FIRST_BOX, FIRST_DOOR, ANY_DOOR = map(KINDS.index, ("red box", "red door", "door"))
NOTHING = -1
RESERVED = tuple(map(KINDS.index, ("yellow box", "red key", "green ball", "red door", "grey door")))

FAMILIES = ("goto", "pickup", "open", "putnext", "pickup_then_goto")
GOTO, PICKUP, OPEN, PUTNEXT, PICKUP_THEN_GOTO = range(5)
STEP_LIMIT = np.array([64, 64, 128, 128, 128], np.int32)

SLOTS = 10  # things in a level; a door takes the last

# A cell is x + 8 y within the agent's room, whose walls are at 0 and 7. Nobody ever enters the room behind a door.
SIDE = 8
CARRIED, GONE = -32, -64  # sentinel positions, far from any real cell
AHEAD = np.array([1, SIDE, -1, -SIDE], np.int32)  # by direction: east, south, west, north


class Goal(NamedTuple):
    """The columns of a goal's row."""

    family: Any
    a: Any  # an index into KINDS
    b: Any = NOTHING
    after: Any = 0  # 1 for the wording "go to B after you pick up A"
    level: Any = 0  # the number of a fixed level, or 0 for a new level at every reset
