import hashlib
from collections import Counter

import numpy as np
import pytest

from magellax.envs import GoalList
from magellax.envs.draws import stream
from magellax.envs.little_zoo import objects, rules, sampling
from tests.envs import oracle
from tests.envs.driver import ENV, play, read

SHAPE_25K = dict(zip(ENV.categories, (20_000, 4_000, 800, 160, 32), strict=True))
SPLITS = ("train", "unseen_scenes", "unseen_objects")
GOAL = "Grow cow: water, carrot, cow, door"


def rows_of(name, seed=0):
    return np.asarray(ENV.goal_space(name, seed).rows)


def as_set(rows):
    return set(map(tuple, rows.tolist()))


def census(rows):
    return Counter(np.array(ENV.categories)[rules.category(rows, np)].tolist())


def in_train_space(rows):
    return {objects.NAMES[i] for i in np.unique(rows[:, 1:])} <= oracle.TRAIN


def in_test_space(rows):
    targets = {objects.NAMES[i] for i in np.unique(rows[:, 1])}
    return not targets & oracle.TRAIN and (rows[:, 1] == rows[:, 2]).all() and in_train_space(rows[:, 2:])


def test_the_whole_spaces_have_the_published_category_counts():
    scenes = np.indices([25] * 4, np.int32).reshape(4, -1).T
    counts = np.zeros(5, int)
    # Objects of one kind are interchangeable, so one target of each kind stands for the rest.
    for name, alike in [("door", 6), ("carrot", 6), ("cow", 6), ("lion", 6), ("water", 1)]:
        for verb in range(2):
            task = np.broadcast_to(np.int32([verb, objects.NAMES.index(name)]), (len(scenes), 2))
            counts += alike * np.bincount(rules.category(np.hstack([task, scenes]), np), minlength=5)
    assert counts.tolist() == [17_995_213, 1_471_225, 41_484, 18_144, 5_184]
    assert [len(codes) for codes in sampling.unseen_goals().values()] == [179_127, 187_500, 5_403, 2_322, 648]
    reachable = [len(sampling.draw_train(c, 10**6, stream(0, c))) for c in ENV.categories[2:]]
    assert reachable == [41_484, 18_144, 5_184]


@pytest.mark.parametrize(
    ("name", "scale", "in_space"),
    [(None, 1, in_train_space), ("50k", 2, in_train_space), ("100k", 4, in_train_space),
     ("unseen-objects", 1, in_test_space)],
)  # fmt: skip
def test_subsamples_have_the_papers_shape(name, scale, in_space):
    rows = rows_of(name)
    assert census(rows) == {category: scale * count for category, count in SHAPE_25K.items()}
    assert len(as_set(rows)) == len(rows)
    assert in_space(rows)


def test_the_goal_sets_never_change():
    # Stored runs name their goals by set and seed. If this has to change, raise the environment's version.
    digests = [hashlib.sha256(rows_of(n).astype("<i4").tobytes()).hexdigest()[:16] for n in ("25k", "unseen-objects")]
    assert (ENV.version, digests) == (1, ["0bb77d3c13cfc623", "4228f0e278d22d25"])


def test_smaller_sets_lie_within_larger_ones_and_seeds_differ():
    rows = rows_of("25k")
    assert as_set(rows_of("grasp")) == as_set(rows[rules.category(rows, np) == 1])
    assert as_set(rows) < as_set(rows_of("50k"))
    assert len(as_set(rows) & as_set(rows_of("25k", seed=1))) < 200


def test_draws_are_spread_evenly_over_targets_and_slots():
    rows = rows_of("grasp")
    assert np.abs(np.bincount(rows[:, 1]) - 160).max() < 50  # four standard deviations
    assert np.abs((rows[:, 2:] == rows[:, 1:2]).sum(axis=0) - 4000 * 25**4 / 1_471_225).max() < 110


def test_the_full_space_is_every_train_goal():
    space = ENV.goal_space("full")
    first, last = np.asarray(space.at(np.array([0, space.capacity - 1])))
    assert space.capacity == 19_531_250
    assert ENV.format_goal(first) == "Grasp door: door, door, door, door"
    assert ENV.format_goal(last) == "Grow water: water, water, water, water"
    splits = ENV.evaluation_goals(space, dict.fromkeys(SPLITS, 64))
    assert list(splits) == ["train", "unseen_objects"]
    assert census(splits["train"]) == dict.fromkeys(ENV.categories, 64)
    assert in_train_space(splits["train"])


def test_evaluation_covers_small_categories_evenly_and_holds_goals_out():
    rows = rows_of("25k")
    splits = ENV.evaluation_goals(GoalList.of(rows), dict(zip(SPLITS, (256, 100, 64), strict=True)))
    for split, count in zip(SPLITS, (256, 100, 64), strict=True):
        assert census(splits[split]) == dict.fromkeys(ENV.categories, count)
    repeats = [Counter(Counter(map(tuple, part.tolist())).values()) for part in np.split(splits["train"], 5)]
    assert repeats == [{1: 256}, {1: 256}, {1: 256}, {1: 64, 2: 96}, {8: 32}]
    assert as_set(splits["train"]) <= as_set(rows)
    assert in_train_space(splits["unseen_scenes"])
    assert not as_set(splits["unseen_scenes"]) & as_set(rows)
    assert in_test_space(splits["unseen_objects"])


@pytest.mark.parametrize("category", ["grasp", "grow_carnivore"])
def test_unseen_scenes_avoid_the_very_goals_they_would_have_drawn(category):
    start = sampling.decode(sampling.draw_train(category, 1, stream(0, "start")))
    first = ENV.evaluation_goals(GoalList.of(start), {"unseen_scenes": 50})["unseen_scenes"]
    second = ENV.evaluation_goals(GoalList.of(first), {"unseen_scenes": 50})["unseen_scenes"]
    assert census(second) == {category: 50}
    assert not as_set(first) & as_set(second)


def test_evaluation_of_a_merged_and_padded_list():
    texts = [GOAL, GOAL, "Grow deer: deer, water, onion, bed", "Grasp lamp: lamp, goat, bed, bed"]
    rows = np.stack([ENV.parse_goal(text) for text in [*texts, "Grow door: bed, bed, bed, bed"]])
    space = GoalList.of(rows, capacity=9).replace(size=np.int32(4))  # the impossible goal lies past the end
    splits = ENV.evaluation_goals(space, dict.fromkeys(SPLITS, 200))
    assert Counter(map(ENV.format_goal, splits["train"])) == {texts[1]: 100, texts[2]: 100, texts[3]: 200}
    assert all(census(part) == {"grasp": 200, "grow_herbivore": 200} for part in splits.values())
    targets = {objects.NAMES[i] for i in splits["unseen_objects"][:, 1]}
    assert targets == set(oracle.KIND) - oracle.TRAIN - {"lamp", "goat"}


def test_splits_with_no_goals_are_left_out():
    counts = {"train": 4, "unseen_scenes": 0, "unseen_objects": 4}
    assert list(ENV.evaluation_goals(ENV.goal_space("unseen-objects"), counts)) == ["train"]


def test_bad_requests_name_the_cause():
    space = GoalList.of(ENV.parse_goal(GOAL)[None])
    with pytest.raises(ValueError, match=r"'10k'.*25k, 50k, 100k, full, grasp, unseen-objects"):
        ENV.goal_space("10k")
    with pytest.raises(ValueError, match="seed must be 0 or more"):
        ENV.goal_space(seed=-1)
    with pytest.raises(ValueError, match=r"'test'.*unseen_objects"):
        ENV.evaluation_goals(space, {"test": 1})
    with pytest.raises(ValueError, match="train goals must be 0 or more"):
        ENV.evaluation_goals(space, {"train": -1})
    with pytest.raises(ValueError, match="row of 6 integers"):
        ENV.evaluation_goals(GoalList.of(np.zeros((1, 5))), {"train": 1})
    for row in ([2, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 37], [0, -1, 0, 0, 0, 0]):
        with pytest.raises(ValueError, match="not a Little-Zoo goal"):
            ENV.format_goal(np.array(row))


@pytest.mark.parametrize(
    "text", [GOAL, " gROW  Cow :WATER,carrot ,cow,  door\n", "Goal: Grow baby cow: water, carrot seed, baby cow, door"]
)
def test_goals_as_people_write_them(text):
    assert ENV.format_goal(ENV.parse_goal(text)) == GOAL


def test_only_the_first_prompt_names_a_goal():
    prompt, _ = read(play(GOAL)[0])
    for text in (prompt, prompt.replace("\n", "\r\n"), prompt.removesuffix("Action: ")):
        assert ENV.format_goal(ENV.parse_goal(text)) == GOAL
    with pytest.raises(ValueError, match="not a goal's first prompt"):
        ENV.parse_goal(read(play(GOAL, "Go to door")[0])[0])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "a verb, a target, a colon"),
        ("Grow cow", "a verb, a target, a colon"),
        ("Eat cow: water, carrot, cow, door", "unknown verb 'eat'.*Grasp or Grow"),
        ("Grow cow: water, carrot, cow", "has 3"),
        ("Grow cow: water, carot, cow, door", "did you mean 'carrot'"),
        ("Grow xyz: water, carrot, cow, door", "unknown object 'xyz'.*the objects are door"),
    ],
)
def test_bad_goal_text_names_the_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        ENV.parse_goal(text)
