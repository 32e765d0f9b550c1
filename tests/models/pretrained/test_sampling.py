"""Sampled completions and their log-probabilities, against transformers and between sampling and training."""

import dataclasses

import chex
import jax
import numpy as np
import pytest

from magellax.models import PAD, Sampling, Writes
from magellax.models.pretrained import sampling as loops
from magellax.models.pretrained import vocabulary
from magellax.models.pretrained.packing import dense
from tests.models.pretrained import fixtures
from tests.models.pretrained.fixtures import ACCELERATOR, OFFERED, assert_close, expected, load, quick_jit

STOPS = tuple(range(0, 300, 50))  # so that some completions end early, and some outgrow the first cache
KEYS = jax.random.split(jax.random.key(1), 3)


def sampled(backbone, frozen, adapters, prompt, sampling, group=4):
    def both(frozen, adapters):
        written = backbone.sample(frozen, adapters, prompt, KEYS, group, sampling)
        return written, backbone.log_probabilities(frozen, adapters, prompt, written.tokens, sampling.temperature)

    return jax.device_get(quick_jit(both)(frozen, adapters))


@pytest.mark.parametrize(("name", "device"), [("gemma3", None), ("t5", None), ("qwen3", ACCELERATOR)])
def test_log_probabilities_at_sampling_equal_those_at_training(name, device):
    backbone, frozen, adapters = load(name, device)
    sampling = Sampling(90, temperature=0.7, top_k=200, stops=STOPS)
    written, trained = sampled(backbone, frozen, adapters, fixtures.tokens(name)[0], sampling)
    np.testing.assert_allclose(written.log_probability, trained, atol=1e-4)

    filled, stopped = written.tokens != PAD, np.isin(written.tokens, STOPS)
    assert (filled[..., 1:] == (filled & ~stopped)[..., :-1]).all() and filled[..., 0].all()
    assert len(set(filled.sum(-1).ravel())) > 3 and filled[..., 70].any()
    assert ((written.entropy > 0) == filled).all() and ((written.log_probability < 0) == filled).all()
    assert isinstance(backbone, Writes)


@pytest.mark.parametrize(("name", "device"), [("t5", None), ("mistral", ACCELERATOR)])
def test_writing_in_stages_changes_no_completion(name, device, monkeypatch):
    backbone, frozen, adapters = load(name, device)
    prompt, often = fixtures.tokens(name)[0], Sampling(70, stops=tuple(range(0, 300, 20)))

    def sample():
        return quick_jit(lambda frozen: backbone.sample(frozen, adapters, prompt, KEYS, 11, often))(frozen)

    halved, lengths = sample(), lambda written: np.sort((written.tokens != PAD).sum(axis=-1).ravel())
    assert loops.row_counts(33, 69) == [33, 17, 9] and lengths(halved)[-10] <= 33 < lengths(halved)[-1]
    monkeypatch.setattr(loops, "_MAX_HALVINGS", 0)
    monkeypatch.setattr(loops, "_cache_sizes", lambda slots, *_: [slots])  # so one loop writes everything
    chex.assert_trees_all_close(halved, sample(), atol=1e-4)


def test_runs_that_share_a_program_each_write_what_they_would_alone():
    backbone, frozen, adapters = load("llama")
    prompt, often = fixtures.tokens("llama")[0], Sampling(26, stops=tuple(range(0, 300, 10)))

    def sample(key):
        return backbone.sample(frozen, adapters, prompt, jax.random.split(key, 3), 6, often).tokens

    np.testing.assert_array_equal(quick_jit(jax.vmap(sample))(KEYS), list(map(quick_jit(sample), KEYS)))


@pytest.mark.parametrize(("name", "mapped"), [("qwen3", False), ("smollm3", True)])
def test_cudnns_causal_layout_gives_the_plain_values_and_gradients(name, mapped, monkeypatch):
    fused, calls = jax.nn.dot_product_attention, []

    def stand_in(*operands, implementation, **named):
        calls.append((implementation, named["is_causal"], named.get("bias")))
        return fused(*operands, **named)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    plain, frozen, adapters = load(name, ACCELERATOR)
    prompt, draw = fixtures.tokens(name)[0], np.random.default_rng(0)
    completions = np.where(np.arange(21) < draw.integers(0, 22, (3, 4, 1)), draw.integers(4, 300, (3, 4, 21)), PAD)

    def found(backbone):
        def loss(adapters):
            values = backbone.log_probabilities(frozen, adapters, prompt, completions)
            return (values * fixtures.noise("weights", values.shape)).sum(), values

        gradient = jax.grad(loss, has_aux=True)
        if mapped:
            return quick_jit(jax.vmap(gradient))(jax.tree.map(lambda x: np.stack([x, 2 * x]), adapters))
        return quick_jit(gradient)(adapters)

    chex.assert_trees_all_close(found(dataclasses.replace(plain, kernel="cudnn")), found(plain), rtol=1e-3, atol=1e-3)
    assert set(calls) == {("cudnn", True, None)}


def test_the_normalisers_of_many_rows_and_their_gradient_equal_the_plain_ones(monkeypatch):
    monkeypatch.setattr(vocabulary, "MAX_ROWS", 16)
    rows, head, known = fixtures.noise("rows", (37, 8)), fixtures.noise("head", (256, 8)), np.arange(256) % 3 > 0

    def blocked(rows):
        return np.arange(37) @ vocabulary.log_normalisers(rows, head, known, dense(np.ones((1, 37), bool)))

    wanted = jax.value_and_grad(lambda rows: np.arange(37) @ jax.nn.logsumexp(rows @ head[known].T, axis=-1))(rows)
    chex.assert_trees_all_close(jax.value_and_grad(blocked)(rows), wanted, rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(blocked(rows), wanted[0], rtol=1e-5)


@pytest.mark.parametrize(("name", "device"), [("gemma3", ACCELERATOR), ("mt5", None), ("llama", None)])
def test_log_probabilities_equal_transformers(name, device):
    backbone, frozen, adapters = load(name, device, remat=name == "mt5")
    found = quick_jit(backbone.log_probabilities)(frozen, adapters, *fixtures.tokens(name))
    assert_close(found.sum(axis=-1)[OFFERED], expected(name)["log-prob"])


def test_a_sliding_window_holds_in_an_accelerators_bins():
    backbone, frozen, adapters = load("gemma3", ACCELERATOR, scoring="log-prob")
    found = quick_jit(backbone.score_only)(frozen, adapters, *fixtures.tokens("gemma3"))
    assert_close(found[OFFERED], expected("gemma3")["log-prob"])


def test_rows_that_the_tokenizer_lacks_are_never_sampled():
    backbone, frozen, adapters = load("llama")
    size = backbone.architecture.vocabulary
    backbone = dataclasses.replace(
        backbone, architecture=dataclasses.replace(backbone.architecture, vocabulary=2 * size)
    )
    frozen["embedding"] = np.concatenate([frozen.embedding, 10 * frozen.embedding])  # these would always win
    written, trained = sampled(backbone, frozen, adapters, fixtures.tokens("llama")[0], Sampling(6))
    assert written.tokens.min() >= 0 and written.tokens.max() < size
    np.testing.assert_allclose(written.log_probability, trained, atol=1e-4)
