"""Held-out scenes differ from every training goal as sets of objects, checked with Python's frozensets."""

import hashlib
import itertools

import numpy as np
import pytest

from magellax.envs import GoalList, make_env
from magellax.envs.little_zoo import sampling
from tests.envs import oracle

ZOO, TASK_ZOO = make_env("little-zoo"), make_env("task-zoo")
COUNTS = {"train": 256, "unseen_scenes": 64, "unseen_objects": 64}
PLANTS, HERBIVORES, CARNIVORES = (
    [name for name in oracle.KINDS[kind].split() if name in oracle.TRAIN]
    for kind in ("plant", "herbivore", "carnivore")
)


def scenes(rows):
    return [(verb, target, frozenset(rest[:4]), *rest[4:]) for verb, target, *rest in np.asarray(rows).tolist()]


def held_out(env, rows, count=64):
    return env.evaluation_goals(GoalList.of(rows), {"unseen_scenes": count}).get("unseen_scenes")


@pytest.mark.parametrize(
    ("name", "goals", "categories", "distinct", "digest"),
    [
        ("little-zoo", "25k", 5, 64, "1b1a9ce5e0a6d73f"),
        ("little-zoo", "100k", 5, 64, "2ba633415d54137f"),
        ("shifting-zoo", "25k+renamed+rules", 5, 64, "2dffd1e4f263329a"),
        ("task-zoo", "all", 106, 32, "e5982c0b6d174e45"),
    ],
)
def test_no_scene_is_a_training_scene_and_the_other_goals_never_change(name, goals, categories, distinct, digest):
    env = make_env(name)
    space = env.goal_space(goals)
    splits = env.evaluation_goals(space, COUNTS)
    unseen = splits.pop("unseen_scenes")
    assert not set(scenes(unseen)) & set(scenes(space.rows))
    assert (len(unseen), len(np.unique(unseen, axis=0))) == (64 * categories, distinct * categories)
    others = np.concatenate([space.rows, *splits.values()]).astype("<i4")
    assert (env.version, hashlib.sha256(others.tobytes()).hexdigest()[:16]) == (1, digest)


def test_scene_ids_are_equal_just_where_the_sets_are():
    objects = [0, 1, 31, 32, 36]  # the last two do not fit in a 32-bit mask
    rows = np.array(list(itertools.product(range(2), *[objects] * 5, range(2))), np.int32)
    for env, goals in ((ZOO, rows[:, :-1]), (TASK_ZOO, rows)):
        ids, sets = env.scene_ids(goals).tolist(), scenes(goals)
        assert len(set(ids)) == len(set(sets)) == len(set(zip(ids, sets, strict=True)))
    hidden = TASK_ZOO.shift(TASK_ZOO.shift(rows, "rules"), "noisy")
    assert np.array_equal(TASK_ZOO.scene_ids(hidden), TASK_ZOO.scene_ids(rows))


def test_a_category_repeats_its_last_scenes_and_is_left_out_with_none():
    chains = itertools.product(PLANTS, HERBIVORES, CARNIVORES)
    rows = np.stack([ZOO.parse_goal(f"Grow {chain[-1]}: water, {', '.join(chain)}") for chain in chains])
    last = held_out(ZOO, rows[1:])
    assert scenes(last) == scenes(rows[:1]) * 64 and len(np.unique(last, axis=0)) == 24
    assert held_out(ZOO, rows) is None
    beside = held_out(ZOO, np.vstack([rows, ZOO.parse_goal("Grow onion: water, onion, bed, bed")]))
    assert [oracle.Zoo(ZOO.format_goal(row)).category for row in beside] == ["grow_plant"] * 64


def test_the_search_for_a_common_category_ends_with_what_it_found(monkeypatch):
    monkeypatch.setattr(sampling, "_MAX_BLOCKS", 1)
    others = np.array(list(itertools.combinations_with_replacement(range(25), 3)))
    by_target = [np.column_stack([np.tile([0, target, target], (len(others), 1)), others]) for target in range(25)]
    found = held_out(ZOO, np.concatenate(by_target[1:]), count=1000)
    assert len(np.unique(found, axis=0)) < len(found) == 1000 and set(found[:, 1]) == {0}
    assert held_out(ZOO, np.concatenate(by_target)) is None


def test_a_task_is_held_out_alike_before_its_turn_and_from_any_goals():
    every = np.asarray(TASK_ZOO.goal_space().rows)
    assert np.array_equal(held_out(TASK_ZOO, TASK_ZOO.goal_space("grasp_door").rows), held_out(TASK_ZOO, every))

    chains = itertools.product(PLANTS, HERBIVORES)
    lions = np.stack([TASK_ZOO.parse_goal(f"Grow lion: lion, water, {', '.join(chain)}") for chain in chains])
    found = held_out(TASK_ZOO, lions)
    assert len(found) == 105 * 64 and not set(scenes(found)) & set(scenes(lions))
