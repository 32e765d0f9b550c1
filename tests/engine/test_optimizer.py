"""The shared optimizer, against Optax's own chain and rates worked out by hand."""

import chex
import jax
import jax.numpy as jnp
import optax
import pytest

from magellax.engine.optimizer import OptimizerSettings, adam_init

WEIGHTS = {"kernel": jnp.array([[1.0, -2.0], [0.5, 3.0]]), "bias": jnp.array([0.25, -1.0])}


def gradient(weights):
    return jax.tree.map(lambda x: x**3 - 1, weights)


class TestAgainstOptax(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_it_equals_clipping_and_then_adamw(self):
        ours = OptimizerSettings(0.3, 9.0, weight_decay=0.2, schedule="cosine", warmup_updates=2, decay_updates=6)
        rate = optax.warmup_cosine_decay_schedule(0.0, 0.3, warmup_steps=2, decay_steps=8)
        theirs = optax.chain(optax.clip_by_global_norm(9.0), optax.adamw(rate, weight_decay=0.2))
        step = self.variant(ours.descend)
        found, adam, expected, state, clipped = WEIGHTS, adam_init(WEIGHTS), WEIGHTS, theirs.init(WEIGHTS), set()
        for updates in range(10):
            clipped.add(bool(optax.tree.norm(gradient(found)) > 9))
            found, adam = step(found, adam, gradient(found), jnp.int32(updates))
            change, state = theirs.update(gradient(expected), state, expected)
            expected = optax.apply_updates(expected, change)
            chex.assert_trees_all_close(found, expected, atol=1e-5)
        assert clipped == {True, False}


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [0, 1, 2, 2, 2, 2]),
        ("linear", [0, 1, 2, 1.5, 0, 0]),
        ("cosine", [0, 1, 2, 1 + 0.5**0.5, 0, 0]),
        ("inverse-sqrt", [0, 1, 2, 2 / 1.25**0.5, 2 / 2**0.5, 1]),
    ],
)
def test_the_rate_warms_up_and_then_decays(schedule, rates):
    optimizer = OptimizerSettings(2.0, schedule=schedule, warmup_updates=10, decay_updates=100.0)
    found = [float(optimizer.rate(updates)) for updates in (0, 5, 10, 35, 110, 310)]
    assert found == pytest.approx(rates, abs=1e-6)
