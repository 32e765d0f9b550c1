"""A learner that trains nothing: its chance of success on each group of goals follows a known curve."""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from magellax.engine.agent import NOT_OFFERED, Agent, Network, PolicyAndQ
from magellax.engine.learners.base import Passes
from magellax.engine.rollout import Rollout, RolloutSettings
from magellax.engine.settings import Settings, static
from magellax.envs import Environment, Text
from magellax.envs.simulated import Simulated
from magellax.models import Cost
from magellax.models.heads import Head

ONSET_SPACING = 10_000  # episodes between one group's onset and the next, unless the onsets are given
_LEARNED = 3  # time constants, after which a group is within 5% of its ceiling


class Clock(NamedTuple):
    episodes: jax.Array


class SimulatedLearner(Settings):
    """The success curves. Each setting has one value for all groups, or one for each, in the groups' order."""

    onset: tuple[int, ...] = static((), low=0)
    """The episode count at which a group starts to learn. If empty, groups start 10,000 apart."""
    speed: tuple[float, ...] = static((0.4,), low=1e-6)
    """The exponential rate, per 1,000 episodes, at which success approaches its ceiling."""
    ceiling: tuple[float, ...] = static((0.95,), low=0, high=1)
    """The asymptotic success rate."""
    forgetting: tuple[float, ...] = static((0.0,), low=0)
    """The exponential rate, per 1,000 episodes, at which success decays."""
    forgetting_onset: tuple[int, ...] = static((), low=0)
    """The episode count at which decay starts. If empty, once the group is within 5% of its ceiling."""

    def check(self, groups: tuple[str, ...]) -> None:
        for field in dataclasses.fields(self):
            values = getattr(self, field.name)
            if len(values) not in (1, len(groups)) and (values or field.default):
                raise ValueError(
                    f"learner.{field.name} has {len(values)} values for the groups {', '.join(groups)}; "
                    f"give one for all, or {len(groups)} in that order"
                )

    def onsets(self, groups: int) -> np.ndarray:
        return np.broadcast_to(np.array(self.onset or ONSET_SPACING * np.arange(groups), float), (groups,))

    def competence(self, episodes: jax.Array | int, groups: int) -> jax.Array:
        """float32[groups]: the chance of success once that many episodes have ended, whichever goals they drew."""
        onset = self.onsets(groups)
        speed = np.array(self.speed) / 1000
        decline = np.array(self.forgetting_onset or onset + _LEARNED / speed, float)
        learned = -jnp.expm1(-speed * jnp.maximum(episodes - onset, 0))
        retained = jnp.exp(-np.array(self.forgetting) / 1000 * jnp.maximum(episodes - decline, 0))
        return jnp.broadcast_to(np.array(self.ceiling) * learned * retained, (groups,))

    def init(self, policy: Network, rollout: Rollout) -> Clock:
        return Clock(jnp.int32(0))

    def q_values(self, critic: jax.Array) -> jax.Array:
        return critic

    def update(
        self, state: Clock, agent: Agent, policy: Network, rollout: Rollout, updates: jax.Array, key: jax.Array
    ) -> tuple[Clock, Network, dict[str, jax.Array]]:
        episodes = state.episodes + rollout.outcome.done.sum()
        return Clock(episodes), policy._replace(head=self.competence(episodes, len(policy.head))), {}

    def passes(self, rollout: RolloutSettings) -> Passes:
        return Passes(0, 0)

    def wrap_agent(self, agent: Agent, env: Environment) -> Agent:
        return SimulatedAgent(**vars(agent), env=env) if isinstance(env, Simulated) else agent


class SimulatedAgent(Agent):
    """An agent that acts without the model: `policy.head` holds each group's success rate. The estimator is real."""

    has_critic: ClassVar[bool] = False

    env: Simulated = static()

    def init_network(self, head: Head, key: jax.Array) -> Network:
        network = super().init_network(head, key)
        return network._replace(head=jnp.zeros(len(self.env.categories))) if head == self.critic_head else network

    def policy_cost(self, prompt_tokens: int, candidates: int, following: int | None = None) -> Cost:
        return super().policy_cost(prompt_tokens, candidates)._replace(forward_flops=0, backward_flops=0)

    def true_competence(self, policy: Network, prompt: jax.Array) -> jax.Array:
        """float32[batch]"""
        return (policy.head * self.env.reachable)[jax.vmap(self.env.category_shown)(prompt)]

    def log_policy(self, policy: Network, text: Text) -> jax.Array:
        chance = self.true_competence(policy, text.prompt)
        return jnp.maximum(jnp.log(jnp.stack([chance, 1 - chance], axis=-1)), NOT_OFFERED)

    def policy_and_q(self, policy: Network, text: Text) -> PolicyAndQ:
        log_policy = self.log_policy(policy, text)
        return PolicyAndQ(log_policy, jnp.broadcast_to(jnp.array([1.0, 0.0]), log_policy.shape))
