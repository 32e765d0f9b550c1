"""The default learner: off-policy actor-critic for sparse rewards, with prioritized replay of successes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from magellax.engine.agent import NOT_OFFERED, Agent, Network
from magellax.engine.buffers import Ring, weighted_draw, where_rows
from magellax.engine.learners.base import TRAINED, Passes
from magellax.engine.learners.returns import (
    Targets,
    Transition,
    blank_steps,
    bootstrapped_target,
    discounted_return,
    example_transition,
    extend,
    n_step_transitions,
)
from magellax.engine.optimizer import AdamState, OptimizerSettings, Schedule, adam_init, global_norm
from magellax.engine.rollout import Rollout, RolloutSettings, acting_entropy, pick
from magellax.engine.settings import static, traced
from magellax.envs import Text

PRIORITY_FLOOR = 0.15  # a success is still replayed once the critic predicts it
IMITATION_POWER = 8  # at a discount of 0.8, an action that wastes one step is imitated a sixth as much


def surprise(q: jax.Array, achieved: jax.Array) -> jax.Array:
    """Return the fraction of an achieved return that Q did not predict, in [0, 1]."""
    return jnp.clip(1 - q / jnp.maximum(achieved, 1e-9), 0, 1) * (achieved > 0)


def _priority(q: jax.Array, achieved: jax.Array) -> jax.Array:
    return surprise(q, achieved) + PRIORITY_FLOOR


class Success(NamedTuple):
    """A transition that led to a reward."""

    transition: Transition
    achieved: jax.Array  # the discounted return that followed it
    priority: jax.Array


class RehearsalState(NamedTuple):
    online_offset: Network  # the online weights minus the policy, which is their Polyak average
    adam: AdamState
    waiting: Rollout  # the latest steps, whose returns are not yet known
    replay: Ring[Transition]
    successes: Ring[Success]


class Rehearsal(OptimizerSettings):
    """Actor-critic that replays (rehearses) successes. Q is a sigmoid, so a rare success still has a large gradient."""

    batch_size: int = static(256)
    """Transitions in one update."""
    replay_size: int = static(1_048_576)
    """The replay capacity. It is large because a good policy stops making the mistakes that the critic must see."""
    recent_size: int = static(65_536)
    """Half of the draws from replay are among this many newest transitions."""
    rehearsal_size: int = static(4096)
    """The capacity of the buffer of successful steps."""
    n_step: int = static(3, high=64)
    """Rewards summed before bootstrapping."""
    horizon: int = static(12, low=0, high=256)
    """A step is successful if a reward follows within n_step + horizon steps. Replay lags by about as many."""
    bootstrap_at_limit: bool = static(False)
    """Bootstrap on truncation by the step limit, instead of treating it as termination."""
    gamma: float = traced(0.8, high=1)
    """The discount."""
    learning_rate: float = traced(2e-3)
    """Adam's peak rate."""
    weight_decay: float | None = traced(0.1)
    """AdamW's decay: each step shrinks the trained weights by this times the learning rate."""
    max_gradient_norm: float | None = traced(1.0, low=1e-9)
    """Larger gradients are scaled down to this norm."""
    target_rate: float = traced(0.08, high=1)
    """The Polyak rate at which the policy, also the target network, tracks the online weights."""
    critic_weight: float = traced(30.0)
    """The weight of the critic's loss, relative to the actor's."""
    sharpness: float = traced(1.5)
    """The actor's target is softmax(sharpness * log Q + Q / temperature). This term dominates at small Q."""
    temperature: float = traced(0.014, low=1e-6)
    """See sharpness. This term makes the policy near-greedy at large Q."""
    rehearsal_share: float = traced(0.28, high=1)
    """The share of each batch drawn from successful steps."""
    return_floor: float = traced(0.6, high=1)
    """The Q target of a replayed success is at least this fraction of its actual return."""
    schedule: Schedule = static("inverse-sqrt")
    """How the learning rate decays after the warm-up."""
    imitation: float | None = traced(None)
    """The weight of imitating actions that did as well as the best Q promised. It keeps mastered goals mastered."""

    def init(self, policy: Network, rollout: Rollout) -> RehearsalState:
        transition = example_transition(rollout)
        return RehearsalState(
            online_offset=jax.tree.map(jnp.zeros_like, policy),
            adam=adam_init(policy),
            waiting=blank_steps(rollout, self.n_step + self.horizon - 1),
            replay=Ring.empty(transition, self.replay_size),
            successes=Ring.empty(Success(transition, transition.reward, transition.reward), self.rehearsal_size),
        )

    def q_values(self, critic: jax.Array) -> jax.Array:
        return jax.nn.sigmoid(critic)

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
        kept_promise = jnp.minimum(target / jnp.maximum(jax.lax.stop_gradient(best_q), 1e-6), 1)
        return -target * kept_promise**IMITATION_POWER * log_probability

    def update(
        self, state: RehearsalState, agent: Agent, policy: Network, rollout: Rollout, updates: jax.Array, key: jax.Array
    ) -> tuple[RehearsalState, Network, dict[str, jax.Array]]:
        admit_key, replay_key, rehearse_key = jax.random.split(key, 3)
        state = self._store(state, rollout, admit_key)

        # Early on, a handful of successes must not fill a quarter of every batch.
        count = jnp.minimum(self.rehearsal_share * self.batch_size, state.successes.size)
        rehearsed = jnp.arange(self.batch_size) < count
        slots = weighted_draw(rehearse_key, state.successes.rows.priority, self.batch_size)
        successes = state.successes.at(slots)
        reach = jnp.where(jnp.arange(self.batch_size) % 2, self.recent_size, self.replay_size)
        batch = where_rows(rehearsed, successes.transition, state.replay.sample_within(replay_key, reach))

        def next_value(agent: Agent, text: Text) -> jax.Array:
            log_policy, critic = agent.policy_and_q(policy, text)
            return jnp.sum(jnp.exp(log_policy) * jax.nn.sigmoid(critic), axis=-1)

        def loss(agent: Agent, online: Network, rows: Targets) -> tuple[jax.Array, tuple[jax.Array, ...]]:
            text, action, target = rows
            log_policy, critic = agent.policy_and_q(online, text)
            taken = pick(critic, action)
            critic_loss = text.offered.any(axis=-1) * optax.sigmoid_binary_cross_entropy(taken, target)
            actor_loss = self.actor_loss(log_policy, critic, text.offered)
            if self.imitation is not None:
                best_q = jnp.where(text.offered, jax.nn.sigmoid(critic), 0).max(axis=-1)
                actor_loss += self.imitation * self.imitation_loss(pick(log_policy, action), target, best_q)
            return self.critic_weight * critic_loss + actor_loss, (critic_loss, actor_loss, jax.nn.sigmoid(taken))

        target = jnp.clip(bootstrapped_target(agent, next_value, batch, self.n_step, self.bootstrap_at_limit), 0, 1)
        target = jnp.maximum(target, rehearsed * self.return_floor * successes.achieved)
        online = jax.tree.map(jnp.add, policy, state.online_offset)
        rows = batch.text, batch.action, target
        _, gradient, (critic_loss, actor_loss, q) = agent.mean_gradient(loss, online, rows)
        online, adam = self.descend(online, state.adam, gradient, updates)
        policy = optax.incremental_update(online, policy, self.target_rate)

        slots = jnp.where(rehearsed, slots, self.rehearsal_size)
        priority = state.successes.rows.priority.at[slots].set(_priority(q, successes.achieved), mode="drop")
        state = state._replace(
            online_offset=jax.tree.map(jnp.subtract, online, policy),
            adam=adam,
            successes=state.successes.replace(rows=state.successes.rows._replace(priority=priority)),
        )
        scalars = {"loss/critic": critic_loss.mean(), "loss/actor": actor_loss.mean()}
        scalars |= {"entropy": acting_entropy(rollout), "gradient_norm": global_norm(gradient)}
        scalars[TRAINED] = jnp.float32(state.replay.size > 0)
        return state, policy, scalars | {"learning_rate": self.rate(updates)}

    def _store(self, state: RehearsalState, rollout: Rollout, key: jax.Array) -> RehearsalState:
        """Store steps whose returns are known. Each enters `successes` with probability `surprise` squared."""
        starts = len(rollout.action)
        window, waiting = extend(state.waiting, rollout)
        transitions, real = n_step_transitions(window, starts, self.n_step, self.gamma, self.bootstrap_at_limit)
        reward, done, gamma = window.outcome.reward, window.outcome.done, window.decay(self.gamma)
        achieved = discounted_return(reward, done, gamma, self.n_step + self.horizon, starts)[0].ravel()
        q = window.q[:starts].ravel()
        admitted = real & (jax.random.uniform(key, q.shape) < surprise(q, achieved) ** 2)
        return state._replace(
            waiting=waiting,
            replay=state.replay.add(transitions, real),
            successes=state.successes.add(Success(transitions, achieved, _priority(q, achieved)), admitted),
        )
