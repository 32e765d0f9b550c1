"""The backbone interface: a language model that scores candidate actions and embeds prompts."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax

from magellax.models.lexicon import Tokenizer

Weights = Any  # a tree of arrays


class Scored(NamedTuple):
    """A backbone's reading of each candidate. A candidate that is all padding gets finite values with no meaning."""

    scores: jax.Array  # float32[batch, candidates]
    hidden: jax.Array  # float32[batch, candidates, width]


class Cost(NamedTuple):
    """What one state costs in one pass."""

    forward_flops: float  # matrix products only, 2 for a multiply-add
    backward_flops: float  # the same, for the gradient of the adapters
    backward_bytes: float  # an estimate of the activations held for that gradient


@runtime_checkable
class Backbone(Protocol):
    """A model's structure, with no weights. It must be hashable, as it is a static argument of the compiled step.

    `frozen` is stored once, shared by every user of the model, and never differentiated. `adapters` is whatever
    trains. Tokens are int32, packed to the left and filled with `PAD`. The result for a row depends neither on the
    amount of padding nor on the other rows.

    A backbone may also have `score_only`, with the arguments of `score`, if it can give the scores alone for less.
    """

    @property
    def width(self) -> int:
        """The size of a hidden vector."""

    @property
    def tokenizer(self) -> Tokenizer:
        """The model's own tokenizer, used on the host to build a `Lexicon`."""

    def init_adapters(self, frozen: Weights, key: jax.Array) -> Weights:
        """Fresh float32 adapters. Runs under `jit`."""

    def score(self, frozen: Weights, adapters: Weights, prompt: jax.Array, candidates: jax.Array) -> Scored:
        """Read prompt[batch, tokens] once, and score candidates[batch, candidates, tokens] as its continuations."""

    def embed(self, frozen: Weights, adapters: Weights, prompt: jax.Array) -> jax.Array:
        """float32[batch, width]: one vector for each prompt[batch, tokens]."""

    def cost(self, prompt_tokens: int, candidates: int, candidate_tokens: int) -> Cost:
        """The cost of `score` for one state of this shape, or of `embed` when there are no candidates."""


@runtime_checkable
class PacksTightly(Protocol):
    """A backbone that is faster if its buffers are sized for typical text. The engine handles the text that overflows.

    `method` is "score", "score_only" or "embed", and the tokens are those that it would be given.
    """

    def packed_for(self, samples: Iterable[tuple[str, jax.Array, jax.Array | None]]) -> Any:
        """The same model, sized for calls like these (method, prompt, candidates). None if that would gain nothing."""

    def prepared(self, frozen: Weights) -> Weights:
        """The weights in a form that makes its passes faster. It is worth computing once before a loop of many."""

    def for_batch(self, states: int) -> Any:
        """The form to call on the texts of so many states. For a few, that may be one in which all have room."""

    def has_room(self, method: str, prompt: jax.Array, candidates: jax.Array | None = None) -> jax.Array | None:
        """bool[batch]: the rows that this call computes, or None for all. The others get finite, meaningless values."""
