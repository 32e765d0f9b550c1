"""The named sets of training goals, and the goals to evaluate on."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np

from magellax.envs.core import check_counts
from magellax.envs.goals import GoalList, GoalProduct, GoalSpace
from magellax.envs.little_zoo.notation import check_goals
from magellax.envs.little_zoo.rules import CATEGORIES
from magellax.envs.little_zoo.sampling import (
    TRAIN_RADICES,
    by_category,
    decode,
    draw_train,
    scene_ids,
    shuffled,
    stream,
    unseen_object_goals,
)

GOAL_SETS = ("500", "25k", "50k", "100k", "full", "grasp", "unseen-objects")

_COUNTS_25K = dict(zip(CATEGORIES, (20_000, 4_000, 800, 160, 32), strict=True))
_SCALES = {"500": 1 / 50, "25k": 1, "50k": 2, "100k": 4}

CAPTIONS = {"unseen_scenes": "known objects, other goals", "unseen_objects": "objects that training never shows"}


def goal_space(name: str, seed: int) -> GoalSpace:
    if name not in GOAL_SETS:
        raise ValueError(f"Little-Zoo has no goal set {name!r}; choose from {', '.join(GOAL_SETS)}")
    if name == "full":
        return GoalProduct(TRAIN_RADICES)
    if name == "unseen-objects":
        parts = [shuffled(unseen_object_goals()[c], stream(seed, f"test {c}"))[:n] for c, n in _COUNTS_25K.items()]
    elif name == "grasp":
        parts = [draw_train("grasp", _COUNTS_25K["grasp"], stream(seed, "grasp"))]
    else:
        parts = [draw_train(c, round(n * _SCALES[name]), stream(seed, c)) for c, n in _COUNTS_25K.items()]
    # Shuffled, so that a goal's index says nothing about its category.
    return GoalList.of(decode(shuffled(np.concatenate(parts), stream(seed, "order"))))


def evaluation_goals(goals: GoalSpace, counts: Mapping[str, int], seed: int) -> dict[str, np.ndarray]:
    """Draw the same number of goals per category, ordered by category. A category with too few repeats its goals."""
    check_counts(counts)
    rows = None if isinstance(goals, GoalProduct) and goals.radices == TRAIN_RADICES else _goal_rows(goals)
    splits = {split: _draw_split(split, rows, count, seed) for split, count in counts.items() if count}
    return {
        split: decode(np.concatenate([np.resize(codes, counts[split]) for codes in parts if len(codes)]))
        for split, parts in splits.items()
        if any(map(len, parts))
    }


def _goal_rows(goals: GoalSpace) -> np.ndarray:
    size = int(goals.size)
    rows = np.asarray(goals.rows)[:size] if isinstance(goals, GoalList) else np.asarray(goals.at(jnp.arange(size)))
    check_goals(rows)
    return rows


def _draw_split(split: str, rows: np.ndarray | None, count: int, seed: int) -> list[np.ndarray]:
    """Draw up to `count` distinct codes for each category in `rows`. None stands for the whole train space."""
    train_codes = {} if rows is None else by_category(rows)
    rngs = {c: stream(seed, f"evaluate {split} {c}") for c in CATEGORIES if rows is None or len(train_codes[c])}
    if split == "unseen_objects":
        # A test object stops being unseen once any training goal shows it.
        shown = np.empty(0, np.int32) if rows is None else np.unique(rows[:, 1:])
        pools = {c: codes[~np.isin(decode(codes)[:, 1], shown)] for c, codes in unseen_object_goals().items()}
        return [shuffled(pools[c], rngs[c])[:count] for c in rngs]
    if split == "unseen_scenes":
        if rows is None:
            return []
        return [draw_train(c, count, rngs[c], exclude=scene_ids(decode(train_codes[c]))) for c in rngs]
    return [draw_train(c, count, rngs[c]) if rows is None else shuffled(train_codes[c], rngs[c])[:count] for c in rngs]
