"""Evaluation rollouts: one full episode per goal, with no training."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from magellax.engine.agent import Agent, Network
from magellax.engine.buffers import where_rows
from magellax.engine.text import render
from magellax.envs import Environment
from magellax.models.device import bounded_loop

LANES = 256  # the maximum number of parallel environments, or lanes


class Played(NamedTuple):
    success: jax.Array  # bool[goals]
    actions: jax.Array  # int16[goals, max_steps]: the candidate taken at each step, then -1


class _Lanes(NamedTuple):
    states: Any
    episode: jax.Array  # int32[lanes]: each lane's goal number. Past the last goal, the lane is idle
    steps: jax.Array
    started: jax.Array
    played: Played


def step_keys(key: jax.Array, episode: jax.Array | int, step: jax.Array | int) -> jax.Array:
    """Return the action and environment keys, which are independent of the batch and the lane."""
    return jax.random.split(jax.random.fold_in(jax.random.fold_in(key, episode), step + 1))


def reset_key(key: jax.Array, episode: jax.Array | int) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(key, episode), 0)


def play(env: Environment, agent: Agent, policy: Network, rows: jax.Array, key: jax.Array) -> Played:
    """Play goal rows [goals, width] with the sampled policy.

    A lane takes the next goal as soon as its episode ends, so short episodes never wait for long ones.
    """
    count = len(rows)

    def reset(episode: jax.Array) -> Any:
        return env.reset(rows[jnp.minimum(episode, count - 1)], reset_key(key, episode))

    def one_step(lanes: _Lanes) -> _Lanes:
        keys = jax.vmap(step_keys, in_axes=(None, 0, 0))(key, lanes.episode, lanes.steps)
        text = jax.tree.map(lambda ids: jax.vmap(jnp.multiply)(ids, lanes.episode < count), render(env, lanes.states))
        log_policy = agent.batching.map(partial(agent.log_policy, policy), text)  # an idle lane's text is blank
        action = jax.vmap(jax.random.categorical)(keys[:, 0], log_policy)
        states, outcome = jax.vmap(env.step)(lanes.states, action, keys[:, 1])
        played = Played(
            lanes.played.success.at[lanes.episode].set(outcome.success, mode="drop"),
            lanes.played.actions.at[lanes.episode, lanes.steps].set(action.astype(jnp.int16), mode="drop"),
        )
        done = outcome.done
        episode = jnp.where(done, lanes.started + jnp.cumsum(done) - 1, lanes.episode)
        states = where_rows(done, jax.vmap(reset)(episode), states)
        return _Lanes(states, episode, jnp.where(done, 0, lanes.steps + 1), lanes.started + done.sum(), played)

    episode = jnp.arange(min(count, LANES, 4 * agent.batching.micro_batch))
    nothing = Played(jnp.zeros(count, bool), jnp.full((count, env.max_steps), -1, jnp.int16))
    lanes = _Lanes(jax.vmap(reset)(episode), episode, jnp.zeros_like(episode), jnp.int32(len(episode)), nothing)
    with bounded_loop(-(-count // len(episode)) * env.max_steps):
        return jax.lax.while_loop(lambda lanes: (lanes.episode < count).any(), one_step, lanes).played
