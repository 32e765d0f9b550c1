"""Checks that need 8 devices. test_sharding.py runs this file in a process of its own."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from magellax.engine import Engine, RolloutSettings, batching
from magellax.engine.batched_runs import advance_stack, take
from magellax.engine.batching import make_mesh
from magellax.engine.checkpoint import Checkpoints, fingerprint, state_digest, state_template
from magellax.engine.state import on_all_devices
from magellax.envs import Text
from magellax.models.pretrained import load_pretrained
from tests.engine.test_batched_runs import FAR, assert_close, stacked, with_rate
from tests.engine.toy import ENV, GOALS, PLAIN, build, run
from tests.models.pretrained.fixtures import TINY_LLAMA


@jax.jit
@on_all_devices
def policy_gradient(engine, policy, text):
    def loss(policy, text):
        log_policy, critic = engine.agent.policy_and_q(policy, text)
        return critic[:, 0] ** 2 - log_policy[:, 0], None

    return engine.agent.batching.mean_gradient(loss, policy, text)[1]


@pytest.mark.parametrize("model", [1, 4])
def test_a_language_models_gradients_equal_the_one_device_result(model):
    backbone, frozen = load_pretrained(TINY_LLAMA)
    rng = np.random.default_rng(0)
    text = jax.vmap(ENV.render)(np.stack([rng.integers(0, high, 21) for high in (3, 6, 2)], axis=1))
    one = Engine.build(ENV, backbone, frozen)
    eight = Engine.build(ENV, backbone, frozen, devices=make_mesh(jax.devices(), model=model))
    shapes = jax.eval_shape(lambda: one.agent.init_network(one.agent.critic_head, jax.random.key(0)))
    policy = jax.tree.map(lambda x: 0.1 * rng.standard_normal(x.shape, np.float32), shapes)

    ours, theirs = (policy_gradient(engine, policy, Text(*map(np.asarray, text))) for engine in (eight, one))
    for found, expected in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())
        assert np.abs(expected).max() > 0
    weights = jax.tree.leaves(eight.agent.frozen)
    held = sum(leaf.addressable_shards[0].data.nbytes for leaf in weights) / sum(leaf.nbytes for leaf in weights)
    assert 1 / model <= held < 1 / model + 0.1
    assert fingerprint(eight) == fingerprint(one)


def test_split_environments_play_the_same_episodes_and_restore_on_one_device(monkeypatch, tmp_path):
    sizes, real = set(), batching.Batching.map

    def spy(self, function, batch):
        sizes.update([len(jax.tree.leaves(batch)[0])] * self.divided)
        return real(self, function, batch)

    monkeypatch.setattr("magellax.engine.collectors.episodic.MIN_ENVS", 2)
    monkeypatch.setattr(batching.Batching, "map", spy)
    rollout = RolloutSettings(envs=21, steps=2)
    eight, one = build(rollout=rollout, devices=jax.devices()), build(rollout=rollout)
    assert_close(saved := run(eight, 6), run(one, 6))
    assert sizes == {3}

    Checkpoints(tmp_path, fingerprint(eight)).save(saved, {})
    restored = Checkpoints(tmp_path, fingerprint(one)).restore(state_template(one, GOALS), pytest.fail).state
    assert state_digest(restored) == state_digest(saved)
    assert len(restored.key.sharding.device_set) == 1
    assert_close(run(one, 3, restored), run(eight, 3, saved))


def test_runs_batches_and_frozen_weights_split_over_three_axes(monkeypatch):
    monkeypatch.setattr(batching, "MIN_SHARDED_SIZE", 1)
    engine = build(devices=make_mesh(jax.devices(), runs=2, model=2))
    assert not engine.agent.frozen.is_fully_replicated
    rates = (0.02, 0.01, 0.005, 0.02)
    agent, *batch = stacked([with_rate(engine, rate) for rate in rates])
    states, _ = advance_stack(agent, *batch, np.array([FAR, FAR, FAR, 30]), 0, 100)
    assert states.key.addressable_shards[0].data.shape == (2, 2)
    (updates,) = set(np.asarray(states.updates).tolist())  # the last run stops those on the other devices too
    assert 0 < updates < 100
    for slot, rate in enumerate(rates):
        assert_close(take(agent.batching, states, slot), run(with_rate(PLAIN, rate), updates, seed=slot))
