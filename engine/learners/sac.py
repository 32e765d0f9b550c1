"""Discrete soft actor-critic, as MAGELLAN's agent uses it (SAC-GLAM)."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from magellax.engine.agent import Agent, Network
from magellax.engine.buffers import Ring
from magellax.engine.learners.base import TRAINED, Passes
from magellax.engine.learners.returns import (
    Targets,
    Transition,
    blank_steps,
    bootstrapped_target,
    example_transition,
    extend,
    n_step_transitions,
)
from magellax.engine.optimizer import AdamState, OptimizerSettings, adam_init, global_norm
from magellax.engine.rollout import Rollout, RolloutSettings, acting_entropy, entropy, pick
from magellax.engine.settings import static, traced
from magellax.envs import Text
from magellax.models.backbone import Weights


def soft_value(log_policy: jax.Array, q: jax.Array, alpha: jax.Array) -> jax.Array:
    """E_pi[Q - alpha log pi] over the last axis. The actor's loss is its negative."""
    return jnp.sum(jnp.exp(log_policy) * (q - alpha * log_policy), axis=-1)


def alpha_loss(log_alpha: jax.Array, log_policy: jax.Array, offered: jax.Array) -> jax.Array:
    """alpha (entropy - target). The paper's target, -log(candidates), is below any entropy, so alpha only falls."""
    return jnp.exp(log_alpha) * jnp.mean(entropy(log_policy) + jnp.log(jnp.maximum(offered.sum(axis=-1), 1)))


class _Losses(NamedTuple):
    critic: jax.Array
    actor: jax.Array
    log_policy: jax.Array  # [batch, candidates], for alpha's loss


class SACState(NamedTuple):
    target: Network
    log_alpha: jax.Array
    critic_adam: AdamState
    actor_adam: AdamState  # unused if the candidate critic trains the adapters: `critic_adam` then serves both losses
    alpha_adam: AdamState
    waiting: Rollout  # the latest steps, whose returns are not yet known
    replay: Ring[Transition]


class SAC(OptimizerSettings):
    """Discrete SAC, with the MAGELLAN paper's hyperparameters."""

    batch_size: int = static(256)
    """Transitions in one update."""
    replay_size: int = static(500_000)
    """Transitions kept."""
    n_step: int = static(3, high=64)
    """Rewards summed before bootstrapping."""
    bootstrap_at_limit: bool = static(False)
    """Bootstrap on truncation by the step limit, instead of treating it as termination."""
    actor_start: int = static(12)
    """The first update, counting from 1, that trains the actor and alpha."""
    gamma: float = traced(0.99, high=1)
    """The discount."""
    learning_rate: float = traced(1e-4)
    """Adam's rate, for the actor and the critic."""
    target_rate: float = traced(0.005, high=1)
    """The Polyak rate of the target critic."""
    initial_alpha: float = traced(math.exp(-3), low=1e-30)
    """The initial entropy temperature."""
    alpha_learning_rate: float = traced(1e-3)
    """Adam's rate for log alpha, which has no decay, schedule or clipping."""
    critic_trains_adapters: bool = static(True)
    """Whether the critic's loss trains the adapters as well as its head. In the authors' code it does not."""

    def init(self, policy: Network, rollout: Rollout) -> SACState:
        log_alpha = jnp.log(jnp.float32(self.initial_alpha))
        return SACState(
            target=policy,
            log_alpha=log_alpha,
            critic_adam=adam_init(self._critic_weights(policy)),
            actor_adam=adam_init(policy.adapters),
            alpha_adam=adam_init(log_alpha),
            waiting=blank_steps(_without_critic(rollout), self.n_step - 1),
            replay=Ring.empty(example_transition(rollout), self.replay_size),
        )

    def q_values(self, critic: jax.Array) -> jax.Array:
        return critic

    def passes(self, rollout: RolloutSettings) -> Passes:
        return Passes(2 * self.batch_size, self.batch_size, "taken" if self.critic_trains_adapters else "none")

    def update(
        self, state: SACState, agent: Agent, policy: Network, rollout: Rollout, updates: jax.Array, key: jax.Array
    ) -> tuple[SACState, Network, dict[str, jax.Array]]:
        window, waiting = extend(state.waiting, _without_critic(rollout))
        new = n_step_transitions(window, len(rollout.action), self.n_step, self.gamma, self.bootstrap_at_limit)
        state = state._replace(waiting=waiting, replay=state.replay.add(*new))
        batch = state.replay.sample(key, self.batch_size)
        alpha = jnp.exp(state.log_alpha)

        def next_value(agent: Agent, text: Text) -> jax.Array:
            return soft_value(agent.log_policy(policy, text), agent.policy_and_q(state.target, text).critic, alpha)

        target = bootstrapped_target(agent, next_value, batch, self.n_step, self.bootstrap_at_limit)
        train = self._train_sequentially if agent.settings.critic == "pair" else self._train_together
        state, policy, losses, norm = train(state, agent, policy, (batch.text, batch.action, target), updates)
        gradient = jax.grad(alpha_loss)(state.log_alpha, losses.log_policy, batch.text.offered)
        before = state.log_alpha, state.alpha_adam
        after = OptimizerSettings(self.alpha_learning_rate).descend(*before, gradient, updates)
        log_alpha, alpha_adam = optax.tree.where(self._trains_actor(state, updates), after, before)
        polyak = optax.incremental_update(policy, state.target, self.target_rate)
        scalars = {"loss/critic": losses.critic.mean(), "loss/actor": losses.actor.mean(), "alpha": jnp.exp(log_alpha)}
        scalars |= {"entropy": acting_entropy(rollout), "gradient_norm": norm, "learning_rate": self.rate(updates)}
        scalars[TRAINED] = jnp.float32(state.replay.size > 0)
        return state._replace(target=polyak, log_alpha=log_alpha, alpha_adam=alpha_adam), policy, scalars

    def _trains_actor(self, state: SACState, updates: jax.Array) -> jax.Array:
        """Callers select by this. A `lax.cond` would sync with the host at every update, to skip only a few."""
        return (state.replay.size > 0) & (updates + 1 >= self.actor_start)

    def _critic_weights(self, policy: Network) -> Weights:
        """Select the weights that the critic's loss trains."""
        return policy if self.critic_trains_adapters else policy.head

    def _with_critic_weights(self, policy: Network, weights: Weights) -> Network:
        return weights if self.critic_trains_adapters else policy._replace(head=weights)

    def _step_critic(
        self, state: SACState, policy: Network, gradient: Weights, updates: jax.Array
    ) -> tuple[SACState, Network]:
        weights, adam = self.descend(self._critic_weights(policy), state.critic_adam, gradient, updates)
        return state._replace(critic_adam=adam), self._with_critic_weights(policy, weights)

    def _step_actor(
        self, state: SACState, policy: Network, gradient: Weights, updates: jax.Array
    ) -> tuple[SACState, Network]:
        before = policy.adapters, state.actor_adam
        after = self.descend(*before, gradient, updates)
        adapters, adam = optax.tree.where(self._trains_actor(state, updates), after, before)
        return state._replace(actor_adam=adam), policy._replace(adapters=adapters)

    def _train_together(
        self, state: SACState, agent: Agent, policy: Network, rows: Targets, updates: jax.Array
    ) -> tuple[SACState, Network, _Losses, jax.Array]:
        """Update actor and critic from one gradient, as they share a forward pass."""
        has_data, acts = state.replay.size > 0, self._trains_actor(state, updates)

        def loss(agent: Agent, policy: Network, rows: Targets) -> tuple[jax.Array, _Losses]:
            text, action, target = rows
            forward = agent.policy_and_q if self.critic_trains_adapters else agent.policy_and_detached_q
            log_policy, q = forward(policy, text)
            critic = has_data * (pick(q, action) - target) ** 2
            actor = acts * -soft_value(log_policy, jax.lax.stop_gradient(q), jnp.exp(state.log_alpha))
            return critic + actor, _Losses(critic, actor, log_policy)

        _, gradient, losses = agent.mean_gradient(loss, policy, rows)
        state, policy = self._step_critic(state, policy, self._critic_weights(gradient), updates)
        if not self.critic_trains_adapters:
            state, policy = self._step_actor(state, policy, gradient.adapters, updates)
        return state, policy, losses, global_norm(gradient)

    def _train_sequentially(
        self, state: SACState, agent: Agent, policy: Network, rows: Targets, updates: jax.Array
    ) -> tuple[SACState, Network, _Losses, jax.Array]:
        """Update the critic, then the actor against it, each with its own Adam state, as the paper does."""
        has_data, acts = state.replay.size > 0, self._trains_actor(state, updates)

        def critic_loss(agent: Agent, weights: Weights, rows: Targets) -> tuple[jax.Array, None]:
            text, action, target = rows
            q = agent.critic_of(self._with_critic_weights(policy, weights), text, action)
            return has_data * (q - target) ** 2, None

        critic, critic_gradient, _ = agent.mean_gradient(critic_loss, self._critic_weights(policy), rows)
        state, policy = self._step_critic(state, policy, critic_gradient, updates)
        text = rows[0]

        def actor_loss(agent: Agent, adapters: Weights, text: Text) -> tuple[jax.Array, jax.Array]:
            log_policy = agent.log_policy(policy._replace(adapters=adapters), text)
            q = agent.policy_and_q(policy, text).critic
            return -soft_value(log_policy, q, jnp.exp(state.log_alpha)), log_policy

        actor, gradient, log_policy = agent.mean_gradient(actor_loss, policy.adapters, text)
        state, policy = self._step_actor(state, policy, gradient, updates)
        norm = jnp.hypot(global_norm(critic_gradient), acts * global_norm(gradient))
        return state, policy, _Losses(critic, jnp.where(acts, actor, 0), log_policy), norm


def _without_critic(rollout: Rollout) -> Rollout:
    """Zero Q and V, which SAC never reads, so that XLA drops the critic from the rollout."""
    unused = jnp.zeros(rollout.q.shape)
    return rollout._replace(q=unused, value=unused)
