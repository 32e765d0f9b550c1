"""A backbone with its heads, reading an environment's phrase ids. Rollouts and updates share these passes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from magellax.engine.batching import Batching, Result
from magellax.engine.overflow import Sparse, map_exactly, mean_gradient_exactly
from magellax.engine.settings import static
from magellax.envs import Text
from magellax.models import Backbone, Lexicon
from magellax.models.backbone import Weights
from magellax.models.heads import Head

NOT_OFFERED = -1e9  # a logit with probability 0 that, unlike -inf, keeps p log p finite


class AgentSettings(struct.PyTreeNode):
    """The heads on the backbone, and how many rows pass through it at once."""

    critic: Literal["candidate", "pair"] = static("candidate")
    """Read Q from each candidate's state in the actor's own pass, or encode every prompt-action pair (the paper)."""
    critic_layers: tuple[int, ...] = static((64,))
    """The critic head's hidden layers (ReLU)."""
    competence_layers: tuple[int, ...] = static((128,))
    """The competence head's hidden layers (tanh)."""
    micro_batch: int | None = static(None)
    """The most states that one device passes through the model at once. It bounds memory and changes no result.
    None chooses it from the device and its memory."""


class Network(NamedTuple):
    """What trains: the policy's adapters with the critic head, or the estimator's with the competence head."""

    adapters: Weights
    head: Weights


class PolicyAndQ(NamedTuple):
    """Both are float32[batch, candidates]. What a caller leaves unused is never computed."""

    log_policy: jax.Array
    critic: jax.Array  # the head's raw output; the learner says what Q that stands for


class Agent(struct.PyTreeNode):
    """Everything about the model that does not train."""

    frozen: Weights
    lexicon: Lexicon
    settings: AgentSettings
    backbone: Backbone = static()
    batching: Batching = static()
    # The backbone with buffers sized for typical text, if it has such a form.
    packed: Any = struct.field(pytree_node=False, default=None, kw_only=True)
    # A cautious guess at the mean length of an episode. It only sizes buffers.
    episode_steps: float = struct.field(pytree_node=False, default=math.inf, kw_only=True)

    @property
    def critic_head(self) -> Head:
        return Head(self.settings.critic_layers, "relu")

    @property
    def competence_head(self) -> Head:
        return Head(self.settings.competence_layers, "tanh")

    def init_network(self, head: Head, key: jax.Array) -> Network:
        adapter_key, head_key = jax.random.split(key)
        head_weights = head.init(head_key, jnp.zeros((1, self.backbone.width)))
        return Network(self.backbone.init_adapters(self.frozen, adapter_key), head_weights)

    def prepared(self) -> "Agent":
        """The agent for a loop of many steps. Call it in the compiled program, before the loop."""
        return self if self.packed is None else self.replace(frozen=self.packed.prepared(self.frozen))

    def map(self, function: Callable[["Agent", Any], Result], batch: Any, sparse: Sparse | None = None) -> Result:
        """`function(agent, batch)` by the fastest exact route, for a function that treats each row by itself."""
        if self.packed is None:
            return self.batching.map(partial(function, self), batch)
        return map_exactly(self.batching, self.packed, self.backbone, self._on_backbone(function), batch, sparse)

    def mean_gradient(
        self, loss: Callable[["Agent", Weights, Any], tuple[jax.Array, Any]], weights: Weights, batch: Any
    ) -> tuple[jax.Array, Weights, Any]:
        """As `map`, for `Batching.mean_gradient` of `loss(agent, weights, batch)`."""
        if self.packed is None:
            return self.batching.mean_gradient(partial(loss, self), weights, batch)
        return mean_gradient_exactly(self.batching, self.packed, self.backbone, self._on_backbone(loss), weights, batch)

    def policy_and_q(self, policy: Network, text: Text) -> PolicyAndQ:
        if self.settings.critic == "pair":
            log_policy, hidden = self.log_policy(policy, text), self._embed_pairs(policy, text)
        else:
            scores, hidden = self.backbone.score(self.frozen, policy.adapters, *self.tokens(text))
            log_policy = _among_offered(scores, text)
        return PolicyAndQ(log_policy, _apply(self.critic_head, policy, hidden))

    def log_policy(self, policy: Network, text: Text) -> jax.Array:
        """`policy_and_q(...).log_policy`, by the backbone's cheaper `score_only` if it has one."""
        arguments = self.frozen, policy.adapters, *self.tokens(text)
        cheaper = getattr(self.backbone, "score_only", None)
        return _among_offered(cheaper(*arguments) if cheaper else self.backbone.score(*arguments).scores, text)

    def critic_of(self, policy: Network, text: Text, action: jax.Array) -> jax.Array:
        """float32[batch]: the critic's output for one action each, without paying for the other candidates."""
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
        # A candidate that is not on offer gets a blank prompt, which a backbone that packs tokens skips.
        prompts = (text.prompt[:, None] * text.offered[..., None]).reshape(batch * candidates, -1)
        return self.lexicon.pair(prompts, text.candidates.reshape(batch * candidates, -1))

    def _embed_pairs(self, policy: Network, text: Text) -> jax.Array:
        vectors = self.backbone.embed(self.frozen, policy.adapters, self.pair_tokens(text))
        return vectors.reshape(*text.offered.shape, -1)

    def _on_backbone(self, function: Callable[..., Result]) -> Callable[..., Result]:
        return lambda backbone, *arguments: function(self.replace(backbone=backbone, packed=None), *arguments)


def _among_offered(scores: jax.Array, text: Text) -> jax.Array:
    return jax.nn.log_softmax(jnp.where(text.offered, scores, NOT_OFFERED))


def _apply(head: Head, network: Network, hidden: jax.Array) -> jax.Array:
    return jnp.asarray(head.apply(network.head, hidden))
