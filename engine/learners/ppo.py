"""Proximal policy optimization (Schulman et al., 2017), the learner of GLAM."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from magellax.engine.agent import Agent, Network
from magellax.engine.buffers import flattened, true_first
from magellax.engine.learners.base import Passes
from magellax.engine.learners.returns import bootstrap_text, rollout_advantage
from magellax.engine.optimizer import AdamState, OptimizerSettings, adam_init, global_norm
from magellax.engine.rollout import Rollout, RolloutSettings, entropy, pick, policy_and_q
from magellax.engine.settings import static, traced
from magellax.envs import Text
from magellax.models.device import bounded_loop

_LOGGED = ("loss/actor", "loss/critic", "entropy", "approximate_kl", "clipped_share")


def clipped_loss(ratio: jax.Array, advantage: jax.Array, clip: float) -> jax.Array:
    """The negative of the clipped surrogate objective (eq. 7), for each step."""
    return -jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - clip, 1 + clip) * advantage)


class Sample(NamedTuple):
    text: Text
    action: jax.Array
    log_probability: jax.Array  # when the action was taken
    advantage: jax.Array
    target: jax.Array  # the lambda-return


class PPO(OptimizerSettings):
    """On-policy PPO with GAE. Advantages look at most rollout.steps ahead."""

    batch_size: int = static(256)
    """The maximum minibatch size. A rollout is split into equal minibatches."""
    epochs: int = static(4, high=1024)
    """Passes over each rollout."""
    bootstrap_at_limit: bool = static(False)
    """Bootstrap on truncation by the step limit, instead of treating it as termination."""
    normalize_advantages: bool = static(True)
    """Give each rollout's advantages mean 0 and variance 1."""
    gamma: float = traced(0.99, high=1)
    """The discount."""
    gae_lambda: float = traced(0.95, high=1)
    """GAE's lambda: 0 is one-step TD, and 1 bootstraps only at the end of the rollout."""
    clip: float = traced(0.2)
    """PPO's epsilon: the probability ratio is clipped to 1 +/- this."""
    critic_weight: float = traced(0.5)
    """The coefficient of the value loss."""
    entropy_weight: float = traced(0.01)
    """The coefficient of the entropy bonus."""
    max_gradient_norm: float | None = traced(0.5, low=1e-9)
    """Larger gradients are scaled down to this norm."""

    def init(self, policy: Network, rollout: Rollout) -> AdamState:
        return adam_init(policy)

    def q_values(self, critic: jax.Array) -> jax.Array:
        return critic

    def passes(self, rollout: RolloutSettings) -> Passes:
        played = rollout.envs * rollout.steps
        minibatches, size = self._minibatches(played)
        return Passes(played if self.bootstrap_at_limit else rollout.envs, self.epochs * minibatches * size)

    def update(
        self, state: AdamState, agent: Agent, policy: Network, rollout: Rollout, updates: jax.Array, key: jax.Array
    ) -> tuple[AdamState, Network, dict[str, jax.Array]]:
        samples = self.samples(agent, policy, rollout)
        real = samples.text.offered.any(axis=-1)  # padding steps offer no candidate, and are skipped
        count, (_, size) = real.sum(), self._minibatches(len(real))
        minibatches = -(-count // size)
        shuffles = jax.vmap(lambda key: jax.random.permutation(key, len(real)))(jax.random.split(key, self.epochs))
        shuffles = jnp.take_along_axis(shuffles, jax.vmap(true_first)(real[shuffles]), axis=1)

        def minibatch(number: jax.Array | int) -> Sample:
            # The last minibatch of an epoch wraps around to its first steps.
            rows = shuffles[number // minibatches, (number % minibatches * size + jnp.arange(size)) % count]
            return jax.tree.map(lambda x: x[rows], samples)

        def loss(agent: Agent, policy: Network, batch: Sample) -> tuple[jax.Array, dict[str, jax.Array]]:
            return self.loss(*agent.policy_and_q(policy, batch.text), batch)

        def descend(number: jax.Array, carry: tuple[Network, AdamState, dict]) -> tuple[Network, AdamState, dict]:
            policy, adam, sums = carry
            _, gradient, logged = agent.mean_gradient(loss, policy, minibatch(number))
            policy, adam = self.descend(policy, adam, gradient, updates)
            logged["gradient_norm"] = global_norm(gradient)
            return policy, adam, {name: sums[name] + logged[name].mean() for name in sums}

        steps, zeros = self.epochs * minibatches, dict.fromkeys((*_LOGGED, "gradient_norm"), 0.0)
        with bounded_loop(self.epochs * -(-len(real) // size)):
            policy, state, sums = jax.lax.fori_loop(0, steps, descend, (policy, state, zeros))
        means = {name: total / steps for name, total in sums.items()}
        return state, policy, means | {"learning_rate": self.rate(updates)}

    def samples(self, agent: Agent, policy: Network, rollout: Rollout) -> Sample:
        """The rollout's steps [time * envs], with their advantages."""
        log_policy, q = policy_and_q(agent, policy, flattened(bootstrap_text(rollout, self.bootstrap_at_limit)))
        values = jnp.sum(jnp.exp(log_policy) * q, axis=-1)
        advantage = rollout_advantage(rollout, values, self.gamma, self.gae_lambda, self.bootstrap_at_limit)
        target = advantage + rollout.value
        if self.normalize_advantages:
            real = rollout.text.offered.any(axis=-1)
            advantage = (advantage - advantage.mean(where=real)) / (advantage.std(where=real) + 1e-8)
        return flattened(Sample(rollout.text, rollout.action, rollout.log_probability, advantage, target))

    def loss(self, log_policy: jax.Array, q: jax.Array, batch: Sample) -> tuple[jax.Array, dict[str, jax.Array]]:
        """Return the per-step loss (eq. 9). The critic gives Q per candidate, and V is its mean under the policy."""
        log_ratio = pick(log_policy, batch.action) - batch.log_probability
        ratio = jnp.exp(log_ratio)
        actor = clipped_loss(ratio, batch.advantage, self.clip)
        critic = (pick(q, batch.action) - batch.target) ** 2
        bonus = entropy(log_policy)
        clipped = (jnp.abs(ratio - 1) > self.clip).astype(jnp.float32)
        logged = dict(zip(_LOGGED, (actor, critic, bonus, ratio - 1 - log_ratio, clipped), strict=True))
        return actor + self.critic_weight * critic - self.entropy_weight * bonus, logged

    def _minibatches(self, steps: int) -> tuple[int, int]:
        """Return the number of minibatches per epoch, and their size."""
        count = -(-steps // self.batch_size)
        return count, -(-steps // count)
