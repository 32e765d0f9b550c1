"""Online-ALP, Eval-ALP and their expert-knowledge forms, against hand-worked values and a plain-Python oracle."""

from collections import deque

import numpy as np
import pytest
from numpy.testing import assert_allclose

from magellax.engine.curricula import CURRICULA, EKEvalALP, EKOnlineALP, EvalALP, OnlineALP, evaluated
from magellax.envs import GoalProduct, LittleZoo
from tests.engine.driving import Driver, numbered

EXPLORING = {"epsilon_start": 0.2, "epsilon_end": 0.2}
GROUPS = [0, 1, 0, 2, 0, 1, 0, 2, 2, 1]  # of the first six: three impossible, two easy and one hard


def test_online_alp_by_hand():
    driver = Driver(OnlineALP(**EXPLORING), numbered(4, capacity=6))
    assert_allclose(driver.chances(), [0.25] * 4 + [0] * 2)
    # Goal 0 has 0 0 | 1 0 1, goal 1 has 1 | 0, goal 2 has one outcome, and goal 3's episodes have not ended.
    driver.observe(
        index=[0, 1, 0, 3, 0, 2, 1, 0, 3, 0],
        success=[0, 1, 0, 0, 1, 1, 0, 0, 1, 1],
        ended=[1, 1, 1, 0, 1, 1, 1, 1, 0, 1],
    )
    assert_allclose(driver.competence([0, 1, 2, 3]), [2 / 3, 0, 0, 0])
    assert_allclose(driver.chances(), [0.05 + 0.8 * 0.4, 0.05 + 0.8 * 0.6, 0.05, 0.05, 0, 0], atol=1e-6)


@pytest.mark.parametrize(("window", "goals", "entries"), [(100, 3, 64), (5, 3, 32), (4, 12, 8)])
def test_online_alp_equals_a_deque_for_each_goal(window, goals, entries):
    driver, rng = Driver(OnlineALP(window=window), numbered(goals)), np.random.default_rng(window)
    outcomes = [deque(maxlen=window) for _ in range(goals)]
    for _ in range(25):
        step = rng.integers(goals, size=entries), rng.random(entries) < rng.random(), rng.random(entries) < 0.7
        driver.observe(*step)
        for goal, success, ended in zip(*step, strict=True):
            if ended:
                outcomes[goal].append(success)
        halves = [np.split(np.array(seen), [len(seen) // 2]) if len(seen) > 1 else ([0], [0]) for seen in outcomes]
        older, newer = np.array([[np.mean(half) for half in pair] for pair in halves]).T
        assert_allclose(driver.state.records.competence, newer, atol=1e-6)
        assert_allclose(driver.state.records.alp, abs(newer - older), atol=1e-6)
    assert all(len(seen) == window for seen in outcomes)


def test_online_alp_knows_only_the_goals_it_has_kept():
    driver = Driver(OnlineALP(), numbered(2, capacity=3))
    driver.observe([0, 0, 1, 1], success=1)
    assert driver.competence([0, 1, 9], index=[0, 1, -1]).tolist() == [1, 1, 0]
    driver.change(numbered(5, capacity=5), kept=2)
    assert driver.competence([0, 1, 4], index=[0, 1, 4]).tolist() == [1, 1, 0]
    assert driver.competence([0, 1, 9], index=[0, 1, -1]).tolist() == [1, 1, 0]
    driver.change(numbered(5, first=10), kept=0)
    driver.observe([0, 1, 1, 2], success=1)
    assert driver.competence([10, 11, 12], index=[0, 1, 2]).tolist() == [0, 1, 0]


def test_ek_online_alp_by_hand():
    names = ("impossible", "easy", "hard", "absent")
    driver = Driver(EKOnlineALP(**EXPLORING), numbered(6, capacity=8), GROUPS, names)
    assert_allclose(driver.chances(), [1 / 9, 1 / 6, 1 / 9, 1 / 3, 1 / 9, 1 / 6, 0, 0], atol=1e-6)
    # Easy has 0 0 | 1 1 over two goals, hard has 0 | 0 1, and the impossible group's ALP is 0 whatever it shows.
    driver.observe(index=[1, 5, 3, 5, 1, 3, 3, 0, 2], success=[0, 0, 0, 1, 1, 0, 1, 0, 1])
    impossible, easy, hard = 0.2 / 3, 0.2 / 3 + 0.8 * 2 / 3, 0.2 / 3 + 0.8 / 3
    wanted = [impossible / 3, easy / 2, impossible / 3, hard, impossible / 3, easy / 2, 0, 0]
    assert_allclose(driver.chances(), wanted, atol=1e-6)
    assert_allclose(driver.competence([9, 8], index=[-1, -1]), [1, 0.5])

    driver.change(numbered(4, capacity=8, first=6), kept=0)
    assert_allclose(driver.chances(), [impossible, hard / 2, hard / 2, easy, 0, 0, 0, 0], atol=1e-6)


def test_eval_alp_by_hand(monkeypatch):
    monkeypatch.setattr(evaluated, "BLOCK", 3)  # so that the goals take two blocks
    driver = Driver(EvalALP(evaluate_every=10, evaluation_size=5, **EXPLORING), numbered(4, capacity=7))

    def step(episodes, wins):
        driver.wins = wins
        driver.observe(np.zeros(30), ended=np.arange(30) < episodes)
        driver.refresh()
        return driver.cost(), driver.competence([0, 1, 2, 3]).tolist()

    assert step(4, [1, 0, 0, 1]) == (20, [1, 0, 0, 1])
    assert_allclose(driver.chances()[:4], 0.25)  # one evaluation shows no change
    assert step(5, [1, 1, 0, 0]) == (20, [1, 0, 0, 1])
    assert step(1, [1, 1, 0, 0]) == (40, [1, 1, 0, 0])
    assert_allclose(driver.chances(), [0.05, 0.45, 0.05, 0.45, 0, 0, 0], atol=1e-6)
    assert step(29, [1, 1, 0, 0]) == (60, [1, 1, 0, 0])  # a wide step evaluates once, and keeps the schedule

    driver.change(numbered(5, capacity=7), kept=4)
    assert step(1, [0, 1, 0, 0, 1]) == (85, [0, 1, 0, 0])
    assert_allclose(driver.chances(), [0.84, 0.04, 0.04, 0.04, 0.04, 0, 0], atol=1e-6)


def test_eval_alp_plays_independent_episodes_and_counts_past_32_bits():
    driver = Driver(EvalALP(evaluation_size=2048), numbered(3))
    counters = driver.state.counters._replace(measured=np.uint32([2**32 - 2, 1]))
    driver.state, driver.wins = driver.state._replace(counters=counters), [0.25, 0.5, 0.5]
    driver.refresh()
    competence = driver.competence([0, 1, 2])
    assert_allclose(competence, driver.wins, atol=0.04)
    assert competence[1] != competence[2]
    assert driver.cost() == (2**33 + 1) * 2048


def test_ek_eval_alp_plays_random_members_of_the_feasible_groups():
    names = ("impossible", "easy", "hard", "absent")
    driver = Driver(EKEvalALP(evaluate_every=2, **EXPLORING), numbered(6, capacity=8), GROUPS, names)
    driver.wins = [1, 1, 1, 1, 1, 0]  # were the impossible goals played, it would show
    driver.refresh()
    assert_allclose(driver.competence([0, 1, 3]), [0, 0.5, 1], atol=0.04)
    assert driver.cost() == 2 * 2048

    driver.wins = [0, 1, 0, 0, 0, 1]
    driver.observe([0, 0])
    driver.refresh()
    assert_allclose(np.bincount(GROUPS[:8], driver.chances()), 0.2 / 3 + 0.8 * np.array([0, 1 / 3, 2 / 3]), atol=0.02)
    assert driver.cost() == 4 * 2048


@pytest.mark.parametrize("name", ["online-alp", "eval-alp", "magellan"])
def test_a_record_for_every_goal_is_refused_on_the_full_space(name):
    with pytest.raises(ValueError, match=r"keeps a record for every goal, and 19,5\d\d,\d\d\d goals .*pool"):
        CURRICULA[name]().check(LittleZoo().goal_space("full"))


def test_an_expert_serves_a_space_too_large_to_list_from_a_sample_of_it():
    # Only the first column counts here. Its value 2 is the last third of the space, far beyond the millionth goal.
    driver = Driver(CURRICULA["ek-online-alp"](window=4), GoalProduct((3, 10**6)), groups=[0, 1, 2])
    driver.updates = 10**6
    driver.observe([2_999_999] * 4, success=[0, 0, 1, 1])
    index = np.asarray(driver.draw(3000))
    assert_allclose(np.bincount(index // 10**6) / 3000, [0.2 / 3, 0.2 / 3, 0.8 + 0.2 / 3], atol=0.03)
    assert len(np.unique(index)) > 2900
