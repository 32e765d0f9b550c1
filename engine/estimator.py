"""MAGELLAN's competence estimator: it predicts the policy's success on a goal, and keeps past weights for ALP."""

from typing import Any, Literal, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

from magellax.engine.agent import Agent, Network
from magellax.engine.buffers import Ring
from magellax.engine.optimizer import AdamState, OptimizerSettings, adam_init
from magellax.engine.settings import static
from magellax.models.backbone import Weights

REFRESH = "refresh"  # the profiler's scope for the work done every `refresh_every` updates


class Attempt(NamedTuple):
    prompt: jax.Array  # the goal's text, as phrase ids
    success: jax.Array


class EstimatorState(NamedTuple):
    network: Network
    adam: AdamState
    attempts: Ring[Attempt]
    queue: Network  # [queue_length, ...]: the weights at the latest refreshes, oldest first


class Estimator(OptimizerSettings):
    """How competence is learned from the outcomes of training episodes. The schedule counts its own steps."""

    adapters: Literal["separate", "shared", "policy", "frozen"] = static("separate")
    """The paper's ablation. A, separate: its own adapters. B, shared: the policy's, which both losses train.
    C, policy: the policy's, which only the policy's loss trains. D, frozen: the base model."""
    batch_size: int = static(64)
    """Episode outcomes per update."""
    memory: int = static(5000)
    """Outcomes kept. The sampling weight rises linearly from the oldest to the newest."""
    refresh_every: int = static(32)
    """Updates between refreshes. A refresh saves the weights and recomputes ALP."""
    queue_length: int = static(4, low=2, high=1024)
    """The number of saved weights. ALP compares the newest with the oldest."""
    warm_queue: bool = static(False)
    """Fill the whole queue at the first refresh. Otherwise the first ALP is the distance from an untrained 0.5."""

    @property
    def trains_adapters(self) -> bool:
        return self.adapters in ("separate", "shared")

    def init(
        self, agent: Agent, policy: Network, prompt: jax.Array, key: jax.Array, first: Network | None = None
    ) -> EstimatorState:
        network = self._with_shared_adapters(first or agent.init_network(agent.competence_head, key), policy)
        return EstimatorState(
            network=network,
            adam=adam_init(self._trained(network)),
            attempts=Ring.empty(Attempt(prompt, jnp.bool(False)), self.memory),
            queue=jax.tree.map(lambda x: jnp.repeat(x[None], self.queue_length, axis=0), network),
        )

    def update(
        self, state: EstimatorState, agent: Agent, policy: Network, attempts: Attempt, ended: jax.Array, key: jax.Array
    ) -> tuple[EstimatorState, Network, jax.Array]:
        """Store the `ended` attempts and take one gradient step. Return the state, the policy and the loss."""
        chex.assert_shape(attempts.success, ended.shape)
        stored = state.attempts.add(attempts, ended)
        network = self._with_shared_adapters(state.network, policy)

        def whole(trained: Weights) -> Network:
            return trained if self.trains_adapters else network._replace(head=trained)

        def loss(agent: Agent, trained: Weights, batch: Attempt) -> tuple[jax.Array, None]:
            logit = agent.competence_logit(whole(trained), batch.prompt)
            return (stored.size > 0) * optax.sigmoid_binary_cross_entropy(logit, batch.success.astype(float)), None

        trained = self._trained(network)
        value, gradient, _ = agent.mean_gradient(loss, trained, stored.sample_recent(key, self.batch_size))
        trained, adam = self.descend(trained, state.adam, gradient, state.adam.count)
        if self.adapters == "shared":
            policy = policy._replace(adapters=trained.adapters)
        return EstimatorState(whole(trained), adam, stored, state.queue), policy, value

    def update_often(
        self, state: EstimatorState, agent: Agent, policy: Network, attempts: Attempt, ended: jax.Array, key: jax.Array
    ) -> tuple[EstimatorState, Network, jax.Array]:
        """Run `update` on each row of attempts [updates, ...], and return the mean loss."""

        def once(carry: tuple[EstimatorState, Network], row: Any) -> tuple[tuple[EstimatorState, Network], jax.Array]:
            state, policy, loss = self.update(carry[0], agent, carry[1], *row)
            return (state, policy), loss

        rows = attempts, ended, jax.random.split(key, len(ended))
        (state, policy), losses = jax.lax.scan(once, (state, policy), rows)
        return state, policy, losses.mean()

    def enqueue(self, state: EstimatorState, due: jax.Array, first: jax.Array | bool = False) -> EstimatorState:
        """If `due`, push the current weights onto the queue and drop the oldest. `first` marks the first refresh."""

        def push(old: jax.Array, new: jax.Array) -> jax.Array:
            pushed = jnp.concatenate([old[1:], new[None]])
            return jnp.where(first, new, pushed) if self.warm_queue else pushed

        def shifted(queue: Network) -> Network:
            return jax.tree.map(push, queue, state.network)

        with jax.named_scope(REFRESH):
            return state._replace(queue=jax.lax.cond(due, shifted, lambda queue: queue, state.queue))

    def _with_shared_adapters(self, network: Network, policy: Network) -> Network:
        return network._replace(adapters=policy.adapters) if self.adapters in ("shared", "policy") else network

    def _trained(self, network: Network) -> Weights:
        return network if self.trains_adapters else network.head


def network_at(state: EstimatorState, old: jax.Array | bool) -> Network:
    """Return the current weights or, if `old`, the oldest in the queue."""
    return jax.tree.map(lambda now, queue: jnp.where(old, queue[0], now), state.network, state.queue)


def predict(agent: Agent, network: Network, prompts: jax.Array) -> jax.Array:
    """float32[goals]: competence on goals given as phrase ids [goals, slots]."""
    return jax.nn.sigmoid(agent.map(lambda agent, rows: agent.competence_logit(network, rows), prompts))


def describe(agent: Agent, network: Network, prompts: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return `predict` and the goal embeddings [goals, width]."""
    vectors = agent.map(lambda agent, rows: agent.embed(network, rows), prompts)
    return jax.nn.sigmoid(jnp.asarray(agent.competence_head.apply(network.head, vectors))), vectors
