"""A supervised start on a task's worked examples, for a model that would otherwise never write a right answer."""

from typing import Any

import jax
import jax.numpy as jnp

from magellax.engine.completions import WritingAgent
from magellax.engine.optimizer import AdamW, adam_init
from magellax.engine.text import goal_prompts
from magellax.models import PAD
from magellax.models.backbone import Weights


def imitate_examples(
    agent: WritingAgent, env: Any, adapters: Weights, key: jax.Array, *, steps: int, batch_size: int, rate: float
) -> Weights:
    """Maximise the likelihood of the answers of an environment that `Demonstrates`. The rate falls linearly to 0."""
    optimizer = AdamW(rate, 1.0, schedule="linear", warmup_updates=steps // 20, decay_updates=steps - steps // 20)

    def loss(adapters: Weights, batch: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        return -agent.log_probabilities(adapters, batch[0], batch[1][:, None]).sum(axis=(1, 2)), None

    def train(step: jax.Array, carry: Any) -> Any:
        rows, answers = jax.vmap(env.example)(jax.random.split(jax.random.fold_in(key, step), batch_size))
        tokens = jnp.pad(agent.lexicon.candidates(answers), ((0, 0), (0, 1)), constant_values=PAD)
        tokens = tokens.at[jnp.arange(batch_size), (tokens != PAD).sum(axis=-1)].set(agent.sampling.stops[0])
        gradient = agent.batching.mean_gradient(loss, carry[0], (goal_prompts(env, rows), tokens))[1]
        return optimizer.step(carry[0], carry[1], gradient, step)

    return jax.lax.fori_loop(0, steps, train, (adapters, adam_init(adapters)))[0]
