import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from magellax.engine.learners.returns import blank_steps, extend, n_step_transitions
from magellax.engine.rollout import Rollout
from magellax.envs import Outcome, Text


def stream(rewards, endings):
    """[time, envs], from a row for each env. Step t reads the prompt t and leads to 100 + t. T ends, and L limits."""
    reward, ending = np.float32(rewards).T, np.array([list(row) for row in endings]).T
    time = np.broadcast_to(np.arange(len(reward), dtype=np.int32)[:, None], reward.shape)
    candidates = np.ones((*reward.shape, 1, 1), np.int32)
    outcome = Outcome(reward, ending == "T", ending == "T", ending == "L")
    texts = [Text(time[..., None] + offset, candidates) for offset in (0, 100)]
    return Rollout(texts[0], time, reward, reward, reward, outcome, texts[1])


STEPS = stream([[1, 2, 4, 8, 16, 32]] * 3, ["......", ".T..T.", "..L..."])


@pytest.mark.parametrize(("bootstrap", "at_limit"), [(False, [0, 0, 0]), (True, [1 / 8, 1 / 4, 1 / 2])])
def test_three_step_returns_by_hand(bootstrap, at_limit):
    transitions, real = jax.jit(lambda steps: n_step_transitions(steps, 4, 3, 0.5, bootstrap))(STEPS)
    by_env = jax.tree.map(lambda x: np.asarray(x).reshape(4, 3).T, transitions)
    assert real.all()
    assert by_env.action.tolist() == by_env.text.prompt.tolist() == [[0, 1, 2, 3]] * 3
    assert_allclose(by_env.reward, [[3, 6, 12, 24], [2, 2, 12, 16], [3, 4, 4, 24]])
    assert_allclose(by_env.discount, [[1 / 8] * 4, [0] * 4, [*at_limit, 1 / 8]])
    after_limit = [102 if bootstrap else 0] * 3
    assert by_env.next_text.prompt.tolist() == [[102, 103, 104, 105], [0, 0, 0, 0], [*after_limit, 105]]


def test_a_step_that_takes_no_time_is_not_discounted():
    steps = stream([[1, 0, 4, 8]], ["...."])._replace(instant=np.array([[False], [True], [False], [False]]))
    transitions, _ = n_step_transitions(steps, 2, 3, 0.5, False)
    assert (transitions.reward.tolist(), transitions.discount.tolist()) == ([1 + 4 / 2, 4 + 8 / 2], [1 / 4, 1 / 4])


@pytest.mark.parametrize("length", [1, 3])
def test_every_step_becomes_one_transition_however_the_stream_is_cut(length):
    @jax.jit
    def feed(waiting, rollout):
        window, waiting = extend(waiting, rollout)
        return waiting, *n_step_transitions(window, length, 3, 0.5, False)

    waiting, rewards = blank_steps(STEPS, 2), []
    for start in range(0, 6, length):
        waiting, transitions, real = feed(waiting, jax.tree.map(lambda x, t=start: x[t : t + length], STEPS))
        rewards.extend(np.asarray(transitions.reward)[np.asarray(real)])
    assert np.reshape(rewards, (4, 3)).T.tolist() == [[3, 6, 12, 24], [2, 2, 12, 16], [3, 4, 4, 24]]
