"""One SAC update on one transition, with a policy and a critic that are written into a table."""

import math

import jax
import numpy as np
import pytest
from pytest import approx

from magellax.engine import AgentSettings
from magellax.engine.agent import Network
from magellax.engine.learners import SAC
from magellax.engine.learners.sac import alpha_loss
from magellax.engine.rollout import Rollout
from magellax.envs import Outcome, Text
from tests.engine.toy import BACKBONE, FROZEN, build, same

pytestmark = pytest.mark.usefixtures("quick_compile")

AGENT = build(agent=AgentSettings(critic_layers=())).agent.replace(frozen=np.zeros_like(FROZEN))
HERE, THERE, LEFT, RIGHT = BACKBONE.encode("once twice left right")
CELLS = np.ix_([HERE, THERE], [LEFT, RIGHT])


def network(chances, q):
    """Both are [here or there, left or right]. The critic's head reads the first unit."""
    score, hidden = np.zeros(FROZEN.shape[:2], np.float32), np.zeros_like(FROZEN)
    score[CELLS], hidden[..., 0][CELLS] = np.log(chances), q
    head = {"kernel": np.eye(BACKBONE.width, 1, dtype=np.float32), "bias": np.zeros(1, np.float32)}
    return Network({"hidden": hidden, "score": score}, {"params": {"Dense_0": head}})


POLICY = network([[0.75, 0.25], [0.2, 0.8]], [[0.1, 0.6], [5, 5]])
TARGET = network([[0.5, 0.5], [0.5, 0.5]], [[7, 7], [1.0, 0.5]])
ENTROPY_HERE, ENTROPY_THERE = 0.5623351, 0.5004024


@jax.jit
def _update(learner, rollout, updates):
    before = learner.init(POLICY, rollout)._replace(target=TARGET)
    return learner.update(before, AGENT, POLICY, rollout, updates, jax.random.key(0))


def update(updates=11, ended=False, offered_there=(11, 0, 12), offered_here=(11, 0, 12), **settings):
    """From here, the action " right" gives 0.25 and leads there."""
    here, there = Text([2, 0, 0], np.c_[list(offered_here)]), Text([3, 0, 0], np.c_[list(offered_there)])
    step = Rollout(here, 2, 0.0, 0.0, 0.0, Outcome(0.25, False, ended, False), there)
    rollout = jax.tree.map(lambda x: np.array(x)[None, None], step, is_leaf=lambda x: isinstance(x, list))
    defaults = {"gamma": 0.9, "initial_alpha": 0.1, "learning_rate": 0.0}
    learner = SAC(batch_size=4, replay_size=4, n_step=1, **defaults | settings)
    return jax.device_get(_update(learner, rollout, updates))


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
