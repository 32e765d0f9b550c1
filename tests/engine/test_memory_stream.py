"""The memory stream, on hand-worked cases."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from magellax.engine.collectors.town import memory
from magellax.engine.collectors.town.evaluation import area_under_roc
from magellax.engine.collectors.town.memory import DECISION, META_THOUGHT, PLACE, SIGHTING, Memory, Stream
from magellax.engine.collectors.town.model import score_of

remember, retrieve = jax.jit(memory.remember), jax.jit(memory.retrieve, static_argnums=3)


def stream_of(*entries):
    """Of four slots, from (text, kind, embedding, step)."""
    stream = Stream.empty(4, 1, 2)
    for text, kind, embedding, step in entries:
        stream = remember(stream, Memory(np.int32([text]), np.int32(kind), np.float32(embedding)), step)
    return stream


THREE = [(1, PLACE, (1, 0), 0), (2, META_THOUGHT, (0, 1), 5), (3, SIGHTING, (0.6, 0.8), 10)]


def test_a_score_is_the_sum_of_three_scaled_terms():
    relevance, importance = np.array([1, 0, 0.6]), np.array([0, 1, 8 / 9])
    recency = np.array([0, (0.99**50 - 0.99**100) / (1 - 0.99**100), 1])
    found = memory.retrieval_scores(stream_of(*THREE), jnp.array([3.0, 0]), 10)
    assert_allclose(found, [*(relevance + importance + recency), -1], rtol=1e-5)


@pytest.mark.parametrize(("query", "order"), [((1, 0), [3, 2, 1, 0]), ((-1, 0), [2, 3, 1, 0])])
def test_the_query_decides_the_order_and_empty_slots_come_last(query, order):
    assert retrieve(stream_of(*THREE), np.float32(query), 10, 4)[1].ravel().tolist() == order


def test_retrieval_is_an_access():
    stream, _ = retrieve(stream_of(*THREE), np.float32([-1, 0]), 12, 1)
    assert stream.accessed[:3].tolist() == [0, 12, 10]


def test_a_lone_memory_and_an_empty_stream_are_safe():
    assert memory.retrieval_scores(stream_of(THREE[0]), jnp.zeros(2), 3).tolist() == [0, -1, -1, -1]
    assert not retrieve(stream_of(), np.zeros(2, np.float32), 0, 4)[1].any()


def test_a_repeat_is_an_access_that_still_counts_toward_reflection():
    stream = stream_of(*THREE, (3, SIGHTING, (0.6, 0.8), 11), (0, SIGHTING, (1, 0), 12))
    assert stream.memories.text.ravel().tolist() == [1, 2, 3, 0]
    assert (stream.accessed[2], stream.unreflected) == (11, 1 + 10 + 9 + 9)
    assert_allclose(stream.gist, [1 + 18 * 0.6, 10 + 18 * 0.8], rtol=1e-6)


def test_a_full_stream_loses_what_is_least_important_and_recent():
    stream = stream_of(*THREE, (4, DECISION, (1, 0), 10), (5, PLACE, (1, 0), 11), (6, PLACE, (1, 0), 12))
    # At step 12, text 5 is worth 0.1 + 0.99^10 = 1.004, and text 4 is worth 0.2 + 0.99^20 = 1.018.
    assert stream.memories.text.ravel().tolist() == [6, 2, 3, 4]


@given(st.lists(st.tuples(st.integers(1, 7), st.integers(0, 5)), min_size=1, max_size=12))
def test_the_newest_is_always_kept_and_no_text_twice(entries):
    stream = stream_of(*((text, kind, (1, 0), step) for step, (text, kind) in enumerate(entries)))
    kept = [text for text in stream.memories.text.ravel().tolist() if text]
    assert entries[-1][0] in kept and len(kept) == len(set(kept)) == min(4, len({text for text, _ in entries}))


def test_each_point_of_a_lifes_score_halves_the_risk():
    assert score_of(jnp.array([0, 0.49, 0.5, 0.74, 0.75, 0.9, 0.94, 1]), "life").tolist() == [1, 1, 2, 2, 3, 4, 5, 5]


def test_a_strategys_score_has_equal_bins():
    assert score_of(jnp.array([0.1, 0.3, 0.55, 0.78, 0.9]), "strategy").tolist() == [1, 2, 3, 4, 5]


def test_the_area_under_the_roc_curve_counts_ties_as_half():
    assert area_under_roc(np.array([[2, 1, 0]]), np.array([[0, 1, 1]])) == pytest.approx((2 + 0.5 + 3) / 6)


def test_a_score_that_only_tells_the_time_predicts_nothing():
    assert area_under_roc(np.diag([9, 4, 1]), np.diag([5, 5, 5])) == 0.5
