"""The default learner's targets and losses, with a policy and a critic that are written into a table."""

import math

import jax
import numpy as np
import pytest
from pytest import approx
from scipy.special import logit

from magellax.engine.learners import SIL
from magellax.engine.learners.returns import Transition
from magellax.engine.learners.sil import Sample
from magellax.envs import Text
from tests.engine.tables import AGENT, network, one_step

POLICY = network([[0.75, 0.25], [0.2, 0.8]], logit([[0.1, 0.4], [0.5, 0.25]]))
THERE = 0.2 * 0.5 + 0.8 * 0.25  # the value of the second state


@pytest.mark.parametrize(("at_limit", "first_target"), [(False, 0.25), (True, 0.25 + 0.9 * THERE)])
def test_targets_are_lambda_returns_that_stop_at_a_reset_and_only_fresh_steps_have_an_advantage(at_limit, first_target):
    step = one_step()
    rollout = jax.tree.map(lambda x: np.repeat(x, 3, axis=0), step)._replace(value=np.array([[0.1], [0.2], [THERE]]))
    rollout = rollout._replace(outcome=rollout.outcome._replace(truncated=np.array([[True], [False], [False]])))
    text, action, next_text = jax.tree.map(lambda x: x[0], (step.text, step.action, step.next_text))
    replayed = Transition(text, action, np.array([0.125]), np.array([0.5]), next_text)
    learner = SIL(gamma=0.9, gae_lambda=0.5, bootstrap_at_limit=at_limit)
    samples = jax.jit(SIL.samples)(learner, AGENT, POLICY, rollout, replayed)

    last = 0.25 + 0.9 * THERE
    targets = np.array([first_target, 0.25 + 0.9 * (THERE + last) / 2, last])
    assert samples.target == approx([0.125 + 0.5 * THERE, *targets], rel=1e-5)
    advantage = targets - [0.1, 0.2, THERE]
    assert samples.advantage == approx([0, *(advantage - advantage.mean()) / (advantage.std() + 1e-3)], abs=1e-4)
    assert samples.fresh.tolist() == [False, True, True, True]


def test_the_actor_follows_the_advantage_and_imitates_as_far_as_the_best_q_was_reached():
    candidates = np.array([[[1], [2]], [[1], [2]], [[0], [0]]])  # the last step is padding
    target, advantage, fresh = np.array([0.2, 0.5, 0.5]), np.array([-1.5, 0, 1]), np.array([True, False, True])
    batch = Sample(Text(np.ones((3, 1)), candidates), np.ones(3, int), target, advantage, fresh)
    log_policy, critic = np.log([[0.75, 0.25]] * 3), logit([[0.4, 0.1]] * 3)
    actor, critic = SIL(imitation=2.0, entropy_weight=0.1).losses(log_policy, critic, batch)
    entropy = 0.75 * math.log(4 / 3) + 0.25 * math.log(4)
    assert actor == approx([(-1.5 + 2 * 0.2 / 4) * math.log(4) - 0.1 * entropy, 2 * 0.5 * math.log(4), 0], rel=1e-5)
    assert critic == approx([-0.2 * math.log(0.1) - 0.8 * math.log(0.9), -0.5 * math.log(0.09), 0], rel=1e-5)


def test_the_policy_is_the_online_weights_at_first_and_then_their_average():
    learner, step = SIL(batch_size=4, replay_size=4, rehearsal_size=4, target_rate=0.1), jax.device_put(one_step())
    update = jax.jit(lambda n: learner.update(learner.init(POLICY, step), AGENT, POLICY, step, n, jax.random.key(0)))
    for updates, rate in [(0, 1), (79, 1), (159, 0.5), (5000, 0.1)]:
        state, policy, _ = update(updates)
        moved = np.abs(policy.adapters["score"] - POLICY.adapters["score"]).sum()
        assert moved / (moved + np.abs(state.online_offset.adapters["score"]).sum()) == approx(rate, rel=1e-3)
