"""Replay for sparse rewards: every transition, and a second buffer of the successes that surprised the critic."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax

from magellax.engine.agent import Agent, Network
from magellax.engine.buffers import Ring, weighted_draw, where_rows
from magellax.engine.learners.luck import Results, n_step_marks
from magellax.engine.learners.returns import (
    Transition,
    blank_steps,
    discounted_return,
    example_transition,
    extend,
    n_step_transitions,
)
from magellax.engine.optimizer import AdamState, OptimizerSettings, Schedule, adam_init
from magellax.engine.rollout import Rollout
from magellax.engine.settings import static, traced
from magellax.envs import Text

PRIORITY_FLOOR = 0.15  # a success is still replayed once the critic predicts it


def surprise(q: jax.Array, achieved: jax.Array) -> jax.Array:
    """Return the fraction of an achieved return that Q did not predict, in [0, 1]."""
    return jnp.clip(1 - q / jnp.maximum(achieved, 1e-9), 0, 1) * (achieved > 0)


def _priority(q: jax.Array, achieved: jax.Array) -> jax.Array:
    return surprise(q, achieved) + PRIORITY_FLOOR


def state_value(policy: Network, agent: Agent, text: Text) -> jax.Array:
    """float32[batch]: the policy's mean of Q."""
    log_policy, critic = agent.policy_and_q(policy, text)
    return jnp.sum(jnp.exp(log_policy) * jax.nn.sigmoid(critic), axis=-1)


def highest_q(critic: jax.Array, offered: jax.Array) -> jax.Array:
    return jnp.where(offered, jax.nn.sigmoid(critic), 0).max(axis=-1)


def imitation_weight(target: jax.Array, best_q: jax.Array, power: int) -> jax.Array:
    """An action is imitated in proportion to its return, and less if that fell short of the best Q."""
    return target * jnp.minimum(target / jnp.maximum(jax.lax.stop_gradient(best_q), 1e-6), 1) ** power


class Success(NamedTuple):
    """A transition that led to a reward."""

    transition: Transition
    achieved: jax.Array  # the discounted return that followed it
    priority: jax.Array
    marks: jax.Array | None = None  # of its steps, where luck is told from skill


class ReplayState(NamedTuple):
    online_offset: Network  # the online weights minus the policy, which is their Polyak average
    adam: AdamState
    waiting: Rollout  # the latest steps, whose returns are not yet known
    replay: Ring[Transition]
    successes: Ring[Success]
    results: Results | None = None

    def online(self, policy: Network) -> Network:
        return jax.tree.map(jnp.add, policy, self.online_offset)

    def tracked(self, policy: Network, online: Network, rate: jax.Array | float) -> tuple["ReplayState", Network]:
        """Move the policy toward new `online` weights at the Polyak `rate`."""
        policy = optax.incremental_update(online, policy, rate)
        return self._replace(online_offset=jax.tree.map(jnp.subtract, online, policy)), policy


class Replayed(NamedTuple):
    """A batch, of which the first rows are successes."""

    transitions: Transition
    achieved: jax.Array  # the return of a success, and otherwise 0
    slots: jax.Array  # a success's place in its buffer, and otherwise the buffer's capacity


class SuccessReplay(OptimizerSettings):
    """What `sil` and `rehearsal` share. Q is a sigmoid, so a rare success still has a large gradient."""

    batch_size: int = static(256)
    """Transitions replayed in one update."""
    replay_size: int = static(1_048_576)
    """The replay capacity. It is large because a good policy stops making the mistakes that the critic must see."""
    recent_size: int = static(65_536)
    """Half of the draws from replay are among this many newest transitions."""
    rehearsal_size: int = static(4096)
    """The capacity of the buffer of successful steps."""
    rehearsal_share: float = traced(0.28, high=1)
    """The share of each batch drawn from successful steps."""
    n_step: int = static(3, high=64)
    """Rewards summed before bootstrapping."""
    horizon: int = static(12, low=0, high=256)
    """A step is successful if a reward follows within n_step + horizon steps. Replay lags by about as many."""
    bootstrap_at_limit: bool = static(False)
    """Bootstrap on truncation by the step limit, instead of treating it as termination."""
    gamma: float = traced(0.8, high=1)
    """The discount."""
    target_rate: float = traced(0.08, high=1)
    """The Polyak rate at which the policy, also the target network, tracks the online weights."""
    weight_decay: float | None = traced(0.1)
    """AdamW's decay: each step shrinks the trained weights by this times the learning rate."""
    max_gradient_norm: float | None = traced(1.0, low=1e-9)
    """Larger gradients are scaled down to this norm."""
    schedule: Schedule = static("inverse-sqrt")
    """How the learning rate decays after the warm-up."""

    rehearses_luck: ClassVar[bool] = True  # replaying a gamble's wins, and not its losses, makes it look sure

    def init(self, policy: Network, rollout: Rollout) -> ReplayState:
        transition = example_transition(rollout)
        marks = None if self.rehearses_luck else jnp.zeros((self.n_step, 2), jnp.uint32)
        success = Success(transition, transition.reward, transition.reward, marks)
        return ReplayState(
            online_offset=jax.tree.map(jnp.zeros_like, policy),
            adam=adam_init(policy),
            waiting=blank_steps(rollout, self.n_step + self.horizon - 1),
            replay=Ring.empty(transition, self.replay_size),
            successes=Ring.empty(success, self.rehearsal_size),
            results=None if self.rehearses_luck else Results.empty(),
        )

    def q_values(self, critic: jax.Array) -> jax.Array:
        return jax.nn.sigmoid(critic)

    def replayed(self, state: ReplayState, rollout: Rollout, key: jax.Array) -> tuple[ReplayState, Replayed]:
        """Store the rollout, and draw a batch."""
        admit_key, replay_key, rehearse_key = jax.random.split(key, 3)
        state = self._store(state, rollout, admit_key)

        priority, marks = state.successes.rows.priority, state.successes.rows.marks
        if state.results is not None and marks is not None:  # a step may have proved to be a gamble since it entered
            priority *= ~state.results.lucky(marks)
        # Early on, a handful of successes must not fill their whole share of every batch.
        count = jnp.minimum(self.rehearsal_share * self.batch_size, jnp.count_nonzero(priority))
        rehearsed = jnp.arange(self.batch_size) < count
        slots = weighted_draw(rehearse_key, priority, self.batch_size)
        successes = state.successes.at(slots)
        reach = jnp.where(jnp.arange(self.batch_size) % 2, self.recent_size, self.replay_size)
        batch = where_rows(rehearsed, successes.transition, state.replay.sample_within(replay_key, reach))
        return state, Replayed(batch, rehearsed * successes.achieved, jnp.where(rehearsed, slots, self.rehearsal_size))

    def reprioritized(self, state: ReplayState, batch: Replayed, q: jax.Array) -> ReplayState:
        """Give the batch's successes the priority of their new `q`."""
        priority = state.successes.rows.priority.at[batch.slots].set(_priority(q, batch.achieved), mode="drop")
        return state._replace(successes=state.successes.replace(rows=state.successes.rows._replace(priority=priority)))

    def _store(self, state: ReplayState, rollout: Rollout, key: jax.Array) -> ReplayState:
        """Store steps whose returns are known. Each enters `successes` with probability `surprise` squared."""
        starts = len(rollout.action)
        window, waiting = extend(state.waiting, rollout)
        transitions, real = n_step_transitions(window, starts, self.n_step, self.gamma, self.bootstrap_at_limit)
        reward, done, gamma = window.outcome.reward, window.outcome.done, window.decay(self.gamma)
        achieved = discounted_return(reward, done, gamma, self.n_step + self.horizon, starts)[0].ravel()
        q = window.q[:starts].ravel()
        admitted = real & (jax.random.uniform(key, q.shape) < surprise(q, achieved) ** 2)
        results, marks = None, None
        if state.results is not None:
            results, marks = state.results.recorded(rollout), n_step_marks(window, starts, self.n_step)
            admitted &= ~results.lucky(marks)
        return state._replace(
            waiting=waiting,
            results=results,
            replay=state.replay.add(transitions, real),
            successes=state.successes.add(Success(transitions, achieved, _priority(q, achieved), marks), admitted),
        )
