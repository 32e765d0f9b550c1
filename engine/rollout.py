"""Playing many environments at once under the sampled policy."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from magellax.engine.agent import Agent, Network, PolicyAndQ
from magellax.engine.batching import Batching
from magellax.engine.curricula import Draws, Episodes
from magellax.engine.settings import static
from magellax.envs import Environment, GoalSpace, Outcome, Text
from magellax.envs.auto_reset import step_and_reset

MIN_ENVS = 256  # for one device. Fewer are stepped faster by every device than they could be exchanged.


class RolloutSettings(struct.PyTreeNode):
    """How much is played between updates."""

    envs: int = static(128)
    """Environments played at once."""
    steps: int = static(2, high=4096)
    """Steps of each environment before an update."""


class Rollout(NamedTuple):
    """Consecutive steps of every environment. Each array starts with [time, envs]."""

    text: Text
    action: jax.Array
    log_probability: jax.Array  # of the action taken
    q: jax.Array  # the critic's estimate for the action taken
    value: jax.Array  # the policy's expectation of Q
    outcome: Outcome
    next_text: Text  # what followed the action, before any reset
    instant: jax.Array | None = None  # bool: the step took no time, as a thought does. None where every step takes some

    def decay(self, rate: jax.Array | float) -> jax.Array | float:
        """A rate for each unit of time, such as the discount, as it applies across each step."""
        return rate if self.instant is None else jnp.where(self.instant, 1.0, rate)


class EnvBatch(NamedTuple):
    """The episodes in progress. Each array starts with [envs]."""

    states: Any
    draws: Draws
    steps: jax.Array
    advantage: jax.Array  # the sum so far of positive one-step advantages, which PLR scores goals by


_Stepped = tuple[EnvBatch, tuple[Rollout, Episodes]]


def start_players(env: Environment, goals: GoalSpace, draws: Draws, key: jax.Array) -> EnvBatch:
    count = len(draws.index)
    states = jax.vmap(env.reset)(goals.at(draws.index), jax.random.split(key, count))
    return EnvBatch(states, draws, jnp.zeros(count, jnp.int32), jnp.zeros(count))


def render(env: Environment, states: Any) -> Text:
    """A batch of text in the narrowest type that holds its ids, as replay stores a great deal of it."""
    dtype = np.min_scalar_type(len(env.phrases))
    return jax.tree.map(lambda ids: ids.astype(dtype), jax.vmap(env.render)(states))


def goal_prompts(env: Environment, rows: jax.Array) -> jax.Array:
    """A goal's text is its episode's first prompt: phrase ids [goals, slots]."""
    return render(env, jax.vmap(env.reset, in_axes=(0, None))(rows, jax.random.key(0))).prompt


def policy_and_q(agent: Agent, policy: Network, text: Text) -> PolicyAndQ:
    return agent.map(lambda agent, rows: agent.policy_and_q(policy, rows), text)


def pick(values: jax.Array, action: jax.Array) -> jax.Array:
    """values[..., action], for a small last axis."""
    return jnp.where(jnp.arange(values.shape[-1]) == action[..., None], values, 0).sum(axis=-1)


def blank_rollout(env: Environment, players: EnvBatch, steps: int) -> Rollout:
    """The shapes and types of what `roll_out` gives, found without tracing the model."""

    def one_step(states: Any) -> Rollout:
        text, action, number = render(env, states), jnp.zeros_like(players.steps), jnp.zeros_like(players.advantage)
        _, outcome = jax.vmap(env.step, in_axes=(0, 0, None))(states, action, jax.random.key(0))
        return Rollout(text, action, number, number, number, outcome, text)

    shapes = jax.eval_shape(one_step, players.states)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((steps, *x.shape), x.dtype), shapes)


def roll_out(
    env: Environment,
    agent: Agent,
    policy: Network,
    to_q: Callable[[jax.Array], jax.Array],
    players: EnvBatch,
    goals: GoalSpace,
    draws: Draws,
    key: jax.Array,
) -> tuple[EnvBatch, Rollout, Episodes]:
    """Take one step for each row of draws[time, envs]. An episode that ends is followed by its column's draw."""

    def step_envs(batching: Batching, envs: tuple[EnvBatch, Draws, jax.Array, jax.Array]) -> _Stepped:
        players, next_draws, noise, keys = envs
        text = render(env, players.states)
        log_policy, critic = policy_and_q(agent.replace(batching=batching), policy, text)
        action = jnp.argmax(noise + log_policy, axis=-1)
        states, outcome, final = jax.vmap(lambda *episode: step_and_reset(env, *episode))(
            players.states, action, goals.at(next_draws.index), jax.random.wrap_key_data(keys)
        )
        q = to_q(critic)
        value = jnp.sum(jnp.exp(log_policy) * q, axis=-1)
        step = Rollout(text, action, pick(log_policy, action), pick(q, action), value, outcome, render(env, final))

        done, steps = outcome.done, players.steps + 1
        advantage = players.advantage + jnp.maximum(jnp.where(done, outcome.reward, step.q) - value, 0)
        index, expected, source = players.draws
        ended = Episodes(done, index, expected, outcome.success, advantage / steps, outcome.reward, source)
        following = jax.tree.map(lambda new, old: jnp.where(done, new, old), next_draws, players.draws)
        return EnvBatch(states, following, jnp.where(done, 0, steps), jnp.where(done, 0, advantage)), (step, ended)

    def one_step(players: EnvBatch, inputs: tuple[Draws, jax.Array]) -> _Stepped:
        # Chance is drawn for all the environments at once, so that it does not depend on how devices share them.
        next_draws, key = inputs
        action_key, env_key = jax.random.split(key)
        noise = jax.random.gumbel(action_key, choices)
        keys = jax.random.key_data(jax.random.split(env_key, len(noise)))
        return agent.batching.share(step_envs, (players, next_draws, noise, keys), least=MIN_ENVS)

    choices = jax.eval_shape(partial(render, env), players.states).candidates.shape[:2]  # [envs, candidates]
    stepped: _Stepped = jax.lax.scan(one_step, players, (draws, jax.random.split(key, len(draws.index))))
    players, (rollout, episodes) = stepped
    return players, rollout, jax.tree.map(jnp.ravel, episodes)
