"""Learnability, target difficulty and PLR, against hand-worked values and a plain-Python oracle."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from magellax.engine.curricula import CURRICULA, PLR, Learnability, TargetDifficulty
from magellax.envs import LittleZoo
from tests.engine.driving import Driver, numbered

COMPETENCE = [0.5, 0.0, 0.9, 0.3, 1.0]


def test_learnability_gives_half_of_the_draws_to_the_top_scorers():
    driver = Driver(Learnability(pool_size=None, top_size=2), numbered(5, capacity=7))
    driver.now, driver.due = COMPETENCE, False
    driver.refresh()
    assert_allclose(driver.chances(), [0.2] * 5 + [0, 0])
    driver.due = True
    driver.refresh()
    assert_allclose(driver.chances(), [0.35, 0.1, 0.1, 0.35, 0.1, 0, 0], atol=1e-6)
    driver.change(numbered(5, capacity=7), kept=2)
    assert_allclose(driver.chances(), [0.6, 0.1, 0.1, 0.1, 0.1, 0, 0], atol=1e-6)


def test_a_long_shortlist_leaves_out_the_goals_whose_outcome_is_certain():
    driver = Driver(Learnability(pool_size=None, top_size=9, top_share=0.75), numbered(5))
    driver.now = COMPETENCE
    driver.refresh()
    assert_allclose(driver.chances(), [0.3, 0.05, 0.3, 0.3, 0.05], atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        ({"pool_size": None}, [0.5, 0, 0, 0.5, 0]),
        ({"pool_size": None, "target": 0.85}, [0, 0, 0.5, 0, 0.5]),
        ({"pool_size": 64}, [1, 0, 0, 0, 0]),  # the pool holds the nearest goal many times
    ],
)
def test_target_difficulty_draws_only_the_nearest_goals(settings, wanted):
    driver = Driver(TargetDifficulty(top_size=2, **settings), numbered(5))
    driver.now = COMPETENCE
    driver.refresh()
    assert_allclose(driver.chances(), wanted)


def test_plr_by_hand():
    driver = Driver(PLR(buffer_size=4, replay_share=0.8, temperature=0.5, staleness_share=0.25), numbered(8))
    # Goal 5's later score stands. The ranks are 2, 6, 5, last played 4, 2 and 1 episodes ago.
    driver.observe(index=[2, 5, 7, 6, 5], advantage=[0.7, 0.9, 1.0, 0.3, 0.1], ended=[1, 1, 0, 1, 1])
    replay = 0.8 * 3 / 4
    wanted = np.full(8, (1 - replay) / 8)
    wanted[[2, 6, 5]] += replay * (0.75 * np.array([36, 9, 4]) / 49 + 0.25 * np.array([4, 2, 1]) / 7)
    assert_allclose(driver.chances(), wanted, atol=1e-6)


def test_plr_treats_equal_scores_alike():
    driver = Driver(PLR(buffer_size=3, replay_share=1.0, staleness_share=0.0), numbered(4))
    driver.observe([0, 1, 2], advantage=0)
    assert_allclose(driver.chances(), [1 / 3, 1 / 3, 1 / 3, 0], atol=1e-6)
    driver.observe([3, 3, 3], advantage=0.5)  # it takes the place of the stalest
    assert_allclose(driver.chances(), [0, 0.25, 0.25, 0.5], atol=1e-6)


def test_plrs_buffer_equals_a_dictionary():
    driver, rng = Driver(PLR(buffer_size=5), numbered(12)), np.random.default_rng(0)
    held, count = {}, 0
    for _ in range(40):
        index, advantage, ended = rng.integers(12, size=8), rng.integers(4, size=8) / 4, rng.random(8) < 0.5
        driver.observe(index, ended=ended, advantage=advantage)
        for goal, score in zip(index[ended], advantage[ended], strict=True):
            held[goal], count = (score, count), count + 1
        held = dict(sorted(held.items(), key=lambda item: item[1], reverse=True)[:5])
        buffer = [(goal, (score, played)) for goal, score, played in np.transpose(driver.state.buffer) if goal >= 0]
        assert buffer == list(held.items())


@pytest.mark.parametrize(("name", "grasp_share"), [("learnability", 0.75), ("target-difficulty", 1), ("plr", 0.75)])
def test_the_rivals_serve_the_full_space(name, grasp_share):
    """The first half of the space is Grasp goals. The favoured draws all go there, and so do half of the others."""
    curriculum, goals = CURRICULA[name](), LittleZoo().goal_space("full")
    curriculum.check(goals)
    driver = Driver(curriculum, goals)
    if name == "plr":
        driver.observe(np.arange(1024), advantage=1)  # fills the buffer with Grasp goals
    else:
        driver.now = [0.5, 1.0]  # by verb: Grasp, Grow
        driver.refresh()
    index, probability, _, uniform = jax.device_get(driver.ask("distribution"))
    assert probability[index < goals.capacity // 2].sum() + uniform / 2 == pytest.approx(grasp_share, abs=1e-5)
    assert max(leaf.size for leaf in jax.tree.leaves(driver.state)) <= 1024


def test_a_shortlist_refuses_what_it_cannot_serve():
    with pytest.raises(ValueError, match=r"record for every goal.*curriculum\.pool_size"):
        Learnability(pool_size=None).check(LittleZoo().goal_space("full"))
    with pytest.raises(ValueError, match=r"top_size must be at most curriculum\.pool_size, 64"):
        Learnability(pool_size=64).check(numbered(3))
