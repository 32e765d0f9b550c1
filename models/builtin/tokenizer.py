"""The built-in model's tokenizer: a token for each word or fixed phrase, and hashed tokens for any other word."""

import re
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

Words = tuple[str, ...]

MAX_PHRASE_WORDS = 5  # words
MAX_ENTRIES = 2048  # bounds the square table of `relations`; rarer words are hashed
HASHED_TOKENS = 128


def _runs(text: str) -> Iterator[Words]:
    """Splits a text into runs of words that no token crosses. Commas and newlines are dropped; a colon ends a run."""
    for run in re.split(r"[,\n]|(?<=:)", text):
        if words := tuple(run.split()):
            yield words


@dataclass(frozen=True)
class PhraseTokenizer:
    """Takes the longest known run of words at each position, preferring one that another known run follows."""

    entries: tuple[Words, ...]
    prefix: tuple[int, ...] = ()
    suffix: tuple[int, ...] = ()

    @classmethod
    def fit(cls, phrases: Sequence[str]) -> "PhraseTokenizer":
        """Builds a vocabulary of each short run in the phrases, and the single words of longer runs."""
        counts: Counter[Words] = Counter()
        for phrase in phrases:
            for run in _runs(phrase):
                counts.update([run] if len(run) <= MAX_PHRASE_WORDS else [(word,) for word in run])
        return cls(tuple(sorted(entry for entry, _ in counts.most_common(MAX_ENTRIES))))

    @cached_property
    def _ids(self) -> dict[Words, int]:
        return {entry: token for token, entry in enumerate(self.entries)}

    def encode(self, text: str) -> list[int]:
        tokens = []
        for run in _runs(text):
            while run:
                sizes = self._known_sizes(run) or [1]
                size = next((size for size in sizes if size == len(run) or self._known_sizes(run[size:])), sizes[0])
                hashed = len(self.entries) + zlib.crc32(run[0].encode(errors="replace")) % HASHED_TOKENS
                tokens.append(self._ids.get(run[:size], hashed))
                run = run[size:]
        return tokens

    def _known_sizes(self, run: Words) -> list[int]:
        """Lists the sizes of the entries that `run` starts with, longest first."""
        return [size for size in range(min(len(run), MAX_PHRASE_WORDS), 0, -1) if run[:size] in self._ids]

    def labels(self) -> np.ndarray:
        """Returns bool[tokens]: the tokens that end in a colon, and so label what follows them."""
        return np.array([entry[-1].endswith(":") for entry in self.entries] + [False] * HASHED_TOKENS)

    def spellings(self) -> list[str]:
        """Lists the words in the order of their ids. The hashed tokens' ids follow."""
        return list(dict.fromkeys(word for entry in self.entries for word in entry))

    def words(self) -> np.ndarray:
        """Returns int32[tokens, words of the longest token]: each token's word ids, filled with -1."""
        spelled: list[Sequence[str | int]] = [*self.entries, *((bucket,) for bucket in range(HASHED_TOKENS))]
        ids: dict[str | int, int] = {}
        table = np.full((len(spelled), max(map(len, spelled))), -1, np.int32)
        for row, entry in zip(table, spelled, strict=True):
            row[: len(entry)] = [ids.setdefault(word, len(ids)) for word in entry]
        return table

    def relations(self) -> np.ndarray:
        """Returns int8[tokens, tokens]: 1 if the first's words are all in the second, 2 for the reverse, 3 for both."""
        words = self.words()
        has = np.zeros((len(words), words.max() + 2), np.float32)
        np.put_along_axis(has, words, 1, axis=1)
        has = has[:, :-1]  # the filler landed in the last column
        within = has @ has.T == has.sum(axis=1, keepdims=True)
        return (within + 2 * within.T).astype(np.int8)
