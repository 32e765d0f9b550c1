"""The agent: a backbone with critic and competence heads. Rollouts and updates use the same forward passes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from magellax.engine.batching import DATA, MODEL, Batching, Result
from magellax.engine.overflow import Sparse, map_exactly, mean_gradient_exactly
from magellax.engine.settings import static
from magellax.envs import Text
from magellax.models import Backbone, Cost, Lexicon
from magellax.models.backbone import Weights
from magellax.models.heads import Head

NOT_OFFERED = -1e9  # a logit with probability 0 that, unlike -inf, keeps p log p finite


class AgentSettings(struct.PyTreeNode):
    """The critic and competence heads, and the micro-batch size."""

    critic: Literal["candidate", "pair"] = static("candidate")
    """candidate reads Q from the actor's forward pass. pair encodes each prompt-action pair, as the paper does."""
    critic_layers: tuple[int, ...] = static((64,))
    """The critic head's hidden layers (ReLU)."""
    competence_layers: tuple[int, ...] = static((128,))
    """The competence head's hidden layers (tanh)."""
    micro_batch: int | None = static(None)
    """The maximum number of states per forward pass on a device. It bounds memory, and changes only rounding.
    None chooses it from the device and its memory."""


class Network(NamedTuple):
    """Trainable weights: adapters and a head (the critic for a policy, competence for an estimator)."""

    adapters: Weights
    head: Weights


class PolicyAndQ(NamedTuple):
    """Both are float32[batch, candidates]. Under `jit`, an unused field is not computed."""

    log_policy: jax.Array
    critic: jax.Array  # the head's raw output; `Learner.q_values` converts it to Q


class Agent(struct.PyTreeNode):
    """The non-trainable parts of the model, and its forward passes."""

    has_critic: ClassVar[bool] = True  # whether the policy's head learns the value of goals

    frozen: Weights
    lexicon: Lexicon
    settings: AgentSettings
    backbone: Backbone = static()
    batching: Batching = static()
    # The backbone with packed token buffers, if it supports them. See `overflow.py`.
    packed: Any = struct.field(pytree_node=False, default=None, kw_only=True)
    # A high estimate of the mean episode length, used only to size buffers.
    episode_steps: float = struct.field(pytree_node=False, default=math.inf, kw_only=True)

    @property
    def critic_head(self) -> Head:
        return Head(self.settings.critic_layers, "relu")

    @property
    def competence_head(self) -> Head:
        return Head(self.settings.competence_layers, "tanh")

    @property
    def frozen_bytes(self) -> float:
        """The size of the frozen weights on one device."""
        whole = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(self.frozen))
        return whole / self.batching.size(MODEL)

    def policy_cost(self, prompt_tokens: int, candidates: int, following: int | None = None) -> Cost:
        """The backbone's cost for one decision, with so many tokens `following` its prompt, or the most."""
        each = self.lexicon.candidate_length if following is None else -(-following // candidates)
        return self.backbone.cost(prompt_tokens, candidates, each)

    def trained_at_once(self, steps: int) -> int:
        """The rows in one gradient pass, for a rollout of this many steps."""
        return self.batching.micro_batch

    def peak_bytes(self, envs: int, steps: int, trained: int, state_bytes: float) -> float:
        """Estimate one device's working memory for an update that trains on `trained` states of a rollout."""
        return min(self.batching.micro_batch, math.ceil(trained / self.batching.size(DATA))) * state_bytes

    def init_network(self, head: Head, key: jax.Array) -> Network:
        adapter_key, head_key = jax.random.split(key)
        head_weights = head.init(head_key, jnp.zeros((1, self.backbone.width)))
        return Network(self.backbone.init_adapters(self.frozen, adapter_key), head_weights)

    def prepared(self) -> "Agent":
        """Rearrange the frozen weights for faster passes. Call it under `jit`, before a loop of steps."""
        return self if self.packed is None else self.replace(frozen=self.packed.prepared(self.frozen))

    def map(self, function: Callable[["Agent", Any], Result], batch: Any, sparse: Sparse | None = None) -> Result:
        """Compute `function(agent, batch)` in micro-batches, packed if possible. Rows must be independent."""
        if self.packed is None:
            return self.batching.map(partial(function, self), batch)
        return map_exactly(self.batching, self.packed, self.backbone, self._on_backbone(function), batch, sparse)

    def mean_gradient(
        self, loss: Callable[["Agent", Weights, Any], tuple[jax.Array, Any]], weights: Weights, batch: Any
    ) -> tuple[jax.Array, Weights, Any]:
        """Compute `Batching.mean_gradient` of `loss(agent, weights, batch)`, packed if possible."""
        if self.packed is None:
            return self.batching.mean_gradient(partial(loss, self), weights, batch)
        return mean_gradient_exactly(self.batching, self.packed, self.backbone, self._on_backbone(loss), weights, batch)

    def policy_and_q(self, policy: Network, text: Text) -> PolicyAndQ:
        log_policy, hidden = self._policy_and_hidden(policy, text)
        return PolicyAndQ(log_policy, _apply(self.critic_head, policy, hidden))

    def policy_and_detached_q(self, policy: Network, text: Text) -> PolicyAndQ:
        """`policy_and_q`, except that the critic's gradient reaches only its head."""
        log_policy, hidden = self._policy_and_hidden(policy, text)
        return PolicyAndQ(log_policy, _apply(self.critic_head, policy, jax.lax.stop_gradient(hidden)))

    def log_policy(self, policy: Network, text: Text) -> jax.Array:
        """`policy_and_q(...).log_policy`, by the backbone's cheaper `score_only` if it has one."""
        arguments = self.frozen, policy.adapters, *self.tokens(text)
        cheaper = getattr(self.backbone, "score_only", None)
        return _masked_log_softmax(cheaper(*arguments) if cheaper else self.backbone.score(*arguments).scores, text)

    def critic_of(self, policy: Network, text: Text, action: jax.Array) -> jax.Array:
        """float32[batch]: the critic's output for `action`. The other candidates are not encoded."""
        taken = jnp.take_along_axis(text.candidates, action[:, None, None], axis=1)
        return self.policy_and_q(policy, Text(text.prompt, taken)).critic[:, 0]

    def embed(self, network: Network, prompt: jax.Array) -> jax.Array:
        return self.backbone.embed(self.frozen, network.adapters, self.lexicon.prompt(prompt))

    def competence_logit(self, estimator: Network, prompt: jax.Array) -> jax.Array:
        return _apply(self.competence_head, estimator, self.embed(estimator, prompt))

    def tokens(self, text: Text) -> tuple[jax.Array, jax.Array]:
        return self.lexicon.prompt(text.prompt), self.lexicon.candidates(text.candidates)

    def pair_tokens(self, text: Text) -> jax.Array:
        """int32[batch * candidates, tokens]: the prompt followed by each candidate."""
        batch, candidates, _ = text.candidates.shape
        # An unavailable candidate gets a blank prompt, which a packed backbone skips.
        prompts = (text.prompt[:, None] * text.offered[..., None]).reshape(batch * candidates, -1)
        return self.lexicon.pair(prompts, text.candidates.reshape(batch * candidates, -1))

    def _policy_and_hidden(self, policy: Network, text: Text) -> tuple[jax.Array, jax.Array]:
        if self.settings.critic == "pair":
            return self.log_policy(policy, text), self._embed_pairs(policy, text)
        scores, hidden = self.backbone.score(self.frozen, policy.adapters, *self.tokens(text))
        return _masked_log_softmax(scores, text), hidden

    def _embed_pairs(self, policy: Network, text: Text) -> jax.Array:
        vectors = self.backbone.embed(self.frozen, policy.adapters, self.pair_tokens(text))
        return vectors.reshape(*text.offered.shape, -1)

    def _on_backbone(self, function: Callable[..., Result]) -> Callable[..., Result]:
        return lambda backbone, *arguments: function(self.replace(backbone=backbone, packed=None), *arguments)


def _masked_log_softmax(scores: jax.Array, text: Text) -> jax.Array:
    return jax.nn.log_softmax(jnp.where(text.offered, scores, NOT_OFFERED))


def _apply(head: Head, network: Network, hidden: jax.Array) -> jax.Array:
    return jnp.asarray(head.apply(network.head, hidden))
