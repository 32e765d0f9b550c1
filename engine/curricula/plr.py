"""Prioritized level replay (arXiv 2010.03934): replay the goals with the highest positive advantage."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from magellax.engine.curricula.base import Context, Curriculum, Distribution, Episodes, normalized, with_uniform_rest
from magellax.engine.settings import static, traced


class Buffer(NamedTuple):
    """Distinct goals [slots], sorted by descending score, then newest first. Empty slots are last."""

    index: jax.Array  # type: ignore[assignment]  # -1 in an empty slot
    score: jax.Array  # the mean positive advantage of the goal's latest episode
    played: jax.Array  # how many episodes had ended before that one


class PLRState(NamedTuple):
    buffer: Buffer
    episodes: jax.Array


def best_of(entries: Buffer, slots: int) -> Buffer:
    """Keep each goal's latest entry, then the top `slots` by score."""
    index, recency, score = jax.lax.sort((entries.index, -entries.played, entries.score), num_keys=2)
    latest = (index >= 0) & (index != jnp.roll(index, 1).at[0].set(-1))
    loss, recency, index = jax.lax.sort((jnp.where(latest, -score, jnp.inf), recency, index), num_keys=2)
    real = jnp.arange(slots) < latest.sum()
    return Buffer(
        jnp.where(real, index[:slots], -1), jnp.where(real, -loss[:slots], 0), jnp.where(real, -recency[:slots], 0)
    )


def ranks(score: jax.Array) -> jax.Array:
    """Rank descending scores from 1. Ties share a rank, so buffer order is irrelevant."""
    return 1 + jax.lax.cummax(jnp.where(score != jnp.roll(score, 1), jnp.arange(len(score)), 0))


class PLR(Curriculum):
    """A replayed goal's probability is (1 - rho) x normalised rank^(-1 / beta) + rho x normalised staleness."""

    reads_advantage: ClassVar[bool] = True

    buffer_size: int = static(1024)
    """Goals kept for replay."""
    replay_share: float = traced(0.5, high=1)
    """The share of draws that replay, once the buffer is full. It grows as the buffer fills; the rest are uniform."""
    temperature: float = traced(1.0, low=1e-3)
    """Beta. A lower one favours the top ranks more."""
    staleness_share: float = traced(0.1, high=1)
    """Rho: the share of replays drawn by the number of episodes since a goal was last played."""

    def init(self, context: Context, key: jax.Array) -> PLRState:
        zeros = jnp.zeros(self.buffer_size, jnp.int32)
        return PLRState(Buffer(zeros - 1, jnp.zeros(self.buffer_size), zeros), jnp.int32(0))

    def observe(self, state: PLRState, context: Context, episodes: Episodes) -> PLRState:
        ended = jnp.cumsum(episodes.ended)
        assert episodes.advantage is not None
        new = Buffer(jnp.where(episodes.ended, episodes.index, -1), episodes.advantage, state.episodes + ended - 1)
        entries = jax.tree.map(lambda *parts: jnp.concatenate(parts), state.buffer, new)
        return PLRState(best_of(entries, self.buffer_size), state.episodes + ended[-1])

    def distribution(self, state: PLRState, context: Context) -> Distribution:
        index, score, played = state.buffer
        real = index >= 0
        by_rank = normalized(real * ranks(score).astype(float) ** (-1 / self.temperature))
        by_staleness = normalized(real * (state.episodes - played).astype(float))
        replay = self.replay_share * real.sum() / jnp.minimum(self.buffer_size, context.goals.size)
        probability = replay * ((1 - self.staleness_share) * by_rank + self.staleness_share * by_staleness)
        return with_uniform_rest(jnp.maximum(index, 0), probability, jnp.zeros_like(score))

    def goals_changed(self, state: PLRState, context: Context, kept: jax.Array, key: jax.Array) -> PLRState:
        index = jnp.where(state.buffer.index < kept, state.buffer.index, -1)
        return state._replace(buffer=best_of(state.buffer._replace(index=index), self.buffer_size))
