"""The default learner: advantage actor-critic with self-imitation learning (after Oh et al., 2018)."""

from functools import partial
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax

from magellax.engine.agent import Agent, Network
from magellax.engine.buffers import Rows, flattened
from magellax.engine.learners.base import Passes
from magellax.engine.learners.returns import Transition, bootstrap_text, rollout_advantage
from magellax.engine.learners.successes import ReplayState, SuccessReplay, highest_q, imitation_weight, state_value
from magellax.engine.optimizer import global_norm
from magellax.engine.rollout import Rollout, RolloutSettings, acting_entropy, entropy, pick
from magellax.engine.settings import static, traced
from magellax.envs import Text

IMITATION_POWER = 2
UNAVERAGED = 80  # updates in which the policy is the online weights, as a lag would slow its first discoveries


class Sample(NamedTuple):
    text: Text
    action: jax.Array
    target: jax.Array  # of Q
    advantage: jax.Array  # 0 for a replayed step
    fresh: jax.Array  # bool: it is from the rollout


class SIL(SuccessReplay):
    """Takes one policy-gradient step on each rollout, and in the same step imitates its successes, new and replayed."""

    batch_size: int = static(128)
    """Transitions replayed in one update, beside those of the rollout."""
    replay_size: int = static(262_144)
    """The replay capacity. It is large because a good policy stops making the mistakes that the critic must see."""
    recent_size: int = static(4096)
    """Half of the draws from replay are among this many newest transitions."""
    rehearsal_share: float = traced(0.55, high=1)
    """The share of the replayed transitions that are successful steps."""
    learning_rate: float = traced(4e-3)
    """Adam's peak rate."""
    decay_updates: float = traced(300.0, low=1)
    """Updates after the warm-up at which linear and cosine reach 0. inverse-sqrt is 1 / sqrt(1 + updates / this)."""
    target_rate: float = traced(0.08, high=1)
    """The Polyak rate at which the policy tracks the online weights falls from 1 to this, as 80 / updates."""
    gae_lambda: float = traced(0.8, high=1)
    """GAE's lambda: 0 is one-step TD, and 1 bootstraps only at the end of the rollout."""
    critic_weight: float = traced(1.2)
    """The weight of the critic's loss, relative to the policy gradient's."""
    imitation: float = traced(4.0)
    """The weight of imitating actions that did as well as the best Q promised."""
    entropy_weight: float = traced(0.012)
    """The coefficient of the entropy bonus."""

    rehearses_luck: ClassVar[bool] = False

    def passes(self, rollout: RolloutSettings) -> Passes:
        played = rollout.envs * rollout.steps
        last = played if self.bootstrap_at_limit else rollout.envs
        return Passes(forward=self.batch_size + last, backward=self.batch_size + played)

    def update(
        self, state: ReplayState, agent: Agent, policy: Network, rollout: Rollout, updates: jax.Array, key: jax.Array
    ) -> tuple[ReplayState, Network, dict[str, jax.Array]]:
        def loss(agent: Agent, online: Network, batch: Sample) -> tuple[jax.Array, tuple[jax.Array, ...]]:
            log_policy, critic = agent.policy_and_q(online, batch.text)
            actor_loss, critic_loss = self.losses(log_policy, critic, batch)
            q = jax.nn.sigmoid(pick(critic, batch.action))
            return actor_loss + self.critic_weight * critic_loss, (critic_loss, actor_loss, q)

        state, replayed = self.replayed(state, rollout, key)
        samples = self.samples(agent, policy, rollout, replayed.transitions)
        online = state.online(policy)
        _, gradient, (critic_loss, actor_loss, q) = agent.mean_gradient(loss, online, samples)
        online, adam = self.descend(online, state.adam, gradient, updates)
        rate = jnp.clip(UNAVERAGED / (updates + 1), self.target_rate, 1)
        state, policy = state._replace(adam=adam).tracked(policy, online, rate)

        real = samples.text.offered.any(axis=-1)  # an empty replay gives padding
        scalars = {"loss/critic": critic_loss.mean(where=real), "loss/actor": actor_loss.mean(where=real)}
        scalars |= {"entropy": acting_entropy(rollout), "gradient_norm": global_norm(gradient)}
        state = self.reprioritized(state, replayed, q[: self.batch_size])
        return state, policy, scalars | {"learning_rate": self.rate(updates)}

    def samples(self, agent: Agent, policy: Network, rollout: Rollout, replayed: Transition) -> Sample:
        """The replayed steps with their n-step returns, and then the rollout's with their lambda-returns."""
        count, following = len(replayed.action), flattened(bootstrap_text(rollout, self.bootstrap_at_limit))
        values = agent.map(partial(state_value, policy), _joined(replayed.next_text, following))
        advantage = rollout_advantage(rollout, values[count:], self.gamma, self.gae_lambda, self.bootstrap_at_limit)
        target, real = advantage + rollout.value, rollout.text.offered.any(axis=-1)
        advantage = (advantage - advantage.mean(where=real)) / (advantage.std(where=real) + 1e-3)
        fresh = flattened(Sample(rollout.text, rollout.action, target, advantage, real))
        target = replayed.reward + replayed.discount * values[:count]
        old = Sample(replayed.text, replayed.action, target, jnp.zeros(count), jnp.zeros(count, bool))
        samples = _joined(old, fresh)
        return samples._replace(target=jnp.clip(samples.target, 0, 1))

    def losses(self, log_policy: jax.Array, critic: jax.Array, batch: Sample) -> tuple[jax.Array, jax.Array]:
        """Return the actor's and the critic's loss for each step. A padding step has none."""
        best_q = highest_q(critic, batch.text.offered)
        weight = batch.advantage + self.imitation * imitation_weight(batch.target, best_q, IMITATION_POWER)
        actor = -weight * pick(log_policy, batch.action) - batch.fresh * self.entropy_weight * entropy(log_policy)
        real = batch.text.offered.any(axis=-1)
        return real * actor, real * optax.sigmoid_binary_cross_entropy(pick(critic, batch.action), batch.target)


def _joined(first: Rows, second: Rows) -> Rows:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), first, second)
