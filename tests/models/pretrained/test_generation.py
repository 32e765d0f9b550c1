"""Greedy generation against that of transformers, which peers/make_generated.py recorded."""

import json

import jax
import numpy as np
import pytest

from magellax.models import PAD
from magellax.models.pretrained import generate
from tests.models.pretrained import fixtures
from tests.models.pretrained.fixtures import HERE, REAL, TINY, load, padded, quick_jit

GENERATED = json.loads((HERE / "expected" / "generated.json").read_text())


def written(name, prompt, stops=()):
    backbone, frozen, adapters = load(name)
    jit = jax.jit if name in REAL else quick_jit
    return np.asarray(jit(lambda *given: generate(backbone, *given, 12, stops))(frozen, adapters, prompt))


@pytest.mark.parametrize("name", [*TINY, *(pytest.param(name, marks=pytest.mark.download) for name in REAL)])
def test_a_padded_batch_equals_transformers(name):
    assert written(name, fixtures.tokens(name)[0]).tolist() == GENERATED[name]


@pytest.mark.parametrize("name", ["t5", "llama"])
def test_a_row_ends_before_its_first_stop_and_an_empty_prompt_gets_nothing(name):
    stop = GENERATED[name][0][4]
    wanted = [row[: (*row, stop).index(stop)] for row in GENERATED[name]]
    found = written(name, padded(fixtures.tokens(name)[0], 4, 70), [stop])
    assert [row[row != PAD].tolist() for row in found] == [*wanted, []]
    assert (np.diff((found == PAD).astype(int)) >= 0).all()


def test_line_ends_are_the_special_tokens_and_the_line_break():
    tokenizer = load("llama")[0].tokenizer
    assert tokenizer.line_ends == (0, 1, 2, 3, *tokenizer.encode("\n"))
