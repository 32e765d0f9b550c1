"""An agent that writes its answers, and the groups of completions that it learns from."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple, cast

import jax
from flax import struct

from magellax.engine.agent import Agent, AgentSettings, Network
from magellax.engine.batching import Batching
from magellax.engine.settings import static
from magellax.envs import Outcome, Text
from magellax.models import PAD, Completions, Cost, Sampling, Writes
from magellax.models.backbone import Weights
from magellax.models.heads import Head

_TYPICAL_GROUP = 4  # for estimates of cost, as the agent is not told the rollout's size


class Groups(NamedTuple):
    """Completions, each a one-step episode. Every array starts with [group, prompts], as a rollout's [time, envs]."""

    text: Text
    action: jax.Array  # int32[..., max_tokens]: the tokens, with the one that stopped it, and then `PAD`
    log_probability: jax.Array  # float32[..., max_tokens]
    entropy: jax.Array  # float32[..., max_tokens]
    outcome: Outcome  # a completion that was cut off is truncated
    counted: jax.Array  # bool: False where there is no reward, and the outcome has 0


class WritingAgent(Agent):
    """It has no critic. Its micro-batches are counted in completions."""

    sampling: Sampling = static()
    success_reward: float = struct.field(pytree_node=False, default=1.0)
    # On an accelerator, the most completions in one loop of sampling. Its time hardly grows with their number.
    sampled_at_once: int | None = struct.field(pytree_node=False, default=None)

    @classmethod
    def of(cls, agent: Agent, sampling: Sampling, success_reward: float = 1.0) -> "WritingAgent":
        if agent.settings.replace(competence_layers=(), micro_batch=None) != AgentSettings(competence_layers=()):
            raise ValueError("an agent that writes has no critic; leave agent.critic and agent.critic_layers out")
        fields = {field.name: getattr(agent, field.name) for field in dataclasses.fields(Agent)}
        writer = cls(**fields, sampling=sampling, success_reward=success_reward)
        if agent.settings.micro_batch is not None:
            return writer
        device, prompt = agent.batching.device, agent.lexicon.prompt_length
        fit = partial(device.completion_batch, frozen_bytes=agent.frozen_bytes)
        trained = fit(activation_bytes=writer.policy_cost(prompt, 1).backward_bytes)
        sampled = fit(activation_bytes=writer.model.sampling_bytes(prompt + sampling.max_tokens)).backward
        return writer.replace(
            batching=agent.batching.sized(*trained), sampled_at_once=sampled if device.is_accelerator else None
        )

    @property
    def model(self) -> Writes:
        return cast(Writes, self.backbone)

    def init_network(self, head: Head, key: jax.Array) -> Network:
        if head == self.critic_head:
            return Network(self.backbone.init_adapters(self.frozen, key), None)
        return super().init_network(head, key)

    def policy_cost(self, prompt_tokens: int, candidates: int) -> Cost:
        return self.model.completion_cost(prompt_tokens, _TYPICAL_GROUP, self.sampling.max_tokens)

    def by_group(self, group: int) -> Batching:
        """The batching of rows that each hold a whole group."""
        size = self.batching.micro_batch
        return self.batching.sized(max(size // group, 1), max(size * self.batching.forward_factor // group, 1))

    def write(self, policy: Network, prompts: jax.Array, key: jax.Array, group: int) -> Completions:
        """Sample `group` completions of each of the prompts [prompts, slots], which are phrase ids."""

        def sample(rows: Any) -> Completions:
            tokens, keys = self.lexicon.prompt(rows[0]), jax.random.wrap_key_data(rows[1])
            return self.model.sample(self.frozen, policy.adapters, tokens, keys, group, self.sampling)

        prompts_at_once = self.sampled_at_once and max(self.sampled_at_once // group, 1)
        batching = self.batching.sized(prompts_at_once, prompts_at_once) if prompts_at_once else self.by_group(group)
        return batching.map(sample, (prompts, jax.random.key_data(jax.random.split(key, len(prompts)))))

    def log_probabilities(self, adapters: Weights, prompts: jax.Array, completions: jax.Array) -> jax.Array:
        """float32[prompts, group, tokens], at the temperature of sampling."""
        tokens = self.lexicon.prompt(prompts)
        return self.model.log_probabilities(self.frozen, adapters, tokens, completions, self.sampling.temperature)

    def text_of(self, tokens: Any) -> str:
        """Decode one completion on the host, without the token that stopped it."""
        kept = [token for token in tokens.tolist() if token != PAD and token not in self.sampling.stops]
        return self.backbone.tokenizer.decode(kept)  # type: ignore[attr-defined]
