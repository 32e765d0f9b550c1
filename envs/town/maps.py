"""Parsing of a text map into the lookup tables of the rules. Cells are numbered row by row."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

SIGHT = 5  # cells along each ray
FAR = 127  # the distance between cells that no path joins
MAX_CELLS, MAX_PLACES = 1024, 8  # two of the tables are [cells, cells]
NOWHERE = 0  # a corner of the outer wall, which sees nothing and leads nowhere

MAPS = {
    "town": """
sssss#.....#lllll
sssss.......lllll
sssss#.....#lllll
##.###.....###.##
.................
......##.##......
.................
##.###.....###.##
ccccc#.....#mmmmm
ccccc.......mmmmm
ccccc#.....#mmmmm

s school
l library
c church
m market
""",
    "hamlet": """
bbb#...#iii
bbb.....iii
#.##...##.#
...........

b barn
i inn
""",
}

_DIRECTIONS = [(0, 0), *((down, right) for down in (-1, 0, 1) for right in (-1, 0, 1) if down or right)]


class Layout(NamedTuple):
    rows: tuple[str, ...]  # as drawn, within an outer wall
    places: tuple[str, ...]
    place: np.ndarray  # int8[cells]: an index into `places`, or their number for the street and the walls
    moves: np.ndarray  # int16[cells, 9]: the cell itself, then its neighbours. A move into a wall stays put
    sees: np.ndarray  # bool[cells, cells]
    distance: np.ndarray  # int8[cells, cells], in moves
    centres: np.ndarray  # int16[places]
    street: np.ndarray  # int16[street cells]


def read_map(name: str) -> str:
    """Return the text of a built-in map, or of a file."""
    if name in MAPS:
        return MAPS[name]
    try:
        return Path(name).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ValueError(f"the map {name!r} is not {' or '.join(MAPS)}, nor a UTF-8 file ({error})") from error


def parse_map(text: str) -> Layout:
    """Parse a grid of # for walls, . for the street and a letter for each place, then lines of a letter and a name."""
    rows, names = _split(text)
    rows = ["#" * (len(rows[0]) + 2), *(f"#{row}#" for row in rows), "#" * (len(rows[0]) + 2)]
    cells, width = np.array(list("".join(rows))), len(rows[0])
    if len(cells) > MAX_CELLS:
        raise ValueError(f"the map has {len(cells):,} cells with its outer wall, and may have {MAX_CELLS:,}")
    free, here = cells != "#", np.arange(len(cells))
    place = np.full(len(cells), len(names), np.int8)
    for number, letter in enumerate(names):
        place[cells == letter] = number

    def neighbour(start: np.ndarray, direction: tuple[int, int]) -> np.ndarray:
        reached = np.clip(start + direction[0] * width + direction[1], 0, len(cells) - 1)
        return np.where(free[start] & free[reached], reached, start)

    moves = np.column_stack([neighbour(here, direction) for direction in _DIRECTIONS])
    sees = np.zeros((len(cells), len(cells)), bool)
    for direction in _DIRECTIONS:
        ray = here
        for _ in range(SIGHT):
            ray = neighbour(ray, direction)
            sees[here, ray] = free

    distance = np.where(np.eye(len(cells), dtype=bool), 0, FAR).astype(np.int8)
    for steps in range(1, FAR):
        new = (distance == FAR) & (distance == steps - 1)[moves].any(axis=1)
        if not new.any():
            break
        distance[new] = steps
    if not (cells == ".").any() or (distance[free][:, free] == FAR).any():
        raise ValueError(f"the map needs a street (.), and a path of under {FAR} moves between any two open cells")
    place_cells = [np.flatnonzero(cells == letter) for letter in names]
    centres = [ids[(distance[ids][:, ids].astype(int) ** 2).sum(axis=1).argmin()] for ids in place_cells]
    moves, centre, street = (np.array(x, np.int16) for x in (moves, centres, np.flatnonzero(cells == ".")))
    return Layout(tuple(rows), tuple(names.values()), place, moves, sees, distance, centre, street)


def _split(text: str) -> tuple[list[str], dict[str, str]]:
    rows: list[str] = []
    names: dict[str, str] = {}
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if named := re.fullmatch(r"([A-Za-z])\s+(\w[\w'-]*(?:\s+\w[\w'-]*)?)", line):
            letter, name = named[1], " ".join(named[2].split())
            if letter in names or name in (*names.values(), "street"):
                raise ValueError(f"line {number} of the map repeats a letter or a name; give each place its own")
            names[letter] = name
        elif re.fullmatch(r"[#.A-Za-z]+", line) and not names and len(line) == len((rows or [line])[0]):
            rows.append(line)
        elif line:
            raise ValueError(
                f"line {number} of the map is neither a row of #, . and letters as long as the first, "
                'nor, below the rows, a letter and a name of one or two words, as in "s school"'
            )
    for letter in sorted((set("".join(rows)) - set("#.")) ^ set(names)):
        raise ValueError(f"the map has the letter {letter} in its grid or among its names; it must be in both")
    if not 2 <= len(names) <= MAX_PLACES:
        raise ValueError(f"a map needs between 2 and {MAX_PLACES} places, but this has {len(names)}")
    return rows, names
