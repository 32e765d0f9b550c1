"""Scores, hidden states and gradients against those of transformers and PEFT."""

import dataclasses

import jax
import numpy as np
import pytest

from magellax.models import PAD, Backbone
from tests.models.pretrained import fixtures
from tests.models.pretrained.fixtures import OFFERED, REAL, TINY, assert_close, expected, load, noise, tokens

DOWNLOADS = [pytest.param(name, marks=pytest.mark.download) for name in REAL]


def outputs(backbone, frozen, adapters, prompt, candidates):
    scores, hidden = backbone.score(frozen, adapters, prompt, candidates)
    return {backbone.settings.scoring: scores[OFFERED], "hidden": hidden[OFFERED]}


def rescored(backbone, scoring):
    return dataclasses.replace(backbone, settings=dataclasses.replace(backbone.settings, scoring=scoring))


@pytest.mark.parametrize("name", [name for name in TINY if name not in ("t5", "llama")])
def test_variants_equal_transformers(name):
    backbone, frozen, adapters = load(name, block=1024, scoring="mean-log-prob")
    assert isinstance(backbone, Backbone)
    for key, value in jax.jit(outputs, static_argnums=0)(backbone, frozen, adapters, *tokens(name)).items():
        assert_close(value, expected(name)[key])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("t5", {"block": 16}),
        ("llama", {"block": 16, "remat": True}),
        *(pytest.param(name, {}, marks=pytest.mark.download) for name in REAL),
    ],
)
def test_outputs_and_gradients_equal_pefts(name, options):
    backbone, frozen, adapters = load(name, **options)

    def loss(adapters, frozen, prompt, candidates):
        values = outputs(backbone, frozen, adapters, prompt, candidates)
        values |= outputs(rescored(backbone, "log-prob"), frozen, adapters, prompt, candidates)
        values["embedding"] = backbone.embed(frozen, adapters, prompt)
        return sum((value * noise(key, value.shape)).sum() for key, value in values.items()), values

    gradients, values = jax.jit(jax.grad(loss, has_aux=True))(adapters, frozen, *tokens(name))
    tolerance = 1e-3 if name in REAL else 1e-4
    for key, value in values.items():
        assert_close(value, expected(name)[key], tolerance)
    assert_close(fixtures.sample_gradients(backbone, gradients), expected(name)["gradients"], tolerance)


@pytest.mark.parametrize("name", ["t5", "llama", *DOWNLOADS])
def test_bfloat16_stays_near_float32(name):
    backbone, frozen, adapters = load(name, dtype="bfloat16")
    assert frozen.decoder.layers.feed_forward.up.kernel.dtype == "bfloat16"
    for key, value in jax.jit(outputs, static_argnums=0)(backbone, frozen, adapters, *tokens(name)).items():
        assert value.dtype == np.float32
        assert_close(value, expected(name)[key], 0.05)
        assert not np.allclose(value, expected(name)[key], rtol=1e-4)
