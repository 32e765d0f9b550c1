"""The frontier sampler's three sources of draws, by hand."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from magellax.engine.curricula import Episodes, Frontier
from magellax.engine.curricula.solved import Solved
from tests.engine.driving import Driver, numbered

SETTINGS = {
    "pool_size": 16,
    "solved_size": 8,
    "epsilon_start": 0.2,
    "epsilon_end": 0.2,
    "follow_up_share": 0.4,
    "follow_up_power": 2.0,
    "goal_share": 0.1,
    "long_shot_share": 0.25,
    "long_shot_power": 0.5,
    "alp_floor": 0.05,
}


def refreshed(now, old, **changes):
    """A driver on four goals, and how often each stands in its pool."""
    driver = Driver(Frontier(**SETTINGS | changes), numbered(4))
    driver.now, driver.old = now, old
    driver.refresh()
    return driver, np.bincount(driver.state.pool.index, minlength=4)


def succeed(driver, index, expected, success=True):
    ended = np.ones(len(index), bool)
    episodes = Episodes(ended, np.int32(index), np.float32(expected), ended & success, np.zeros(len(index), np.float32))
    driver.state = driver.ask("observe", episodes)


def test_draws_are_split_between_progress_long_shots_and_chance():
    driver, copies = refreshed([0.0, 0.04, 0.25, 1.0], [0.0, 0.0, 0.15, 0.7])
    assert copies.all()
    alp = copies * [0, 0, 0.1, 0.3]  # 0.04 is under the floor
    long_shot = copies * [0, 0.2 * 0.96**2, 0.5 * 0.75**2, 0]
    wanted = 0.8 * (0.75 * alp / alp.sum() + 0.25 * long_shot / long_shot.sum()) + 0.2 * copies / 16
    assert_allclose(driver.chances(), wanted, atol=1e-6)


@pytest.mark.parametrize(("goal_share", "follow_up"), [(0.1, [0, 0.1, 0.025, 0]), (1.0, [0, 0.32, 0.08, 0])])
def test_surprising_successes_are_followed_up_within_both_limits(goal_share, follow_up):
    driver, copies = refreshed([0] * 4, [0] * 4, goal_share=goal_share)
    succeed(driver, [1, 2, 3], expected=[0.0, 0.5, 1.0])
    succeed(driver, [0, 0, 0], expected=[0.0, 0.0, 0.0], success=False)
    assert_allclose(driver.chances(), follow_up + (1 - sum(follow_up)) * copies / 16, atol=1e-6)


def test_follow_up_ends_once_the_estimator_expects_success():
    driver, _ = refreshed([0] * 4, [0] * 4)
    succeed(driver, [1, 2], expected=[0.0, 0.0])
    driver.now = [0, 1, 0.25, 0]
    driver.refresh()
    assert driver.state.solved.doubt.tolist() == [0, 0, 0.75, 0, 0, 0, 0, 0]


def test_an_episode_from_before_a_refresh_does_not_bring_its_old_prediction_back():
    driver, _ = refreshed([0] * 4, [0] * 4)
    succeed(driver, [1], expected=[0.0])
    driver.now = [0, 0.875, 0, 0]
    driver.refresh()
    succeed(driver, [1, 0], expected=[0.0, 0.25])  # goal 0 is new, though its empty slot has the index 0
    assert driver.state.solved.doubt.tolist() == [0.75, 0.125, 0, 0, 0, 0, 0, 0]


def test_a_slot_keeps_the_most_doubted_of_its_goals():
    solved = Solved(jnp.array([0, 1]), jnp.array([0.5, 0.5]))
    solved = solved.admit(jnp.array([2, 4, 3]), jnp.array([0.75, 1, 0.25]))
    assert (solved.index.tolist(), solved.doubt.tolist()) == ([4, 1], [1, 0.5])
