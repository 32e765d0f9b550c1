"""An agent that writes its answers, and the groups of completions that it learns from."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from magellax.engine.agent import Agent, Network
from magellax.engine.batching import DATA, Batching
from magellax.engine.script import Reading, Script
from magellax.engine.settings import Settings, static
from magellax.envs import Environment, Outcome, Text
from magellax.models import PAD, Completions, Converses, Cost, Sampling, Writes
from magellax.models.backbone import Weights
from magellax.models.device import FORWARD_FACTOR
from magellax.models.heads import Head

_SAMPLED_FACTOR = 8  # completions that are sampled at once, for each of a micro-batch that is set
_MAX_SAMPLED_TOKENS = 2**14  # in the completions of a prompt that must be sampled together


class GroupSettings(Settings):
    """The episodes that are written between updates. All but the first two settings are for those of many turns."""

    envs: int = static(32)
    """Goals drawn for each update."""
    group_size: int = static(8, low=2, high=4096)
    """Episodes of each goal, which share their start."""
    turns: int | None = static(None, high=4096)
    """The most turns in an episode. None is the environment's own limit."""
    window: int | None = static(None)
    """The model sees only the first message and this many of the latest turns. None shows it all."""
    thinking: int = static(0, low=0, high=32_768)
    """Tokens that the model may write before each action."""
    constrained: bool = static(False)
    """Limit the decoding of an action to those that are offered."""
    list_actions: Literal["always", "first", "never"] = static("always")
    """The messages that list the offered actions. Unless it is never, the first also has any instructions."""
    message_tokens: int = static(128, high=32_768)
    """In a Python game, an episode ends at an observation of more tokens than this, and counts as too_long."""
    episode_tokens: int = static(1024, high=1_048_576)
    """It also does once all that follows the first observation, or the window, might not fit in this many."""

    def turns_in(self, env: Environment) -> int:
        return self.turns or env.max_steps

    def env_steps(self, env: Environment) -> int:
        return self.envs * self.group_size * self.turns_in(env)


class Turns(NamedTuple):
    """What a learner needs of episodes of many turns."""

    opening: jax.Array  # int32[..., slots]: the tokens of the first message
    reading: Reading
    played: jax.Array  # bool[..., turns]
    reward: jax.Array  # float32[..., turns]
    anchor: jax.Array  # uint32[..., turns]: a hash of the observation before the reply
    events: dict[str, jax.Array]  # bool[..., turns], by the name of the metric that counts them


class Groups(NamedTuple):
    """Episodes of one reply or many. Every array starts with [group, prompts], as a rollout's [time, envs]."""

    text: Text
    action: jax.Array  # int32[..., turns * slots]: each reply's tokens, with the one that stopped it, and then `PAD`
    log_probability: jax.Array  # float32[..., turns * slots]
    entropy: jax.Array  # float32[..., turns * slots]
    outcome: Outcome  # of the whole episode, which is truncated if an answer or an action was cut off
    counted: jax.Array  # bool: False where there is no reward, and the outcome has 0
    turns: Turns | None = None  # None for a task that asks once


class Split(NamedTuple):
    """How groups go through the model: each in so many `parts`, and those in micro-batches."""

    parts: int
    size: int  # the completions in a part
    batching: Batching  # it counts parts

    def cut(self, x: jax.Array, fill: Any) -> jax.Array:
        """Turns [prompts, group, ...] into [prompts * parts, size, ...]."""
        padding = [(0, 0), (0, self.parts * self.size - x.shape[1])] + [(0, 0)] * (x.ndim - 2)
        return jnp.pad(x, padding, constant_values=fill).reshape(-1, self.size, *x.shape[2:])

    def join(self, x: jax.Array, group: int) -> jax.Array:
        return x.reshape(-1, self.parts * self.size, *x.shape[2:])[:, :group]


class WritingAgent(Agent):
    """An agent that samples its answers token by token. Its setting `micro_batch` counts sequences."""

    has_critic: ClassVar[bool] = False

    sampling: Sampling = static()
    success_reward: float = struct.field(pytree_node=False, default=1.0)
    script: Script | None = struct.field(pytree_node=False, default=None)  # if it takes many turns
    group: int = struct.field(pytree_node=False, default=1)  # the episodes that share a prompt, for estimates

    @property
    def prompt_tokens(self) -> int:
        return self.script.opening if self.script else self.lexicon.prompt_length

    @property
    def sequence_tokens(self) -> int:
        """The most that follow the prompt in a sequence."""
        return self.script.length if self.script else self.sampling.max_tokens

    @property
    def sequences(self) -> int:
        """Those that an episode is trained as."""
        return self.script.sequences if self.script else 1

    @property
    def model(self) -> Writes:
        return cast(Writes, self.backbone)

    def init_network(self, head: Head, key: jax.Array) -> Network:
        if head == self.critic_head:
            return Network(self.backbone.init_adapters(self.frozen, key), None)
        return super().init_network(head, key)

    def policy_cost(self, prompt_tokens: int, candidates: int, following: int | None = None) -> Cost:
        tokens = self.sequence_tokens if following is None else -(-following // self.sequences)
        cost = self.model.completion_cost(prompt_tokens, self.group * self.sequences, tokens)
        return Cost(self.sequences * cost.forward_flops, self.sequences * cost.backward_flops, cost.backward_bytes)

    def training_split(self, group: int) -> Split:
        """Fits the gradient into memory. A group that is too large is cut, and its prompt read once for each part."""
        most = self.settings.micro_batch or self.batching.device.completions(
            lambda count: self.batching.runs * self._training_bytes(count, min(count, group)), self.frozen_bytes
        )
        parts = -(-group // most)
        size = -(-group // parts)
        return Split(parts, size, self.batching.sized(most // size, most // size))

    def sampling_split(self, group: int) -> Split:
        """The parts do not depend on the device, as each has its own key. Conversations are not cut."""
        parts = 1 if self.script else -(-group // max(_MAX_SAMPLED_TOKENS // self.sampling.max_tokens, 1))
        size = -(-group // parts)
        most = self.batching.device.completions(
            lambda count: self.batching.runs * self._sampling_bytes(count, size), self.frozen_bytes, sampling=True
        )
        if self.settings.micro_batch:
            most = min(most, _SAMPLED_FACTOR * self.settings.micro_batch)
        return Split(parts, size, self.batching.sized(max(most // size, 1), max(most // size, 1)))

    def trained_at_once(self, steps: int) -> int:
        split = self.training_split(steps * self.sequences)
        return split.size * split.batching.micro_batch

    def peak_bytes(self, envs: int, steps: int, trained: int, state_bytes: float) -> float:
        """Estimates the working memory, on one device, of sampling `envs` groups of `steps` and training on them."""

        def held(split: Split, estimate: Callable[[int, int], float]) -> float:
            parts = min(split.batching.micro_batch, -(-envs * split.parts // self.batching.size(DATA)))
            return estimate(parts * split.size, split.size)

        training = held(self.training_split(steps * self.sequences), self._training_bytes)
        return max(training, held(self.sampling_split(steps), self._sampling_bytes))

    def write(self, policy: Network, prompts: jax.Array, key: jax.Array, group: int) -> Completions:
        """Sample `group` completions of each of the prompts [prompts, slots], which are phrase ids."""
        split = self.sampling_split(group)

        def sample(rows: Any) -> Completions:
            tokens, keys = self.lexicon.prompt(rows[0]), jax.random.wrap_key_data(rows[1])
            return self.model.sample(self.frozen, policy.adapters, tokens, keys, split.size, self.sampling)

        keys = jax.random.key_data(jax.random.split(key, len(prompts) * split.parts))
        written = split.batching.map(sample, (jnp.repeat(prompts, split.parts, axis=0), keys))
        return jax.tree.map(partial(split.join, group=group), written)

    def log_probabilities(
        self, adapters: Weights, prompts: jax.Array, written: jax.Array, reading: Reading | None = None
    ) -> jax.Array:
        """float32[prompts, sequences, tokens], at the temperature of sampling.

        The prompts are phrase ids or, with the `reading` of conversations, the tokens of their openings.
        """
        heat = self.sampling.temperature
        if reading is None or self.script is None:
            return self.model.log_probabilities(self.frozen, adapters, self.lexicon.prompt(prompts), written, heat)
        score, targets = cast(Converses, self.model).target_log_probabilities, self.script.targets(written, reading)
        found = score(self.frozen, adapters, prompts, reading.tokens, targets, heat)
        return jnp.concatenate(found, axis=-1).reshape(written.shape)

    def cut_off(self, tokens: Any) -> Any:
        """bool[...]: whether the answer, or any action, in an episode's tokens[..., turns * slots] did not end."""
        script = self.script
        last = tokens.reshape(*tokens.shape[:-1], script.turns if script else 1, -1)[..., -1]
        stops = np.array([PAD, *(script.action if script else self.sampling).stops], np.int32)
        return (last[..., None] != stops).all(axis=-1).any(axis=-1)

    def text_of(self, tokens: Any) -> str:
        """Decode one completion on the host, without the token that stopped it."""
        kept = [token for token in tokens.tolist() if token != PAD and token not in self.sampling.stops]
        return self.backbone.tokenizer.decode(kept)  # type: ignore[attr-defined]

    def _training_bytes(self, completions: int, group: int) -> float:
        tokens = self.sequence_tokens
        each = self.model.completion_cost(self.prompt_tokens, group, tokens).backward_bytes
        return completions * each + self._overhead_bytes(completions * tokens)

    def _sampling_bytes(self, completions: int, group: int) -> float:
        """Each prompt is read in a pass with no gradient, and then has a cache, as a completion has."""
        prompt, prompts = self.prompt_tokens, -(-completions // group)
        shared = self.model.sampling_bytes(prompt) + self.backbone.cost(prompt, 0, 0).backward_bytes / FORWARD_FACTOR
        own = self.model.sampling_bytes(self.script.reply if self.script else self.sampling.max_tokens)
        if self.script:  # each episode has a copy of the prompt's cache
            held = prompt + self.script.length
            own += self.model.sampling_bytes(held) + cast(Converses, self.model).reading_bytes(held, self.script.unread)
        return prompts * shared + completions * own + self._overhead_bytes(0)

    def _overhead_bytes(self, tokens: int) -> float:
        return self.model.overhead_bytes(tokens) if hasattr(self.model, "overhead_bytes") else 0


def writer(agent: Agent) -> WritingAgent:
    if not isinstance(agent, WritingAgent):
        raise ValueError("this task's answers are written, and the learner only chooses actions; use --learner grpo")
    return agent
