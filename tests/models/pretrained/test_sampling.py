"""Sampled completions and their log-probabilities, against transformers and between sampling and training."""

import dataclasses

import jax
import numpy as np
import pytest

from magellax.models import PAD, Sampling, Writes
from tests.models.pretrained import fixtures
from tests.models.pretrained.fixtures import ACCELERATOR, OFFERED, assert_close, expected, load, quick_jit

STOPS = tuple(range(0, 300, 50))  # so that some completions end early, and some outgrow the first cache


def sampled(backbone, frozen, adapters, prompt, sampling, group=4):
    def both(frozen, adapters):
        written = backbone.sample(frozen, adapters, prompt, jax.random.split(jax.random.key(1), 3), group, sampling)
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
