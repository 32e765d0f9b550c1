"""What a prompt's text says, as a short vector. Nothing here is told of families or of what makes a prompt hard."""

import re
import zlib
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

TOPICS, KINDS, SIZES = 128, 24, 4
"""The principal components of the words; how many of them scale the sizes too; and the measures of size."""
WIDTH = 1 + TOPICS + SIZES + KINDS * SIZES

_BUCKETS = 4096  # of hashed words
_READ = 1500  # characters, from each end of a long prompt
_WORD, _DIGIT, _NUMBER, _SYMBOL = map(re.compile, (r"[a-z]+|\S", r"\d", r"\d+", r"[^\w\s]"))


class Features(NamedTuple):
    """Prompts of one kind share words, so the leading components tell kinds apart. Sizes are measured within a kind."""

    centre: np.ndarray  # [buckets]
    components: np.ndarray  # [buckets, TOPICS]
    usual_sizes: np.ndarray  # [1 + KINDS, SIZES]: a linear fit of the sizes to the kind
    size_scales: np.ndarray  # [SIZES]

    @classmethod
    def fit(cls, texts: Sequence[str], generator: np.random.Generator) -> "Features":
        bags, sizes = _read(texts)
        centre = bags.mean(axis=0)
        bags -= centre
        sketch = generator.standard_normal((len(bags), TOPICS + 16), np.float32)  # a randomised SVD
        for _ in range(2):
            sketch = np.linalg.qr(bags @ (bags.T @ sketch))[0]
        _, singular, axes = np.linalg.svd(sketch.T @ bags, full_matrices=False)
        # Halfway to whitened: a kind with a short template still counts, and stray words count for less.
        spread = singular[:TOPICS] / len(bags) ** 0.5
        scaled = axes[:TOPICS].T * (spread > 1e-3) / np.sqrt(spread * max(spread.sum(), 1e-3) + 1e-9)
        components = np.pad(scaled, ((0, 0), (0, TOPICS - len(spread))))
        kinds = _with_constant(bags @ components[:, :KINDS])
        usual = np.linalg.solve(kinds.T @ kinds + np.diag([0] + [0.1] * KINDS), kinds.T @ sizes)
        return cls(centre, components, usual, (sizes - kinds @ usual).std(axis=0) + 0.02)

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """float32[texts, TOPICS + SIZES]"""
        bags, sizes = _read(texts)
        topics = (bags - self.centre) @ self.components
        relative = (sizes - _with_constant(topics[:, :KINDS]) @ self.usual_sizes) / self.size_scales
        return np.concatenate([topics, relative.clip(-4, 4)], axis=1, dtype=np.float32)


def expanded(features: np.ndarray) -> np.ndarray:
    """float32[texts, WIDTH]: a constant, the features, and each size times each kind, as it may matter to some."""
    products = features[:, :KINDS, None] * features[:, None, TOPICS:]
    return np.concatenate([_with_constant(features), products.reshape(len(features), KINDS * SIZES)], axis=1)


def _read(texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Which words each text has, and the logarithms of its characters, digits, numbers and symbols."""
    bags, counts = np.zeros((len(texts), _BUCKETS), np.float32), np.zeros((len(texts), SIZES))
    for row, text in enumerate(texts):
        part = (text if len(text) <= 2 * _READ else f"{text[:_READ]} {text[-_READ:]}").lower()
        bags[row, list(map(_bucket, set(_WORD.findall(part))))] = 1
        counts[row] = len(text), *(len(pattern.findall(part)) for pattern in (_DIGIT, _NUMBER, _SYMBOL))
    return bags, np.log1p(counts)


@lru_cache(maxsize=2**16)
def _bucket(word: str) -> int:
    return zlib.crc32(word.encode(errors="surrogatepass")) % _BUCKETS


def _with_constant(columns: np.ndarray) -> np.ndarray:
    return np.pad(columns, ((0, 0), (1, 0)), constant_values=1)
