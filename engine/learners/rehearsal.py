"""An off-policy actor-critic for sparse rewards, whose actor follows a softmax over Q."""

from functools import partial

import jax
import jax.numpy as jnp
import optax

from magellax.engine.agent import NOT_OFFERED, Agent, Network
from magellax.engine.learners.base import TRAINED, Passes
from magellax.engine.learners.returns import Targets, bootstrapped_target
from magellax.engine.learners.successes import ReplayState, SuccessReplay, highest_q, imitation_weight, state_value
from magellax.engine.optimizer import global_norm
from magellax.engine.rollout import Rollout, RolloutSettings, acting_entropy, pick
from magellax.engine.settings import traced

IMITATION_POWER = 8  # at a discount of 0.8, an action that wastes one step is imitated a sixth as much


class Rehearsal(SuccessReplay):
    """Actor-critic that learns only from replay, in which it rehearses its successes."""

    learning_rate: float = traced(2e-3)
    """Adam's peak rate."""
    critic_weight: float = traced(30.0)
    """The weight of the critic's loss, relative to the actor's."""
    sharpness: float = traced(1.5)
    """The actor's target is softmax(sharpness * log Q + Q / temperature). This term dominates at small Q."""
    temperature: float = traced(0.014, low=1e-6)
    """See sharpness. This term makes the policy near-greedy at large Q."""
    return_floor: float = traced(0.6, high=1)
    """The Q target of a replayed success is at least this fraction of its actual return."""
    imitation: float | None = traced(None)
    """The weight of imitating actions that did as well as the best Q promised. It keeps mastered goals mastered."""

    def passes(self, rollout: RolloutSettings) -> Passes:
        return Passes(forward=self.batch_size, backward=self.batch_size)

    def actor_loss(self, log_policy: jax.Array, critic: jax.Array, offered: jax.Array) -> jax.Array:
        """Cross-entropy to a softmax over Q, weighted by max Q so that hopeless states add little gradient."""
        critic = jax.lax.stop_gradient(critic)
        q = jnp.where(offered, jax.nn.sigmoid(critic), 0)
        preference = self.sharpness * jax.nn.log_sigmoid(critic) + q / self.temperature
        wanted = jax.nn.softmax(jnp.where(offered, preference, NOT_OFFERED))
        return -q.max(axis=-1) * jnp.sum(wanted * log_policy, axis=-1)

    def imitation_loss(self, log_probability: jax.Array, target: jax.Array, best_q: jax.Array) -> jax.Array:
        """The Q of an action that is no longer tried drifts, and the actor would follow it away from what works."""
        return -imitation_weight(target, best_q, IMITATION_POWER) * log_probability

    def update(
        self, state: ReplayState, agent: Agent, policy: Network, rollout: Rollout, updates: jax.Array, key: jax.Array
    ) -> tuple[ReplayState, Network, dict[str, jax.Array]]:
        def loss(agent: Agent, online: Network, rows: Targets) -> tuple[jax.Array, tuple[jax.Array, ...]]:
            text, action, target = rows
            log_policy, critic = agent.policy_and_q(online, text)
            taken = pick(critic, action)
            critic_loss = text.offered.any(axis=-1) * optax.sigmoid_binary_cross_entropy(taken, target)
            actor_loss = self.actor_loss(log_policy, critic, text.offered)
            if self.imitation is not None:
                best_q = highest_q(critic, text.offered)
                actor_loss += self.imitation * self.imitation_loss(pick(log_policy, action), target, best_q)
            return self.critic_weight * critic_loss + actor_loss, (critic_loss, actor_loss, jax.nn.sigmoid(taken))

        state, replayed = self.replayed(state, rollout, key)
        batch, next_value = replayed.transitions, partial(state_value, policy)
        target = jnp.clip(bootstrapped_target(agent, next_value, batch, self.n_step, self.bootstrap_at_limit), 0, 1)
        target = jnp.maximum(target, self.return_floor * replayed.achieved)
        online = state.online(policy)
        rows = batch.text, batch.action, target
        _, gradient, (critic_loss, actor_loss, q) = agent.mean_gradient(loss, online, rows)
        online, adam = self.descend(online, state.adam, gradient, updates)
        state, policy = state._replace(adam=adam).tracked(policy, online, self.target_rate)

        scalars = {"loss/critic": critic_loss.mean(), "loss/actor": actor_loss.mean()}
        scalars |= {"entropy": acting_entropy(rollout), "gradient_norm": global_norm(gradient)}
        scalars[TRAINED] = jnp.float32(state.replay.size > 0)
        return self.reprioritized(state, replayed, q), policy, scalars | {"learning_rate": self.rate(updates)}
