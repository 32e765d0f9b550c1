from collections import deque

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from magellax.engine.buffers import Ring, true_first, weighted_draw

CAPACITY, WIDTH, DRAWS = 5, 8, 20_000
KEY = jax.random.key(0)

add = jax.jit(Ring.add)
sample = jax.jit(lambda ring: (ring.sample(KEY, DRAWS), ring.sample_recent(KEY, DRAWS)))
sample_within = jax.jit(lambda ring, newest: ring.sample_within(KEY, jnp.full(DRAWS, newest)))
draw = jax.jit(lambda weights: weighted_draw(KEY, weights, DRAWS))


def assert_frequencies(drawn, values, weights):
    wanted = DRAWS * np.array(weights) / np.sum(weights)
    counts = (np.asarray(drawn)[:, None] == np.array(values)).sum(axis=0)
    assert counts.sum() == DRAWS
    assert (np.abs(counts - wanted) <= 5 * np.sqrt(wanted) + (wanted > 0)).all()


@given(st.lists(st.lists(st.booleans(), min_size=WIDTH, max_size=WIDTH), min_size=1, max_size=5))
def test_a_ring_is_a_deque_drawn_uniformly_or_by_position(masks):
    ring, oracle = Ring.empty(jnp.int32(0), CAPACITY), deque(maxlen=CAPACITY)
    for call, keep in enumerate(map(np.array, masks)):
        rows = 1 + call * WIDTH + np.arange(WIDTH, dtype=np.int32)
        ring = add(ring, rows, keep)
        oracle.extend(rows[keep])
        assert np.roll(np.asarray(ring.rows), -int(ring.cursor))[CAPACITY - int(ring.size) :].tolist() == list(oracle)
    held = list(oracle) or [0]  # an empty ring gives zeros
    uniform, recent = sample(ring)
    assert_frequencies(uniform, held, np.ones(len(held)))
    assert_frequencies(recent, held, 1 + np.arange(len(held)))
    for newest in (2, 99):
        assert_frequencies(sample_within(ring, newest), held[-newest:], np.ones(len(held[-newest:])))


@given(st.lists(st.sampled_from([0, 0, 1e-3, 0.3, 1, 7]), min_size=6, max_size=6), st.sampled_from([1e-20, 1, 1e20]))
def test_weighted_draws_follow_the_weights_and_never_take_a_zero(weights, scale):
    assert_frequencies(draw(np.float32(weights) * scale), range(6), weights if any(weights) else [1, 0, 0, 0, 0, 0])


def test_no_zero_is_drawn_among_many_weights():
    rng = np.random.default_rng(0)
    weights = rng.random(100_000, np.float32) * (rng.random(100_000) < 0.5)
    assert weights[np.asarray(draw(weights))].all()


@given(st.lists(st.booleans(), min_size=9, max_size=9))
def test_true_first_is_numpys_stable_argsort(flags):
    mask = np.array(flags)
    assert jax.jit(true_first)(mask).tolist() == np.argsort(~mask, kind="stable").tolist()
