"""The backbone interface: a language model that scores candidate actions and embeds prompts."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import chex
import jax

from magellax.models.lexicon import Tokenizer

Weights = Any  # a tree of arrays


class Scored(NamedTuple):
    """A score and a hidden vector for each candidate. One that is all padding gets finite, meaningless values."""

    scores: jax.Array  # float32[batch, candidates]
    hidden: jax.Array  # float32[batch, candidates, width]


class Cost(NamedTuple):
    """The FLOPs and memory of one pass over one state."""

    forward_flops: float  # matrix products only, 2 for a multiply-add
    backward_flops: float  # the same, for the gradient of the adapters
    backward_bytes: float  # an estimate of the activations held for that gradient


@runtime_checkable
class Backbone(Protocol):
    """A model's structure, with no weights. It must be hashable, as it is a static argument of the compiled step.

    `frozen` is stored once, shared by every user of the model, and never differentiated. `adapters` is whatever
    trains. Tokens are int32, packed to the left and filled with `PAD`. The result for a row depends neither on the
    amount of padding nor on the other rows.

    A backbone may also have:
    - `score_only`, with the arguments of `score`, if it can give the scores alone for less;
    - `fixed(frozen)`: the part of `frozen` that counts as frozen parameters, if not all does;
    - `adopted(frozen, other, their_frozen, their_adapters)`: adapters with which it acts as the same model did with
      another environment's phrases, if its vocabulary follows those.
    """

    @property
    def width(self) -> int:
        """The size of a hidden vector."""

    @property
    def tokenizer(self) -> Tokenizer:
        """The model's own tokenizer, used on the host to build a `Lexicon`."""

    def init_adapters(self, frozen: Weights, key: jax.Array) -> Weights:
        """Returns fresh float32 adapters. Runs under `jit`."""

    def score(self, frozen: Weights, adapters: Weights, prompt: jax.Array, candidates: jax.Array) -> Scored:
        """Reads prompt[batch, tokens] once, and scores candidates[batch, candidates, tokens] as its continuations."""

    def embed(self, frozen: Weights, adapters: Weights, prompt: jax.Array) -> jax.Array:
        """Returns float32[batch, width], one vector for each prompt[batch, tokens]."""

    def cost(self, prompt_tokens: int, candidates: int, candidate_tokens: int) -> Cost:
        """Estimates the cost of `score` for one state of this shape, or of `embed` when there are no candidates."""


@runtime_checkable
class BackboneLoader(Protocol):
    """What `--model module:Class` names: a frozen dataclass, whose fields become the flags `--backbone.*`."""

    def load(self, phrases: Sequence[str]) -> tuple[Backbone, Weights]:
        """Returns the backbone for an environment with these phrases, and its frozen weights, the same every time."""


def check_tokens(prompt: jax.Array, candidates: jax.Array | None = None) -> None:
    """Asserts the shapes and dtypes of a backbone's inputs."""
    chex.assert_rank(prompt, 2, custom_message="prompt must be [batch, tokens]")
    chex.assert_type(prompt, int, custom_message="prompt must hold token ids")
    if candidates is not None:
        message = "candidates must be [batch, candidates, tokens]"
        chex.assert_shape(candidates, (len(prompt), None, None), custom_message=message)
        chex.assert_type(candidates, int, custom_message="candidates must hold token ids")
