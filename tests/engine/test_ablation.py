"""The paper's adapter ablation: what the competence loss trains, and whose adapters the estimator reads."""

import functools

import jax
import numpy as np
import pytest

from magellax.engine import Engine, Estimator
from magellax.engine.estimator import Attempt
from magellax.models.builtin import BuiltinSettings, load_builtin
from magellax.models.pretrained import PretrainedSettings, load_pretrained
from tests.engine.toy import ENV, same
from tests.models.pretrained.fixtures import TINY_LLAMA

pytestmark = pytest.mark.usefixtures("quick_compile")

KEY = jax.random.key(0)
ATTEMPTS = Attempt(np.uint8([[1, 4, 0], [2, 5, 0]]), np.array([False, True]))


@functools.cache
def start(model):
    """An agent, a fresh estimator's network, and a policy that has moved away from the base."""
    if model == "builtin":
        loaded = load_builtin("tiny", BuiltinSettings(lora_rank=2), ENV.phrases, ENV.longest_text)
    else:
        loaded = load_pretrained(TINY_LLAMA, PretrainedSettings(lora_rank=2))
    agent, rng = Engine.build(ENV, *loaded).agent, np.random.default_rng(0)
    fresh = jax.device_get(jax.jit(lambda agent: agent.init_network(agent.competence_head, KEY))(agent))
    return agent, fresh, jax.tree.map(lambda x: x + 0.1 * rng.standard_normal(x.shape, np.float32), fresh)


@pytest.mark.parametrize("model", ["builtin", "pretrained"])
@pytest.mark.parametrize(
    ("adapters", "trains_policy", "reads"),
    [
        ("separate", False, "its own"),
        ("shared", True, "policy"),
        ("policy", False, "policy"),
        ("frozen", False, "base"),
    ],
)
@pytest.mark.slow
def test_each_ablation_trains_its_own_set_of_weights(model, adapters, trains_policy, reads):
    agent, fresh, policy = start(model)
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
