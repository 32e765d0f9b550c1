"""Uniform draws of one category's goals, without replacement and without listing the train space. Numpy only.

Goals are encoded as *codes*, one integer each, so that sets of them can be compared and subtracted.
"""

import functools

import numpy as np

from magellax.envs.draws import shuffled
from magellax.envs.little_zoo.objects import NAMES, TRAIN_OBJECTS
from magellax.envs.little_zoo.rules import CATEGORIES, GROW, SLOTS, VERBS, category

TRAIN_RADICES = (len(VERBS), *[TRAIN_OBJECTS] * (1 + SLOTS))
_CODE_RADICES = (len(VERBS), *[len(NAMES)] * (1 + SLOTS))
_BLOCK = 2**16
_MAX_BLOCKS = 256  # enough for over half of the Grasp goals; it bounds the search when too many are asked for


def encode(rows: np.ndarray) -> np.ndarray:
    return np.asarray(np.ravel_multi_index(tuple(rows.T), _CODE_RADICES))


def decode(codes: np.ndarray) -> np.ndarray:
    return np.stack(np.unravel_index(codes, _CODE_RADICES), axis=-1).astype(np.int32)


def scene_ids(rows: np.ndarray) -> np.ndarray:
    """Number goals [n, 6] as int64[n], by verb, target and set of objects. Order and repeats make no difference."""
    objects = np.bitwise_or.reduce(np.int64(1) << rows[:, 2:], axis=1)
    return np.asarray((objects * len(NAMES) + rows[:, 1]) * len(VERBS) + rows[:, 0])


def by_category(rows: np.ndarray) -> dict[str, np.ndarray]:
    """Group goals by category, as sorted, distinct codes."""
    codes, categories = encode(rows), category(rows, np)
    return {name: _distinct(np.sort(codes[categories == i])) for i, name in enumerate(CATEGORIES)}


def draw_train(name: str, count: int, bits: np.random.PCG64, exclude: np.ndarray | None = None) -> np.ndarray:
    """Draw `count` train-space codes of one category, or all if it has fewer. A larger draw extends a smaller one.

    No goal has a scene id in `exclude`. That may leave few or none, and then the result is as many as were found.
    """

    def allowed(codes: np.ndarray) -> np.ndarray:
        return codes if exclude is None else codes[~np.isin(scene_ids(decode(codes)), exclude)]

    if name.startswith("grow"):  # as rare as 1 goal in 3,800, but few enough to list
        return shuffled(allowed(_growing_goals()[name]), bits)[:count]
    codes = np.empty(0, np.int64)
    for _ in range(_MAX_BLOCKS):
        index = (bits.random_raw(_BLOCK) % np.uint64(np.prod(TRAIN_RADICES))).astype(np.int64)
        rows = np.stack(np.unravel_index(index, TRAIN_RADICES), axis=-1)
        found = encode(rows[category(rows, np) == CATEGORIES.index(name)])
        codes = _distinct(np.concatenate([codes, allowed(found)]))
        if len(codes) >= count:
            break
    return codes[:count]


@functools.cache
def unseen_goals() -> dict[str, np.ndarray]:
    """List the paper's test space by category: a test object as target and in slot 0, and three train objects."""
    shape = (len(VERBS), len(NAMES) - TRAIN_OBJECTS, *[TRAIN_OBJECTS] * (SLOTS - 1))
    verb, target, *others = np.indices(shape, np.int32).reshape(len(shape), -1)
    return by_category(np.stack([verb, TRAIN_OBJECTS + target, TRAIN_OBJECTS + target, *others], axis=-1))


@functools.cache
def _growing_goals() -> dict[str, np.ndarray]:
    # A feasible Grow goal has water in its scene, and one of the scene's objects as its target.
    scenes = np.indices([TRAIN_OBJECTS] * SLOTS, np.int32).reshape(SLOTS, -1).T
    scenes = scenes[(scenes == NAMES.index("water")).any(axis=1)]
    return by_category(np.column_stack([np.full(scenes.size, GROW), scenes.ravel(), scenes.repeat(SLOTS, axis=0)]))


def _distinct(codes: np.ndarray) -> np.ndarray:
    """Drop duplicates, keeping the order of first occurrence."""
    return codes[np.sort(np.unique(codes, return_index=True)[1])]
