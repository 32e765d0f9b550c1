"""Greedy generation against that of transformers, which peers/make_generated.py recorded."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
import tokenizers

from magellax.models import PAD
from magellax.models.pretrained import PretrainedSettings, describe_pretrained, generate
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
    firsts = {row[0] for row in GENERATED[name]}
    stop = next(token for row in GENERATED[name] for token in row[2:] if token not in firsts)
    wanted = [row[: (*row, stop).index(stop)] for row in GENERATED[name]]
    found = written(name, padded(fixtures.tokens(name)[0], 4, 70), [stop])
    assert [row[row != PAD].tolist() for row in found] == [*wanted, []]
    assert (np.diff((found == PAD).astype(int)) >= 0).all()


def test_a_row_never_starts_with_a_stop():
    stop = GENERATED["llama"][0][0]
    assert written("llama", fixtures.tokens("llama")[0], [stop])[0, 0] not in (stop, PAD)


def test_line_ends_are_the_special_tokens_and_the_line_break(tmp_path):
    folder = Path(fixtures.edited_copy("llama", tmp_path))
    written = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    written.decoder = tokenizers.decoders.ByteLevel()  # which a real model has, and the tiny ones lack
    written.save(str(folder / "tokenizer.json"))
    tokenizer = describe_pretrained(str(folder), PretrainedSettings())[0].tokenizer
    assert tokenizer.line_ends == (0, 1, 2, 3, *tokenizer.encode("\n"))
