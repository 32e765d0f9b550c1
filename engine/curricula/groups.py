"""Goals grouped by their true category, for the expert-knowledge baselines."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from magellax.engine.curricula.base import Context, Labels
from magellax.engine.curricula.pool import MAX_RECORDS
from magellax.envs import GoalSpace


class Groups(NamedTuple):
    of: jax.Array  # int32[listed]: each goal's group, or the number of groups for padding
    members: jax.Array  # int32[listed]: the listed goals, sorted by group
    sizes: jax.Array  # int32[groups]


def labels_of(context: Context) -> Labels:
    if context.labels is None:
        raise ValueError("only a curriculum that sets expert_knowledge = True is given category labels")
    return context.labels


def listed(goals: GoalSpace) -> jax.Array:
    """Return every goal index or, above MAX_RECORDS, a fixed uniform sample of that size."""
    if goals.capacity <= MAX_RECORDS:
        return jnp.arange(goals.capacity)
    return jax.random.randint(jax.random.key(0), (MAX_RECORDS,), 0, goals.size)


def list_groups(context: Context) -> Groups:
    labels, goals = labels_of(context), context.goals
    index, count = listed(goals), len(labels.names)
    real = index < goals.size
    of = jnp.where(real, labels.of(goals.at(jnp.where(real, index, 0))), count).astype(jnp.int32)
    return Groups(of, index[jnp.argsort(of)], jnp.zeros(count, jnp.int32).at[of].add(1, mode="drop"))


def feasible(groups: Groups, context: Context) -> jax.Array:
    """bool[groups]: the non-empty groups, except "impossible"."""
    return (groups.sizes > 0) & jnp.array([name != "impossible" for name in labels_of(context).names])


def draw_members(groups: Groups, group: jax.Array, key: jax.Array) -> jax.Array:
    """int32[n]: a goal drawn uniformly from each of the groups [n]."""
    starts = jnp.cumsum(groups.sizes) - groups.sizes
    return groups.members[starts[group] + jax.random.randint(key, group.shape, 0, groups.sizes[group])]
