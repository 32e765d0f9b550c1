"""Frozen meanings for the built-in model's words, from a pretrained model's word vectors."""

from collections.abc import Sequence

import numpy as np

from magellax.models.pretrained import files
from magellax.models.pretrained.checkpoint import Checkpoint
from magellax.models.pretrained.tokenizer import PretrainedTokenizer

COMPONENTS = 64
TEMPERATURE = 0.1  # a neighbour whose cosine is this much lower counts 1 / e as much
OWN_SHARE = 0.15  # a word's own trained vector counts this much, so that what its meaning can explain is learned first

# How the table's name ends in BERT and its kin, T5, Llama and GPT-2.
_TABLES = ("word_embeddings.weight", "shared.weight", "embed_tokens.weight", "wte.weight")


def load_meanings(model: str, words: Sequence[str], hashed: int, stream: np.random.RandomState) -> np.ndarray:
    """Returns float32[words + hashed, COMPONENTS]. Hashed tokens have no spelling, so theirs are random."""
    try:
        vectors = read_word_vectors(model, [word.rstrip(":") for word in words])
    except ValueError as error:
        raise ValueError(f"backbone.word_vectors: {str(error).replace('with --model, ', '')}") from error
    meanings = np.concatenate([smoothed(vectors), _unit(stream.standard_normal((hashed, COMPONENTS)))])
    # A run is tied to a digest of these, which must not depend on the last bits of one machine's linear algebra.
    return (meanings.round(4) + 0.0).astype(np.float32)


def read_word_vectors(model: str, words: Sequence[str]) -> np.ndarray:
    """Returns float64[words, the model's width]: the mean embedding of each word's tokens, as it reads mid-sentence."""
    tokenizer, checkpoint = PretrainedTokenizer(files.fetch(model, "tokenizer.json")), Checkpoint(model)
    name = next((name for ending in _TABLES for name in checkpoint.tensors if name.endswith(ending)), None)
    if name is None:
        raise ValueError(f"no tensor of {model} has a name that ends in {' or '.join(_TABLES)}; use a text model")
    table = checkpoint.read(name)
    if table.ndim != 2 or len(table) < tokenizer.size:
        raise ValueError(
            f"{name} of {model} is {list(table.shape)}, but its tokenizer has {tokenizer.size:,} tokens; "
            "use the files of one model"
        )
    rows = [table[tokenizer.encode(f" {word}")].astype(np.float64) for word in words]
    vectors = np.array([row.sum(axis=0) / max(len(row), 1) for row in rows])
    if not np.isfinite(vectors).all():
        raise ValueError(f"{name} of {model} has values that are not finite; restore it or download it again")
    return vectors


def smoothed(vectors: np.ndarray) -> np.ndarray:
    """Returns unit vectors [words, COMPONENTS] in which each word is averaged with its nearest neighbours.

    What is peculiar to one word shrinks, so a word that training never shows lies among the known words like it.
    """
    centred = _unit(_unit(vectors) - _unit(vectors).mean(axis=0))
    cosines = centred @ centred.T - 2 * np.eye(len(centred))
    np.fill_diagonal(cosines, cosines.max(axis=1))  # a word counts as much as its nearest neighbour
    scores, spread, _ = np.linalg.svd(
        _unit(np.exp((cosines - cosines.diagonal()[:, None]) / TEMPERATURE) @ centred), full_matrices=False
    )
    scores *= np.sign(np.take_along_axis(scores, abs(scores).argmax(axis=0)[None], axis=0))  # else signs are arbitrary
    kept = (scores * spread)[:, :COMPONENTS]
    return np.pad(_unit(kept), ((0, 0), (0, COMPONENTS - kept.shape[1])))


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-9)
