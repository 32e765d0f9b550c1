"""Generated levels, against the original's way of drawing them and against its recorded levels."""

import hashlib
import json
import random
from collections import Counter

import jax
import numpy as np
import pytest
from scipy import stats

from magellax.envs.babyai_text.boards import FLOOR, Board
from tests.envs import babyai_oracle as oracle
from tests.envs.babyai_driver import ENV, generated, jit, traces


def ours(goals, count, seed=0):
    """Missions as often as the original gives them, each in a level drawn at reset."""
    rows = np.array(ENV.goal_space(f"{goals},levels={count}", seed).rows)
    rows[:, -1] = 0
    return generated(rows, seed)


def features(level):
    """Facts about a level that a wrong generator would get wrong."""
    goal, agent, objects = level["goal"], level["agent"], level["objects"]
    door = level["doors"][0] if level["doors"] else None
    a, b = (door["color"], "key") if door else oracle.kind(goal["a"]), goal["b"] and oracle.kind(goal["b"])
    cells = {kind: [oracle.place(x) for x in objects if oracle.kind(x) == kind] for kind in (a, b)}
    places = sorted(map(oracle.place, objects))
    return {
        "a": (a, goal["a"]["color"] is None),
        "b": b,
        "form": goal["form"],
        "copies": (a == b, len(cells[a]), len(cells[b])),
        "agent": tuple(agent[:2]),
        "direction": agent[2],
        "door": door and (door["y"], agent[0] > 7),
        "sentences": len(oracle.Episode(level).seen[0]),
        "nearest a": min(oracle.distance(agent, cell) for cell in cells[a]),
        "a to b": min((oracle.distance(one, other) for one in cells[a] for other in cells[b]), default=None),
        "some cell": places[sum(map(sum, places)) % len(places)],
        "some kind": oracle.kind(min(objects, key=oracle.place)),
        "kinds": len(set(map(oracle.kind, objects))),
        "touching": sum(((x + 1, y) in places) + ((x, y + 1) in places) for x, y in places),
    }


def unlike(first, second, level=1e-4):
    """The features whose distributions differ, by a chi-squared test with rare values pooled."""
    first, second, found = list(map(features, first)), list(map(features, second)), {}
    for name in first[0]:
        counts = [Counter(each[name] for each in sample) for sample in (first, second)]
        table = np.array([[count[value] for count in counts] for value in counts[0] + counts[1]])
        rare = table.sum(axis=1) * min(len(first), len(second)) / (len(first) + len(second)) < 5
        table = np.vstack([table[~rare], table[rare].sum(axis=0)])
        if (p := stats.chi2_contingency(table[table.any(axis=1)]).pvalue) < level:
            found[name] = p
    return found


@pytest.mark.parametrize("count", [1500, pytest.param(30_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", oracle.FAMILIES)
def test_levels_are_distributed_as_those_drawn_by_rejection(family, count):
    rng = random.Random(0)
    assert not unlike(ours(family, count), [oracle.draw_level(rng, family) for _ in range(count)])


@pytest.mark.parametrize(("family", "count"), [("pickup", 400), ("open", 1000), ("pickup_then_goto", 200)])
def test_so_are_the_test_splits(family, count):
    rng = random.Random(0)
    assert not unlike(ours(f"test,{family}", 2000), [oracle.draw_level(rng, family, "test") for _ in range(count)])


def test_the_comparison_can_fail():
    levels = ours("goto", 2000)
    assert "copies" in unlike(levels[:1000], [x for x in levels[1000:] if oracle.mission(x).startswith("go to the")])


@pytest.mark.traces
@pytest.mark.parametrize("split", ["train", "test"])
def test_levels_match_the_recorded_ones(split):
    for family in oracle.FAMILIES:
        recorded = [x for x in traces() if (x["split"], x["family"]) == (split, family) and x["policy"] != "scripted"]
        assert len(recorded) >= 20
        assert not unlike(ours(f"{split},{family}", 2048), recorded)


@pytest.mark.parametrize(
    ("mission", "weight"),
    [
        ("pick up a red ball, then go to a blue key", lambda n: n * (1 / 9 if n == 1 else 1 / 10)),
        ("pick up a red ball, then go to a red ball", lambda n: n * n * (n > 1)),
    ],
)
def test_copies_of_a_named_kind_come_as_often_as_worked_out_by_hand(mission, weight):
    """A room's chance is its prior, times that of the original naming these kinds in it."""
    same, levels = mission.count("red ball") == 2, generated(np.tile(ENV.parse_goal(mission), (16_384, 1)))
    chance = np.array([stats.binom.pmf(n, 10 if same else 9, 1 / 18) * weight(n) for n in range(11)])
    copies = np.array([list(map(oracle.kind, x["objects"])).count(("red", "ball")) for x in levels])
    fewest = 1 + same
    assert copies.min() == fewest
    assert stats.binomtest(int((copies == fewest).sum()), len(levels), chance[fewest] / chance.sum()).pvalue > 1e-3


@pytest.mark.parametrize("split", ["train", "test"])
def test_every_mission_gets_a_sound_level(split):
    rows = np.asarray(ENV.goal_space(split).rows)
    for level in generated(np.concatenate([rows, np.resize(rows[rows[:, 0] == 2], (200, 5))])):
        family, things, (x, y, direction) = level["family"], level["objects"] + level["doors"], level["agent"]
        places, kinds = set(map(oracle.place, things)), set(map(oracle.kind, things))
        assert len(places) == len(things) == (9 if family in ("goto", "pickup") else 10)
        assert oracle.is_sound(level) and level["max_steps"] == (64 if len(things) == 9 else 128)
        if family == "open":
            colour, (dx, dy) = level["doors"][0]["color"], oracle.DIRECTIONS[direction]
            assert (colour, "key") in kinds and level["goal"]["a"]["color"] in (colour, None)
            assert (colour in ("red", "grey")) == (split == "test")
            assert not places & {(x, y), (x + dx, y + dy)}
        else:
            assert {oracle.kind(level["goal"][name]) for name in "ab" if level["goal"][name]} <= kinds
        assert min(oracle.distance((11, 4) if family == "open" else (x, y), cell) for cell in places) >= 2


def test_a_numbered_level_ignores_the_key_and_never_changes():
    rows = np.asarray(ENV.goal_space("levels=500").rows)
    levels = generated(rows)
    assert levels == generated(rows, seed=1)
    assert len({json.dumps(level["objects"]) for level in levels}) == 500
    # Stored runs name levels by number. If this changes, raise the environment's version.
    assert hashlib.sha256(json.dumps(levels, sort_keys=True).encode()).hexdigest()[:16] == "f500e2ab78f6a6d0"


def test_a_mission_meets_a_new_level_at_every_reset():
    levels = generated(np.tile(ENV.parse_goal("go to a red ball"), (500, 1)))
    assert len({json.dumps(level["objects"]) for level in levels}) == 500


def test_a_board_finds_the_cell_of_each_rank():
    taken = np.int32([9, 30, 33, 54, -32, -64])
    found = jit(jax.vmap(lambda rank: (FLOOR - Board.of(taken)).cell(rank)))(np.arange(32))
    assert found.tolist() == [x + 8 * y for y in range(1, 7) for x in range(1, 7) if x + 8 * y not in taken]
