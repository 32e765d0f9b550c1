"""A small encoder, and one cross-attention layer through which each candidate reads it."""

from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

MASKED = -1e9
FARTHEST = 8  # relative positions beyond this share one bias
MATCH_BIAS = 4.0
EMBEDDING_SCALE = 0.2


@dataclass(frozen=True)
class Shape:
    width: int
    feed_forward: int
    heads: int
    layers: int


def normalize(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6)


def initial_weight(name: str, shape: tuple[int, ...], stream: np.random.RandomState) -> np.ndarray:
    """The random base's value for one parameter. The modules below declare only shapes."""
    if name.endswith("kernel"):
        weight = stream.standard_normal(shape) * shape[0] ** -0.5
    elif name in ("embedding", "summary"):
        weight = stream.standard_normal(shape) * EMBEDDING_SCALE
    elif name.endswith("match_bias"):
        # Half of the heads start out looking for repeated words, which a tiny model is slow to discover.
        weight = np.broadcast_to(MATCH_BIAS * (np.arange(shape[1]) % 2 == 0), shape)
    else:
        weight = np.zeros(shape)
    return weight.astype(np.float32)


class Block(nn.Module):
    """Attention, then a feed-forward layer, each with a residual and a normalised input."""

    shape: Shape

    @nn.compact
    def __call__(self, x: jax.Array, source: jax.Array | None, relation: jax.Array, bias: jax.Array) -> jax.Array:
        """x[batch, queries, width] reads source[batch, keys, width], or itself.

        `relation` is int[batch, queries, keys]; `bias` broadcasts to [batch, heads, queries, keys].
        """
        width, heads = self.shape.width, self.shape.heads

        def dense(name: str, features: int, inputs: jax.Array) -> jax.Array:
            return nn.Dense(features, use_bias=False, name=name)(inputs)

        def split(y: jax.Array) -> jax.Array:
            return y.reshape(len(relation), -1, heads, width // heads).transpose(0, 2, 1, 3)

        # Rows are flattened for the dense layers, as XLA's CPU backend is fastest at plain 2-D products.
        rows = x.reshape(-1, width)
        queries = normalize(rows)
        keys = queries if source is None else source.reshape(-1, width)
        q, k, v = dense("query", width, queries), dense("key", width, keys), dense("value", width, keys)
        match = self.param("match_bias", nn.initializers.zeros, (3, heads))
        for kind in range(3):
            bias += (relation == kind + 1)[:, None] * match[kind, :, None, None]
        logits = jnp.einsum("bhqd,bhkd->bhqk", split(q), split(k)) * (width // heads) ** -0.5
        read = jnp.einsum("bhqk,bhkd->bhqd", jax.nn.softmax(logits + bias), split(v))
        rows += dense("out", width, read.transpose(0, 2, 1, 3).reshape(-1, width))
        rows += dense("down", width, nn.relu(dense("up", self.shape.feed_forward, normalize(rows))))
        return rows.reshape(x.shape)


class Transformer(nn.Module):
    """Scores candidates, or with none reads the prompt through one learned query."""

    shape: Shape
    words: int

    @nn.compact
    def __call__(
        self,
        token_words: jax.Array,  # int[vocabulary, words of a token], filled with -1
        relations: jax.Array,  # int[vocabulary, vocabulary]
        prompt: jax.Array,  # int[batch, positions], filled with -1
        labels: jax.Array,  # int[batch, positions]: the label that governs each position, or -1
        candidates: jax.Array | None,  # int[batch, candidates, tokens], filled with -1
    ) -> tuple[jax.Array, jax.Array]:
        """Scores [batch, queries] and hidden vectors [batch, queries, width]."""
        width, heads = self.shape.width, self.shape.heads
        word_vectors = self.param("embedding", nn.initializers.zeros, (self.words, width))
        token_vectors = _look_up(word_vectors, token_words).sum(axis=1)

        positions = jnp.arange(prompt.shape[1])
        distance = positions[None] - positions[:, None]
        padding = jnp.where(prompt < 0, MASKED, 0.0)[:, None, None]
        repeats = jnp.where(distance == 0, 0, relations[prompt[:, :, None], prompt[:, None]])
        x = _look_up(token_vectors, prompt) + _look_up(token_vectors, labels)
        for layer in range(self.shape.layers):
            by_distance = self.param(f"position_bias_{layer}", nn.initializers.zeros, (heads, 2 * FARTHEST + 1))
            bias = padding + by_distance[:, jnp.clip(distance, -FARTHEST, FARTHEST) + FARTHEST]
            x = Block(self.shape, name=f"encoder_{layer}")(x, None, repeats, bias)

        summary = self.param("summary", nn.initializers.zeros, (width,))
        if candidates is None:
            queries = jnp.broadcast_to(summary, (len(prompt), 1, width))
            mentions = jnp.zeros((len(prompt), 1, prompt.shape[1]), relations.dtype)
        else:
            queries = summary + _look_up(token_vectors, candidates).sum(axis=2)
            by_token = relations[candidates[..., None], prompt[:, None, None]]
            mentions = jnp.where(candidates[..., None] < 0, 0, by_token).max(axis=2)
        hidden = normalize(Block(self.shape, name="reader")(queries, normalize(x), mentions, padding))
        return hidden @ self.param("score", nn.initializers.zeros, (width,)), hidden


def _look_up(table: jax.Array, ids: jax.Array) -> jax.Array:
    """Rows of `table`, and zeros for the id -1."""
    return jnp.concatenate([table, jnp.zeros_like(table[:1])])[ids]
