"""The model calls of a town's agents: choose among candidates, score progress, embed, and write.

Every array has a leading [lives] axis. Blank prompts (dead or not thinking) are skipped.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from magellax.engine.collectors.base import Actor
from magellax.engine.rollout import pick
from magellax.envs import Text
from magellax.envs.town.words import SCORES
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


def choose(actor: Actor, prompt: jax.Array, candidates: jax.Array | np.ndarray, noise: jax.Array) -> Decision:
    """Sample among `candidates` [(lives,) count, slots] by the Gumbel-max trick. `noise` is [lives, >= count]."""
    agent, wanted = actor.agent, prompt.any(axis=-1)
    text = Text(prompt, jnp.asarray(candidates) * wanted[:, None, None])
    log_policy, critic = agent.batching.map_some(partial(agent.policy_and_q, actor.policy), text, wanted)
    action = jnp.argmax(log_policy + noise[:, : candidates.shape[-2]], axis=-1)
    q = actor.q_values(critic) * wanted[:, None]
    return Decision(text, action, pick(log_policy, action), pick(q, action), jnp.sum(jnp.exp(log_policy) * q, -1))


def success_probability(actor: Actor, prompt: jax.Array) -> jax.Array:
    """The competence head's probability that a life succeeds, given its present prompt."""
    logit_of = partial(actor.agent.competence_logit, actor.estimator)
    return jax.nn.sigmoid(actor.agent.batching.map_some(logit_of, prompt, prompt.any(axis=-1)))


def score_of(chance: jax.Array, judged: str) -> jax.Array:
    """Map a probability to a score. A strategy's has five equal bins.

    A life's probability only rises, so with those an agent that survives half its episodes would never score low.
    There each point halves the risk: 2 starts at 1/2, 3 at 3/4, and 5 at 15/16.
    """
    points = jnp.arange(1, SCORES)
    return 1 + (1 - chance[:, None] <= (0.5**points if judged == "life" else points / SCORES)).sum(axis=1)


def embed(actor: Actor, text: jax.Array) -> jax.Array:
    """Return unit-norm embeddings, or 0 for a blank text."""
    vectors = actor.agent.batching.map_some(partial(actor.agent.embed, actor.policy), text, text.any(axis=-1))
    return vectors * jax.lax.rsqrt(jnp.sum(vectors**2, axis=-1, keepdims=True) + 1e-12)


def write(actor: Actor, prompt: jax.Array, tokens: int) -> jax.Array:
    """Decode greedily to the end of a line. A token's id follows the phrases' ids, and 0 pads."""
    agent, backbone = actor.agent, actor.agent.backbone
    assert isinstance(backbone, Pretrained)

    def continued(rows: jax.Array) -> jax.Array:
        prompts, stops = agent.lexicon.prompt(rows), backbone.tokenizer.line_ends
        written = generate(backbone, agent.frozen, actor.policy.adapters, prompts, tokens, stops)
        return jnp.where(written == PAD, 0, len(actor.env.phrases) + written)

    return agent.batching.map_some(continued, prompt, prompt.any(axis=-1))
