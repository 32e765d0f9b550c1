"""Goal proposals: selecting mutations of frontier goals, and appending them to the goal list."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from magellax.envs import GoalList

MIN_LEARNABILITY = 0.02  # the threshold on c (1 - c): a predicted competence c between 2% and 98%


class Proposals(NamedTuple):
    rows: jax.Array  # int32[variations, goal width]
    place: jax.Array  # int32[variations]: the index that each takes in the goal list, or -1 if it is not kept


def keep_learnable(
    goals: GoalList, rows: jax.Array, competence: jax.Array, eligible: jax.Array, max_added: jax.Array
) -> Proposals:
    """Keep the most learnable of the new, eligible rows: at most `max_added`, and no more than the list can hold."""
    hashes, index = _hash_rows(rows), jnp.arange(len(rows))
    listed = (hashes[:, None] == _hash_rows(goals.rows)).any(axis=1)  # padding rows repeat a listed goal
    repeated = ((hashes[:, None] == hashes) & (index < index[:, None])).any(axis=1)
    learnability = jnp.where(eligible & ~listed & ~repeated, competence * (1 - competence), 0)
    rank = jnp.argsort(jnp.argsort(-learnability))
    kept = (learnability > MIN_LEARNABILITY) & (rank < jnp.minimum(max_added, goals.capacity - goals.size))
    return Proposals(rows, jnp.where(kept, goals.size + rank, -1).astype(jnp.int32))


def with_proposals(goals: GoalList, proposals: Proposals) -> GoalList:
    kept = proposals.place >= 0
    rows = goals.rows.at[jnp.where(kept, proposals.place, goals.capacity)].set(proposals.rows, mode="drop")
    return GoalList(rows, goals.size + kept.sum())


def _hash_rows(rows: jax.Array) -> jax.Array:
    """Hash rows to uint32[rows]. A collision has probability 2^-32, and only loses a proposal."""
    code = jnp.zeros(len(rows), jnp.uint32)
    for column in rows.astype(jnp.uint32).T:
        code = (code ^ column) * jnp.uint32(0x9E3779B1) + 1
        code ^= code >> 15
    return code
