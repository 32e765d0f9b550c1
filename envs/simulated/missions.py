"""Missions of BabyAI-Text's five families as text only, with no grid to play on."""

from collections.abc import Sequence
from random import Random

from magellax.envs.babyai_text.things import COLOURS, FAMILIES, KINDS, RESERVED

_KINDS = tuple(f"{colour} {kind}" for colour in COLOURS for kind in ("key", "ball", "box"))
_TEST_KINDS = {KINDS[kind] for kind in RESERVED}
_TRAINING_DOORS = ("yellow", "green", "blue", "purple")
_SEEN = 4  # the number of objects that a goal lists


def babyai_goals(each: int = 5000) -> dict[str, list[str]]:
    """Generate `each` distinct goals per family: a mission of the training split, and some of its room's objects.

    The objects make the goals distinct. Missions alone would leave `open` with five goals, and `putnext` with 840.
    """
    if not 1 <= each <= 50_000:
        raise ValueError(f"there are 1 to 50,000 goals for each family, but got {each}")
    families = {}
    for seed, family in enumerate(FAMILIES):
        random, goals = Random(seed), dict[str, None]()
        while len(goals) < each:
            room = [_pick(random, _KINDS) for _ in range(9 if family in FAMILIES[:3] else 10)]
            if mission := _mission(family, room, random):
                goals[f"{mission}\nYou see {', '.join(f'a {kind}' for kind in room[:_SEEN])}"] = None
        families[family] = list(goals)
    return families


def _mission(family: str, room: list[str], random: Random) -> str | None:
    """Draw a mission for the room, or return None where BabyAI-Text would reject the level."""
    if family == "open":
        return f"open the {_pick(random, _TRAINING_DOORS)} door" if random.random() < 0.5 else "open the door"
    first, second = _pick(random, room), _pick(random, room)
    a, b = (f"{'the' if room.count(kind) == 1 else 'a'} {kind}" for kind in (first, second))
    if first in _TEST_KINDS:
        return None
    if family in ("goto", "pickup"):
        return f"{'go to' if family == 'goto' else 'pick up'} {a}"
    if second in _TEST_KINDS or (first == second and (family == "putnext" or room.count(first) == 1)):
        return None
    if family == "putnext":
        return f"put {a} next to {b}"
    return f"pick up {a}, then go to {b}" if random.random() < 0.5 else f"go to {b} after you pick up {a}"


def _pick(random: Random, options: Sequence[str]) -> str:
    # Python keeps only `random()` stable across versions, not `choice`.
    return options[int(random.random() * len(options))]
