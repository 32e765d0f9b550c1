"""Discounted returns and advantages, and the n-step transitions that replay buffers store."""

import math
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from magellax.engine.agent import Agent
from magellax.engine.buffers import flattened
from magellax.engine.overflow import Sparse
from magellax.engine.rollout import Rollout
from magellax.envs import Text

Targets = tuple[Text, jax.Array, jax.Array]  # states, the actions taken, and the critic's targets


class Transition(NamedTuple):
    text: Text
    action: jax.Array
    reward: jax.Array  # discounted over up to n steps
    discount: jax.Array  # the weight of `next_text`'s value; 0 at a terminal state
    next_text: Text  # blank at a terminal state, so that a packed backbone skips it


def blank_steps(rollout: Rollout, steps: int) -> Rollout:
    """Make the padding that fills the n-step window at the start of a run. Its steps offer no candidate."""
    return jax.tree.map(lambda x: jnp.zeros((steps, *x.shape[1:]), x.dtype), rollout)


def extend(waiting: Rollout, rollout: Rollout) -> tuple[Rollout, Rollout]:
    """Append a rollout to the pending steps. Return that window, and the tail that stays pending."""
    window = jax.tree.map(lambda old, new: jnp.concatenate([old, new]), waiting, rollout)
    return window, jax.tree.map(lambda x: x[len(rollout.action) :], window)


def discounted_return(
    reward: jax.Array, done: jax.Array, gamma: jax.Array | float, steps: int, starts: int
) -> tuple[jax.Array, jax.Array]:
    """Sum rewards [time, envs] over `steps` steps, or to the episode's end, from each of the first `starts` rows.

    Gives the returns and the steps summed, both [starts, envs]. `gamma` is a scalar, or has one for each step.
    """
    chex.assert_equal_shape([reward, done])
    chex.assert_type([reward, done], [float, bool])
    chex.assert_axis_dimension_gteq(reward, 0, starts + steps - 1)
    total, taken = jnp.zeros_like(reward[:starts]), jnp.zeros_like(reward[:starts], jnp.int32)
    for ahead in reversed(range(steps)):
        rows = slice(ahead, ahead + starts)
        continues, discount = ~done[rows], jnp.asarray(gamma)[rows] if jnp.ndim(gamma) else gamma
        total = reward[rows] + discount * continues * total
        taken = 1 + continues * taken
    return total, taken


def generalized_advantage(
    *,
    reward: jax.Array,
    value: jax.Array,
    next_value: jax.Array,
    done: jax.Array,
    gamma: ArrayLike,
    gae_lambda: ArrayLike,
) -> jax.Array:
    """A_t = r_t + gamma V(s_t+1) - V(s_t) + gamma lambda A_t+1, on arrays [time, ...] (eq. 11 and 12).

    `next_value` is taken before any reset, and is 0 at a terminal state. The recursion stops at `done`.
    `gamma` and `gae_lambda` are scalars, or per step.
    """

    def back(later: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        error, trace = step
        advantage = error + trace * later
        return advantage, advantage

    errors, traces = reward + gamma * next_value - value, jnp.where(done, 0, gamma * gae_lambda)
    return jax.lax.scan(back, jnp.zeros_like(errors[0]), (errors, traces), reverse=True)[1]


def bootstrap_text(rollout: Rollout, bootstrap_at_limit: bool) -> Text:
    """The texts [time, envs] whose values the rollout lacks. The others' are the next step's, unless it was reset."""
    return jax.tree.map(lambda x: x if bootstrap_at_limit else x[-1:], rollout.next_text)


def rollout_advantage(
    rollout: Rollout, values: jax.Array, gamma: float, gae_lambda: float, bootstrap_at_limit: bool
) -> jax.Array:
    """`generalized_advantage` of each step, given the flattened `values` of `bootstrap_text`."""
    outcome = rollout.outcome
    next_value = jnp.concatenate([rollout.value[1:], values.reshape(-1, rollout.value.shape[1])])[-len(outcome.done) :]
    return generalized_advantage(
        reward=outcome.reward,
        value=rollout.value,
        next_value=jnp.where(outcome.terminated if bootstrap_at_limit else outcome.done, 0, next_value),
        done=outcome.done,
        gamma=rollout.decay(gamma),
        gae_lambda=rollout.decay(gae_lambda),
    )


def n_step_transitions(
    window: Rollout, starts: int, steps: int, gamma: jax.Array | float, bootstrap_at_limit: bool
) -> tuple[Transition, jax.Array]:
    """Make transitions [starts * envs] from the window's first `starts` steps, and a mask that is False on padding."""
    done = window.outcome.done
    reward, taken = discounted_return(window.outcome.reward, done, window.decay(gamma), steps, starts)
    elapsed = taken
    if window.instant is not None:
        lasted = 1.0 - window.instant if window.duration is None else window.duration
        elapsed = discounted_return(lasted, done, 1.0, steps, starts)[0]
    last = (jnp.arange(starts)[:, None] + taken - 1, jnp.arange(taken.shape[1]))
    ended = jnp.where(bootstrap_at_limit, window.outcome.terminated, done)[last]
    text, action = jax.tree.map(lambda x: x[:starts], (window.text, window.action))
    next_text = jax.tree.map(lambda x: jax.vmap(jax.vmap(jnp.multiply))(x[last], ~ended), window.next_text)
    transitions = Transition(text, action, reward, jnp.where(ended, 0.0, gamma**elapsed), next_text)
    return flattened(transitions), text.offered.any(axis=-1).ravel()


def bootstrapped_target(
    agent: Agent, value: Callable[[Agent, Text], jax.Array], batch: Transition, steps: int, bootstrap_at_limit: bool
) -> jax.Array:
    """Return reward + discount * `value`(next text). Terminal rows skip the forward pass."""
    chex.assert_shape([batch.reward, batch.discount], batch.action.shape)
    rows, share = len(batch.reward), 1.0 if bootstrap_at_limit else max(1 - steps / agent.episode_steps, 0)
    typical = math.ceil(rows * share + 3 * math.sqrt(rows * share * (1 - share)))  # mean + 3 standard deviations
    continuing = Sparse(batch.discount > 0, max(typical, 1))
    return batch.reward + batch.discount * agent.map(value, batch.next_text, continuing)


def example_transition(rollout: Rollout) -> Transition:
    """Make one row with the shapes and dtypes that replay stores."""
    text, action, reward = jax.tree.map(
        lambda x: jnp.zeros(x.shape[2:], x.dtype), (rollout.text, rollout.action, rollout.outcome.reward)
    )
    return Transition(text, action, reward, reward, text)
