"""One agent's memory stream, of fixed size, with retrieval by relevance, importance and recency (Park et al., 2023)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

PLACE, DECISION, SIGHTING, HEARSAY, INSIGHT, META_THOUGHT = range(6)
IMPORTANCE = np.array([1, 2, 9, 8, 7, 10], np.int32)
"""Of each kind of memory."""
DECAY = 0.99**10  # of recency in a step, which stands for ten seconds


class Memory(NamedTuple):
    text: jax.Array  # int32[slots]; all 0 for none
    kind: jax.Array
    embedding: jax.Array  # float32[width], of length 1


class Stream(NamedTuple):
    memories: Memory  # [capacity, ...]
    created: jax.Array  # int32[capacity]: steps
    accessed: jax.Array  # int32[capacity]
    unreflected: jax.Array  # the importance of all that was remembered since the last reflection
    gist: jax.Array  # float32[width]: the sum of its embeddings, each times its importance

    @classmethod
    def empty(cls, capacity: int, slots: int, width: int) -> "Stream":
        whole = jnp.zeros(capacity, jnp.int32)
        memories = Memory(jnp.zeros((capacity, slots), jnp.int32), whole, jnp.zeros((capacity, width)))
        return cls(memories, whole, whole, jnp.int32(0), jnp.zeros(width))

    @property
    def filled(self) -> jax.Array:
        return self.memories.text.any(axis=-1)

    @property
    def importance(self) -> jax.Array:
        return jnp.asarray(IMPORTANCE)[self.memories.kind]

    def recency(self, now: jax.Array) -> jax.Array:
        return DECAY ** (now - self.accessed)


def remember(stream: Stream, new: Memory, now: jax.Array) -> Stream:
    """A text that the stream holds already counts as accessed, so that repeats never crowd out the rest."""
    real, same = new.text.any(), (stream.memories.text == new.text).all(axis=-1)
    worth = jnp.where(stream.filled, stream.importance / IMPORTANCE.max() + stream.recency(now), -1)
    slot = real & (jnp.arange(len(same)) == jnp.where(same, -2, worth).argmin())
    fresh, weight = slot & ~same, real * jnp.asarray(IMPORTANCE)[new.kind]
    return Stream(
        memories=jax.tree.map(
            lambda old, one: jax.vmap(jnp.where, (0, None, 0))(fresh, one, old), stream.memories, new
        ),
        created=jnp.where(fresh, now, stream.created),
        accessed=jnp.where(slot, now, stream.accessed),
        unreflected=stream.unreflected + weight,
        gist=stream.gist + weight * new.embedding,
    )


def retrieval_scores(stream: Stream, query: jax.Array, now: jax.Array) -> jax.Array:
    """float32[capacity]: the sum of three terms, each scaled to between 0 and 1 over the memories. -1 for no memory."""
    # Scaling removes the query's length, so the product with unit vectors stands for the cosine.
    terms = jnp.stack([stream.memories.embedding @ query, stream.importance, stream.recency(now)])
    low = terms.min(axis=1, keepdims=True, where=stream.filled, initial=jnp.inf)
    high = terms.max(axis=1, keepdims=True, where=stream.filled, initial=-jnp.inf)
    return jnp.where(stream.filled, jnp.where(high > low, (terms - low) / (high - low), 0).sum(axis=0), -1)


def retrieve(stream: Stream, query: jax.Array, now: jax.Array, count: int) -> tuple[Stream, jax.Array]:
    """The texts [count, slots] of the best memories, best first. To be retrieved is to be accessed."""
    _, best = jax.lax.top_k(retrieval_scores(stream, query, now), count)
    chosen = (jnp.arange(len(stream.accessed))[:, None] == best).any(axis=1)
    return stream._replace(accessed=jnp.where(chosen, now, stream.accessed)), stream.memories.text[best]
