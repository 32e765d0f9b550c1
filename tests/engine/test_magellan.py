"""The ALP rule against the paper's, written with a deque; and pooled draws against the exact rule."""

import math
from collections import deque

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from magellax.engine.curricula import Context, Magellan
from magellax.engine.testing import probabilities
from magellax.envs import LittleZoo
from tests.engine.driving import KEY, Driver, numbered


def paper_rule(now, oldest, updates):
    alp = [abs(new - old) if abs(new - old) >= 0.01 else 0 for new, old in zip(now, oldest, strict=True)]
    epsilon = 0.2 + 0.8 * math.exp(-updates / 320) if any(alp) else 1
    return [epsilon / len(alp) + (1 - epsilon) * value / (sum(alp) or 1) for value in alp]


def test_alp_by_hand():
    driver = Driver(Magellan(), numbered(4, capacity=5))
    driver.now, driver.old, driver.updates = [0.8, 0.4, 0.509, 0.5], [0.5] * 4, 320
    driver.refresh()
    epsilon = 0.4943036  # 0.2 + 0.8 / e
    assert_allclose(driver.chances()[:4], epsilon / 4 + (1 - epsilon) * np.array([0.75, 0.25, 0, 0]), atol=1e-6)


@pytest.mark.parametrize("queue_length", [2, 4])
def test_the_exact_rule_equals_rerunning_the_oldest_weights(queue_length):
    """A set of weights is a table of predictions. Once it has been scored as new, scoring it again gives NaN."""
    driver, rng = Driver(Magellan(), numbered(5, capacity=8), queue_length=queue_length), np.random.default_rng(0)
    queue = deque([np.full(32, 0.5)], maxlen=queue_length)
    numbers, scored = np.arange(5), 0
    changes = {7: (np.arange(7), 5), 13: (np.arange(20, 24), 0)}
    for refresh in range(1, 20):
        if refresh in changes:
            (numbers, kept), scored = changes[refresh], 0
            driver.change(numbered(len(numbers), 8, numbers[0]), kept)
        queue.append(np.clip(queue[-1] + rng.choice([0, 0.002, -0.1, 0.1], 32), 0, 1))
        driver.now, driver.updates, driver.due = queue[-1], 32 * refresh, True
        driver.old = queue[0] if scored < queue_length - 1 else np.full(32, np.nan)
        driver.refresh()
        scored += 1

        # Between refreshes the estimator moves and epsilon falls, but ALP stands.
        driver.now, driver.updates, driver.due = rng.random(32), 32 * refresh + 5, False
        driver.refresh()
        wanted = paper_rule(queue[-1][numbers], queue[0][numbers], driver.updates)
        assert_allclose(driver.chances(), np.pad(wanted, (0, 8 - len(numbers))), atol=1e-5)


@pytest.mark.parametrize(
    ("progress", "by_category", "by_goal"),
    [
        pytest.param([0.008, 0.05, 0.3, 0.1, 0.02], 0.003, 0.03, id="broad"),
        # The hardest case for a pool: it holds five of these 32 goals on average, and now and then none.
        pytest.param([0, 0, 0, 0, 0.3], 0.01, 0.05, id="carnivores-only"),
    ],
)
@pytest.mark.slow
def test_pooled_draws_agree_with_the_exact_rule_on_25k_goals(progress, by_category, by_goal):
    """Total variation distance, over 1,000 pools of 4,096. By goal it is mostly the noise of so few pools."""
    env, refreshes = LittleZoo(), 1000
    goals = env.goal_space("25k")

    def predict(rows, old):
        varied = 0.5 + (rows.sum(axis=1) * 0.618034) % 1
        return jnp.where(old, 0.1, 0.1 + jnp.array(progress)[jax.vmap(env.category)(rows)] * varied)

    def distribution(curriculum, goals, key):
        context = Context(goals, jnp.int32(10_000), jnp.bool(True), 4, predict, None, None)
        return curriculum.distribution(curriculum.refresh(curriculum.init(context, key), context, key), context)

    exact = probabilities(jax.jit(distribution)(Magellan(), goals, KEY), goals)
    pool = jax.jit(distribution)
    keys = jax.random.split(KEY, refreshes)
    pooled = sum(probabilities(pool(Magellan(pool_size=4096), goals, key), goals) for key in keys) / refreshes

    category = np.asarray(jax.jit(jax.vmap(env.category))(goals.rows))
    distances = np.abs(np.bincount(category, pooled - exact)).sum() / 2, np.abs(pooled - exact).sum() / 2
    print("distance by category {:.4f}, by goal {:.4f}".format(*distances))
    assert np.abs(exact - 1 / len(exact)).sum() / 2 > 0.4  # so uniform draws would fail
    assert distances[0] < by_category and distances[1] < by_goal
