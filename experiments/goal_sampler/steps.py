"""The engine's estimator and curriculum with no environment: outcomes come from outside."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from magellax.engine.agent import Agent
from magellax.engine.buffers import Ring
from magellax.engine.curricula import Context, Curriculum, Distribution, Episodes, Labels
from magellax.engine.estimator import Attempt, Estimator, EstimatorState, network_at, predict
from magellax.engine.settings import static
from magellax.envs import GoalList


class Parts(struct.PyTreeNode):
    """What changes only when goals are added. Goal number i is the row (i,), and phrase i of the agent's lexicon."""

    agent: Agent
    estimator: Estimator
    curriculum: Curriculum
    goals: GoalList
    groups: jax.Array  # int32[capacity]
    group_names: tuple[str, ...] = static()  # empty unless the curriculum has expert knowledge


class State(NamedTuple):
    estimator: EstimatorState
    curriculum: Any
    key: jax.Array  # raw key data, uint32[2]
    updates: jax.Array


@jax.jit
def start(parts: Parts, seed: jax.Array) -> State:
    key, policy_key, estimator_key, curriculum_key = jax.random.split(jax.random.key(seed), 4)
    agent, prompt = parts.agent, parts.goals.rows[0]
    estimator = parts.estimator.init(agent, agent.init_network(agent.critic_head, policy_key), prompt, estimator_key)
    # Cross-entropy takes a fractional outcome as it is, so the memory must not round it to a bool.
    attempts = Ring.empty(Attempt(prompt, jnp.float32(0)), parts.estimator.memory)
    state = State(estimator._replace(attempts=attempts), None, jax.random.key_data(key), jnp.int32(0))
    return state._replace(curriculum=parts.curriculum.init(_context(parts, state), curriculum_key))


@jax.jit
def learn(parts: Parts, state: State, index: jax.Array, outcome: jax.Array) -> tuple[State, jax.Array]:
    """One update, as in the engine's step, from goal numbers and outcomes in [0, 1]. Also gives the loss."""
    key, luck_key, estimate_key, refresh_key = jax.random.split(jax.random.wrap_key_data(state.key), 4)
    rows, ended = index[:, None], jnp.ones(len(index), bool)
    # Asked now and not at the draw, so an outcome needs no record of its draw, and may be as late as it likes.
    expected = predict(parts.agent, state.estimator.network, rows)
    # Curricula count successes. One that occurs with the outcome as its probability has the right mean.
    success = jax.random.uniform(luck_key, outcome.shape) < outcome
    episodes = Episodes(ended, index, expected, success, jnp.maximum(outcome - expected, 0))

    estimator, _, loss = parts.estimator.update(
        state.estimator, parts.agent, state.estimator.network, Attempt(rows, outcome), ended, estimate_key
    )
    updates, period = state.updates + 1, parts.estimator.refresh_every
    estimator = parts.estimator.enqueue(estimator, updates % period == 0, updates == period)
    state = State(estimator, state.curriculum, jax.random.key_data(key), updates)
    context, curriculum = _context(parts, state), parts.curriculum
    memory = curriculum.refresh(curriculum.observe(state.curriculum, context, episodes), context, refresh_key)
    return state._replace(curriculum=memory), loss


@jax.jit
def follow_goals(parts: Parts, state: State, kept: jax.Array) -> State:
    """The state once goals have been added after the first `kept`."""
    key, change_key, refresh_key = jax.random.split(jax.random.wrap_key_data(state.key), 3)
    # Refreshed at once: a trainer that adds goals at every step would otherwise only ever draw uniformly.
    context = _context(parts, state)._replace(refresh_due=state.updates >= parts.estimator.refresh_every)
    memory = parts.curriculum.goals_changed(state.curriculum, context, kept, change_key)
    memory = parts.curriculum.refresh(memory, context, refresh_key)
    return state._replace(curriculum=memory, key=jax.random.key_data(key))


@jax.jit
def distribution(parts: Parts, state: State) -> Distribution:
    return parts.curriculum.distribution(state.curriculum, _context(parts, state))


@jax.jit
def estimate(agent: Agent, estimator: EstimatorState, phrases: jax.Array) -> jax.Array:
    """float32[phrases]: competence on these phrases of the agent's lexicon."""
    return predict(agent, estimator.network, phrases[:, None])


def _context(parts: Parts, state: State) -> Context:
    def play(rows: jax.Array, key: jax.Array) -> jax.Array:
        raise ValueError("this sampler plays extra episodes, which only your trainer could run; choose another")

    names = parts.group_names
    return Context(
        goals=parts.goals,
        updates=state.updates,
        refresh_due=state.updates % parts.estimator.refresh_every == 0,
        queue_length=parts.estimator.queue_length,
        predict=lambda rows, old: predict(parts.agent, network_at(state.estimator, old), rows),
        play=play,
        labels=Labels(names, lambda rows: parts.groups[rows[:, 0]], (names,)) if names else None,
        tokens=parts.agent.lexicon.prompt,
    )
