"""One agent's memory stream, of fixed size, with retrieval by relevance, importance and recency (Park et al., 2023)."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from magellax.models.device import dot

PLACE, DECISION, SIGHTING, HEARSAY, INSIGHT, META_THOUGHT = range(6)
IMPORTANCE = np.array([1, 2, 9, 8, 7, 10], np.int32)
"""The importance of each kind of memory."""
DECAY = 0.99**10  # the decay of recency per step, where a step stands for ten seconds


class Memory(NamedTuple):
    text: jax.Array  # int32[slots]; all 0 for none
    kind: jax.Array
    embedding: jax.Array  # float32[width], with unit norm


class Stream(NamedTuple):
    memories: Memory  # [capacity, ...]
    accessed: jax.Array  # int32[capacity]: the step of the latest access
    unreflected: jax.Array  # the total importance remembered since the last reflection
    gist: jax.Array  # float32[width]: the importance-weighted sum of those memories' embeddings

    @classmethod
    def empty(cls, capacity: int, slots: int, width: int) -> "Stream":
        zeros = jnp.zeros(capacity, jnp.int32)
        memories = Memory(jnp.zeros((capacity, slots), jnp.int32), zeros, jnp.zeros((capacity, width)))
        return cls(memories, zeros, jnp.int32(0), jnp.zeros(width))

    @property
    def filled(self) -> jax.Array:
        return self.memories.text.any(axis=-1)

    @property
    def importance(self) -> jax.Array:
        return jnp.asarray(IMPORTANCE)[self.memories.kind]

    def recency(self, now: jax.Array) -> jax.Array:
        return jnp.exp(math.log(DECAY) * (now - self.accessed))  # a CPU vectorizes exp, but not a power


def remember(stream: Stream, new: Memory, now: jax.Array) -> Stream:
    """Store a memory, evicting the least important and recent. A repeated text only counts as an access."""
    real, same = new.text.any(), (stream.memories.text == new.text).all(axis=-1)
    priority = jnp.where(stream.filled, stream.importance / IMPORTANCE.max() + stream.recency(now), -1)
    priority, slots = jnp.where(same, -2, priority), jnp.arange(len(same))
    slot = real & (slots == jnp.where(priority == priority.min(), slots, len(slots)).min())  # quicker than `argmin`
    fresh, weight = slot & ~same, real * jnp.asarray(IMPORTANCE)[new.kind]
    written = jnp.where(fresh, slots, len(slots)).min()
    return Stream(
        memories=jax.tree.map(lambda old, x: old.at[written].set(x, mode="drop"), stream.memories, new),
        accessed=jnp.where(slot, now, stream.accessed),
        unreflected=stream.unreflected + weight,
        gist=stream.gist + weight * new.embedding,
    )


def is_new(stream: Stream, text: jax.Array) -> jax.Array:
    return text.any() & ~(stream.memories.text == text).all(axis=-1).any()


def best_of(stream: Stream, phrases: np.ndarray, now: jax.Array) -> jax.Array:
    """For each row of `phrases`, the most important and recent that is remembered, or 0."""
    first = stream.memories.text[:, 0]
    named = stream.filled & (phrases[..., None] == first).any(axis=1)  # [rows, capacity]
    return named.any(axis=1) * first[(named * (stream.importance + stream.recency(now))).argmax(axis=1)]


def retrieval_scores(stream: Stream, query: jax.Array, now: jax.Array) -> jax.Array:
    """Score memories as float32[capacity]: relevance + importance + recency, each min-max scaled. -1 if empty."""
    # Scaling cancels the query's norm, so the dot product with unit vectors acts as the cosine.
    terms = jnp.stack([dot(stream.memories.embedding, query), stream.importance, stream.recency(now)])
    low = terms.min(axis=1, keepdims=True, where=stream.filled, initial=jnp.inf)
    high = terms.max(axis=1, keepdims=True, where=stream.filled, initial=-jnp.inf)
    return jnp.where(stream.filled, jnp.where(high > low, (terms - low) / (high - low), 0).sum(axis=0), -1)


def retrieve(stream: Stream, query: jax.Array, now: jax.Array, count: int) -> tuple[Stream, jax.Array]:
    """Return the top memories' texts [count, slots], best first, and mark them as accessed."""
    _, best = jax.lax.top_k(retrieval_scores(stream, query, now), count)
    chosen = (jnp.arange(len(stream.accessed))[:, None] == best).any(axis=1)
    return stream._replace(accessed=jnp.where(chosen, now, stream.accessed)), stream.memories.text[best]
