"""The choice of a token, against hand-worked distributions."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from magellax.models import Sampling
from magellax.models.writing import draw_tokens

DRAWS = 20_000
CHANCES = [0.05, 0.4, 0.0, 0.3, 0.15, 0.1]


def drawn(chances, sampling, draws, **named):
    logits = jnp.tile(jnp.log(jnp.maximum(jnp.array(chances), 1e-30)) + 3, (draws, 1))
    keys = jax.random.split(jax.random.key(0), draws)
    return jax.jit(partial(draw_tokens, **named) if named else draw_tokens, static_argnums=2)(logits, keys, sampling)


def shares(chances, sampling, draws=DRAWS, **named):
    return np.bincount(drawn(chances, sampling, draws, **named).tokens, minlength=len(chances)) / draws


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


@pytest.mark.parametrize("size", [4, 700])
def test_an_unknown_token_has_no_probability_and_a_banned_one_keeps_its_own(size):
    chances, places = np.zeros(size), [0, 1, size - 2, size - 1]
    chances[places] = 0.5, 0.25, 0.125, 0.125
    named = {"known": np.arange(size) > 0, "banned": [1]}
    tokens, log_probability, entropy = drawn(chances, Sampling(1), 200, **named)
    assert set(tokens.tolist()) == {size - 2, size - 1}
    np.testing.assert_allclose(log_probability, np.log(0.25), atol=1e-5)
    np.testing.assert_allclose(entropy, 1.5 * np.log(2), atol=1e-5)
    assert shares(chances, Sampling(1, top_k=1), 200, **named)[-2:].sum() == 1


@given(st.permutations(range(8)), st.floats(0.01, 1.0))
def test_top_k_keeps_exactly_the_likeliest(order, spread):
    weights = np.exp(-spread * np.array(order))
    assert set(np.flatnonzero(shares(weights / weights.sum(), Sampling(1, top_k=3), 300))) == set(np.argsort(order)[:3])
