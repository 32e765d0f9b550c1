import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from magellax.engine.testing import check_backbone
from magellax.models import PAD, Lexicon
from magellax.models.builtin import BuiltinSettings
from magellax.models.builtin.backbone import load_builtin_for_text
from magellax.models.builtin.tokenizer import MAX_ENTRIES, TextTokenizer, pieces

TOKENIZER = TextTokenizer.fit(["Solve for x: 3x+15=7", "solve it"])


def test_pieces_by_hand():
    assert pieces("Solve for x:\n3x+15=7,") == ["solve", "for", "x", ":", "3", "x", "+", "1", "5", "=", "7", ","]
    assert pieces("Carre\u0301 ПЛОЩАДЬ 求面积 🐄") == ["carré", "площадь", "求", "面", "积", "🐄"]
    assert pieces("a" * 20) == ["a" * 16, "a" * 4]


@given(st.text(st.characters(exclude_categories=())))
def test_any_text_has_tokens_within_the_vocabulary(text):
    tokens = TOKENIZER.encode(text)
    assert bool(tokens) == bool(text.strip())
    assert all(0 <= token < len(TOKENIZER.relations()) for token in tokens)


def test_an_unknown_piece_gets_the_same_hashed_token_in_every_process():
    assert TOKENIZER.encode("abc") == [len(TOKENIZER.entries) + 0x352441C2 % 1024]  # its published CRC-32
    assert TOKENIZER.encode("\udcff") != TOKENIZER.encode("\udcfe")


def test_the_vocabulary_keeps_the_commonest_in_any_order():
    texts = ["zebra zebra", *(chr(0x4E00 + number) for number in range(MAX_ENTRIES + 10))]
    fitted = TextTokenizer.fit(texts)
    assert len(fitted.entries) == MAX_ENTRIES and "zebra" in fitted.entries
    assert fitted == TextTokenizer.fit(texts[::-1])


def test_one_long_phrase_does_not_pad_the_others():
    phrases = ["", *(f"solve {number}" for number in range(3000)), "x+" * 500]
    lexicon = Lexicon.build(TOKENIZER, phrases, lambda lengths: (lengths.max() + 5, 0))
    assert lexicon.tokens.size == sum(len(TOKENIZER.encode(phrase)) for phrase in phrases)
    prompts = np.int32([[3000, 0], [0, 1], [3001, 17]])
    for ids, tokens in zip(prompts, np.asarray(jax.jit(Lexicon.prompt)(lexicon, prompts)), strict=True):
        wanted = TOKENIZER.encode(" ".join(phrases[number] for number in ids))
        assert tokens.tolist() == wanted + [PAD] * (1005 - len(wanted))


@pytest.mark.slow
def test_the_model_for_free_text_keeps_the_contract():
    backbone, frozen = load_builtin_for_text("tiny", BuiltinSettings(), ["Solve for x:", "yes no"])

    def tokens(texts, length):
        rows = [backbone.tokenizer.encode(text) for text in texts]
        return np.int32([row + [PAD] * (length - len(row)) for row in rows])

    candidates = tokens(["yes", "no", "for x", "no", "", "是"], 2).reshape(2, 3, 2)
    check_backbone(backbone, frozen, tokens(["Solve for x: 12", "求面积"], 7), candidates)
