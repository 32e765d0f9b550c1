"""The optional interfaces of a backbone that writes text or converses, and the choice of each token."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from magellax.models.attention import MASKED
from magellax.models.backbone import Cost, Weights
from magellax.models.lexicon import PAD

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
    """A backbone that generates. Its tokenizer also has `decode`. Both passes read a prompt once for its group.

    It may also have `overhead_bytes(tokens)`: the memory that does not grow with each completion, in training on so
    many tokens or, for 0, in sampling.
    """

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
        """Estimates the memory that `sample` holds for a completion, or a prompt, of so many tokens."""


class Frame(NamedTuple):
    """The tokens that a chat template puts around messages. A model with no template has only its start token."""

    opening: tuple[int, ...]  # before the first message
    to_reply: tuple[int, ...]  # between a message and its reply
    to_message: tuple[int, ...]  # between a reply and the next message


class Context(NamedTuple):
    """What a model has read of each text. Lower `lengths` to make it forget the rest."""

    cache: Any
    lengths: jax.Array  # int32[texts]
    state: jax.Array  # float32[texts, width]: after the last token


class Targets(NamedTuple):
    """Tokens that a model wrote within sequences. Each array starts with [prompts, sequences, replies]."""

    tokens: jax.Array  # int32[..., slots]
    place: jax.Array  # int32[..., slots]: how many of the sequence's tokens came before each
    options: jax.Array | None  # int32[..., options, slots]: the texts to which each reply was limited


@runtime_checkable
class Converses(Writes, Protocol):
    """A backbone that takes turns: it reads, replies and reads on, and keeps its cache throughout."""

    def frame(self) -> Frame:
        """Raises a ValueError if the model cannot converse."""

    def begin(self, frozen: Weights, adapters: Weights, prompt: jax.Array, group: int, room: int) -> Context:
        """Reads each prompt[prompts, tokens] once, for `group` texts that have `room` for more tokens."""

    def extend(self, frozen: Weights, adapters: Weights, context: Context, tokens: jax.Array) -> Context:
        """Reads tokens[texts, count] more."""

    def reply(
        self, frozen: Weights, adapters: Weights, context: Context, keys: jax.Array, sampling: Sampling, asked: Any
    ) -> Completions:
        """Continues the texts that are asked[texts], giving [texts, max_tokens]. The context does not change."""

    def choose(
        self, frozen: Weights, adapters: Weights, context: Context, keys: jax.Array, sampling: Sampling, options: Any
    ) -> Completions:
        """`reply`, limited to options[texts, options, slots], none of which may be the start of another.

        Each token's probability is among those that continue an option.
        """

    def target_log_probabilities(
        self,
        frozen: Weights,
        adapters: Weights,
        prompt: jax.Array,
        sequences: jax.Array,
        targets: Sequence[Targets],
        temperature: float,
    ) -> list[jax.Array]:
        """Reads sequences[prompts, sequences, tokens] after their prompts, and scores each of `targets` in them."""

    def reading_bytes(self, held: int, count: int) -> float:
        """Estimates the working memory with which `extend` reads `count` tokens of a text, after `held`."""


def next_options(options: jax.Array, alive: jax.Array) -> jax.Array:
    """Keeps the first of each token among the `alive` of options[..., options], and puts `PAD` for the rest."""
    options = jnp.where(alive, options, PAD)
    earlier = np.tri(options.shape[-1], k=-1, dtype=bool)
    return jnp.where(((options[..., :, None] == options[..., None, :]) & earlier).any(axis=-1), PAD, options)


def draw_tokens(
    logits: jax.Array, keys: jax.Array, sampling: Sampling, known: np.ndarray | None = None, banned: Sequence[int] = ()
) -> Completions:
    """Draws a token for each of logits[rows, vocabulary], with its own of the keys[rows].

    Only tokens in known[vocabulary], if it is given, have a probability. The `banned` keep theirs, and are not drawn.
    Top-k comes before top-p, as in transformers.
    """
    rows, vocabulary = logits.shape
    masked = logits if known is None else jnp.where(known, logits, MASKED)
    top = masked.max(axis=-1, keepdims=True)
    weight = jnp.exp(masked - top)
    # Summed by block, as the draw needs, so that one pass over the logits serves all three.
    sums = jax.lax.optimization_barrier((_block_sums(weight), _block_sums(weight * (masked - top))))
    total, moment = (x.sum(axis=-1) for x in sums)

    allowed = known
    if banned:
        allowed = ~np.isin(np.arange(vocabulary), banned) & (True if known is None else known)
    if sampling.temperature == 0:
        token = (logits if allowed is None else jnp.where(allowed, logits, MASKED)).argmax(axis=-1)
    else:
        token = _categorical(logits, _truncated(logits, allowed, sampling), keys)
    chosen = logits[jnp.arange(rows), token] - top[:, 0]
    return Completions(token, chosen - jnp.log(total), jnp.log(total) - moment / total)


def _weights(logits: jax.Array, allowed: Any) -> jax.Array:
    """Chances that are relative to the row's likeliest allowed token."""
    masked = logits if allowed is None else jnp.where(allowed, logits, MASKED)
    return jnp.exp(masked - masked.max(axis=-1, keepdims=True))


def _truncated(logits: jax.Array, allowed: Any, sampling: Sampling) -> Any:
    """Narrows the `allowed` tokens to those that top-k and top-p keep."""
    if sampling.top_k is None and sampling.top_p == 1:
        return allowed
    chance = _weights(logits, allowed)
    if sampling.top_k is not None:
        chance = _likeliest(chance, jnp.ones_like(chance), sampling.top_k)
    if sampling.top_p < 1:
        chance = _likeliest(chance, chance, sampling.top_p * chance.sum(axis=-1))
    return chance > 0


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


def _categorical(logits: jax.Array, allowed: Any, keys: jax.Array) -> jax.Array:
    """Draws a block of tokens and then a token in it, which needs hundreds of random numbers and not one a token."""
    draw, vocabulary = jax.vmap(jax.random.categorical), logits.shape[1]
    if vocabulary <= _BLOCK:
        return draw(keys, logits if allowed is None else jnp.where(allowed, logits, MASKED))
    block_keys, token_keys = jax.vmap(jax.random.split, out_axes=1)(keys)
    sums = _block_sums(_weights(logits, allowed))
    start = _BLOCK * draw(block_keys, jnp.where(sums > 0, jnp.log(sums), MASKED))
    tokens = start[:, None] + np.arange(_BLOCK)
    within = jnp.take_along_axis(logits, tokens, axis=1, mode="fill", fill_value=MASKED)
    if allowed is not None:
        within = jnp.where(jnp.take_along_axis(jnp.atleast_2d(allowed), tokens, axis=1, mode="clip"), within, MASKED)
    return start + draw(token_keys, within)


def _block_sums(x: jax.Array) -> jax.Array:
    size = min(_BLOCK, x.shape[1])
    return jnp.pad(x, ((0, 0), (0, -x.shape[1] % size))).reshape(len(x), -1, size).sum(axis=-1)
