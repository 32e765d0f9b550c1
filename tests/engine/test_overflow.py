"""Text that overflows a packed backbone's buffers gets a second pass, and nothing changes but the speed."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from magellax.engine import AgentSettings, Engine
from magellax.engine.batching import Batching, make_mesh
from magellax.engine.overflow import Sparse, map_exactly, mean_gradient_exactly
from magellax.engine.tuning import random_play
from magellax.envs import LittleZoo
from magellax.models.device import Device
from magellax.models.pretrained import describe_pretrained
from magellax.models.pretrained.bins import MIN_BINNED
from tests.models.pretrained import fixtures


class Squares:
    """It squares each text, or gives 99 for one that is over its limit."""

    def __init__(self, limit):
        self.limit = limit

    def for_batch(self, states):
        return self

    def has_room(self, method, text):
        return text <= self.limit

    def embed(self, frozen, weight, text):
        return weight * jnp.where(text <= self.limit, text**2, 99)


def two_texts(backbone, weight, rows):
    each = backbone.embed(None, weight, jnp.stack([rows, rows + 1], axis=1).ravel())
    return each.reshape(-1, 2).sum(axis=1), rows + backbone.embed(None, 1, rows)


@pytest.mark.parametrize(("limit", "devices"), [(0, 1), (40, 1), (40, 2), (1000, 1)])
def test_results_and_gradients_are_exact_however_many_rows_overflow(limit, devices):
    rows = np.random.default_rng(0).permutation(75).astype(np.float32)
    batching, backbones = Batching(16, make_mesh(jax.devices("cpu")[:devices])), (Squares(limit), Squares(np.inf))

    def both(rows):
        mapped = map_exactly(batching, *backbones, lambda backbone, rows: two_texts(backbone, 2.0, rows), rows)
        return mapped, mean_gradient_exactly(batching, *backbones, two_texts, 2.0, rows)

    (losses, extras), (value, gradient, also) = jax.jit(lambda rows: batching.spread(both, rows))(rows)
    squares = rows**2 + (rows + 1) ** 2
    np.testing.assert_array_equal(losses, 2 * squares)
    np.testing.assert_array_equal([extras, also], [rows + rows**2] * 2)
    np.testing.assert_allclose([value, gradient], [2 * squares.mean(), squares.mean()], rtol=1e-6)


@pytest.mark.parametrize(("limit", "typical"), [(1000, 5), (1000, 15), (12, 15), (12, 20)])
def test_wanted_rows_are_exact_however_many_there_are(limit, typical):
    rows, batching = jnp.arange(20.0), Batching(16, make_mesh(jax.devices("cpu")[:1]))
    sparse, backbones = Sparse(rows % 3 > 0, typical), (Squares(limit), Squares(np.inf))
    found = jax.jit(lambda: map_exactly(batching, *backbones, lambda one, x: one.embed(None, 1, x), rows, sparse))()
    np.testing.assert_array_equal(np.asarray(found)[sparse.wanted], rows[sparse.wanted] ** 2)
    assert np.isfinite(found).all()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "critic"), [("t5", "pair"), ("llama", "candidate")])
def test_an_agent_tuned_for_an_accelerator_equals_one_on_a_cpu_even_if_its_bins_are_too_small(name, critic):
    env, settings = LittleZoo(), AgentSettings(critic=critic, critic_layers=())
    goals, agents = env.goal_space("500"), {}
    for device in (None, fixtures.ACCELERATOR):
        backbone, frozen, adapters = fixtures.load(name, device)
        agents[device] = Engine.build(env, backbone, frozen, agent=settings, goals=goals, tuned_for=device).agent
    plain, tuned = agents.values()
    assert (plain.packed, plain.batching.micro_batch) == (None, 32)
    assert tuned.batching.micro_batch >= 256

    text = jax.tree.map(lambda x: x[: MIN_BINNED + 3, 1], random_play(env, goals)[0])
    assert tuned.packed.has_room("score", *tuned.tokens(text)).all()
    small = [(slots, bins._replace(rows=(bins.rows[0] * 7 // 8, *bins.rows[1:]))) for slots, bins in tuned.packed.bins]
    tuned = tuned.replace(packed=dataclasses.replace(tuned.packed, bins=tuple(small)))
    assert 0 < tuned.packed.has_room("score", *tuned.tokens(text)).mean() < 1

    policy = plain.init_network(plain.critic_head, jax.random.key(0))
    policy = policy._replace(adapters=adapters, head=jax.tree.map(lambda x: fixtures.noise("", x.shape), policy.head))

    def loss(agent, policy, text):
        log_policy, q = (jnp.where(text.offered, x, 0) for x in agent.policy_and_q(policy, text))
        return (log_policy * jnp.arange(5) + q).sum(axis=-1), (log_policy, q)

    found, wanted = (
        jax.jit(lambda agent: agent.prepared().mean_gradient(loss, policy, text))(one) for one in (tuned, plain)
    )
    for x, y in zip(*map(jax.tree.leaves, (found, wanted)), strict=True):
        fixtures.assert_close(np.ravel(x), np.ravel(y), 1e-3)


def test_split_weights_leave_cudnn_out():
    gpu = Device("gpu", bfloat16=True, cudnn=True, attached=False)
    backbone, frozen = describe_pretrained(fixtures.TINY_T5, device=gpu)
    meshes = (make_mesh(jax.devices("cpu")[:2], model=shards) for shards in (1, 2))
    kernels = [Engine.build(LittleZoo(), backbone, frozen, devices=mesh).agent.backbone.kernel for mesh in meshes]
    assert kernels == ["cudnn", "xla"]
