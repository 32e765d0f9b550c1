"""Static word vectors, read from a pretrained model's table of input embeddings."""

from collections.abc import Sequence

import numpy as np

from magellax.models.pretrained import files
from magellax.models.pretrained.checkpoint import Checkpoint
from magellax.models.pretrained.tokenizer import PretrainedTokenizer

# How the table's name ends in BERT and its kin, T5, Llama and GPT-2.
_TABLES = ("word_embeddings.weight", "shared.weight", "embed_tokens.weight", "wte.weight")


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
