"""Tokens assembled from phrases must be those of the whole text."""

import json

import jax
import numpy as np
import pytest
import tokenizers

from magellax.envs import make_env
from magellax.models import PAD, Lexicon
from magellax.models.pretrained import describe_pretrained
from magellax.models.pretrained.files import fetch
from magellax.models.pretrained.tokenizer import PretrainedTokenizer
from tests.models.pretrained import fixtures
from tests.models.pretrained.fixtures import OFFERED, REAL, STATES

STYLES = ["t5", "llama", "llama3-rope-biases-bf16"]  # cut as T5's, SmolLM2's and Llama 2's tokenizers cut
MODELS = [*STYLES, *(pytest.param(name, marks=pytest.mark.download) for name in REAL)]
ENV = make_env("little-zoo")


def split(texts, slots):
    """Phrase ids [texts, slots], taking the longest phrase each time."""
    longest_first = sorted(enumerate(ENV.phrases), key=lambda item: -len(item[1]))[:-1]
    ids = np.zeros((len(texts), slots), np.int32)
    for row, text in zip(ids, texts, strict=True):
        slot = 0
        while text:
            row[slot], phrase = next(item for item in longest_first if text.startswith(item[1]))
            text, slot = text.removeprefix(phrase), slot + 1
    return ids


def lexicon_of(name):
    return Lexicon.build(describe_pretrained(fixtures.locate(name))[0].tokenizer, ENV.phrases, ENV.longest_text)


def unpadded(rows):
    return [row[row != PAD].tolist() for row in np.asarray(rows)]


@pytest.mark.parametrize("name", MODELS)
def test_assembled_tokens_are_those_that_transformers_read(name):
    lexicon, (prompt, candidates) = lexicon_of(name), fixtures.tokens(name)
    assembled = jax.jit(Lexicon.prompt)(lexicon, split([state["prompt"] for state in STATES], 11))
    assert unpadded(assembled) == unpadded(prompt)
    assembled = jax.jit(Lexicon.candidates)(lexicon, split(STATES[0]["candidates"], 2))
    assert unpadded(assembled) == unpadded(candidates[0, OFFERED[0]])


@pytest.mark.traces
@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.download) for name in REAL])
def test_assembled_tokens_equal_the_tokenizers_on_every_trace(name, zoo_traces):
    offered = {
        f"Goal: {episode['goal']}\n{state['observation']}\nAction:": state["actions"]
        for episode in zoo_traces
        for state in (episode, *episode["steps"])
    }
    prompts, actions = list(offered), sorted({f" {action}" for listed in offered.values() for action in listed})
    lexicon, own = lexicon_of(name), tokenizers.Tokenizer.from_file(str(fetch(name, "tokenizer.json")))
    prompt_ids, action_ids = split(prompts, 11), split(actions, 2)
    assert lexicon.fits(prompt_ids, action_ids)
    assert unpadded(jax.jit(Lexicon.prompt)(lexicon, prompt_ids)) == [text.ids for text in own.encode_batch(prompts)]

    pairs = [(row, actions.index(f" {action}")) for row, listed in enumerate(offered.values()) for action in listed]
    rows, columns = np.array(pairs).T
    whole = own.encode_batch_fast([prompts[row] + actions[column] for row, column in pairs])
    assembled = jax.jit(Lexicon.pair)(lexicon, prompt_ids[rows], action_ids[columns])
    assert unpadded(assembled) == [text.ids for text in whole]


def test_truncation_and_padding_saved_in_a_tokenizer_are_ignored(tmp_path):
    path = fixtures.edited_copy("t5", tmp_path) / "tokenizer.json"
    saved = tokenizers.Tokenizer.from_file(str(path))
    saved.enable_truncation(4)
    saved.enable_padding(length=4)
    saved.save(str(path))
    assert json.loads(path.read_text())["truncation"]
    tokenizer = describe_pretrained(path.parent)[0].tokenizer
    assert [*tokenizer.encode(STATES[0]["prompt"]), *tokenizer.suffix] == unpadded(fixtures.tokens("t5")[0])[0]


def test_decoding_drops_special_tokens_but_those_around_thinking(tmp_path):
    path, tags = tmp_path / "tokenizer.json", ["<think>", "[/THINK]", "<|begin_of_thought|>", "<|channel|>"]
    saved = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    saved.add_special_tokens([*tags, "<|im_end|>"])
    saved.save(str(path))
    assert PretrainedTokenizer(path).decode(range(6)).split() == ["a", *tags]
