"""The model calls of a town's agents: choose among candidates, predict success, embed, and generate.

Every array has a leading [lives] axis. Blank prompts (dead or not thinking) are skipped.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from magellax.engine.agent import Agent, Network
from magellax.engine.collectors.base import Actor
from magellax.engine.rollout import pick
from magellax.envs import Text
from magellax.models import PAD
from magellax.models.pretrained import Pretrained, generate


class Decision(NamedTuple):
    """One choice, for the learner. A row with no candidates is padding."""

    text: Text
    action: jax.Array
    log_probability: jax.Array
    q: jax.Array
    value: jax.Array

    @classmethod
    def none(cls, prompt: jax.Array, candidates: np.ndarray) -> "Decision":
        nothing = jnp.zeros(len(prompt))
        text = Text(jnp.zeros_like(prompt), jnp.zeros((len(prompt), *candidates.shape[-2:]), jnp.int32))
        return cls(text, nothing.astype(jnp.int32), nothing, nothing, nothing)


class MindModel(NamedTuple):
    """The model calls that a town's agents make."""

    agent: Agent
    policy: Network
    estimator: Network
    q_values: Callable[[jax.Array], jax.Array]

    @classmethod
    def of(cls, actor: Actor) -> "MindModel":
        return cls(actor.agent, actor.policy, actor.estimator, actor.q_values)

    def choose(self, prompt: jax.Array, candidates: jax.Array, noise: jax.Array) -> Decision:
        """Sample among `candidates` [(lives,) count, slots] by the Gumbel-max trick. `noise` is [lives, >= count]."""
        wanted = prompt.any(axis=-1)
        text = Text(prompt, candidates * wanted[:, None, None])
        log_policy, critic = self.agent.batching.map_some(
            lambda rows: self.agent.policy_and_q(self.policy, rows), text, wanted
        )
        action, q = (
            jnp.argmax(log_policy + noise[:, : candidates.shape[-2]], axis=-1),
            self.q_values(critic) * wanted[:, None],
        )
        return Decision(text, action, pick(log_policy, action), pick(q, action), jnp.sum(jnp.exp(log_policy) * q, -1))

    def success_probability(self, prompt: jax.Array) -> jax.Array:
        """The competence head's probability that a life succeeds, given its present prompt."""
        agent = self.agent
        logit = agent.batching.map_some(
            lambda rows: agent.competence_logit(self.estimator, rows), prompt, prompt.any(-1)
        )
        return jax.nn.sigmoid(logit)

    def embed(self, text: jax.Array) -> jax.Array:
        """Return unit-norm embeddings, or 0 for a blank text."""
        vectors = self.agent.batching.map_some(
            lambda rows: self.agent.embed(self.policy, rows), text, text.any(axis=-1)
        )
        return vectors * jax.lax.rsqrt(jnp.sum(vectors**2, axis=-1, keepdims=True) + 1e-12)

    def write(self, prompt: jax.Array, tokens: int, first_id: int) -> jax.Array:
        """Decode greedily to the end of a line. Return token ids plus `first_id`, padded with 0."""
        agent, backbone = self.agent, self.agent.backbone
        assert isinstance(backbone, Pretrained)

        def continued(rows: jax.Array) -> jax.Array:
            prompts, stops = agent.lexicon.prompt(rows), backbone.tokenizer.line_ends
            written = generate(backbone, agent.frozen, self.policy.adapters, prompts, tokens, stops)
            return jnp.where(written == PAD, 0, first_id + written)

        return agent.batching.map_some(continued, prompt, prompt.any(axis=-1))
