import contextlib
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from magellax.envs import GoalList
from magellax.envs.babyai_text.layouts import read_goal
from tests.envs import babyai_oracle as oracle
from tests.envs.babyai_driver import ENV, traces

COUNTS = {"train": 40, "unseen_scenes": 8, "unseen_objects": 4}
RESERVED = ("yellow box", "red key", "green ball", "red door", "grey door")


def rows_of(name, seed=0):
    return np.asarray(ENV.goal_space(name, seed).rows)


def texts(rows):
    return [ENV.format_goal(row) for row in rows]


def by_family(rows):
    return np.bincount(rows[:, 0], minlength=5).tolist()


def test_the_splits_hold_every_mission_of_their_kinds():
    assert by_family(rows_of(None)) == [15, 15, 5, 15 * 14, 2 * 15 * 15]
    assert by_family(rows_of("test")) == [3, 3, 2, 3 * 2, 2 * 3 * 3]
    assert by_family(rows_of("pickup, test,goto")) == [3, 3, 0, 0, 0]
    assert not any(name in text for text in texts(rows_of("train")) for name in RESERVED)
    for text in texts(rows_of("test")):
        assert sum(map(text.count, RESERVED)) == sum(map(text.count, (*oracle.TYPES, "door")))


def test_fixed_levels_have_the_originals_mix_and_extend_one_another():
    rows = rows_of("levels=20000")
    assert stats.chisquare(by_family(rows)).pvalue > 1e-3
    assert rows[:, -1].tolist() == list(range(1, 20_001))
    assert np.array_equal(rows_of("levels=100"), rows[:100])
    assert not set(rows_of("levels=100", seed=1)[:, -1]) & set(rows[:, -1])


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("25k", "no goal set '25k'.*pickup_then_goto.*levels=N"),
        ("", "no goal set ''"),
        ("levels=0", "1 to 1000000"),
        ("levels=1000001", "1 to 1000000"),
        ("levels=²", "no goal set"),
        ("train,test", "more than one"),
        ("levels=1,levels=2", "more than one"),
    ],
)
def test_a_bad_goal_set_names_the_cause(name, cause):
    with pytest.raises(ValueError, match=cause):
        ENV.goal_space(name)


def test_missions_are_evaluated_evenly_and_on_the_test_split():
    splits = ENV.evaluation_goals(ENV.goal_space("goto,open"), COUNTS)
    assert list(splits) == ["train", "unseen_objects"]
    assert by_family(splits["train"]) == [40, 0, 40, 0, 0] and by_family(splits["unseen_objects"]) == [4, 0, 4, 0, 0]
    assert set(np.unique(splits["train"], axis=0, return_counts=True)[1]) == {2, 3, 8}
    assert set(texts(splits["train"])) == set(texts(rows_of("goto,open")))
    assert set(texts(splits["unseen_objects"])) == set(texts(rows_of("test,goto,open")))


def test_fixed_levels_are_evaluated_on_other_levels_too():
    splits = ENV.evaluation_goals(ENV.goal_space("levels=300"), COUNTS)
    assert {split: by_family(rows) for split, rows in splits.items()} == {s: [n] * 5 for s, n in COUNTS.items()}
    assert set(texts(splits["train"])) <= set(texts(rows_of("levels=300")))
    for split in ("unseen_scenes", "unseen_objects"):
        assert splits[split][:, -1].min() > 300 and len(set(splits[split][:, -1])) == 5 * COUNTS[split]


def test_a_kind_that_training_names_is_no_longer_unseen():
    assert list(ENV.evaluation_goals(ENV.goal_space("test"), COUNTS)) == ["train"]
    goals = GoalList.of(
        np.stack([ENV.parse_goal("put a red ball next to a red key"), ENV.parse_goal("go to blue key")])
    )
    assert set(texts(ENV.evaluation_goals(goals, COUNTS)["unseen_objects"])) == {
        "go to a yellow box",
        "go to a green ball",
        "put a yellow box next to a green ball",
        "put a green ball next to a yellow box",
    }


@pytest.mark.parametrize(("counts", "cause"), [({"test": 1}, "unknown split"), ({"train": -1}, "0 or more")])
def test_bad_counts_are_refused(counts, cause):
    with pytest.raises(ValueError, match=cause):
        ENV.evaluation_goals(ENV.goal_space(), counts)


def test_every_goal_is_read_back_from_its_text():
    for row in np.concatenate([rows_of("train"), rows_of("test"), rows_of("levels=50", seed=4000)]):
        assert ENV.parse_goal(ENV.format_goal(row)).tolist() == row.tolist()


def test_the_originals_wording_is_read():
    rng = random.Random(0)
    for level in [oracle.draw_level(rng, family) for family in oracle.FAMILIES for _ in range(20)]:
        row, mission = read_goal(level), oracle.mission(level)
        assert ENV.parse_goal(mission).tolist() == row.tolist()
        assert ENV.format_goal(row) == (mission if level["doors"] else mission.replace(" the ", " a "))


@pytest.mark.traces
def test_every_recorded_mission_is_in_its_split():
    known = {split: set(texts(rows_of(split))) for split in ("train", "test")}
    assert all(ENV.format_goal(ENV.parse_goal(trace["mission"])) in known[trace["split"]] for trace in traces())


def test_case_spacing_commas_and_articles_are_free():
    row = ENV.parse_goal("  Pick up THE red ball then\tgo to blue key(Level 007).")
    assert ENV.format_goal(row) == "pick up a red ball, then go to a blue key (level 7)"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "the forms are"),
        ("put a red ball", "the forms are"),
        ("go to a gray ball", "did you mean 'grey ball'"),
        ("go to the moon", "unknown object 'moon'.*give a colour"),
        ("go to a red door", "only doors"),
        ("open the red box", "only doors"),
        ("put a red ball next to the door", "only doors"),
        ("put a red ball next to a red ball", "two different kinds"),
        ("go to a red ball (level 0)", "from 1 to 2147483647"),
        ("go to a red ball (level 2147483648)", "from 1 to 2147483647"),
        ("go to a red ball (level one)", "has 'one'"),
    ],
)
def test_a_bad_mission_names_the_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        ENV.parse_goal(text)


PIECES = ["go to", "pick up", "open", "put", "next to", "then", "after you", "a red key", "the door", "(level 3)", ","]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=7).map(" ".join))
def test_any_text_is_a_goal_or_a_value_error(text):
    try:
        row = ENV.parse_goal(text)
    except ValueError:
        return
    assert ENV.parse_goal(ENV.format_goal(row)).tolist() == row.tolist()


def test_a_row_has_a_text_only_if_it_is_a_goal():
    rng, accepted = np.random.default_rng(0), 0
    choices = [range(-1, 6), [-1, 0, 17, 18, 24, 25], [-2, -1, 0, 17, 18], range(-1, 3), [-1, 0, 5]]
    for row in np.stack([rng.choice(values, 3000) for values in choices], axis=1):
        text = None
        with contextlib.suppress(ValueError):
            text = ENV.format_goal(row)
        assert text is None or ENV.parse_goal(text).tolist() == row.tolist()
        accepted += text is not None
    assert 0 < accepted < 300
    with pytest.raises(ValueError, match="row of 5 integers"):
        ENV.format_goal(np.zeros(6, np.int32))
