"""The balanced curriculum's weights, by hand, and its search of a large space."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from magellax.engine.curricula import Balanced, Context, Episodes
from magellax.engine.curricula.balanced import crowds, first_occurrences, token_bags
from magellax.engine.testing import probabilities
from magellax.envs import GoalProduct
from magellax.models import PAD
from tests.engine.driving import KEY, numbered

PLAIN = Balanced(epsilon_start=0.0, epsilon_end=0.0, pool_size=512, kept_size=16, smallest_crowd=0.0, promise=0.0)


def context(goals, predict, value=None, tokens=None):
    return Context(goals, 1, True, 4, lambda rows, old: predict(rows), None, None, None, value, tokens)


def tables(competence, value=None, tokens=None):
    """The goals, and what is known of each."""
    return numbered(len(competence)), [one if one is None else np.array(one) for one in (competence, value, tokens)]


@jax.jit
def refreshed(curriculum, goals, known, solved, expected):
    def read(table):
        return None if table is None else lambda rows: table[rows[:, 0]]

    seen, first = context(goals, *map(read, known)), jnp.zeros(1, jnp.int32)
    episodes = Episodes(solved[None], first, expected[None], solved[None], None)
    state = curriculum.observe(curriculum.init(seen, KEY), seen, episodes)
    return curriculum.distribution(curriculum.refresh(state, seen, KEY), seen)


def chances(curriculum, seen, solved=False, expected=0.0):
    """After one refresh. `solved` says whether goal 0 succeeded before it."""
    return probabilities(refreshed(curriculum, *seen, solved, expected), seen[0])


def test_kinds_share_the_draws_however_many_goals_they_have():
    seen = tables([0.0] * 21, value=[1e-4] * 20 + [0.1])
    assert_allclose(chances(PLAIN, seen), [0.5 / 20] * 20 + [0.5], rtol=1e-4)
    assert_allclose(chances(PLAIN.replace(smallest_crowd=4.0), seen)[-1], (1 / 5) / (1 / 5 + 20 / 24), rtol=1e-4)
    for blind in (PLAIN.replace(balance=0.0), PLAIN.replace(use_critic=False)):
        assert_allclose(chances(blind, seen), 1 / 21, rtol=1e-4)


def test_promise_and_need_weigh_the_kinds_and_epsilon_is_spread_over_the_sample():
    seen, curriculum = (
        tables([0.0, 0.0, 0.9], [1e-4, 0.04, 0.81]),
        PLAIN.replace(promise=0.5, review=0.1, enough_value=0.25),
    )
    weights = np.array([0.01 * 1.1, 0.2 * 1.1, 0.5 * (0.1**3 + 0.1)])
    assert_allclose(chances(curriculum, seen), weights / weights.sum(), rtol=1e-3)
    exploring = chances(curriculum.replace(epsilon_start=0.3, epsilon_end=0.3), seen)
    assert_allclose(exploring, 0.7 * weights / weights.sum() + 0.1, atol=0.02)


def test_a_critic_outside_its_range_gives_a_sound_distribution():
    found = chances(
        PLAIN.replace(promise=0.5, balance=0.0, enough_value=1.0),
        tables([0.0] * 3, value=[-3.0, 1.0, 400.0]),
    )
    assert_allclose(found, np.array([0.01, 1, 1]) / 2.01, rtol=1e-3)


def test_a_surprising_success_draws_attention_to_unsolved_goals_with_its_words():
    tokens = [[1, 10], [1, 11], [2, 12], [2, 13], [2, 14], [2, 15]]
    seen, curriculum = tables([0.0] * 6, tokens=tokens), PLAIN.replace(balance=0.0)
    found = chances(curriculum, seen, solved=True)
    assert found[0] > found[1] > 2 * found[2:].max()
    assert_allclose(chances(curriculum, seen, solved=True, expected=1.0), 1 / 6, rtol=1e-4)
    assert_allclose(chances(curriculum.replace(resemblance=0.0), seen, solved=True), 1 / 6, rtol=1e-4)


@pytest.mark.parametrize(("kept_size", "low", "high"), [(16, 0.49, 0.51), (0, 0, 0.15)])
def test_kept_goals_hold_a_kind_that_most_samples_lack(kept_size, low, high):
    seen = context(GoalProduct((10**7,)), lambda r: 0.0 * r[:, 0], lambda r: 0.1 * (r[:, 0] % 4096 == 0))
    curriculum = PLAIN.replace(kept_size=kept_size)

    def refresh(state, key):
        state = curriculum.refresh(state, seen, key)
        return state, jnp.sum(state.weight * (state.index % 4096 == 0))

    shares = jax.lax.scan(refresh, curriculum.init(seen, KEY), jax.random.split(KEY, 100))[1]
    assert low <= shares[50:].mean() <= high


def test_the_parts_have_their_hand_worked_values():
    counted = first_occurrences(jnp.array([3, 3, 5, 3, 5]), jnp.array([False, True, True, True, True]))
    assert counted.tolist() == [False, True, True, False, False]
    found = crowds([jnp.array([0.0, 1.0, 0.0]), jnp.array([0.0, 1.0, 0.0])], jnp.array([True, True, False]))
    assert_allclose(found, 1 + np.exp(-1), rtol=1e-6)
    assert np.argwhere(token_bags(jnp.array([[3, 3, PAD], [258, 0, 255]]))).tolist() == [
        [0, 3],
        [1, 0],
        [1, 2],
        [1, 255],
    ]
