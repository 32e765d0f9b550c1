"""A small encoder, and one cross-attention layer through which each candidate reads it."""

from dataclasses import dataclass
from functools import partial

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
    """In float32, whatever the type of `x`."""
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6)


def attend(q: jax.Array, k: jax.Array, v: jax.Array, bias: jax.Array, *, elementwise: bool) -> jax.Array:
    """q, k, v and the result are [batch, tokens, heads, head width], and `bias` is [batch, heads, queries, keys]."""
    scale, dtype = q.shape[-1] ** -0.5, q.dtype
    if elementwise:  # sums of products need no transposes, which cost more than the products of a few tokens do
        q, k, v = (x.astype(jnp.float32) for x in (q[:, :, None], k[:, None], v[:, None]))
        weights = jax.nn.softmax((q * k).sum(axis=-1) * scale + jnp.moveaxis(bias, 1, -1), axis=2)
        return (weights[..., None] * v).sum(axis=2).astype(dtype)
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    logits = jnp.einsum("bhqd,bhkd->bhqk", q, k, preferred_element_type=jnp.float32) * scale
    return jnp.einsum("bhqk,bhkd->bhqd", jax.nn.softmax(logits + bias).astype(dtype), v).swapaxes(1, 2)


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
    dtype: str = "float32"
    elementwise: bool = False  # see `attend`

    @nn.compact
    def __call__(self, x: jax.Array, source: jax.Array | None, relation: jax.Array, bias: jax.Array) -> jax.Array:
        """x[batch, queries, width] reads source[batch, keys, width], or itself.

        `relation` is int[batch, queries, keys]; `bias` broadcasts to [batch, heads, queries, keys].
        """
        width, heads = self.shape.width, self.shape.heads

        def dense(name: str, features: int, inputs: jax.Array) -> jax.Array:
            return nn.Dense(features, use_bias=False, dtype=self.dtype, name=name)(inputs)

        def split(y: jax.Array) -> jax.Array:
            return y.reshape(len(relation), -1, heads, width // heads)

        # Rows are flattened for the dense layers, as XLA's CPU backend is fastest at plain 2-D products.
        rows = x.reshape(-1, width)
        queries = normalize(rows)
        keys = queries if source is None else source.reshape(-1, width)
        q, k, v = dense("query", width, queries), dense("key", width, keys), dense("value", width, keys)
        match = self.param("match_bias", nn.initializers.zeros, (3, heads))
        for kind in range(3):
            bias += (relation == kind + 1)[:, None] * match[kind, :, None, None]
        read = attend(split(q), split(k), split(v), bias, elementwise=self.elementwise)
        rows += dense("out", width, read.reshape(-1, width))
        rows += dense("down", width, nn.relu(dense("up", self.shape.feed_forward, normalize(rows))))
        return rows.reshape(x.shape)


class Transformer(nn.Module):
    """Scores candidates, or with none reads the prompt through one learned query."""

    shape: Shape
    words: int
    dtype: str = "float32"  # of the activations. Norms, softmax and both outputs are float32
    elementwise: bool = False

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
        x = (_look_up(token_vectors, prompt) + _look_up(token_vectors, labels)).astype(self.dtype)
        block = partial(Block, self.shape, self.dtype, self.elementwise)
        for layer in range(self.shape.layers):
            by_distance = self.param(f"position_bias_{layer}", nn.initializers.zeros, (heads, 2 * FARTHEST + 1))
            bias = padding + by_distance[:, jnp.clip(distance, -FARTHEST, FARTHEST) + FARTHEST]
            x = block(name=f"encoder_{layer}")(x, None, repeats, bias)

        summary = self.param("summary", nn.initializers.zeros, (width,))
        if candidates is None:
            queries = jnp.broadcast_to(summary, (len(prompt), 1, width))
            mentions = jnp.zeros((len(prompt), 1, prompt.shape[1]), relations.dtype)
        else:
            queries = summary + _look_up(token_vectors, candidates).sum(axis=2)
            by_token = relations[candidates[..., None], prompt[:, None, None]]
            mentions = jnp.where(candidates[..., None] < 0, 0, by_token).max(axis=2)
        hidden = normalize(block(name="reader")(queries.astype(self.dtype), normalize(x), mentions, padding))
        return hidden @ self.param("score", nn.initializers.zeros, (width,)), hidden


def _look_up(table: jax.Array, ids: jax.Array) -> jax.Array:
    """Rows of `table`, and zeros for the id -1."""
    return jnp.concatenate([table, jnp.zeros_like(table[:1])])[ids]
