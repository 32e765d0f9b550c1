"""Scores, hidden states and gradients against those of transformers and PEFT."""

from functools import partial

import jax
import numpy as np
import pytest

from magellax.models import PAD, Backbone
from tests.models.pretrained import fixtures
from tests.models.pretrained.fixtures import OFFERED, REAL, assert_close, expected, load, noise, padded, quick_jit

DOWNLOADS = [pytest.param(name, marks=pytest.mark.download) for name in REAL]


def outputs(backbone, frozen, adapters, prompt, candidates):
    scores, hidden = backbone.score(frozen, adapters, prompt, candidates)
    return {backbone.settings.scoring: scores[OFFERED], "hidden": hidden[OFFERED]}


def run(function, name):
    return jax.jit(function) if name in REAL else quick_jit(function)


@pytest.mark.parametrize(
    ("name", "scoring"),
    [
        ("t5-relu-tied-sharded", "mean-log-prob"),
        ("llama3-rope-biases-bf16", "logits"),
        ("llama-linear-rope-f16", "mean-log-prob"),
        ("qwen2-yarn-sharded", "log-prob"),
        ("qwen3", "log-prob"),
        ("mt5", "log-prob"),
        ("mistral", "log-prob"),
        ("smollm3", "log-prob"),
        *(pytest.param(name, "logits", marks=pytest.mark.download) for name in REAL),
    ],
)
def test_variants_equal_transformers(name, scoring):
    backbone, frozen, adapters = load(name, scoring=scoring)
    assert isinstance(backbone, Backbone)
    for key, value in run(partial(outputs, backbone), name)(frozen, adapters, *fixtures.tokens(name)).items():
        assert_close(value, expected(name)[key])


@pytest.mark.parametrize(
    ("name", "remat"),
    [
        ("t5", False),
        ("llama", True),
        ("gemma3", False),
        *(pytest.param(name, False, marks=pytest.mark.download) for name in REAL),
    ],
)
def test_outputs_and_gradients_equal_pefts(name, remat):
    backbone, frozen, adapters = load(name, scoring="log-prob", remat=remat)
    prompt, candidates = fixtures.tokens(name)
    wide = padded(prompt, 3, 64), padded(candidates, 3, 5, 12)  # enough that `score` walks its tokens in blocks

    def loss(adapters, frozen, prompt, wide):
        values = outputs(backbone, frozen, adapters, *wide)
        values["embedding"] = backbone.embed(frozen, adapters, prompt)
        return sum((value * noise(key, value.shape)).sum() for key, value in values.items()), values

    gradients, values = run(jax.grad(loss, has_aux=True), name)(adapters, frozen, prompt, wide)
    for key, value in values.items():
        assert_close(value, expected(name)[key])
    assert_close(fixtures.sample_gradients(backbone, gradients), expected(name)["gradients"], 1e-3)


@pytest.mark.parametrize("name", ["t5", "llama"])
def test_scores_depend_on_neither_padding_nor_neighbours(name):
    backbone, frozen, adapters = load(name)
    prompt, candidates = fixtures.tokens(name)
    # Repeated states, an empty one, one that is the start of another, and padding between candidates.
    rows, columns = np.array([0, 2, 3, 1, 0, 2, 2]), np.array([5, 4, 0, 6, 2, 1, 3])
    prompt, candidates = padded(prompt, 4, 70)[rows], padded(candidates, 4, 7, 11)[rows][:, columns]
    prompt[0, 9:] = PAD
    scores = np.asarray(quick_jit(backbone.score_only)(frozen, adapters, prompt, candidates))
    assert np.isfinite(scores).all()
    for states in ([4, 3, 1], [4, 3, 6]):
        assert_close(scores[states][:, np.argsort(columns)[:5]][OFFERED], expected(name)["logits"])


def test_candidates_of_one_token_need_only_the_prompt():
    backbone, frozen, adapters = load("llama")
    prompt, candidates = fixtures.tokens("llama")
    scores = quick_jit(backbone.score_only)(frozen, adapters, prompt, candidates[:, :2, :1])
    head = np.asarray(frozen.embedding)[candidates[:, :2, 0]]
    assert_close(scores, np.einsum("bw,bcw->bc", expected("llama")["embedding"], head))


@pytest.mark.parametrize("name", ["t5", "llama", *DOWNLOADS])
def test_bfloat16_stays_near_float32(name):
    backbone, frozen, adapters = load(name, dtype="bfloat16")
    assert frozen.decoder.layers.feed_forward.up.kernel.dtype == "bfloat16"
    for key, value in run(partial(outputs, backbone), name)(frozen, adapters, *fixtures.tokens(name)).items():
        assert value.dtype == np.float32
        assert_close(value, expected(name)[key], 0.05)
        assert not np.allclose(value, expected(name)[key], rtol=1e-4)
