"""The base of the paper's four baselines: a record of competence and ALP per goal or per category."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from magellax.engine.buffers import weighted_draw
from magellax.engine.curricula.base import (
    Context,
    Distribution,
    Draws,
    Exploring,
    Labels,
    normalized,
    with_uniform_rest,
)
from magellax.engine.curricula.pool import kept_records, listed, require_records
from magellax.envs import GoalSpace


class Groups(NamedTuple):
    """Goals grouped by their true category, for the expert-knowledge baselines."""

    of: jax.Array  # int32[listed]: each goal's group, or the number of groups for padding
    members: jax.Array  # int32[listed]: the listed goals, sorted by group
    sizes: jax.Array  # int32[groups]

    @classmethod
    def listed(cls, context: Context) -> "Groups":
        labels, goals = labels_of(context), context.goals
        index, count = listed(goals), len(labels.names)
        real = index < goals.size
        of = jnp.where(real, labels.of(goals.at(jnp.where(real, index, 0))), count).astype(jnp.int32)
        return cls(of, index[jnp.argsort(of)], jnp.zeros(count, jnp.int32).at[of].add(1, mode="drop"))

    def feasible(self, context: Context) -> jax.Array:
        """bool[groups]: the non-empty groups, except "impossible"."""
        return (self.sizes > 0) & jnp.array([name != "impossible" for name in labels_of(context).names])

    def draw_members(self, group: jax.Array, key: jax.Array) -> jax.Array:
        """int32[n]: a goal drawn uniformly from each of the groups [n]."""
        starts = jnp.cumsum(self.sizes) - self.sizes
        return self.members[starts[group] + jax.random.randint(key, group.shape, 0, self.sizes[group])]

    def draw(self, shares: jax.Array, competence: jax.Array, key: jax.Array, count: int) -> Draws:
        """Sample `distribution`, without a pass over every goal."""
        group_key, member_key = jax.random.split(key)
        group = weighted_draw(group_key, shares, count)
        return Draws(self.draw_members(group, member_key), competence[group])

    def distribution(self, shares: jax.Array, competence: jax.Array, goals: GoalSpace) -> Distribution:
        """Give each group its share, evenly over its goals. `shares` and `competence` are float32[groups]."""
        real = self.of < len(self.sizes)
        index, group = jnp.where(real, listed(goals), 0), jnp.where(real, self.of, 0)
        return Distribution(
            index, real * (shares / jnp.maximum(self.sizes, 1))[group], competence[group], jnp.zeros(())
        )


def labels_of(context: Context) -> Labels:
    assert context.labels is not None
    return context.labels


class Records(NamedTuple):
    """Every array has a leading [records] axis, and is 0 where there is no data."""

    competence: jax.Array
    alp: jax.Array
    evidence: Any  # the subclass's data for computing those two


class RecordedState(NamedTuple):
    records: Records
    groups: Groups | None  # with expert knowledge
    counters: Any = ()  # kept across goal changes


class RecordedALP(Exploring):
    """Draws a record in proportion to its ALP, or uniformly with probability epsilon or when all ALP is 0.

    A record is a goal or, with `expert_knowledge`, a group, within which goals are equally likely.
    """

    def no_evidence(self, records: int) -> Any:
        """`Records.evidence` before any episode: zeros."""
        raise NotImplementedError

    def check(self, goals: GoalSpace) -> None:
        mend = "use a smaller goal set, or a curriculum that scores a pool, such as progress"
        if not self.expert_knowledge:
            require_records(goals, type(self).__name__, mend)

    def init(self, context: Context, key: jax.Array) -> RecordedState:
        groups = Groups.listed(context) if self.expert_knowledge else None
        count = context.goals.capacity if groups is None else len(groups.sizes)
        return RecordedState(Records(jnp.zeros(count), jnp.zeros(count), self.no_evidence(count)), groups)

    def distribution(self, state: RecordedState, context: Context) -> Distribution:
        records, groups, goals = state.records, state.groups, context.goals
        if groups is not None:
            return groups.distribution(self._group_shares(records, groups, context), records.competence, goals)
        index = listed(goals)
        real = index < goals.size
        chosen = (1 - self.epsilon(context.updates)) * normalized(real * records.alp)
        return with_uniform_rest(jnp.where(real, index, 0), chosen, records.competence)

    def draw(self, state: RecordedState, context: Context, key: jax.Array, count: int) -> Draws:
        records, groups = state.records, state.groups
        if groups is None:
            return super().draw(state, context, key, count)
        return groups.draw(self._group_shares(records, groups, context), records.competence, key, count)

    def competence(self, state: RecordedState, context: Context, rows: jax.Array, index: jax.Array) -> jax.Array:
        if self.expert_knowledge:
            return state.records.competence[labels_of(context).of(rows)]
        return jnp.where(index < 0, 0, state.records.competence[index])

    def goals_changed(self, state: RecordedState, context: Context, kept: jax.Array, key: jax.Array) -> RecordedState:
        """Keep every category's record, but only the records of kept goals."""
        if self.expert_knowledge:
            return state._replace(groups=Groups.listed(context))
        index = jnp.arange(context.goals.capacity)  # a branch may have another capacity
        return state._replace(records=kept_records(state.records, index < kept))

    def _group_shares(self, records: Records, groups: Groups, context: Context) -> jax.Array:
        chosen = (1 - self.epsilon(context.updates)) * normalized(groups.feasible(context) * records.alp)
        return chosen + jnp.maximum(1 - chosen.sum(), 0) * normalized(groups.sizes > 0)
