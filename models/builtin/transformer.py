"""The built-in Flax modules: a small encoder, and one cross-attention layer from each candidate to the prompt."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from magellax.models.attention import MASKED, Mask, attend
from magellax.models.builtin.sizes import Shape
from magellax.models.device import Kernel, dot, precision_of

MAX_DISTANCE = 8  # relative positions beyond this share one bias
MATCH_BIAS = 4.0
EMBEDDING_SCALE = 0.2


def normalize(x: jax.Array) -> jax.Array:
    """RMS-normalises in float32, with no scale. The gradient of `x * x` rounds differently from that of `square`."""
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6)


def initial_weight(
    name: str, shape: tuple[int, ...], stream: np.random.RandomState, match_bias: float = MATCH_BIAS
) -> np.ndarray:
    """Draws one parameter of the random base. The modules' own initializers serve only to declare shapes."""
    if name.endswith("kernel"):
        weight = stream.standard_normal(shape) * shape[0] ** -0.5
    elif name in ("embedding", "projection", "summary"):
        weight = stream.standard_normal(shape) * EMBEDDING_SCALE
    elif name.endswith("match_bias"):
        # Half of the heads start out looking for repeated words, which a tiny model is slow to discover.
        weight = np.broadcast_to(match_bias * (np.arange(shape[1]) % 2 == 0), shape)
    else:
        weight = np.zeros(shape)
    return weight.astype(np.float32)


class Block(nn.Module):
    """A pre-norm transformer block, with an attention bias for tokens that share words."""

    shape: Shape
    dtype: str = "float32"
    kernel: Kernel = "plain"

    @nn.compact
    def __call__(self, x: jax.Array, source: jax.Array | None, relation: jax.Array, bias: jax.Array) -> jax.Array:
        """Attends from x[batch, queries, width] to source[batch, keys, width], or to itself if that is None.

        `relation` is int[batch, queries, keys]; `bias` broadcasts to [batch, heads, queries, keys].
        """
        width, heads = self.shape.width, self.shape.heads
        dense = partial(nn.Dense, use_bias=False, dtype=self.dtype, precision=precision_of(self.dtype))
        # Rows are flattened for the dense layers, as XLA's CPU backend is fastest at plain 2-D matmuls.
        rows = x.reshape(-1, width)
        queries = normalize(rows)
        keys = queries if source is None else source.reshape(-1, width)
        q, k, v = (
            dense(width, name=name)(inputs).reshape(len(x), -1, heads, width // heads)
            for name, inputs in (("query", queries), ("key", keys), ("value", keys))
        )
        match = self.param("match_bias", nn.initializers.zeros, (3, heads))
        for kind in range(3):
            bias += (relation == kind + 1)[:, None] * match[kind, :, None, None]
        attended = attend(q, k, v, Mask(bias), scale=(width // heads) ** -0.5, kernel=self.kernel)
        rows += dense(width, name="out")(attended.reshape(-1, width))
        rows += dense(width, name="down")(nn.relu(dense(self.shape.feed_forward, name="up")(normalize(rows))))
        return rows.reshape(x.shape)


class Transformer(nn.Module):
    """Scores candidates. Without them, it pools the prompt with one learned query."""

    shape: Shape
    words: int
    dtype: str = "float32"  # of the activations. Norms, softmax and both outputs are float32
    kernel: Kernel = "plain"

    @nn.compact
    def __call__(
        self,
        token_words: jax.Array,  # int[vocabulary, words of a token], filled with -1
        relations: jax.Array,  # int[vocabulary, vocabulary]
        prompt: jax.Array,  # int[batch, positions], filled with -1
        labels: jax.Array,  # int[batch, positions]: the label that governs each position, or -1
        candidates: jax.Array | None,  # int[batch, candidates, tokens], filled with -1
    ) -> tuple[jax.Array, jax.Array]:
        """Returns scores [batch, queries] and hidden vectors [batch, queries, width]."""
        width, heads = self.shape.width, self.shape.heads
        word_vectors = self.param("embedding", nn.initializers.zeros, (self.words, width))
        token_vectors = _embed(word_vectors, token_words).sum(axis=1)

        positions = jnp.arange(prompt.shape[1])
        distance = positions[None] - positions[:, None]
        padding = jnp.where(prompt < 0, MASKED, 0.0)[:, None, None]
        repeats = jnp.where(distance == 0, 0, relations[prompt[:, :, None], prompt[:, None]])
        x = (_embed(token_vectors, prompt) + _embed(token_vectors, labels)).astype(self.dtype)
        block = partial(Block, self.shape, self.dtype, self.kernel)
        for layer in range(self.shape.layers):
            by_distance = self.param(f"position_bias_{layer}", nn.initializers.zeros, (heads, 2 * MAX_DISTANCE + 1))
            bias = padding + by_distance[:, jnp.clip(distance, -MAX_DISTANCE, MAX_DISTANCE) + MAX_DISTANCE]
            x = block(name=f"encoder_{layer}")(x, None, repeats, bias)

        summary = self.param("summary", nn.initializers.zeros, (width,))
        if candidates is None:
            queries = jnp.broadcast_to(summary, (len(prompt), 1, width))
            mentions = jnp.zeros((len(prompt), 1, prompt.shape[1]), relations.dtype)
        else:
            queries = summary + _embed(token_vectors, candidates).sum(axis=2)
            by_token = relations[candidates[..., None], prompt[:, None, None]]
            mentions = jnp.where(candidates[..., None] < 0, 0, by_token).max(axis=2)
        hidden = normalize(block(name="reader")(queries.astype(self.dtype), normalize(x), mentions, padding))
        return dot(hidden, self.param("score", nn.initializers.zeros, (width,))), hidden


def _embed(table: jax.Array, ids: jax.Array) -> jax.Array:
    """Gathers rows of `table`, with zeros for the id -1."""
    return jnp.concatenate([table, jnp.zeros_like(table[:1])])[ids]
