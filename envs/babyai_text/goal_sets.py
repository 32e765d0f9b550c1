"""The named sets of training goals, and the goals to evaluate on. Numpy only."""

import itertools
import re
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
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
from magellax.envs.core import check_counts
from magellax.envs.goals import GoalList, GoalSpace
from magellax.envs.little_zoo.sampling import shuffled, stream

MAX_LEVELS = 1_000_000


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


def goal_space(name: str, seed: int) -> GoalList:
    split, families, levels = _parse_name(name)
    rows = missions(split, families)
    if levels is None:
        # Shuffled, so that a goal's index says nothing about its category.
        return GoalList.of(shuffled(rows, stream(seed, "order")))
    uniform = (stream(seed, "levels").random_raw(levels) >> np.uint64(11)) / 2**53
    rows = rows[np.searchsorted(np.cumsum(original_chances(rows))[:-1], uniform, side="right")]
    return GoalList.of(_with_levels(rows, seed * MAX_LEVELS % LAST_LEVEL + np.arange(levels)))


def evaluation_goals(goals: GoalSpace, counts: Mapping[str, int], seed: int) -> dict[str, np.ndarray]:
    """Draw the same number of goals per family, ordered by family. A family with too few repeats its goals."""
    check_counts(counts)
    size = int(goals.size)
    rows = np.asarray(goals.rows)[:size] if isinstance(goals, GoalList) else np.asarray(goals.at(jnp.arange(size)))
    check_goals(rows)
    known = Goal(*rows.T)
    test = missions("test", np.unique(known.family))
    named = np.setdiff1d([known.a, known.b], NOTHING)
    unseen = test[~np.isin(Goal(*test.T).a, named) & ~np.isin(Goal(*test.T).b, named)]
    # A mission gets a new level at every reset, so only fixed levels have scenes to hold out.
    pools = {"train": rows, "unseen_scenes": rows[known.level > 0], "unseen_objects": unseen}

    def draw(split: str) -> np.ndarray:
        pool, count = shuffled(pools[split], stream(seed, f"evaluate {split}")), counts[split]
        by_family = [pool[pool[:, 0] == family] for family in np.unique(pool[:, 0])]
        drawn = np.concatenate([members[np.arange(count) % len(members)] for members in by_family])
        if split == "train" or not known.level.any():
            return drawn
        levels = (np.arange(size + len(drawn)) + seed * (size + len(drawn))) % LAST_LEVEL  # a block for each seed
        return _with_levels(drawn, np.setdiff1d(levels, known.level - 1)[: len(drawn)])

    return {split: draw(split) for split, count in counts.items() if count and len(pools[split])}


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
