"""The named sets of training goals, and the goals to evaluate on. Numpy only."""

import itertools
import re
from collections.abc import Mapping, Sequence

import numpy as np

from magellax.envs.babyai_text.notation import LAST_LEVEL, check_goals
from magellax.envs.babyai_text.things import (
    ANY_DOOR,
    FAMILIES,
    FIRST_DOOR,
    GOTO,
    KINDS,
    NOTHING,
    OPEN,
    PICKUP,
    PICKUP_THEN_GOTO,
    PUTNEXT,
    RESERVED,
    SLOTS,
    Goal,
)
from magellax.envs.draws import draw_splits, grouped, shuffled, stream
from magellax.envs.goals import GoalList, GoalSpace, rows_of

MAX_LEVELS = 1_000_000

CAPTIONS = {
    "unseen_scenes": "training missions in other levels",
    "unseen_objects": "missions whose objects training never names",
}


def missions(split: str, families: Sequence[int] | np.ndarray) -> np.ndarray:
    """List every mission of the split "train" or "test" in these families, as goal rows."""
    kinds = [kind for kind in range(len(KINDS)) if (kind in RESERVED) == (split == "test")]
    objects, doors = [kind for kind in kinds if kind < FIRST_DOOR], [kind for kind in kinds if kind >= FIRST_DOOR]
    goals = [
        *(Goal(family, a) for family in (GOTO, PICKUP) for a in objects),
        *(Goal(OPEN, door) for door in doors),
        *(Goal(PUTNEXT, a, b) for a, b in itertools.permutations(objects, 2)),
        *(Goal(PICKUP_THEN_GOTO, *columns) for columns in itertools.product(objects, objects, (0, 1))),
    ]
    return np.array([goal for goal in goals if goal.family in families], np.int32)


def original_chances(rows: np.ndarray) -> np.ndarray:
    """Return the original's probability of each of one split's missions, with the families weighted equally."""
    family, a, b, _, _ = rows.T
    # B is of A's kind with probability n / 10 when that kind has n > 1 copies, and n - 1 is binomial.
    p_same = (1 + (SLOTS - 1) / FIRST_DOOR - (1 - 1 / FIRST_DOOR) ** (SLOTS - 1)) / SLOTS
    weight = np.where(a == b, p_same / (1 - p_same) * (FIRST_DOOR - 1), 1.0)
    weight[a == ANY_DOOR] = (family == OPEN).sum() - 1  # half of the training missions give no door colour
    weight /= np.bincount(family, weight)[family]
    return weight / weight.sum()


def goal_space(name: str | None = None, seed: int = 0) -> GoalList:
    """Build a set from comma-separated terms: "train" (default) or "test", families, "levels=N" (fixed levels)."""
    split, families, levels = _parse_name("train" if name is None else name)
    rows = missions(split, families)
    if levels is None:
        # Shuffled, so that a goal's index says nothing about its category.
        return GoalList.of(shuffled(rows, stream(seed, "order")))
    uniform = (stream(seed, "levels").random_raw(levels) >> np.uint64(11)) / 2**53
    rows = rows[np.searchsorted(np.cumsum(original_chances(rows))[:-1], uniform, side="right")]
    return GoalList.of(_with_levels(rows, seed * MAX_LEVELS % LAST_LEVEL + np.arange(levels)))


def evaluation_goals(goals: GoalSpace, counts: Mapping[str, int], seed: int = 0) -> dict[str, np.ndarray]:
    rows = rows_of(goals)
    check_goals(rows)
    known = Goal(*rows.T)
    test = missions("test", np.unique(known.family))
    named = np.setdiff1d([known.a, known.b], NOTHING)
    unseen = test[~np.isin(Goal(*test.T).a, named) & ~np.isin(Goal(*test.T).b, named)]
    # A mission gets a new level at every reset, so only fixed levels have scenes to hold out.
    pools = {"train": rows, "unseen_scenes": rows[known.level > 0], "unseen_objects": unseen}

    def by_family(split: str, count: int) -> list[np.ndarray]:
        pool = shuffled(pools[split], stream(seed, f"evaluate {split}"))
        return grouped(pool, pool[:, 0])

    splits = draw_splits(counts, by_family)
    for split, drawn in splits.items():
        if split != "train" and known.level.any():
            size = len(rows) + len(drawn)
            levels = (np.arange(size) + seed * size) % LAST_LEVEL  # a block for each seed
            splits[split] = _with_levels(drawn, np.setdiff1d(levels, known.level - 1)[: len(drawn)])
    return splits


def _with_levels(rows: np.ndarray, level_indices: np.ndarray) -> np.ndarray:
    """Assign each mission a fixed level, given by its 0-based index."""
    return np.column_stack([rows[:, :-1], level_indices % LAST_LEVEL + 1]).astype(np.int32)


def _parse_name(name: str) -> tuple[str, list[int], int | None]:
    """Parse a name such as "test,goto,pickup,levels=1000" into its split, families and number of fixed levels."""
    splits, families, levels = [], [], []
    for term in map(str.strip, name.split(",")):
        if term in ("train", "test"):
            splits.append(term)
        elif term in FAMILIES:
            families.append(FAMILIES.index(term))
        elif (count := re.fullmatch(r"levels=([0-9]{1,9})", term)) and 1 <= int(count[1]) <= MAX_LEVELS:
            levels.append(int(count[1]))
        else:
            raise ValueError(
                f"BabyAI-Text has no goal set {term!r}; join any of these with commas: train or test, families "
                f"({', '.join(FAMILIES)}), and levels=N for 1 to {MAX_LEVELS} fixed levels"
            )
    if len(splits) > 1 or len(levels) > 1:
        raise ValueError(f"the goal set {name!r} has more than one split or number of levels; give one")
    return splits[0] if splits else "train", families or list(range(len(FAMILIES))), levels[0] if levels else None
