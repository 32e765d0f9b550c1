"""One update of the learner rehearsal on one transition, with a policy and a critic that are written into a table."""

import math

import jax
import numpy as np
import pytest
from pytest import approx
from scipy.special import logit

from magellax.engine.learners import Rehearsal
from magellax.engine.learners.successes import surprise
from tests.engine.tables import AGENT, HERE, RIGHT, network, one_step

POLICY = network([[0.75, 0.25], [0.2, 0.8]], logit([[0.1, 0.4], [0.5, 0.25]]))


@jax.jit
def _update(learner, rollout, updates):
    return learner.update(learner.init(POLICY, rollout), AGENT, POLICY, rollout, updates, jax.random.key(0))


def update(step, updates=0, **settings):
    defaults = {"gamma": 0.9, "learning_rate": 0.0, "rehearsal_share": 0.0}
    learner = Rehearsal(batch_size=4, replay_size=4, rehearsal_size=4, n_step=1, horizon=0, **defaults | settings)
    return jax.device_get(_update(learner, step, updates))


def cross_entropy(target, q=0.4):
    return -target * math.log(q) - (1 - target) * math.log(1 - q)


@pytest.mark.parametrize(("ended", "target"), [(False, 0.25 + 0.9 * (0.2 * 0.5 + 0.8 * 0.25)), (True, 0.25)])
def test_the_critic_chases_the_policys_expected_q(ended, target):
    assert update(one_step(ended=ended))[2]["loss/critic"] == approx(cross_entropy(target), rel=1e-5)


def test_it_logs_the_entropy_the_rate_and_the_norm_of_what_it_descends():
    state, _, logged = update(
        one_step()._replace(log_probability=np.log([[0.25]])), updates=1800, learning_rate=0.01, max_gradient_norm=1e9
    )
    assert logged["entropy"] == approx(math.log(4), rel=1e-5) and logged["trained"] == 1
    assert logged["learning_rate"] == approx(0.01 / math.sqrt(1 + 1800 / 600))
    first_moment = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(state.adam.mu)])
    assert logged["gradient_norm"] == approx(10 * np.linalg.norm(first_moment), rel=1e-4)


def test_the_actor_follows_the_critic_as_far_as_there_is_hope():
    # The preferences are 2 log Q + Q / 0.3, so right is wanted (0.4 / 0.1)^2 e^1 times as much as left.
    left = 1 / (1 + 16 * math.e)
    wanted = -0.4 * (left * math.log(0.75) + (1 - left) * math.log(0.25))
    assert update(one_step(), sharpness=2.0, temperature=0.3)[2]["loss/actor"] == approx(wanted, rel=1e-5)


@pytest.mark.parametrize(("reward", "weight"), [(0.5, 0.5), (0.32, 0.32 * 0.8**8), (0.0, 0.0)])
def test_an_action_is_imitated_as_far_as_it_matched_the_best_q(reward, weight):
    plain, imitating = (update(one_step(reward=reward, ended=True), imitation=one)[2] for one in (0.0, 2.0))
    assert imitating["loss/actor"] - plain["loss/actor"] == approx(-2 * weight * math.log(0.25), abs=1e-5)


def test_surprise_is_the_unexpected_share_of_a_return():
    assert np.asarray(surprise(np.float32([0.1, 0.9, 0.0]), np.float32([0.4, 0.5, 0.0]))) == approx([0.75, 0, 0])


@pytest.mark.parametrize(("reward", "expected", "kept"), [(0.5, 0.0, 1), (0.5, 0.5, 0), (0.0, 0.0, 0)])
def test_only_a_surprising_success_is_kept_for_rehearsal(reward, expected, kept):
    state = update(one_step(reward=reward, q=expected))[0]
    assert (state.replay.size, state.successes.size) == (1, kept)


def test_rehearsing_a_success_renews_its_priority():
    step = one_step(reward=0.5, ended=True)
    assert update(step)[0].successes.rows.priority[0] == approx(1 + 0.15)
    assert update(step, rehearsal_share=0.5)[0].successes.rows.priority[0] == approx(1 - 0.4 / 0.5 + 0.15)


def test_the_policy_trails_adams_weights():
    """Adam's first step is the rate times the gradient's sign. After 3 x decay_updates, the rate has halved."""
    settings = {"learning_rate": 0.02, "decay_updates": 10.0, "weight_decay": 0.5, "target_rate": 0.25}
    state, policy, _ = update(one_step(), updates=30, **settings)
    before, after, offset = (each.adapters["hidden"][HERE, RIGHT, 0] for each in (POLICY, policy, state.online_offset))
    moved = 0.01 - 0.01 * 0.5 * before
    assert (after - before, offset) == approx((0.25 * moved, 0.75 * moved), rel=1e-3)
