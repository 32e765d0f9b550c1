"""The named sets of training goals, and the goals to evaluate on."""

from collections.abc import Mapping

import numpy as np

from magellax.envs.draws import draw_splits, shuffled, stream
from magellax.envs.goals import GoalList, GoalProduct, GoalSpace, rows_of
from magellax.envs.little_zoo.notation import check_goals
from magellax.envs.little_zoo.rules import CATEGORIES
from magellax.envs.little_zoo.sampling import TRAIN_RADICES, by_category, decode, draw_train, scene_ids, unseen_goals

GOAL_SETS = ("500", "25k", "50k", "100k", "full", "grasp", "unseen-objects")

_COUNTS_25K = dict(zip(CATEGORIES, (20_000, 4_000, 800, 160, 32), strict=True))
_SCALES = {"500": 1 / 50, "25k": 1, "50k": 2, "100k": 4}

CAPTIONS = {"unseen_scenes": "known objects, other goals", "unseen_objects": "objects that training never shows"}


def goal_space(name: str | None = None, seed: int = 0) -> GoalSpace:
    name = "25k" if name is None else name
    if name not in GOAL_SETS:
        raise ValueError(f"Little-Zoo has no goal set {name!r}; choose from {', '.join(GOAL_SETS)}")
    if name == "full":
        return GoalProduct(TRAIN_RADICES)
    if name == "unseen-objects":
        parts = [shuffled(unseen_goals()[c], stream(seed, f"test {c}"))[:n] for c, n in _COUNTS_25K.items()]
    elif name == "grasp":
        parts = [draw_train("grasp", _COUNTS_25K["grasp"], stream(seed, "grasp"))]
    else:
        parts = [draw_train(c, round(n * _SCALES[name]), stream(seed, c)) for c, n in _COUNTS_25K.items()]
    # Shuffled, so that a goal's index says nothing about its category.
    return GoalList.of(decode(shuffled(np.concatenate(parts), stream(seed, "order"))))


def evaluation_goals(goals: GoalSpace, counts: Mapping[str, int], seed: int = 0) -> dict[str, np.ndarray]:
    rows = None if isinstance(goals, GoalProduct) and goals.radices == TRAIN_RADICES else rows_of(goals)
    if rows is not None:
        check_goals(rows)
    return draw_splits(counts, lambda split, count: map(decode, _draw_split(split, rows, count, seed)))


def _draw_split(split: str, rows: np.ndarray | None, count: int, seed: int) -> list[np.ndarray]:
    """Draw up to `count` distinct codes for each category in `rows`. None stands for the whole train space."""
    train_codes = {} if rows is None else by_category(rows)
    rngs = {c: stream(seed, f"evaluate {split} {c}") for c in CATEGORIES if rows is None or len(train_codes[c])}
    if split == "unseen_objects":
        # A test object stops being unseen once any training goal shows it.
        shown = np.empty(0, np.int32) if rows is None else np.unique(rows[:, 1:])
        pools = {c: codes[~np.isin(decode(codes)[:, 1], shown)] for c, codes in unseen_goals().items()}
        return [shuffled(pools[c], rngs[c])[:count] for c in rngs]
    if split == "unseen_scenes":
        if rows is None:
            return []
        return [draw_train(c, count, rngs[c], exclude=scene_ids(decode(train_codes[c]))) for c in rngs]
    return [draw_train(c, count, rngs[c]) if rows is None else shuffled(train_codes[c], rngs[c])[:count] for c in rngs]
