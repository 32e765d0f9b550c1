"""What the built-in models share: a shape of any size, the rule by which rates follow it, and moving words' rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

MAX_WIDTH, MAX_LAYERS = 16_384, 256


@dataclass(frozen=True)
class Shape:
    width: int
    feed_forward: int
    heads: int
    layers: int

    def resized(self, width: int | None, layers: int | None) -> "Shape":
        """The feed-forward keeps its ratio, and the heads their own width as nearly as it divides the new one."""
        width, wanted = width or self.width, max(self.heads * (width or self.width) / self.width, 2)
        heads = min((count for count in range(1, width + 1) if width % count == 0), key=lambda n: abs(n - wanted))
        return Shape(width, width * self.feed_forward // self.width, heads, layers or self.layers)


def check_size(width: int | None, layers: int | None) -> None:
    for name, value, low, high in (("width", width, 4, MAX_WIDTH), ("layers", layers, 1, MAX_LAYERS)):
        if value is not None and not low <= value <= high:
            raise ValueError(f"backbone.{name} must be between {low} and {high:,}, but got {value}")


@dataclass(frozen=True)
class Gains:
    """muP, as multipliers in the model, so that one learning rate serves every size under Adam.

    Adam moves each weight by about the rate, so a matrix's output moves in proportion to its inputs, and the residual
    stream in proportion to the layers. The gains divide those out, relative to the size at which rates were tuned.
    """

    width: float = 1.0  # on the steps of a matrix that reads the stream, and on the vectors that heads read
    feed_forward: float = 1.0  # on the steps of one that reads the feed-forward's units
    depth: float = 1.0  # on what each layer adds to the stream

    @classmethod
    def of(cls, shape: Shape, tuned: Shape) -> "Gains":
        return cls(tuned.width / shape.width, tuned.feed_forward / shape.feed_forward, tuned.layers / shape.layers)


def with_known_rows(table: np.ndarray, words: Sequence[str], known: np.ndarray, theirs: Sequence[str]) -> np.ndarray:
    """`table` has a row for each of `words`. Those that are among `theirs` take their rows from `known`."""
    place = {word: number for number, word in enumerate(theirs)}
    rows = np.array([place.get(word, -1) for word in words])
    return np.where(rows[:, None] < 0, table, np.asarray(known)[rows])
