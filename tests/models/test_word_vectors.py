"""The built-in model's priors: frozen word vectors, and the bias toward repeated words."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tokenizers
from numpy.testing import assert_allclose
from safetensors.numpy import save_file

from magellax.models.builtin import BuiltinSettings, load_builtin
from magellax.models.builtin.backbone import load_builtin_for_text
from magellax.models.builtin.meanings import read_word_vectors, smoothed

PIECES = ("[UNK]", "a", "goal", "cow", "goat", "sheep", "door", "desk", "book", "##shelf")
PHRASES = ("", "Goal:", " cow", " goat", " sheep", " door", " desk", " bookshelf")


def write_model(folder, name="embeddings.word_embeddings.weight", rows=None):
    """Animals lie along one axis and furniture along another, and each piece has an axis of its own."""
    kinds = np.array([[0, 0]] * 3 + [[1, 0]] * 3 + [[0, 1]] * 4)
    table = np.hstack([0.7 * kinds, np.eye(len(PIECES))]).astype(np.float32)
    model = tokenizers.models.WordPiece({piece: i for i, piece in enumerate(PIECES)}, unk_token="[UNK]")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    save_file({name: table[:rows]}, folder / "model.safetensors")
    return table


def load(**settings):
    return load_builtin("tiny", BuiltinSettings(**settings), PHRASES, lambda lengths: (3, 1))


def embed(backbone, frozen, adapters, *texts):
    return backbone.embed(frozen, adapters, jnp.array([backbone.tokenizer.encode(text) for text in texts]))


@pytest.mark.parametrize("name", ["embeddings.word_embeddings.weight", "shared.weight", "model.embed_tokens.weight"])
def test_a_word_is_the_mean_of_its_pieces(tmp_path, name):
    table = write_model(tmp_path, name)
    assert_allclose(read_word_vectors(str(tmp_path), ["Cow", "bookshelf"]), [table[3], (table[8] + table[9]) / 2])


def test_smoothing_draws_a_kind_together_and_ignores_how_the_vectors_are_turned(tmp_path):
    vectors = write_model(tmp_path)[3:] + np.random.default_rng(0).normal(0, 0.02, (7, 12))
    found = smoothed(vectors)
    assert_allclose(np.linalg.norm(found, axis=1), 1)
    assert found[0] @ found[1] > 0.9 and found[0] @ found[3] < 0  # the first was 0.33
    turn = np.linalg.qr(np.random.default_rng(1).standard_normal((12, 12)))[0]
    assert_allclose(smoothed(vectors @ turn), found, atol=1e-7)


@pytest.mark.slow
def test_training_one_word_moves_the_words_like_it(tmp_path):
    write_model(tmp_path)
    backbone, frozen = load(word_vectors=str(tmp_path))
    adapters, words = backbone.init_adapters(frozen, jax.random.key(0)), backbone.tokenizer.spellings()
    gradient = jax.jit(jax.grad(lambda own: embed(backbone, frozen, own, "cow")[0, 0]))(adapters)
    cow, goat, door = (
        frozen["meanings"][words.index(word)] @ gradient["projection"] for word in ("cow", "goat", "door")
    )
    assert "meanings" not in adapters and cow @ goat > 0.8 * (cow @ cow) > 0 > cow @ door
    assert np.flatnonzero(gradient["embedding"].any(axis=1)).tolist() == [words.index("cow")]


def test_free_text_takes_word_vectors_too(tmp_path):
    write_model(tmp_path)
    backbone, frozen = load_builtin_for_text(
        "tiny", BuiltinSettings(word_vectors=str(tmp_path)), ["cow goat door desk"]
    )
    assert len(frozen["meanings"]) == backbone.tokenizer.size
    assert_allclose(np.linalg.norm(frozen["meanings"], axis=1), 1, atol=1e-3)


@pytest.mark.parametrize(
    ("changes", "cause"), [({"name": "conv.weight"}, "use a text model"), ({"rows": 5}, "10 tokens")]
)
def test_a_model_without_a_fitting_table_is_refused(tmp_path, changes, cause):
    write_model(tmp_path, **changes)
    with pytest.raises(ValueError, match=f"backbone.word_vectors: .*{cause}"):
        load(word_vectors=str(tmp_path))


@pytest.mark.download
def test_real_vectors_put_a_new_animal_among_the_animals():
    words = ["goat", "cow", "sheep", "deer", "door", "desk", "chair", "carrot", "onion", "potato"]
    found = smoothed(read_word_vectors("sentence-transformers/all-MiniLM-L6-v2", words))
    assert set(np.argsort(found @ found[0])[-4:]) == {0, 1, 2, 3}


@pytest.mark.parametrize("bias", [1.5, 0.0, None])
@pytest.mark.slow
def test_the_match_bias_starts_at_its_setting_and_none_cannot_be_learned(bias):
    (backbone, frozen), usual = load(match_bias=bias), load()[1]["weights"]
    assert frozen["weights"]["encoder_0.match_bias"].tolist() == [[bias or 0, 0]] * 3
    assert all(np.array_equal(frozen["weights"][name], usual[name]) for name in usual if "match_bias" not in name)
    adapters = backbone.init_adapters(frozen, jax.random.key(0))
    gradient = jax.jit(jax.grad(lambda own: embed(backbone, frozen, own, "cow door cow")[0, 0]))(adapters)
    assert gradient["encoder_0.match_bias"].any() == (bias is not None)
