"""The accelerators' path, run on a CPU: bins of a fixed size, joined products and the fused attention's interface."""

import dataclasses
from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from magellax.models.device import Device
from magellax.models.pretrained import describe_pretrained, kernel_check
from magellax.models.pretrained.bins import MIN_BINNED, Bins, deal, fit_bins, place
from tests.models.pretrained import fixtures
from tests.models.pretrained.fixtures import ACCELERATOR, OFFERED, REAL, assert_close, expected, load, noise, padded

STATES = len(OFFERED)
ORDER = np.arange(MIN_BINNED + 1) % STATES  # the reference states, repeated to a batch that no bin size divides


def binned(backbone, prompt, candidates):
    packed = backbone.packed_for([("score", prompt, candidates), ("embed", prompt, None)])
    assert len(packed.bins) == 2
    return packed


def repeated(name):
    prompt, candidates = fixtures.tokens(name)
    return padded(prompt, STATES, prompt.shape[1] + 23)[ORDER], padded(candidates, STATES, 5, 12)[ORDER]


@pytest.mark.parametrize(
    ("name", "kernel", "shared"),
    [
        ("t5", "xla", True),
        ("llama", "xla", True),
        pytest.param("t5", "plain", False, marks=pytest.mark.slow),
        pytest.param("llama", "plain", True, marks=pytest.mark.slow),
    ],
)
def test_outputs_and_gradients_equal_pefts(name, kernel, shared):
    backbone, frozen, adapters = load(name, ACCELERATOR, scoring="log-prob")
    backbone, (prompt, candidates) = dataclasses.replace(backbone, kernel=kernel), repeated(name)
    if shared:
        backbone = binned(backbone, prompt, candidates)
    if kernel == "xla":
        frozen = backbone.prepared(frozen)
        assert len(frozen.decoder.by_layer) == backbone.architecture.decoder_layers

    def loss(adapters, frozen):
        scores, hidden = (x[-2 - STATES : -2][OFFERED] for x in backbone.score(frozen, adapters, prompt, candidates))
        embedding = backbone.embed(frozen, adapters, prompt)[:STATES]
        values = {"log-prob": scores, "hidden": hidden, "embedding": embedding}
        return sum((value * noise(key, value.shape)).sum() for key, value in values.items()), values

    gradients, values = fixtures.quick_jit(jax.grad(loss, has_aux=True))(adapters, frozen)
    for key, value in values.items():
        assert_close(value, expected(name)[key])
    assert_close(fixtures.sample_gradients(backbone, gradients), expected(name)["gradients"], 1e-3)


@pytest.mark.parametrize(
    "name", ["t5", "qwen2-yarn-sharded", *(pytest.param(name, marks=pytest.mark.download) for name in REAL)]
)
def test_bfloat16_in_bins_stays_near_transformers(name):
    backbone, frozen, adapters = load(name, ACCELERATOR, dtype="auto")
    assert (backbone.dtype, backbone.kernel) == ("bfloat16", "xla")
    backbone, tokens = binned(backbone, *repeated(name)), [x[:STATES] for x in repeated(name)]
    assert backbone.has_room("score", *tokens).all()
    scores, hidden = jax.jit(backbone.score)(frozen, adapters, *tokens)
    assert_close(scores[OFFERED], expected(name)["logits"], 0.05)
    assert_close(hidden[OFFERED], expected(name)["hidden"], 0.05)


def test_a_state_without_room_is_reported_and_harms_no_other():
    backbone, frozen, adapters = load("t5", ACCELERATOR)
    prompt, candidates = repeated("t5")
    backbone = backbone.packed_for([("score_only", prompt, candidates)])
    ((slots, bins),) = backbone.bins
    small = bins._replace(rows=(bins.rows[0] // 2, bins.rows[1]))
    backbone = dataclasses.replace(backbone, bins=((slots, small),))
    served = np.asarray(fixtures.quick_jit(partial(backbone.has_room, "score_only"))(prompt, candidates))
    scores = np.asarray(fixtures.quick_jit(backbone.score_only)(frozen, adapters, prompt, candidates))
    assert 0 < served.sum() < len(served)
    assert np.isfinite(scores).all()
    wanted = np.zeros(OFFERED.shape)
    wanted[OFFERED] = expected("t5")["logits"]
    assert_close(scores[served], wanted[ORDER][served])


def test_long_states_are_dealt_beside_short_ones():
    sizes = np.array([[5], [9], [1], [7], [3]])
    assert deal(sizes, 2, np).tolist() == [[1, 5], [3, 2], [0, 4]]


@given(st.lists(st.tuples(st.integers(1, 20), st.integers(1, 6)), min_size=11, max_size=11))
def test_placed_states_never_overlap_or_cross_a_bin(sizes):
    sizes, bins = np.array(sizes), Bins(4, (40, 16))
    first, served = map(np.asarray, jax.jit(place, static_argnums=1)(sizes, bins))
    assert served.sum() >= 6  # any two fit
    for stack, room in enumerate(bins.rows):
        start, end = first[served, stack], first[served, stack] + sizes[served, stack]
        assert (start // room == (end - 1) // room).all()
        assert len({row for span in zip(start, end, strict=True) for row in range(*span)}) == (end - start).sum()
    assert (first[served, 0] // 40 == first[served, 1] // 16).all()


def test_bins_fit_typical_text_and_are_not_shared_where_nothing_is_padding():
    sizes = np.random.default_rng(0).normal(38, 4, (1000, 1)).astype(int)
    states, (rows,) = fit_bins(sizes, (61,))
    assert 38 < rows / states < 43
    assert fit_bins(np.full((100, 1), 64), (64,)) == Bins(1, (64,))


GPU = Device("gpu", bfloat16=True, cudnn=True)


@pytest.mark.parametrize(
    ("scale", "warning"), [(1.0, None), (1.2, "differs from the plain one by 2"), (np.nan, "differs"), (None, "failed")]
)
def test_cudnn_is_used_only_if_it_agrees_with_the_plain_kernel(scale, warning, monkeypatch, recwarn):
    fused = jax.nn.dot_product_attention

    def stand_in(*operands, implementation, **named):
        if scale is None:
            raise RuntimeError("cuDNN is not detected.")
        return fused(*operands, **named) * scale

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    kernel_check.checked_kernel.cache_clear()
    backbone, _ = describe_pretrained(fixtures.TINY_T5, device=GPU)
    kernel_check.checked_kernel.cache_clear()
    said = [str(one.message) for one in recwarn if "cuDNN" in str(one.message)]
    assert backbone.kernel == ("xla" if warning else "cudnn")
    assert [warning in message for message in said] == [True] * bool(warning)
