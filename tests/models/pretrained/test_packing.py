"""Padding and shared prefixes must cost no rows: speed rests on that, and no comparison of outputs would show it."""

import chex
import jax
import numpy as np

from magellax.models import PAD
from magellax.models.pretrained.blocks import map_rows
from magellax.models.pretrained.packing import pack, prefix_owners


def test_a_prefix_is_packed_once_and_padding_never():
    texts = np.array([[5, 6, 7], [5, 6, 8], [9, 6, 7], [PAD, PAD, PAD], [5, 6, 8], [9, PAD, PAD]])
    packing = jax.jit(lambda texts: pack(texts != PAD, 16, prefix_owners(texts)))(texts)
    rows = jax.jit(packing.to_rows)(texts)
    assert rows[: packing.count].tolist() == [5, 6, 7, 8, 9, 6, 7]
    np.testing.assert_array_equal(jax.jit(packing.to_slots)(rows), np.maximum(texts, 0))


def test_owners_are_found_across_a_large_batch():
    texts = np.stack([np.arange(700) % 600, np.arange(700)], axis=1)
    owners = np.asarray(jax.jit(prefix_owners)(texts)) // 2
    np.testing.assert_array_equal(owners, texts)


def test_only_blocks_that_hold_tokens_are_computed():
    @jax.jit
    @chex.assert_max_traces(n=1)
    def computed(count):
        packing = pack(np.arange(250)[None] < count, 16)
        return map_rows([lambda x, *_: x + 1], np.zeros(len(packing.slot)), None, None, packing=packing).sum()

    assert [computed(count) for count in (0, 1, 64, 65, 250)] == [0, 64, 64, 128, 256]
