"""Turns phrase ids into tokens on the device, by a gather and a compaction."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

PAD = -1
_MAX_PADDED = 2**20  # entries of a padded table


class Tokenizer(Protocol):
    """Host-side tokenization. A whole prompt is `prefix`, then `encode(text)`, then `suffix`."""

    @property
    def prefix(self) -> tuple[int, ...]: ...

    @property
    def suffix(self) -> tuple[int, ...]: ...

    def encode(self, text: str) -> list[int]:
        """Returns the tokens of a phrase or of a whole text, with no special tokens."""


def join_rows(rows: Iterable[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    """Concatenates rows of tokens, and also returns their lengths. Both are int32."""
    tokens, lengths = array("i"), array("i")
    for row in rows:
        tokens.extend(row)
        lengths.append(len(row))
    return np.array(tokens, np.int32), np.array(lengths, np.int32)


def compact(tokens: jax.Array, length: int, pad: int = PAD) -> jax.Array:
    """Moves the tokens[..., slots] that are not `pad` to the left, in int32[..., length]."""
    place = jnp.where(tokens == pad, length, jnp.cumsum(tokens != pad, axis=-1) - 1)
    blank = jnp.full((*tokens.shape[:-1], length), pad, jnp.int32)
    return jnp.put_along_axis(blank, place, tokens, axis=-1, inplace=False, mode="drop")


class Lexicon(struct.PyTreeNode):
    """One model's tokens for each of one environment's phrases."""

    tokens: jax.Array  # int32[phrases + 2, longest phrase], or flat; the last two rows are the prefix and the suffix
    lengths: jax.Array  # int32[phrases + 2]
    prompt_length: int = struct.field(pytree_node=False)
    candidate_length: int = struct.field(pytree_node=False)
    firsts: jax.Array | None = None  # int32[phrases + 2]: where each row starts, if `tokens` is flat

    @classmethod
    def build(
        cls,
        tokenizer: Tokenizer,
        phrases: Sequence[str],
        longest_text: Callable[[np.ndarray], tuple[int, int]],
        vocabulary: int = 0,
    ) -> "Lexicon":
        """Tokenizes the phrases. `longest_text` maps their lengths to the maximum of a prompt and of a candidate.

        The ids after the phrases stand for the first `vocabulary` tokens, so that a prompt can hold generated text.
        """
        alone = ([token] for token in range(vocabulary))
        tokens, lengths = join_rows(chain(map(tokenizer.encode, phrases), alone, [tokenizer.prefix, tokenizer.suffix]))
        prompt, candidate = longest_text(lengths[: len(phrases)])
        bounds, width = (int(prompt + lengths[-2:].sum()), int(candidate)), max(int(lengths.max()), 1)
        if len(lengths) * width > _MAX_PADDED:
            return cls.flat(tokens, lengths, *bounds)
        padded = np.full((len(lengths), width), PAD, np.int32)
        padded[np.arange(width) < lengths[:, None]] = tokens
        return cls(jnp.asarray(padded), jnp.asarray(lengths), *bounds)

    @classmethod
    def flat(cls, tokens: np.ndarray, lengths: np.ndarray, prompt_length: int, candidate_length: int) -> "Lexicon":
        """Builds a lexicon of concatenated rows. It costs one more gather, but a long phrase pads no other."""
        if len(tokens) >= 2**31:
            raise ValueError(f"the text has {len(tokens):,} tokens, and a lexicon holds under 2**31; use less text")
        firsts = (np.cumsum(lengths) - lengths).astype(np.int32)
        return cls(jnp.asarray(tokens), jnp.asarray(lengths), prompt_length, candidate_length, jnp.asarray(firsts))

    def prompt(self, phrases: jax.Array) -> jax.Array:
        """Assembles int32[..., prompt_length], special tokens included, from phrase ids [..., slots]."""
        return self._assemble(self._with_special_tokens(phrases), self.prompt_length)

    def candidates(self, phrases: jax.Array) -> jax.Array:
        """Assembles int32[..., candidate_length], with no special tokens."""
        return self._assemble(phrases, self.candidate_length)

    def pair(self, prompt: jax.Array, candidate: jax.Array) -> jax.Array:
        """Assembles a prompt followed by one candidate, between the special tokens of a single prompt."""
        phrases = jnp.concatenate([prompt, candidate], axis=-1)
        return self._assemble(self._with_special_tokens(phrases), self.prompt_length + self.candidate_length)

    def fits(self, prompt: jax.Array, candidates: jax.Array) -> jax.Array:
        """Says whether all the text is within the length bounds, which an environment may have stated wrongly."""
        prompt_fits = self.lengths[self._with_special_tokens(prompt)].sum(-1) <= self.prompt_length
        return prompt_fits.all() & (self.lengths[candidates].sum(-1) <= self.candidate_length).all()

    def _with_special_tokens(self, phrases: jax.Array) -> jax.Array:
        prefix = jnp.full((*phrases.shape[:-1], 1), len(self.lengths) - 2, jnp.int32)
        return jnp.concatenate([prefix, phrases, prefix + 1], axis=-1)

    def _assemble(self, phrases: jax.Array, length: int) -> jax.Array:
        # Each output position finds its slot by comparison, which is much faster than a scatter.
        phrases, slots = phrases.astype(jnp.int32), phrases.shape[-1]
        starts = _starts(self.lengths[phrases])
        firsts = phrases * self.tokens.shape[1] if self.firsts is None else self.firsts[phrases]
        offsets = firsts - starts[..., :-1]  # from a position to the flattened table
        position = jnp.arange(length)
        offset = jnp.zeros((*phrases.shape[:-1], length), jnp.int32)
        for slot in range(slots):
            offset = jnp.where(starts[..., slot, None] <= position, offsets[..., slot, None], offset)
        return jnp.where(
            position < starts[..., -1:], jnp.take(self.tokens.ravel(), offset + position, mode="clip"), PAD
        )


def _starts(lengths: jax.Array) -> jax.Array:
    """Returns int32[..., slots + 1]: the exclusive cumulative sum of the lengths, and then their total."""
    slots = lengths.shape[-1]
    before = np.triu(np.ones((slots, slots + 1), np.int32), 1)
    if slots <= 4:
        return jnp.asarray(sum(lengths[..., slot, None] * before[slot] for slot in range(slots)))
    # The compiler would repeat a long chain of additions for every position, and it computes a product only once.
    return jnp.matmul(lengths.astype(jnp.float32), np.float32(before), precision="highest").astype(jnp.int32)
