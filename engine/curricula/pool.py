"""The goals that the estimator scores at a refresh: all of them, or a fresh sample of fixed size."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from magellax.engine.curricula.base import Context
from magellax.envs import GoalSpace
from magellax.models.device import bounded_loop

MAX_RECORDS = 1_000_000


def require_records(goals: GoalSpace, who: str, mend: str) -> None:
    """Raise if the goal space is too large for per-goal records."""
    if goals.capacity > MAX_RECORDS:
        raise ValueError(
            f"{who} keeps a record for every goal, and {goals.capacity:,} goals are more than its limit of "
            f"{MAX_RECORDS:,}; {mend}"
        )


def listed(goals: GoalSpace) -> jax.Array:
    """Return every goal index or, above MAX_RECORDS, a fixed uniform sample of that size."""
    if goals.capacity <= MAX_RECORDS:
        return jnp.arange(goals.capacity)
    return jax.random.randint(jax.random.key(0), (MAX_RECORDS,), 0, goals.size)


def kept_records(records: Any, kept: jax.Array) -> Any:
    """Carry per-goal records over to a table of as many as bool[records] `kept`. The others start at 0."""

    def carry(old: jax.Array) -> jax.Array:
        return old.at[jnp.where(kept, jnp.arange(len(kept)), len(old))].get(mode="fill", fill_value=0)

    return jax.tree.map(carry, records)


class Pool(NamedTuple):
    index: jax.Array  # type: ignore[assignment]  # int32[entries], into the goal space
    real: jax.Array  # bool[entries]: False for padding, and before the first refresh
    competence: jax.Array  # float32[entries], as of the last refresh
    earlier: jax.Array  # float32[entries], under the oldest weights in the queue
    history: jax.Array  # float32[queue_length - 1, entries or 0]: competence at past refreshes, oldest first
    known: jax.Array  # how many rows of `history`, from the newest, are filled


def empty_pool(context: Context, size: int | None) -> Pool:
    """A pool of `size` sampled goals or, with None, of every goal."""
    entries = context.goals.capacity if size is None else size
    history = jnp.zeros((context.queue_length - 1, entries if size is None else 0))
    zeros = jnp.zeros(entries)
    return Pool(jnp.zeros(entries, jnp.int32), jnp.zeros(entries, bool), zeros, zeros, history, jnp.int32(0))


def rescore(pool: Pool, context: Context, key: jax.Array, *, compare: bool = True) -> Pool:
    """Score the pool's goals now and, if `compare`, under the oldest weights."""
    entries, goals = len(pool.index), context.goals
    exact = pool.history.shape[1] > 0
    index = jnp.arange(entries) if exact else jax.random.randint(key, (entries,), 0, goals.size)
    real = index < goals.size
    index = jnp.where(real, index, 0)
    rows = goals.at(index)

    # When every goal is scored, `history` caches the oldest weights' predictions, so the second pass
    # runs only in the first few refreshes.
    remembered = pool.known >= len(pool.history)
    scores = jnp.stack([pool.competence, pool.history[0] if exact else pool.earlier])
    passes = 1 if not compare else jnp.where(remembered, 1, 2) if exact else 2
    with bounded_loop(2):
        now, earlier = jax.lax.fori_loop(0, passes, lambda i, x: x.at[i].set(context.predict(rows, i == 1)), scores)
    if not exact:
        return Pool(index, real, now, earlier, pool.history, pool.known)
    history = jnp.concatenate([pool.history[1:], now[None]])
    return Pool(index, real, now, earlier, history, jnp.minimum(pool.known + 1, len(history)))


def absolute_learning_progress(now: jax.Array, earlier: jax.Array, floor: jax.Array | float) -> jax.Array:
    """|now - earlier|, with values under `floor` set to 0."""
    progress = jnp.abs(now - earlier)
    return jnp.where(progress < floor, 0, progress)
