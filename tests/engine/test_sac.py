"""One SAC update on one transition, with a policy and a critic that are written into a table."""

import math

import jax
import numpy as np
import pytest
from pytest import approx

from magellax.engine.learners import SAC
from magellax.engine.learners.sac import alpha_loss
from magellax.engine.testing import TableBackbone
from tests.engine.tables import AGENT, CELLS, HERE, LEFT, RIGHT, network, one_step
from tests.engine.toy import same

POLICY = network([[0.75, 0.25], [0.2, 0.8]], [[0.1, 0.6], [5, 5]])
TARGET = network([[0.5, 0.5], [0.5, 0.5]], [[7, 7], [1.0, 0.5]])
ENTROPY_HERE, ENTROPY_THERE = 0.5623351, 0.5004024


@jax.jit
def _update(learner, rollout, updates):
    before = learner.init(POLICY, rollout)._replace(target=TARGET)
    return learner.update(before, AGENT, POLICY, rollout, updates, jax.random.key(0))


def update(updates=11, ended=False, offered_there=(11, 0, 12), offered_here=(11, 0, 12), **settings):
    defaults = {"gamma": 0.9, "initial_alpha": 0.1, "learning_rate": 0.0}
    learner = SAC(batch_size=4, replay_size=4, n_step=1, **defaults | settings)
    return jax.device_get(_update(learner, one_step(ended, offered_there, offered_here), updates))


@pytest.mark.parametrize(
    ("case", "target"),
    [
        ({}, 0.25 + 0.9 * (0.2 * 1.0 + 0.8 * 0.5 + 0.1 * ENTROPY_THERE)),
        ({"ended": True}, 0.25),
        ({"offered_there": (0, 11, 0)}, 0.25 + 0.9 * 1.0),  # the next state's own candidates
    ],
)
def test_the_critic_chases_the_target_critic_under_the_present_policy(case, target):
    assert update(**case)[2]["loss/critic"] == approx((0.6 - target) ** 2, rel=1e-4)


def test_the_actors_loss():
    assert update()[2]["loss/actor"] == approx(-0.1 * ENTROPY_HERE - (0.75 * 0.1 + 0.25 * 0.6), rel=1e-5)


def test_alphas_loss_counts_only_the_candidates_on_offer():
    log_policy, offered = np.float32([[math.log(0.75), -1e9, math.log(0.25)]]), np.array([[True, False, True]])
    assert alpha_loss(math.log(0.1), log_policy, offered) == approx(0.1 * (ENTROPY_HERE + math.log(2)), rel=1e-5)


def test_one_step_moves_each_part_by_its_own_rate():
    """Adam's first step is the rate times the gradient's sign."""
    state, policy, scalars = update(learning_rate=0.01)
    moved = jax.tree.map(np.subtract, policy.adapters, POLICY.adapters)
    assert moved["hidden"][..., 0][CELLS] == approx(np.array([[0, 0.01], [0, 0]]), abs=1e-6)
    assert moved["score"][CELLS] == approx(np.array([[-0.01, 0.01], [0, 0]]), abs=1e-6)
    assert scalars["alpha"] == approx(0.1 * math.exp(-1e-3), rel=1e-5)
    assert state.target.adapters["hidden"][HERE, RIGHT, 0] == approx(0.995 * 7 + 0.005 * 0.61)


@pytest.mark.parametrize(("earlier_updates", "trains"), [(0, False), (10, False), (11, True)])
def test_the_actor_and_alpha_start_at_the_twelfth_update(earlier_updates, trains):
    _, policy, scalars = update(earlier_updates, learning_rate=0.01)
    assert same(policy.adapters["score"], POLICY.adapters["score"]) != trains
    assert (scalars["alpha"] < 0.09995) == trains
    assert not same(policy.head, POLICY.head)


def test_nothing_is_learned_from_an_empty_replay():
    state, policy, _ = update(offered_here=(0, 0, 0), learning_rate=0.01)
    assert state.replay.size == 0 and same(policy, POLICY)


def test_with_the_pair_critic_the_actor_learns_from_the_critic_after_its_step():
    """A pair's Q is the sum of its two words' entries, and the critic's head has a weight and a bias."""
    agent = AGENT.replace(settings=AGENT.settings.replace(critic="pair"))
    policy, target = (with_words(each, values) for each, values in [(POLICY, [0.2, 0.1, 0.4]), (TARGET, [0, 1, 0.5])])
    learner = SAC(batch_size=4, replay_size=4, n_step=1, gamma=0.9, initial_alpha=0.1, learning_rate=0.01)

    @jax.jit
    def updated(step):
        state = learner.init(policy, step)._replace(target=target)
        return learner.update(state, agent, policy, step, 11, jax.random.key(0))

    state, after, scalars = updated(one_step())
    wanted = 0.25 + 0.9 * (0.2 * 1.0 + 0.8 * 0.5 + 0.1 * ENTROPY_THERE)
    assert scalars["loss/critic"] == approx((0.2 + 0.4 - wanted) ** 2, rel=1e-4)
    q_left, q_right = 1.01 * (0.21 + 0.1) + 0.01, 1.01 * (0.21 + 0.41) + 0.01
    assert scalars["loss/actor"] == approx(-0.1 * ENTROPY_HERE - (0.75 * q_left + 0.25 * q_right), rel=1e-4)
    assert np.asarray(after.adapters["score"] - policy.adapters["score"])[CELLS][0] == approx([-0.01, 0.01], abs=1e-6)
    assert (state.critic_adam.count, state.actor_adam.count) == (1, 1)


@pytest.mark.parametrize("critic", ["candidate", "pair"])
@pytest.mark.parametrize("trains_adapters", [True, False])
def test_which_weights_each_loss_moves(critic, trains_adapters):
    """Of the adapters, Q reads only "hidden" and the policy only "score". The actor starts at the twelfth update."""
    agent = AGENT.replace(settings=AGENT.settings.replace(critic=critic))
    policy = with_words(POLICY, [0.2, 0.1, 0.4]) if critic == "pair" else POLICY
    learner = SAC(batch_size=4, replay_size=4, n_step=1, learning_rate=0.01, critic_trains_adapters=trains_adapters)

    @jax.jit
    def updated(step, updates):
        return learner.update(learner.init(policy, step), agent, policy, step, updates, jax.random.key(0))[1]

    for updates in (10, 11):
        after = updated(one_step(ended=True), updates)
        moved = {name: not same(after.adapters[name], weights) for name, weights in policy.adapters.items()}
        assert moved == {"hidden": trains_adapters, "score": updates == 11}
        assert not same(after.head, policy.head)


def test_a_pair_critic_that_trains_only_its_head_neither_differentiates_nor_decays_the_adapters():
    @jax.custom_jvp
    def forward_only(hidden):
        return hidden

    forward_only.defjvp(lambda *_: pytest.fail("the critic differentiated the backbone"))

    class Guarded(TableBackbone):
        def embed(self, *arguments):
            return forward_only(super().embed(*arguments))

    agent = AGENT.replace(settings=AGENT.settings.replace(critic="pair"), backbone=Guarded(AGENT.backbone.words))
    learner = SAC(batch_size=4, replay_size=4, n_step=1, weight_decay=10.0, critic_trains_adapters=False)
    update = jax.jit(lambda step: learner.update(learner.init(POLICY, step), agent, POLICY, step, 0, jax.random.key(0)))
    _, after, _ = update(one_step())
    assert same(after.adapters, POLICY.adapters) and not same(after.head, POLICY.head)


def with_words(weights, values):
    hidden = np.zeros_like(weights.adapters["hidden"])
    hidden[[HERE, LEFT, RIGHT], 0, 0] = values
    return weights._replace(adapters=weights.adapters | {"hidden": hidden})
