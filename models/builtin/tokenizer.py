"""The built-in models' tokenizers: for an environment's phrases, for free text, and for text that a decoder writes."""

import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

MAX_ENTRIES = 2048  # bounds the square table of `relations`
MAX_PHRASE_WORDS = 5
MAX_PIECE_LENGTH = 16  # letters
END, UNKNOWN = 0, 1  # a decoder's special tokens

# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han put no spaces between words, so a run of them is a whole sentence.
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_PIECE = re.compile(rf"[^\W\d_{_UNSPACED}]{{1,{MAX_PIECE_LENGTH}}}|\S")


@dataclass(frozen=True)
class Vocabulary:
    """A token for each entry, of one word or several, and then `spare` tokens that have no spelling."""

    entries: tuple[str, ...] = field(repr=False)

    spare: ClassVar[int]
    prefix = suffix = ()

    @property
    def size(self) -> int:
        return len(self.entries) + self.spare

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {entry: token for token, entry in enumerate(self.entries)}

    def encode(self, text: str) -> list[int]:
        raise NotImplementedError

    def labels(self) -> np.ndarray:
        """Returns bool[tokens]: those that label what follows them, such as "You see:". Free text has none."""
        return np.zeros(self.size, bool)

    def spellings(self) -> list[str]:
        """Lists the words in the order of their ids. Each spare token is one more word."""
        return list(dict.fromkeys(word for entry in self.entries for word in entry.split()))

    def row_names(self) -> list[str]:
        """Names each row of the embedding, so that another vocabulary can find its own. No word has a space."""
        return [*self.spellings(), *(f"{number} of {self.spare}" for number in range(self.spare))]

    def words(self) -> np.ndarray:
        """Returns int32[tokens, words of the longest token]: each token's word ids, filled with -1."""
        ids = {word: number for number, word in enumerate(self.spellings())}
        rows = [[ids[word] for word in entry.split()] for entry in self.entries]
        rows += [[len(ids) + number] for number in range(self.spare)]
        longest = max(map(len, rows))
        return np.array([row + [-1] * (longest - len(row)) for row in rows], np.int32)

    def relations(self) -> np.ndarray:
        """Returns int8[tokens, tokens]: 1 if the first's words are all in the second, 2 for the reverse, 3 for both."""
        words = self.words()
        holds = np.zeros((words.max() + 2, self.size), np.int8)  # [words and the filler, tokens]
        holds[words, np.arange(self.size)[:, None]] = 1
        holds[-1] = 1
        within = holds[words].min(axis=1)
        return within + 2 * within.T


class PhraseTokenizer(Vocabulary):
    """Takes the longest known run of words at each position, preferring one that another known run follows.

    An unknown word is hashed to a spare token.
    """

    spare = 128

    @classmethod
    def fit(cls, phrases: Sequence[str]) -> Self:
        """Builds a vocabulary of each short run in the phrases, and the single words of longer runs."""
        counts: Counter[tuple[str, ...]] = Counter()
        for phrase in phrases:
            for run in _runs(phrase):
                counts.update([run] if len(run) <= MAX_PHRASE_WORDS else [(word,) for word in run])
        return cls(tuple(" ".join(run) for run, _ in sorted(counts.most_common(MAX_ENTRIES))))

    def encode(self, text: str) -> list[int]:
        tokens = []
        for run in _runs(text):
            while run:
                sizes = self._known_sizes(run) or [1]
                size = next((size for size in sizes if size == len(run) or self._known_sizes(run[size:])), sizes[0])
                hashed = len(self.entries) + zlib.crc32(run[0].encode(errors="replace")) % self.spare
                tokens.append(self._ids.get(" ".join(run[:size]), hashed))
                run = run[size:]
        return tokens

    def labels(self) -> np.ndarray:
        return np.array([entry.endswith(":") for entry in self.entries] + [False] * self.spare)

    def _known_sizes(self, run: tuple[str, ...]) -> list[int]:
        """Lists the sizes of the entries that `run` starts with, longest first."""
        return [size for size in range(min(len(run), MAX_PHRASE_WORDS), 0, -1) if " ".join(run[:size]) in self._ids]


class TextTokenizer(Vocabulary):
    """A token for each common piece, in any script. Any other is hashed to a spare token, so no text is refused."""

    spare = 1024

    @classmethod
    def fit(cls, texts: Iterable[str]) -> Self:
        counts = Counter(piece for text in texts for piece in pieces(text))
        # Ties go by spelling, so that the order of the texts decides nothing.
        return cls(tuple(sorted(sorted(counts, key=lambda piece: (-counts[piece], piece))[:MAX_ENTRIES])))

    def encode(self, text: str) -> list[int]:
        ids = self._ids
        return [
            ids[piece] if piece in ids else len(ids) + zlib.crc32(piece.encode(errors="surrogatepass")) % self.spare
            for piece in pieces(text)
        ]


class DecoderTokenizer(TextTokenizer):
    """The same pieces, for a model that writes them. Its spare tokens come first, and are `END` and `UNKNOWN`."""

    spare, unknown = 2, UNKNOWN

    @property
    def known(self) -> np.ndarray:
        return np.arange(self.size) != UNKNOWN

    def row_names(self) -> list[str]:
        return ["the end", "any other", *self.entries]

    def encode(self, text: str) -> list[int]:
        return [self._ids[piece] + self.spare if piece in self._ids else UNKNOWN for piece in pieces(text)]

    def decode(self, tokens: Sequence[int]) -> str:
        written = (self.entries[token - self.spare] for token in tokens if token >= self.spare)
        return "".join(f" {piece}" if piece.isalpha() else piece for piece in written).lstrip()


def pieces(text: str) -> list[str]:
    """Splits a text into lower-case words and single digits, symbols or unspaced letters. Only whitespace is lost."""
    return _PIECE.findall(unicodedata.normalize("NFC", text).lower())


def _runs(text: str) -> Iterator[tuple[str, ...]]:
    """Splits a text into runs of words that no token crosses. Commas and newlines are dropped; a colon ends a run."""
    for run in re.split(r"[,\n]|(?<=:)", text):
        if words := tuple(run.split()):
            yield words
