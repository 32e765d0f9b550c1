"""Texts as a lexicon with room to spare, so that adding a few or asking about others seldom compiles anew."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from magellax.engine.curricula.pool import MAX_RECORDS
from magellax.models import Lexicon, Tokenizer
from magellax.models.lexicon import join_rows

_MIN_ROOM = 32


class Tokens(NamedTuple):
    """The tokens of several texts, end to end."""

    flat: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, tokenizer: Tokenizer, texts: Iterable[str]) -> "Tokens":
        return cls(*join_rows(map(tokenizer.encode, texts)))

    def then(self, more: "Tokens") -> "Tokens":
        return Tokens(*map(np.concatenate, zip(self, more, strict=True)))

    def lexicon(self, tokenizer: Tokenizer, capacity: int) -> Lexicon:
        """Text i is phrase i, and the phrases after the last are empty. Its shapes depend on the texts alone."""
        spare = Tokens(np.zeros(0, np.int32), np.zeros(capacity - len(self.lengths), np.int32))
        frame = Tokens(*join_rows([tokenizer.prefix, tokenizer.suffix]))
        flat, lengths = self.then(spare).then(frame)
        longest = -(-(int(self.lengths.max()) + len(frame.flat)) // 16) * 16
        # Rounding up the mean length, and not the total, keeps the shape as the spare room fills.
        room = capacity * _power_of_two(-(-len(flat) // len(self.lengths)))
        return Lexicon.flat(np.pad(flat, (0, room - len(flat))), lengths, longest, 0)


def capacity_for(count: int) -> int:
    """Room for `count` goals and more, but never so much that a sampler which could serve them would refuse."""
    capacity = max(_power_of_two(count), _MIN_ROOM)
    return min(capacity, MAX_RECORDS) if count <= MAX_RECORDS else capacity


def _power_of_two(minimum: int) -> int:
    return 1 << (minimum - 1).bit_length()
