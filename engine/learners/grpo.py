"""Group relative policy optimisation (arXiv 2402.03300), with the variants of DAPO, Dr. GRPO and GiGPO as settings."""

from typing import Any, Literal, NamedTuple, cast

import jax
import jax.numpy as jnp

from magellax.engine.agent import Agent, AgentSettings, Network
from magellax.engine.completions import Groups, Split, Turns, WritingAgent
from magellax.engine.learners.base import TRAINED, Passes
from magellax.engine.learners.returns import generalized_advantage
from magellax.engine.optimizer import AdamState, OptimizerSettings, adam_init, global_norm
from magellax.engine.rollout import RolloutSettings
from magellax.engine.script import Reading
from magellax.engine.settings import static, traced
from magellax.engine.text import goal_prompts
from magellax.envs import Environment
from magellax.envs.town import Town
from magellax.envs.written import Demonstrates, asks_once
from magellax.models import PAD, Sampling, Writes
from magellax.models.backbone import Weights

NO_EXAMPLES = "this task has no worked examples; give some as --supervised, or set learner.supervised_steps to 0"

_EPSILON = 1e-4  # added to a group's standard deviation, as in TRL
_MAX_PAIRS = 2**22  # of turns, that are compared at once


class Batch(NamedTuple):
    """Each array starts with [prompts]. A sequence is an episode or, under a window, one of its turns."""

    prompt: jax.Array  # phrase ids or, with a `reading`, tokens
    tokens: jax.Array  # int32[prompts, sequences, slots]: those that were written. All `PAD` where there is no reward
    log_probability: jax.Array
    advantage: jax.Array  # float32[prompts, group], or [prompts, group, turns]
    reading: Reading | None = None  # [prompts, sequences, ...]


class GRPOState(NamedTuple):
    adam: AdamState
    reference: Weights  # the adapters before the first update, for a KL term and for the gain over them
    waiting: Batch | None  # under dynamic sampling, the groups with a signal so far, and then blank ones


class GRPO(OptimizerSettings):
    """Learns from groups of written episodes: rollout.group_size for each of rollout.envs goals."""

    learning_rate: float = traced(1e-4)
    """Adam's rate. Its schedule counts updates."""
    max_gradient_norm: float | None = traced(1.0, low=1e-9)
    """Larger gradients are scaled down to this norm."""
    max_tokens: int = static(256, high=32_768)
    """An answer or an action is cut off at this length."""
    temperature: float = static(1.0, low=0.01, high=100)
    """The logits are divided by this, in sampling, training and evaluation."""
    top_k: int | None = static(None)
    """Sample only among this many of the likeliest tokens."""
    top_p: float = static(1.0, low=1e-6, high=1)
    """Sample only among the likeliest tokens that hold this much probability."""
    stop: tuple[str, ...] = static(())
    """Texts of one token each that also end a completion, as the model's own end of text does."""
    success_reward: float = static(1.0, low=-1e30, high=1e30)
    """The reward from which a completion counts as a success, for the curriculum and the metrics."""
    epochs: int = static(1, high=64)
    """Gradient steps on each batch. Clipping takes effect from the second."""
    clip: float = traced(0.2, high=1)
    """A token's probability ratio is clipped at 1 minus this and, without clip_high, at 1 plus this."""
    clip_high: float | None = traced(None)
    """The ratio's upper clip is 1 plus this. DAPO's is 0.28."""
    kl_weight: float | None = traced(None)
    """The weight of the KL divergence from the starting policy. 0 only logs it, and None saves its pass."""
    entropy_weight: float | None = traced(None)
    """The weight of a bonus for each reply's entropy, which keeps the policy exploring. It follows the schedule."""
    scale_advantages: bool = static(True)
    """Divide advantages by their group's standard deviation. Dr. GRPO does not."""
    mean_over: Literal["tokens", "completions", "max-tokens"] = static("tokens")
    """The loss is a mean over the batch's tokens (DAPO), over each completion's own (GRPO), or over max_tokens for each
    completion (Dr. GRPO)."""
    dynamic_sampling: bool = static(False)
    """Drop groups whose rewards are all equal, and step only once the rest fill a batch (DAPO)."""
    step_weight: float | None = traced(None)
    """Add this times a turn's advantage over its group's other turns with the same observation (GiGPO uses 1)."""
    step_discount: float = traced(0.95, high=1)
    """The discount of the returns that those advantages compare."""
    supervised_steps: int = static(0, low=0)
    """Gradient steps on the examples of --supervised, or on the task's own easiest, before any goal is drawn."""
    supervised_batch_size: int = static(64)
    """Examples in each of those steps."""
    supervised_learning_rate: float = traced(3e-3)
    """Their peak rate."""

    def wrap_agent(self, agent: Agent, env: Environment) -> Agent:
        if isinstance(env, Town):
            raise ValueError("grpo trains one agent in each episode, and a town has several; use another learner")
        if self.step_weight is not None and asks_once(env):
            raise ValueError("this task has one turn, so its steps are its episodes; leave learner.step_weight out")
        if self.step_weight is None and self.step_discount != GRPO.step_discount:
            raise ValueError("learner.step_discount is for the advantages of turns; give learner.step_weight too")
        if not isinstance(agent.backbone, Writes):
            raise ValueError("grpo needs a model that writes; use a Hugging Face model, or one such as decoder-tiny")
        stops = [*agent.backbone.end_tokens(), *(_single_token(agent, text) for text in self.stop)]
        if not stops:
            raise ValueError("the model's files name no eos_token, so no completion would end; give learner.stop")
        sampling = Sampling(self.max_tokens, self.temperature, self.top_k, self.top_p, tuple(stops))
        if agent.settings.replace(competence_layers=(), micro_batch=None) != AgentSettings(competence_layers=()):
            raise ValueError("an agent that writes has no critic; leave agent.critic and agent.critic_layers out")
        return WritingAgent(**vars(agent), sampling=sampling, success_reward=self.success_reward)

    def start(self, agent: Agent, env: Environment, policy: Network, key: jax.Array, examples: Any = None) -> Network:
        """Maximise the likelihood of worked answers, for a model that would otherwise never write a right one.

        They are the task's own, or `examples`: the tokens of prompts, and of their completions with a stop.
        """
        if not (steps := self.supervised_steps):
            return policy
        if examples is None and not isinstance(env, Demonstrates):
            raise ValueError(NO_EXAMPLES)
        writer, size, warmup = cast(WritingAgent, agent), self.supervised_batch_size, steps // 20
        optimizer = OptimizerSettings(
            self.supervised_learning_rate, 1.0, schedule="linear", warmup_updates=warmup, decay_updates=steps - warmup
        )
        batching = agent.batching if examples is None else writer.training_split(1).batching

        def batch(key: jax.Array) -> tuple[jax.Array, jax.Array]:
            if examples is not None:
                drawn = jax.random.choice(key, len(examples[0]), (size,), replace=size > len(examples[0]))
                return examples[0][drawn], examples[1][drawn]
            rows, answers = jax.vmap(cast(Demonstrates, env).example)(jax.random.split(key, size))
            tokens = jnp.pad(agent.lexicon.candidates(answers), ((0, 0), (0, 1)), constant_values=PAD)
            tokens = tokens.at[jnp.arange(size), (tokens != PAD).sum(axis=-1)].set(writer.sampling.stops[0])
            return agent.lexicon.prompt(goal_prompts(env, rows)), tokens

        def loss(adapters: Weights, batch: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
            found = writer.model.log_probabilities(
                agent.frozen, adapters, batch[0], batch[1][:, None], self.temperature
            )
            return -found.sum(axis=(1, 2)), None

        def train(step: jax.Array, carry: tuple[Weights, AdamState]) -> tuple[Weights, AdamState]:
            gradient = batching.mean_gradient(loss, carry[0], batch(jax.random.fold_in(key, step)))[1]
            return optimizer.descend(*carry, gradient, step)

        adapters, _ = jax.lax.fori_loop(0, steps, train, (policy.adapters, adam_init(policy.adapters)))
        return policy._replace(adapters=adapters)

    def init(self, policy: Network, rollout: Any) -> GRPOState:
        waiting = _blank(jax.eval_shape(self.batch, rollout)) if self.dynamic_sampling else None
        return GRPOState(adam_init(policy.adapters), policy.adapters, waiting)

    def q_values(self, critic: jax.Array) -> jax.Array:
        return critic

    def passes(self, rollout: RolloutSettings) -> Passes:
        completions = rollout.envs * rollout.steps
        return Passes(completions * (self.kl_weight is not None), completions * self.epochs)

    def update(
        self, state: GRPOState, agent: Agent, policy: Network, rollout: Any, updates: jax.Array, key: jax.Array
    ) -> tuple[GRPOState, Network, dict[str, jax.Array]]:
        def train(batch: Batch) -> Any:
            if self.entropy_weight is not None:  # only now, or dynamic sampling would find a signal in every group
                weight = self.entropy_weight * self.replace(learning_rate=1.0).rate(updates)
                batch = batch._replace(advantage=batch.advantage + weight * surprisal(batch))
            return self._train(state, cast(WritingAgent, agent), policy.adapters, batch, updates)

        batch = self.batch(rollout)
        if state.waiting is None:
            adapters, adam, scalars = train(batch)
        else:
            waiting, full = _topped_up(state.waiting, batch)
            unchanged = policy.adapters, state.adam, dict.fromkeys(self._logged(), jnp.zeros(()))
            adapters, adam, scalars = jax.lax.cond(full, train, lambda _: unchanged, waiting)
            scalars[TRAINED] = jnp.float32(full)
            state = state._replace(waiting=jax.tree.map(lambda *x: jnp.where(full, *x), _blank(batch), waiting))
        scalars |= _statistics(rollout, batch) | {"learning_rate": self.rate(updates)}
        return state._replace(adam=adam), policy._replace(adapters=adapters), scalars

    def batch(self, groups: Groups) -> Batch:
        groups = jax.tree.map(lambda x: x.swapaxes(0, 1), groups)
        advantage = group_advantages(groups.outcome.reward, groups.counted, scaled=self.scale_advantages)
        tokens = jnp.where(groups.counted[..., None], groups.action, PAD)
        if (turns := groups.turns) is None:
            return Batch(groups.text.prompt[:, 0], tokens, groups.log_probability, advantage)
        advantage = advantage[..., None]
        if self.step_weight is not None:
            advantage += self.step_weight * step_advantages(turns, self.step_discount, scaled=self.scale_advantages)
        reading = jax.tree.map(lambda x: x.reshape(len(x), -1, *x.shape[3:]), turns.reading)
        tokens, old = (x.reshape(*reading.tokens.shape[:2], -1) for x in (tokens, groups.log_probability))
        return Batch(turns.opening[:, 0], tokens, old, advantage * turns.played * groups.counted[..., None], reading)

    def gradient(
        self, agent: WritingAgent, adapters: Weights, batch: Batch, reference: jax.Array | None
    ) -> tuple[jax.Array, Weights, jax.Array]:
        """The loss, its gradient, and a token's mean KL from the `reference` log-probabilities, if there are any."""
        filled, split = batch.tokens != PAD, agent.training_split(batch.tokens.shape[1])
        share = len(filled) * split.parts * self._token_weights(batch)  # the batching takes a mean over parts

        def loss(adapters: Weights, rows: tuple[Batch, jax.Array, jax.Array | None]) -> tuple[jax.Array, jax.Array]:
            (prompt, tokens, old, advantage, reading), share, reference = rows
            new = agent.log_probabilities(adapters, prompt, tokens, reading)
            ratio = jnp.exp(new - old)
            clipped = jnp.clip(ratio, 1 - self.clip, 1 + (self.clip if self.clip_high is None else self.clip_high))
            losses, kl = -jnp.minimum(ratio * advantage, clipped * advantage), jnp.zeros_like(new)
            if reference is not None and self.kl_weight is not None:
                # The ratio makes the gradient that of the KL itself (arXiv 2512.02556), as in TRL.
                kl = ratio * (jnp.expm1(reference - new) - (reference - new))
                losses += self.kl_weight * kl
            return (share * losses).sum(axis=(1, 2)), kl.sum(axis=(1, 2))

        batching, batch = split.batching, _in_parts(batch, split)
        rows = batch, split.cut(share, 0), None if reference is None else split.cut(reference, 0)
        # A group with no signal adds nothing. Skipping it saves time if there are micro-batches to leave out.
        saves = len(batch.prompt) > batching.micro_batch or not batching.device.is_accelerator
        if reference is None and batching.mesh.size == 1 and saves:
            value, gradient, kl = batching.mean_gradient_of_some(loss, adapters, rows, _has_signal(batch))
        else:
            value, gradient, kl = batching.mean_gradient(loss, adapters, rows)
        return value, gradient, kl.sum() / jnp.maximum(filled.sum(), 1)

    def reference(self, agent: WritingAgent, adapters: Weights, batch: Batch) -> jax.Array:
        """The log-probabilities under other adapters. It needs no second model."""
        split = agent.training_split(group := batch.tokens.shape[1])
        found = split.batching.map(
            lambda rows: agent.log_probabilities(adapters, rows.prompt, rows.tokens, rows.reading),
            _in_parts(batch, split),
        )
        return split.join(found, group)

    def _train(self, state: GRPOState, agent: WritingAgent, adapters: Weights, batch: Batch, updates: jax.Array) -> Any:
        reference = None if self.kl_weight is None else self.reference(agent, state.reference, batch)

        def epoch(carry: tuple[Weights, AdamState], _: None) -> tuple[tuple[Weights, AdamState], dict[str, Any]]:
            value, gradient, kl = self.gradient(agent, carry[0], batch, reference)
            found = {"loss/policy": value, "gradient_norm": global_norm(gradient), "kl": kl}
            return self.descend(*carry, gradient, updates), {name: found[name] for name in self._logged()}

        (adapters, adam), scalars = jax.lax.scan(epoch, (adapters, state.adam), length=self.epochs)
        return adapters, adam, jax.tree.map(jnp.mean, scalars)

    def _logged(self) -> list[str]:
        return ["loss/policy", "gradient_norm", *["kl"] * (self.kl_weight is not None)]

    def _token_weights(self, batch: Batch) -> jax.Array:
        filled = batch.tokens.reshape(*batch.advantage.shape[:2], -1) != PAD  # by episode
        episodes = filled.any(axis=-1).sum()
        divisors = {
            "tokens": filled.sum(),
            "completions": episodes * filled.sum(axis=-1, keepdims=True),
            "max-tokens": episodes * filled.shape[-1],
        }
        return (filled / jnp.maximum(divisors[self.mean_over], 1)).reshape(batch.tokens.shape)


def group_advantages(reward: jax.Array, counted: jax.Array, *, scaled: bool) -> jax.Array:
    """Each reward [prompts, group] less its group's mean. One that is not `counted` gets 0, and changes no other."""
    count = counted.sum(axis=1, keepdims=True)
    # From the group's best, so that equal rewards give exactly 0, whatever their rounding.
    shifted = jnp.where(counted, reward - reward.max(axis=1, keepdims=True, where=counted, initial=-jnp.inf), 0)
    centred = counted * (shifted - shifted.sum(axis=1, keepdims=True) / jnp.maximum(count, 1))
    spread = jnp.sqrt(jnp.square(centred).sum(axis=1, keepdims=True) / jnp.maximum(count - 1, 1))
    return centred / (spread + _EPSILON) if scaled else centred


def step_advantages(turns: Turns, discount: float, *, scaled: bool) -> jax.Array:
    """GiGPO's (arXiv 2505.10978): each turn's return against those of its group that share its anchor."""
    reward = jnp.moveaxis(turns.reward, -1, 0)
    zeros = jnp.zeros_like(reward)
    returns = generalized_advantage(
        reward=reward, value=zeros, next_value=zeros, done=zeros > 0, gamma=discount, gae_lambda=1
    )

    def of_group(group: tuple[jax.Array, ...]) -> jax.Array:
        returns, anchor, played = map(jnp.ravel, group)
        alike = (anchor[:, None] == anchor) & played
        return group_advantages(jnp.broadcast_to(returns, alike.shape), alike, scaled=scaled).diagonal()

    groups, at_once = (
        (jnp.moveaxis(returns, 0, -1), turns.anchor, turns.played),
        _MAX_PAIRS // turns.reward[0].size ** 2,
    )
    return jax.lax.map(of_group, groups, batch_size=max(at_once, 1)).reshape(turns.reward.shape)


def surprisal(batch: Batch) -> jax.Array:
    """Each reply's negative log-probability less its group's mean, an advantage that gives the entropy's gradient."""
    shape = len(batch.prompt), batch.advantage[0].size, -1  # by reply
    written = (batch.tokens.reshape(shape) != PAD).any(axis=-1)
    found = group_advantages(-batch.log_probability.reshape(shape).sum(axis=-1), written, scaled=False)
    return found.reshape(batch.advantage.shape)


def _in_parts(batch: Batch, split: Split) -> Batch:
    """The batch as the model takes it, with an advantage for each token."""
    prompt, tokens, old, advantage, reading = batch
    advantage = jnp.repeat(advantage, tokens.size // advantage.size).reshape(tokens.shape)
    tokens, reading = jax.tree.map(lambda x: split.cut(x, PAD), (tokens, reading))
    return Batch(jnp.repeat(prompt, split.parts, axis=0), tokens, split.cut(old, 0), split.cut(advantage, 0), reading)


def _has_signal(batch: Batch) -> jax.Array:
    return batch.advantage.reshape(len(batch.prompt), -1).any(axis=1)


def _blank(batch: Batch) -> Batch:
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), batch)


def _topped_up(waiting: Batch, batch: Batch) -> tuple[Batch, jax.Array]:
    """Add the groups that have a signal, as far as there is room. Also say whether the batch is then full."""
    signal, held = _has_signal(batch), _has_signal(waiting).sum()
    place = jnp.where(signal, held + jnp.cumsum(signal) - 1, len(signal))
    added = jax.tree.map(lambda old, new: old.at[place].set(new, mode="drop"), waiting, batch)
    return added, held + signal.sum() >= len(signal)


def _statistics(groups: Groups, batch: Batch) -> dict[str, jax.Array]:
    lengths = (groups.action != PAD).sum(axis=-1)
    events = {"turns": groups.turns.played, **groups.turns.events} if groups.turns else {}
    return {name: flags.sum(axis=-1).mean() for name, flags in events.items()} | {
        "reward": groups.outcome.reward.sum() / jnp.maximum(groups.counted.sum(), 1),
        "entropy": groups.entropy.sum() / jnp.maximum(lengths.sum(), 1),
        "length": lengths.mean(),
        "cut_off": groups.outcome.truncated.mean(),
        "no_signal": 1 - _has_signal(batch).mean(),
    }


def _single_token(agent: Agent, text: str) -> int:
    tokens = agent.backbone.tokenizer.encode(text)
    if len(tokens) != 1 or tokens[0] == getattr(agent.backbone.tokenizer, "unknown", None):
        raise ValueError(f"each of learner.stop must be one token of this model, and {text!r} is not")
    return tokens[0]
