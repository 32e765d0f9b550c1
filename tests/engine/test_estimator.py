import math

import jax
import numpy as np
import pytest
from pytest import approx

from magellax.engine import AgentSettings, Estimator
from magellax.engine.estimator import Attempt, network_at, predict
from tests.engine.toy import build, same

AGENT = build(agent=AgentSettings(competence_layers=(), micro_batch=4096)).agent
ESTIMATOR = Estimator(batch_size=4096, memory=3, queue_length=3, learning_rate=0.01)
KEY = jax.random.key(0)
PROMPTS = np.uint8([[2, 4, 0]] * 4)


def with_logit(state, logit):
    """A fresh head's last kernel is 0, so its bias is every goal's logit."""
    head = {"params": {"Dense_0": state.network.head["params"]["Dense_0"] | {"bias": np.float32([logit])}}}
    return state._replace(network=state.network._replace(head=head))


@pytest.fixture(scope="module")
def start():
    return jax.jit(lambda: ESTIMATOR.init(AGENT, AGENT.init_network(AGENT.critic_head, KEY), PROMPTS[0], KEY))()


@jax.jit
def update(state, success, ended):
    after, _, loss = ESTIMATOR.update(state, AGENT, state.network, Attempt(PROMPTS, success > 0), ended > 0, KEY)
    return after, loss


@pytest.mark.parametrize(
    ("success", "ended", "weight_of_success", "tolerance"),
    [
        ([1, 0, 0, 0], [1, 0, 0, 0], 1, 1e-4),
        ([1, 0, 0, 0], [1, 1, 1, 1], 0, 1e-4),  # the success has left the memory
        ([1, 0, 0, 0], [1, 1, 1, 0], 1 / 6, 0.03),
        ([0, 0, 1, 1], [1, 1, 0, 1], 3 / 6, 0.03),
    ],
)
def test_the_loss_is_cross_entropy_weighted_by_position(start, success, ended, weight_of_success, tolerance):
    after, loss = update(with_logit(start, math.log(3)), np.array(success), np.array(ended))
    wanted = -weight_of_success * math.log(0.75) - (1 - weight_of_success) * math.log(0.25)
    assert loss == approx(wanted, abs=tolerance)
    step = 0.01 if weight_of_success > 0.75 else -0.01
    assert after.network.head["params"]["Dense_0"]["bias"][0] == approx(math.log(3) + step)


def test_nothing_is_learned_before_an_episode_ends(start):
    after, loss = update(start, np.ones(4, int), np.zeros(4, int))
    assert loss == 0 and same(after.network, start.network)


def test_the_queue_starts_with_the_first_weights_and_moves_only_when_due(start):
    enqueue = jax.jit(ESTIMATOR.enqueue)
    competence = jax.jit(lambda state, old: predict(AGENT, network_at(state, old), PROMPTS)[0])
    state, oldest = start, []
    for now, due in [(0.1, True), (0.2, False), (0.3, True), (0.4, True), (0.6, False), (0.7, True)]:
        state = enqueue(with_logit(state, math.log(now / (1 - now))), due)
        assert competence(state, False) == approx(now, rel=1e-5)
        oldest.append(float(competence(state, True)))
    assert oldest == approx([0.5, 0.5, 0.5, 0.1, 0.1, 0.3], rel=1e-5)


def test_a_warm_queue_forgets_the_untrained_weights_at_the_first_refresh(start):
    enqueue, state, oldest = jax.jit(ESTIMATOR.replace(warm_queue=True).enqueue), start, []
    for refresh, now in enumerate([0.1, 0.3, 0.4, 0.7]):
        state = enqueue(with_logit(state, math.log(now / (1 - now))), True, refresh == 0)
        oldest.append(float(predict(AGENT, network_at(state, True), PROMPTS)[0]))
    assert oldest == approx([0.1, 0.1, 0.1, 0.3], rel=1e-5)
