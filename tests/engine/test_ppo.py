"""PPO against values worked out by hand, with a policy and a critic that are written into a table."""

import math

import jax
import numpy as np
import pytest
from pytest import approx

from magellax.engine import RolloutSettings
from magellax.engine.agent import Network
from magellax.engine.evaluation import play_goals
from magellax.engine.learners import PPO
from magellax.engine.learners.ppo import clipped_loss
from magellax.engine.learners.returns import generalized_advantage
from magellax.engine.rollout import Rollout
from magellax.engine.testing import check_learner
from magellax.envs import Outcome, Text
from tests.engine.tables import AGENT
from tests.engine.toy import BACKBONE, FROZEN, KNOWN, build, run

ROOMS, ACTIONS = BACKBONE.encode("never once twice"), BACKBONE.encode("left right")
CELLS = np.ix_(ROOMS, ACTIONS)

# [room, left or right]. The rooms' values are 0.2, 0.4 and 0.8.
CHANCES = np.float32([[0.75, 0.25], [0.5, 0.5], [0.2, 0.8]])
Q = np.float32([[0.1, 0.5], [0.3, 0.5], [0.4, 0.9]])
ENTROPY = 0.5623351  # in room 0


def policy():
    score, hidden = np.zeros(FROZEN.shape[:2], np.float32), np.zeros_like(FROZEN)
    score[CELLS], hidden[..., 0][CELLS] = np.log(CHANCES), Q
    head = {"kernel": np.eye(BACKBONE.width, 1, dtype=np.float32), "bias": np.zeros(1, np.float32)}
    return Network({"hidden": hidden, "score": score}, {"params": {"Dense_0": head}})


def rollout(*columns, chance=None):
    """Each column is one environment's steps, as (room, reward, next room, ending). The action is always " right"."""
    room, reward, following, ending = (np.array([[x[i] for x in column] for column in columns]).T for i in range(4))

    def text(room):
        return Text((1 + room[..., None]) * [1, 0, 0], np.broadcast_to([[11], [0], [12]], (*room.shape, 3, 1)))

    taken = CHANCES[room, 1] if chance is None else np.full(room.shape, chance, np.float32)
    outcome = Outcome(np.float32(reward), reward > 0, ending == "end", ending == "limit")
    value = (CHANCES * Q).sum(axis=1)[room]
    return Rollout(text(room), np.full(room.shape, 2), np.log(taken), Q[room, 1], value, outcome, text(following))


@jax.jit
def samples(learner, steps):
    return learner.samples(AGENT, policy(), steps)


@jax.jit
def update(learner, steps):
    return learner.update(learner.init(policy(), steps), AGENT, policy(), steps, 0, jax.random.key(0))


def thrice(ending, reward=0.0):
    """Room 0, then room 1, which leads to room 2. If the episode stops there, a new one starts in room 0."""
    return [(0, 0.0, 1, ""), (1, reward, 2, ending), (0 if ending else 2, 0.0, 1, "")]


# With gamma 0.5 and lambda 0.5. The first step's error is 0.5 * 0.4 - 0.2 = 0, and so is the third's after a reset.
@pytest.mark.parametrize(
    ("steps", "bootstrap", "advantages"),
    [
        (thrice(""), False, [-0.0375, -0.15, -0.6]),  # the last error is 0.5 * 0.4 - 0.8
        (thrice(""), True, [-0.0375, -0.15, -0.6]),
        (thrice("end", 1.0), False, [0.15, 0.6, 0]),  # 1 - 0.4, and nothing of room 2
        (thrice("end", 1.0), True, [0.15, 0.6, 0]),
        (thrice("limit"), False, [-0.1, -0.4, 0]),
        (thrice("limit", 0.1), True, [0.025, 0.1, 0]),  # 0.1 + 0.5 * 0.8 - 0.4: room 2, and not the new episode's
        ([(1, 0.0, 2, "limit"), (0, 1.0, 1, "end"), (2, 0.0, 2, "limit")], False, [-0.4, 0.8, -0.8]),
        ([(1, 0.0, 2, "limit"), (0, 1.0, 1, "end"), (2, 0.0, 2, "limit")], True, [0, 0.8, -0.4]),
        ([(1, 0.0, 2, "end"), (0, 1.0, 1, ""), (1, 0.0, 2, "end")], True, [-0.4, 0.9, -0.4]),
    ],
)
def test_advantages_at_endings_and_step_limits(steps, bootstrap, advantages):
    learner = PPO(gamma=0.5, gae_lambda=0.5, bootstrap_at_limit=bootstrap, normalize_advantages=False)
    played = rollout(steps, thrice("end", 1.0))  # a neighbour, which must not leak in
    found = samples(learner, played)
    assert found.advantage[::2] == approx(np.array(advantages), abs=1e-6)
    assert found.target[::2] == approx(advantages + played.value[:, 0], abs=1e-6)


def test_a_step_that_takes_no_time_passes_on_the_whole_return():
    played = rollout(thrice("end", 1.0))._replace(instant=np.array([[True], [False], [False]]))
    found = samples(PPO(gamma=0.5, gae_lambda=0.5, normalize_advantages=False), played)
    assert found.target[:2] == approx(np.array([1, 1]), abs=1e-6)


def test_lambda_runs_from_the_one_step_error_to_the_whole_return():
    reward, value, done = np.float32([0, 0.5, 1]), np.float32([0.3, 0.1, 0.7]), np.array([False, False, True])
    given = {"reward": reward, "value": value, "next_value": np.float32([0.1, 0.7, 0]), "done": done, "gamma": 0.9}
    assert generalized_advantage(**given, gae_lambda=0.0) == approx(np.array([-0.21, 1.03, 0.3]))
    assert generalized_advantage(**given, gae_lambda=1.0) + value == approx(np.array([1.26, 1.4, 1]))


def test_normalizing_changes_the_advantages_and_not_the_critics_target():
    found = samples(PPO(gamma=0.5), rollout([(0, 1.0, 1, "end")], [(0, 0.0, 1, "end")]))
    assert (found.advantage.tolist(), found.target.tolist()) == (approx([1, -1]), approx([1, 0], abs=1e-6))


def test_clipping_removes_only_the_gain():
    ratio, advantage = np.float32([1.5, 1.5, 0.5, 0.5, 1.1]), np.float32([2, -2, 2, -2, 2])
    assert clipped_loss(ratio, advantage, 0.2) == approx(np.array([-2.4, 3, -1, 1.6, -2.2]))


def one_step(chance=None, **settings):
    """A reward of 1 ends the episode in room 0, where V is 0.2 and Q is 0.5."""
    learner = PPO(epochs=1, normalize_advantages=False, **{"learning_rate": 0.01, "entropy_weight": 0.0} | settings)
    adam, after, scalars = jax.device_get(update(learner, rollout([(0, 1.0, 1, "end")], chance=chance)))
    gradient = jax.tree.map(lambda mean: 10 * mean, adam.mu)  # Adam's first mean is a tenth of it
    return gradient, jax.tree.map(np.subtract, after.adapters, policy().adapters), scalars


def test_the_losses():
    expected = {"loss/actor": -1.2 * 0.8, "loss/critic": 0.25, "entropy": ENTROPY, "clipped_share": 1}
    gradient, _, logged = one_step(chance=0.125, max_gradient_norm=None)
    norm = np.linalg.norm(np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(gradient)]))
    expected |= {"gradient_norm": norm, "learning_rate": 0.01}
    assert logged == approx(expected | {"approximate_kl": 1 - math.log(2)}, rel=1e-5)


@pytest.mark.parametrize(
    ("settings", "toward_right"),
    [
        ({}, 0.8 * 0.75),
        ({"chance": 0.125}, 0),
        ({"chance": 0.125, "clip": 1.5}, 2 * 0.8 * 0.75),
        ({"chance": 0.125, "entropy_weight": 0.1}, 0.1 * 0.25 * (math.log(4) - ENTROPY)),
    ],
)
def test_the_gradient(settings, toward_right):
    gradient = one_step(max_gradient_norm=100.0, critic_weight=3.0, **settings)[0].adapters
    assert gradient["score"][CELLS][0] == approx(np.array([toward_right, -toward_right]), abs=1e-6)
    assert gradient["hidden"][..., 0][CELLS][0] == approx(np.array([0, 3 * 2 * (0.5 - 1)]))


def test_a_step_is_clipped_and_taken_at_the_rate():
    gradient, moved, _ = one_step(max_gradient_norm=0.1)
    assert np.linalg.norm(np.concatenate([x.ravel() for x in jax.tree.leaves(gradient)])) == approx(0.1, rel=1e-5)
    assert moved["score"][CELLS] == approx(np.array([[-0.01, 0.01], [0, 0], [0, 0]]), abs=1e-6)


@pytest.mark.parametrize(("batch_size", "minibatches", "size"), [(256, 1, 3), (1, 3, 1), (2, 2, 2)])
def test_every_step_is_trained_on_and_counted(batch_size, minibatches, size):
    learner = PPO(batch_size=batch_size, epochs=2)
    adam, after, _ = update(learner, rollout(thrice("")))
    assert adam.count == 2 * minibatches
    assert (after.adapters["hidden"][..., 0][CELLS][:, 1] != Q[:, 1]).all()
    assert learner.passes(RolloutSettings(envs=1, steps=3))[:2] == (1, 2 * minibatches * size)
    assert learner.replace(bootstrap_at_limit=True).passes(RolloutSettings(envs=1, steps=3)).forward == 3


def test_blank_steps_cost_nothing_and_change_nothing():
    learner, alone = PPO(batch_size=3, epochs=2), rollout(thrice("end", 1.0))
    padded = jax.tree.map(lambda x: np.concatenate([np.zeros_like(x), x], axis=1), alone)
    (adam, _, logged), (_, _, wanted) = update(learner, padded), update(learner, alone)
    assert adam.count == 2 and jax.tree.map(float, logged) == approx(jax.tree.map(float, wanted), abs=1e-5)


def test_it_finds_the_known_q_values():
    check_learner(PPO(learning_rate=0.005, gamma=0.8, batch_size=16, epochs=2), gamma=0.8)


@pytest.mark.slow
def test_it_masters_a_toy_environment_inside_the_engine():
    engine = build(learner=PPO(learning_rate=0.02, batch_size=8, epochs=2))
    rows = np.repeat(KNOWN[KNOWN[:, 0] == 2], 64, axis=0)  # chance is 0.25
    assert play_goals(engine, run(engine, 100).policy, rows).success.mean() > 0.95
