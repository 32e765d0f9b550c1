import re

import jax
import numpy as np
import pytest

from magellax.envs.simulated import Simulated
from magellax.envs.simulated.missions import babyai_goals
from magellax.envs.testing import check_environment

GROUPS = {"a/b": [f"first {n}" for n in range(10)], "impossible": ["never"], "c": [f"third {n}" for n in range(5)]}
ENV = Simulated.of(GROUPS, held_out=0.25)


def test_it_keeps_the_contract():
    check_environment(ENV, episodes=64)


def test_each_goal_has_its_group_and_a_share_of_each_is_held_out():
    rows = np.stack([ENV.parse_goal(text) for texts in GROUPS.values() for text in texts])
    assert jax.vmap(ENV.category)(rows).tolist() == [0] * 10 + [1] + [2] * 5
    assert ENV.categories == ("a\N{DIVISION SLASH}b", "impossible", "c")
    training, held = (
        [ENV.format_goal(row) for row in np.asarray(ENV.goal_space(name).rows)] for name in (None, "held-out")
    )
    assert [text.split()[0] for text in held] == ["first", "first", "third"]
    assert sorted(training + held) == sorted(ENV.texts)


def test_a_cut_goal_keeps_its_own_text():
    env = Simulated.of({"all": ["the same start", "the same beginning"]}, longest=9)
    assert env.phrases[-2:] == ("the same", "the same")
    assert env.format_goal(env.parse_goal("the same beginning")) == "the same beginning"


def test_environments_are_equal_only_with_the_same_goals():
    assert {ENV} == {Simulated.of(GROUPS, held_out=0.25)}
    assert ENV not in (Simulated.of(GROUPS | {"impossible": ["nor"]}, held_out=0.25), Simulated.of(GROUPS))


@pytest.mark.parametrize("groups", [{}, {"a": []}, {"a": [" "]}, {"a": ["x"], "b": ["x"]}])
def test_bad_groups_are_refused(groups):
    with pytest.raises(ValueError, match="group"):
        Simulated.of(groups)


def test_babyai_missions_follow_the_training_split():
    thing = "(?:a|the) (?!yellow box|red key|green ball)(?:red|green|blue|purple|yellow|grey) (?:key|ball|box)"
    forms = {
        "goto": f"go to {thing}",
        "pickup": f"pick up {thing}",
        "open": "open the (?:yellow |green |blue |purple )?door",
        "putnext": f"put ({thing}) next to (?!\\1){thing}",
        "pickup_then_goto": f"pick up {thing}, then go to {thing}|go to {thing} after you pick up {thing}",
    }
    goals = babyai_goals(300)
    assert list(goals) == list(forms)
    for family, texts in goals.items():
        assert len(set(texts)) == 300
        assert all(re.fullmatch(forms[family], text.partition("\n")[0]) for text in texts)
