"""The built-in model's tokenizer for free text, in any script and notation."""

import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

MAX_ENTRIES = 2048
HASHED_TOKENS = 1024
MAX_PIECE_LENGTH = 16  # letters

# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han put no spaces between words, so a run of them is a whole sentence.
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_PIECE = re.compile(rf"[^\W\d_{_UNSPACED}]{{1,{MAX_PIECE_LENGTH}}}|\S")


def pieces(text: str) -> list[str]:
    """Splits a text into lower-case words and single digits, symbols or unspaced letters. Only whitespace is lost."""
    return _PIECE.findall(unicodedata.normalize("NFC", text).lower())


@dataclass(frozen=True)
class TextTokenizer:
    """A token for each common piece. Any other piece is hashed, so no text is ever refused."""

    entries: tuple[str, ...] = field(repr=False)
    prefix: tuple[int, ...] = ()
    suffix: tuple[int, ...] = ()

    @classmethod
    def fit(cls, texts: Iterable[str]) -> "TextTokenizer":
        counts = Counter(piece for text in texts for piece in pieces(text))
        # Ties go by spelling, so that the order of the texts decides nothing.
        return cls(tuple(sorted(sorted(counts, key=lambda piece: (-counts[piece], piece))[:MAX_ENTRIES])))

    @property
    def size(self) -> int:
        return len(self.entries) + HASHED_TOKENS

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {entry: token for token, entry in enumerate(self.entries)}

    def encode(self, text: str) -> list[int]:
        ids = self._ids
        return [
            ids[piece] if piece in ids else len(ids) + zlib.crc32(piece.encode(errors="surrogatepass")) % HASHED_TOKENS
            for piece in pieces(text)
        ]

    def labels(self) -> np.ndarray:
        """Returns bool[tokens], all false, as a colon in free text need not end a label."""
        return np.zeros(self.size, bool)

    def spellings(self) -> list[str]:
        """Lists the words in the order of their ids. The hashed tokens' ids follow."""
        return list(self.entries)

    def words(self) -> np.ndarray:
        """Returns int32[tokens, 1]: each token is one word."""
        return np.arange(self.size, dtype=np.int32)[:, None]

    def relations(self) -> np.ndarray:
        """Returns int8[tokens, tokens], as in `PhraseTokenizer`: a token is related to itself alone."""
        return 3 * np.eye(self.size, dtype=np.int8)
