"""Discrete soft actor-critic, as MAGELLAN's agent uses it (SAC-GLAM)."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct

from magellax.engine.agent import Agent, Network
from magellax.engine.buffers import Ring
from magellax.engine.learners.base import Passes
from magellax.engine.learners.returns import Transition, blank_steps, example_transition, extend, n_step_transitions
from magellax.engine.optimizer import AdamState, adam_init, adam_step
from magellax.engine.rollout import Rollout
from magellax.engine.settings import static, traced
from magellax.envs import Text


def soft_value(log_policy: jax.Array, q: jax.Array, alpha: jax.Array) -> jax.Array:
    """E_pi[Q - alpha log pi] over the last axis. The actor's loss is its negative."""
    return jnp.sum(jnp.exp(log_policy) * (q - alpha * log_policy), axis=-1)


def alpha_loss(log_alpha: jax.Array, log_policy: jax.Array, offered: jax.Array) -> jax.Array:
    """alpha (entropy - target). The paper's target, -log(candidates), is below any entropy, so alpha only falls."""
    entropy = -jnp.sum(jnp.exp(log_policy) * log_policy, axis=-1)
    return jnp.exp(log_alpha) * jnp.mean(entropy + jnp.log(jnp.maximum(offered.sum(axis=-1), 1)))


class SACState(NamedTuple):
    target: Network
    log_alpha: jax.Array
    critic_adam: AdamState
    actor_adam: AdamState
    alpha_adam: AdamState
    waiting: Rollout  # the latest steps, whose returns are not yet known
    replay: Ring[Transition]


class SAC(struct.PyTreeNode):
    """The paper's learner, with the paper's values."""

    batch_size: int = static(256)
    """Transitions in one update."""
    replay_size: int = static(500_000)
    """Transitions kept."""
    n_step: int = static(3, high=64)
    """Rewards summed before bootstrapping."""
    bootstrap_at_limit: bool = static(False)
    """Bootstrap where the step limit cut an episode short, instead of counting that as an ending."""
    actor_start: int = static(12)
    """The first update, counting from 1, that trains the actor and alpha."""
    gamma: float = traced(0.99, high=1)
    """The discount."""
    learning_rate: float = traced(1e-4)
    """Adam's rate, for the actor and the critic."""
    target_rate: float = traced(0.005, high=1)
    """How far the target critic moves toward the critic at each update."""
    initial_alpha: float = traced(math.exp(-3), low=1e-30)
    """The entropy bonus's first weight."""
    alpha_learning_rate: float = traced(1e-3)
    """Adam's rate for log alpha."""

    def init(self, policy: Network, rollout: Rollout) -> SACState:
        log_alpha = jnp.log(jnp.float32(self.initial_alpha))
        return SACState(
            target=policy,
            log_alpha=log_alpha,
            critic_adam=adam_init(policy),
            actor_adam=adam_init(policy.adapters),
            alpha_adam=adam_init(log_alpha),
            waiting=blank_steps(_without_critic(rollout), self.n_step - 1),
            replay=Ring.empty(example_transition(rollout), self.replay_size),
        )

    def q_values(self, critic: jax.Array) -> jax.Array:
        return critic

    def passes(self) -> Passes:
        return Passes(forward=2 * self.batch_size, backward=2 * self.batch_size)

    def update(
        self, state: SACState, agent: Agent, policy: Network, rollout: Rollout, updates: jax.Array, key: jax.Array
    ) -> tuple[SACState, Network, dict[str, jax.Array]]:
        window, waiting = extend(state.waiting, _without_critic(rollout))
        new = n_step_transitions(window, len(rollout.action), self.n_step, self.gamma, self.bootstrap_at_limit)
        state = state._replace(waiting=waiting, replay=state.replay.add(*new))
        batch = state.replay.sample(key, self.batch_size)
        has_data = state.replay.size > 0

        state, policy, critic_loss = self._train_critic(state, agent, policy, batch, has_data)
        state, policy, actor_loss = jax.lax.cond(
            has_data & (updates + 1 >= self.actor_start),
            lambda: self._train_actor(state, agent, policy, batch.text),
            lambda: (state, policy, jnp.zeros(())),
        )
        state = state._replace(target=optax.incremental_update(policy, state.target, self.target_rate))
        return state, policy, {"loss/critic": critic_loss, "loss/actor": actor_loss, "alpha": jnp.exp(state.log_alpha)}

    def _train_critic(
        self, state: SACState, agent: Agent, policy: Network, batch: Transition, has_data: jax.Array
    ) -> tuple[SACState, Network, jax.Array]:
        def next_value(text: Text) -> jax.Array:
            log_policy, q = agent.judge(policy, text).log_policy, agent.judge(state.target, text).critic
            return soft_value(log_policy, q, jnp.exp(state.log_alpha))

        def loss(policy: Network, rows: tuple[Text, jax.Array, jax.Array]) -> tuple[jax.Array, None]:
            text, action, target = rows
            return has_data * (agent.critic_of(policy, text, action) - target) ** 2, None

        target = batch.reward + batch.discount * agent.batching.map(next_value, batch.next_text)
        value, gradient, _ = agent.batching.mean_gradient(loss, policy, (batch.text, batch.action, target))
        policy, adam = adam_step(policy, state.critic_adam, gradient, self.learning_rate)
        return state._replace(critic_adam=adam), policy, value

    def _train_actor(
        self, state: SACState, agent: Agent, policy: Network, text: Text
    ) -> tuple[SACState, Network, jax.Array]:
        def loss(adapters: Network, text: Text) -> tuple[jax.Array, jax.Array]:
            log_policy, q = agent.judge(Network(adapters, policy.head), text)
            return -soft_value(log_policy, jax.lax.stop_gradient(q), jnp.exp(state.log_alpha)), log_policy

        value, gradient, log_policy = agent.batching.mean_gradient(loss, policy.adapters, text)
        adapters, actor_adam = adam_step(policy.adapters, state.actor_adam, gradient, self.learning_rate)
        alpha_gradient = jax.grad(alpha_loss)(state.log_alpha, log_policy, text.offered)
        log_alpha, alpha_adam = adam_step(state.log_alpha, state.alpha_adam, alpha_gradient, self.alpha_learning_rate)
        state = state._replace(actor_adam=actor_adam, log_alpha=log_alpha, alpha_adam=alpha_adam)
        return state, Network(adapters, policy.head), value


def _without_critic(rollout: Rollout) -> Rollout:
    """SAC needs no Q while acting. Dropping it lets the compiler skip the critic's passes in a rollout."""
    unused = jnp.zeros(rollout.q.shape)
    return rollout._replace(q=unused, value=unused)
