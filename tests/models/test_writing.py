"""The choice of a token, against hand-worked distributions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from magellax.models import Sampling
from magellax.models.writing import choose_tokens

DRAWS = 20_000
CHANCES = [0.05, 0.4, 0.0, 0.3, 0.15, 0.1]


def shares(chances, sampling, draws=DRAWS):
    log_policy = jnp.tile(jnp.log(jnp.array(chances)), (draws, 1))
    tokens = jax.jit(choose_tokens, static_argnums=2)(log_policy, jax.random.key(0), sampling)
    return np.bincount(tokens, minlength=len(chances)) / draws


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        ({}, CHANCES),
        ({"temperature": 0}, [0, 1, 0, 0, 0, 0]),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7, 0, 0]),
        ({"top_k": 100}, CHANCES),
        ({"top_p": 0.75}, [0, 40 / 85, 0, 30 / 85, 15 / 85, 0]),
        ({"top_p": 0.01}, [0, 1, 0, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4 / 7, 0, 3 / 7, 0, 0]),  # the first two hold 82% of the three
    ],
)
def test_tokens_come_at_their_truncated_chances(settings, wanted):
    found = shares(CHANCES, Sampling(1, **settings))
    np.testing.assert_allclose(found, wanted, atol=0.015)
    assert not found[np.equal(wanted, 0)].any()


def test_a_large_vocabulary_is_drawn_from_across_its_blocks():
    chances = np.zeros(700)
    chances[[0, 255, 256, 699]] = 0.1, 0.2, 0.3, 0.4
    found = shares(chances, Sampling(1), 4000)
    np.testing.assert_allclose(found, chances, atol=0.03)
    assert not found[chances == 0].any()


@given(st.permutations(range(8)), st.floats(0.01, 1.0))
def test_top_k_keeps_exactly_the_likeliest(order, spread):
    weights = np.exp(-spread * np.array(order))
    assert set(np.flatnonzero(shares(weights / weights.sum(), Sampling(1, top_k=3), 300))) == set(np.argsort(order)[:3])
