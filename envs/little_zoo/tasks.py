"""Little-Zoo as 106 tasks for continual learning. A task is one verb and one target, and is a goal category."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

from magellax.envs.draws import draw_splits, grouped, shuffled, stream
from magellax.envs.goals import GoalList, GoalSpace, rows_of
from magellax.envs.little_zoo import rules
from magellax.envs.little_zoo.objects import CARNIVORE, KIND, NAMES, PLANT, TRAIN_OBJECTS
from magellax.envs.little_zoo.rules import GROW, SLOTS, VERBS
from magellax.envs.little_zoo.shifting import NEW_NAME, RENAMED, ShiftingZoo

SCENES = 32  # training scenes per task; up to as many again are held out

_ALL = [
    (verb, target, world)
    for world in (0, RENAMED)
    for verb in range(len(VERBS))
    for target, name in enumerate(NAMES)
    if (verb != GROW or PLANT <= KIND[target] <= CARNIVORE) and (not world or name in NEW_NAME)
]
_TASKS = [_ALL[number] for number in shuffled(np.arange(len(_ALL)), stream(0, "task order"))]
TASKS = tuple(f"{VERBS[verb].lower()}_{NEW_NAME[NAMES[to]] if world else NAMES[to]}" for verb, to, world in _TASKS)
KINDS = tuple(rules.CATEGORIES[1 + KIND[target] * (verb == GROW)] for verb, target, _ in _TASKS)
"""Each task's category in Little-Zoo."""

_TASK_OF = np.full((2, len(VERBS), len(NAMES)), len(TASKS), np.int32)
for _number, (_verb, _target, _world) in enumerate(_TASKS):
    _TASK_OF[int(_world > 0), _verb, _target] = _number


@dataclass(frozen=True)
class TaskZoo(ShiftingZoo):
    """Feasible tasks only, in a fixed shuffled order. They include the test objects and the renamed objects."""

    mutate = None  # type: ignore[assignment]  # a variation could be a goal of a task that is yet to come
    targets: str = field(default="scene", init=False)  # so there is nothing to set
    categories = (*TASKS, "other")

    def category(self, goal: jax.Array) -> jax.Array:
        return jnp.asarray(_TASK_OF)[goal[-1] & RENAMED, goal[0], goal[1]]

    def goal_space(self, name: str | None = None, seed: int = 0) -> GoalSpace:
        """Build the set "all" (the default), or that of one task such as "grow_cow"."""
        if name not in (None, "all", *TASKS):
            raise ValueError(f"task-zoo has no goal set {name!r}; give all, or a task such as {TASKS[0]}")
        rows = [scenes[:SCENES] for scenes in _scenes(seed)]
        return GoalList.of(np.concatenate(rows) if name in (None, "all") else rows[TASKS.index(name)])

    def evaluation_goals(self, goals: GoalSpace, counts: Mapping[str, int], seed: int = 0) -> dict[str, np.ndarray]:
        """Draw evaluation goals. unseen_scenes covers every task, to measure both retention and forward transfer."""
        rows = rows_of(goals)
        trained = grouped(rows, _TASK_OF[rows[:, -1] & RENAMED, rows[:, 0], rows[:, 1]])
        tasks = {"train": trained, "unseen_scenes": self._held_out(rows, seed), "unseen_objects": []}
        # The scenes are in random order already, so each seed starts further on.
        return draw_splits(counts, lambda split, count: [np.roll(task, -seed * count, 0) for task in tasks[split]])

    def _held_out(self, rows: np.ndarray, seed: int) -> list[np.ndarray]:
        """List the held-out goals of each task. They avoid its training scenes, even before its turn."""
        tasks = _scenes(seed)
        training = [scenes[:SCENES] for scenes in (*tasks, *_scenes(0))]  # a run's goal sets have the seed 0
        known = set(self.scene_ids(np.concatenate([rows, *training])).tolist())
        return [scenes[[one not in known for one in self.scene_ids(scenes).tolist()]][:SCENES] for scenes in tasks]


@functools.cache
def _scenes(seed: int) -> tuple[np.ndarray, ...]:
    """Draw each task's distinct goals, int32[n, 7]. A scene has the target, the food it needs and random objects.

    The first `SCENES` are for training. The held-out ones are chosen from the rest.
    """
    goals = []
    for name, (verb, target, world) in zip(TASKS, _TASKS, strict=True):
        bits = stream(seed, name).random_raw((8 * SCENES, 2, SLOTS))
        choices = [np.array([target])]
        choices += [np.flatnonzero(KIND[:TRAIN_OBJECTS] == food) for food in range(KIND[target] * (verb == GROW))]
        choices += [np.arange(TRAIN_OBJECTS)] * (SLOTS - len(choices))
        objects = np.column_stack([pool[bits[:, 0, slot] % np.uint64(len(pool))] for slot, pool in enumerate(choices)])
        objects = np.take_along_axis(objects, np.argsort(bits[:, 1], axis=1), axis=1)
        objects = objects[np.sort(np.unique(objects, axis=0, return_index=True)[1])]
        goals.append(np.array([[verb, target, *scene, world] for scene in objects.tolist()], np.int32))
    return tuple(goals)
