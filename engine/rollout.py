"""The transitions that a collector gives to a learner."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from magellax.engine.agent import Agent, Network, PolicyAndQ
from magellax.engine.settings import Settings, static
from magellax.envs import Environment, Outcome, Text


class RolloutSettings(Settings):
    """The size of the rollout between updates."""

    envs: int = static(128)
    """Parallel environments."""
    steps: int = static(2, high=4096)
    """Steps per environment between updates."""

    def env_steps(self, env: Environment) -> int:
        """The environment steps of one update."""
        return self.envs * self.steps


class Rollout(NamedTuple):
    """Consecutive steps of every environment. Each array starts with [time, envs]."""

    text: Text
    action: jax.Array
    log_probability: jax.Array  # of the action taken
    q: jax.Array  # the critic's estimate for the action taken
    value: jax.Array  # the policy's expectation of Q
    outcome: Outcome
    next_text: Text  # what followed the action, before any reset
    instant: jax.Array | None = None  # bool: the step is not discounted, such as a thought. None means all False
    duration: jax.Array | None = None  # float32: the environment's steps that the action lasted, and 0 if `instant`

    def decay(self, rate: jax.Array | float) -> jax.Array | float:
        """Return a discount or lambda per step: `rate` for each step of its `duration`, and 1 where it is `instant`."""
        if self.duration is not None:
            return rate**self.duration
        return rate if self.instant is None else jnp.where(self.instant, 1.0, rate)


def policy_and_q(agent: Agent, policy: Network, text: Text) -> PolicyAndQ:
    return agent.map(lambda agent, rows: agent.policy_and_q(policy, rows), text)


def pick(values: jax.Array, action: jax.Array) -> jax.Array:
    """values[..., action], for a small last axis."""
    return jnp.where(jnp.arange(values.shape[-1]) == action[..., None], values, 0).sum(axis=-1)


def entropy(log_policy: jax.Array) -> jax.Array:
    """float32[batch], in nats."""
    return -jnp.sum(jnp.exp(log_policy) * log_policy, axis=-1)


def acting_entropy(rollout: Rollout) -> jax.Array:
    """The entropy of the policy that acted, estimated from the actions that it sampled."""
    real = rollout.text.offered.any(axis=-1)
    return -jnp.sum(real * rollout.log_probability) / jnp.maximum(real.sum(), 1)
