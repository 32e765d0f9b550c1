"""The optional interface of a backbone that writes text, and the choice of each token."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp

from magellax.models.attention import MASKED
from magellax.models.backbone import Cost, Weights

_BLOCK = 256  # tokens; see `_categorical`


@dataclass(frozen=True)
class Sampling:
    """How completions are drawn. Changing any field recompiles."""

    max_tokens: int
    temperature: float = 1.0  # 0 is greedy
    top_k: int | None = None
    top_p: float = 1.0
    stops: tuple[int, ...] = ()  # a completion ends with the first of these tokens
    may_be_empty: bool = True  # whether its first token may be a stop


class Completions(NamedTuple):
    """Each is [prompts, group, max_tokens], and after a completion's end holds `PAD` or 0.

    Probabilities are at the temperature, and before top-k and top-p, as training computes them.
    """

    tokens: jax.Array
    log_probability: jax.Array
    entropy: jax.Array


@runtime_checkable
class Writes(Protocol):
    """A backbone that generates. Its tokenizer also has `decode`. Both passes read a prompt once for its group."""

    def end_tokens(self) -> tuple[int, ...]:
        """The tokens with which the model ends a reply."""

    def sample(
        self, frozen: Weights, adapters: Weights, prompt: jax.Array, keys: jax.Array, group: int, sampling: Sampling
    ) -> Completions:
        """Draws `group` completions of each prompt[prompts, tokens], with its own of the keys[prompts]."""

    def log_probabilities(
        self, frozen: Weights, adapters: Weights, prompt: jax.Array, completions: jax.Array, temperature: float = 1.0
    ) -> jax.Array:
        """Returns float32[prompts, group, tokens] for completions of that shape, with 0 for padding."""

    def completion_cost(self, prompt_tokens: int, group: int, tokens: int) -> Cost:
        """Estimates one completion's share of the cost of `log_probabilities`."""

    def sampling_bytes(self, tokens: int) -> float:
        """Estimates the memory that `sample` holds for a completion of so many tokens, its prompt's included."""


def choose_tokens(log_policy: jax.Array, key: jax.Array, sampling: Sampling) -> jax.Array:
    """Draws int32[rows] from log_policy[rows, vocabulary]. Top-k comes before top-p, as in transformers."""
    if sampling.temperature == 0:
        return log_policy.argmax(axis=-1)
    chance = jnp.exp(log_policy)
    if sampling.top_k is not None:
        chance = _likeliest(chance, jnp.ones_like(chance), sampling.top_k)
    if sampling.top_p < 1:
        chance = _likeliest(chance, chance, sampling.top_p * chance.sum(axis=-1))
    return _categorical(chance, key)


def _likeliest(chance: jax.Array, weight: jax.Array, enough: jax.Array | float) -> jax.Array:
    """Keeps the fewest of the likeliest tokens whose weights reach `enough`, and any that tie with the last.

    It finds the threshold bit by bit, as floats from 0 to 1 are ordered as their bits are. A sort takes far longer.
    """
    bits = jax.lax.bitcast_convert_type(chance, jnp.int32)

    def try_bit(step: jax.Array, threshold: jax.Array) -> jax.Array:
        higher = threshold | (1 << 29) >> step
        return jnp.where(jnp.where(bits >= higher[:, None], weight, 0).sum(axis=-1) >= enough, higher, threshold)

    threshold = jax.lax.fori_loop(0, 30, try_bit, jnp.zeros(len(chance), jnp.int32))
    return jnp.where(bits >= threshold[:, None], chance, 0)


def _categorical(chance: jax.Array, key: jax.Array) -> jax.Array:
    """Draws a block of tokens and then a token in it, which needs hundreds of random numbers and not one a token."""

    def draw(key: jax.Array, weights: jax.Array) -> jax.Array:
        return jax.random.categorical(key, jnp.where(weights > 0, jnp.log(weights), MASKED))

    rows, vocabulary = chance.shape
    if vocabulary <= _BLOCK:
        return draw(key, chance)
    block_key, token_key = jax.random.split(key)
    blocks = jnp.pad(chance, ((0, 0), (0, -vocabulary % _BLOCK))).reshape(rows, -1, _BLOCK)
    block = draw(block_key, blocks.sum(axis=-1))
    return block * _BLOCK + draw(token_key, blocks[jnp.arange(rows), block])
