"""The paper's adapter ablation: what the competence loss trains, and whose adapters the estimator reads."""

import jax
import numpy as np
import pytest

from magellax.engine import Estimator
from magellax.engine.estimator import Attempt
from tests.engine.toy import PLAIN, same

KEY = jax.random.key(0)
ATTEMPTS = Attempt(np.uint8([[1, 4, 0], [2, 5, 0]]), np.array([False, True]))


@pytest.fixture(scope="module")
def start():
    """A fresh estimator's network, and a policy that has moved away from the base."""
    rng = np.random.default_rng(0)
    fresh = jax.device_get(jax.jit(lambda agent: agent.init_network(agent.competence_head, KEY))(PLAIN.agent))
    return fresh, jax.tree.map(lambda x: x + 0.1 * rng.standard_normal(x.shape, np.float32), fresh)


@pytest.mark.parametrize(
    ("adapters", "trains_policy", "reads"),
    [
        ("separate", False, "its own"),
        ("shared", True, "policy"),
        ("policy", False, "policy"),
        ("frozen", False, "base"),
    ],
)
def test_each_ablation_trains_its_own_set_of_weights(start, adapters, trains_policy, reads):
    agent, (fresh, policy) = PLAIN.agent, start
    estimator = Estimator(adapters=adapters, batch_size=4, memory=2, queue_length=2)

    @jax.jit
    def update(agent, fresh, policy):
        state = estimator.init(agent, policy, ATTEMPTS.prompt[0], KEY)
        # A fresh head passes no gradient down, and a policy that the estimator held at first would prove little.
        state = state._replace(network=fresh._replace(head=policy.head))
        state, policy, _ = estimator.update(state, agent, policy, ATTEMPTS, np.ones(2, bool), KEY)
        return state.network, policy

    network, after = update(agent, fresh, policy)
    assert not same(network.head, policy.head) and same(after.head, policy.head)
    assert same(after.adapters, policy.adapters) != trains_policy
    read = "policy" if same(network.adapters, after.adapters) else "base" if same(network[0], fresh[0]) else "its own"
    assert read == reads
