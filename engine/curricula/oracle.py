"""Baselines that are told each goal's category: uniform over categories, and an oracle that also knows their order."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from magellax.engine.curricula.base import Context, Curriculum, Distribution, Draws, Episodes, normalized
from magellax.engine.curricula.recorded import Groups, labels_of
from magellax.engine.settings import traced

MEMORY = 50  # episodes of a category, over which its success is averaged


class CategoryState(NamedTuple):
    groups: Groups
    success: jax.Array  # float32[categories]: a running mean over training episodes


class EKUniform(Curriculum):
    """Every category is as likely as any other, the impossible one included."""

    expert_knowledge: ClassVar[bool] = True

    def shares(self, state: CategoryState, context: Context) -> jax.Array:
        """float32[categories]: the chance of drawing each."""
        return normalized(state.groups.sizes > 0)

    def init(self, context: Context, key: jax.Array) -> CategoryState:
        groups = Groups.listed(context)
        return CategoryState(groups, jnp.zeros(len(groups.sizes)))

    def distribution(self, state: CategoryState, context: Context) -> Distribution:
        return state.groups.distribution(self.shares(state, context), state.success, context.goals)

    def draw(self, state: CategoryState, context: Context, key: jax.Array, count: int) -> Draws:
        return state.groups.draw(self.shares(state, context), state.success, key, count)

    def observe(self, state: CategoryState, context: Context, episodes: Episodes) -> CategoryState:
        category = labels_of(context).of(context.goals.at(episodes.index))
        ended = jax.nn.one_hot(category, len(state.success)) * episodes.ended[:, None]  # [entries, categories]
        count, wins = ended.sum(axis=0), (ended * episodes.success[:, None]).sum(axis=0)
        weight = 1 - (1 - 1 / MEMORY) ** count
        return state._replace(success=state.success + weight * (wins / jnp.maximum(count, 1) - state.success))

    def goals_changed(self, state: CategoryState, context: Context, kept: jax.Array, key: jax.Array) -> CategoryState:
        return state._replace(groups=Groups.listed(context))


class Oracle(EKUniform):
    """Climbs the environment's ladders: it practises a category once those before it are half learned."""

    gate: float = traced(0.5, high=1)
    """The success at which a category opens the next."""
    review: float = traced(0.1, low=1e-6)
    """An open category's weight is this plus its rate of failure."""

    def shares(self, state: CategoryState, context: Context) -> jax.Array:
        labels, present = labels_of(context), state.groups.sizes > 0
        is_open = jnp.zeros_like(present)
        for ladder in labels.ladders:
            rungs = jnp.array([labels.names.index(name) for name in ladder], jnp.int32)
            blocks = (present & (state.success < self.gate))[rungs]
            is_open = is_open.at[rungs].max(jnp.cumsum(blocks) == blocks)  # no rung before it blocks
        weight = (is_open & present) * (1 - state.success + self.review)
        return normalized(jnp.where(weight.any(), weight, present))
