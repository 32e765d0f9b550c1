"""Episodic play: many environments step at once under the sampled policy, and reset to newly drawn goals."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from magellax.engine.agent import Agent
from magellax.engine.batching import Batching
from magellax.engine.buffers import flattened
from magellax.engine.collectors.base import Actor, Collector, Experience, GoalSource, Spec
from magellax.engine.curricula import Draws, Episodes
from magellax.engine.episodes import Played, play
from magellax.engine.estimator import Attempt
from magellax.engine.rollout import Rollout, RolloutSettings, pick, policy_and_q
from magellax.engine.text import first_text, goal_prompts, render
from magellax.envs import Environment, GoalSpace
from magellax.envs.auto_reset import step_and_reset

MIN_ENVS = 256  # for each device. With fewer, stepping them all on every device beats exchanging the results


class EnvBatch(NamedTuple):
    """The episodes in progress. Each array starts with [envs]."""

    states: Any
    draws: Draws
    steps: jax.Array
    advantage: jax.Array  # the sum so far of positive one-step advantages, which PLR scores goals by


_Stepped = tuple[EnvBatch, tuple[Rollout, Episodes]]


class Episodic(Collector):
    """Steps `rollout.envs` environments `rollout.steps` times for each update. Episodes carry on across updates."""

    def spec(self, env: Environment, agent: Agent, rollout: RolloutSettings, goals: GoalSpace) -> Spec:
        step = jax.eval_shape(partial(_one_transition, env), goals)
        batched = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((rollout.steps, rollout.envs, *x.shape[1:]), x.dtype), step
        )
        return Spec(batched, jax.ShapeDtypeStruct(step.text.prompt.shape[1:], step.text.prompt.dtype))

    def init(self, actor: Actor, source: GoalSource, key: jax.Array) -> EnvBatch:
        draw_key, reset_key = jax.random.split(key)
        return reset_batch(actor.env, source.goals, source.draw(draw_key, actor.rollout.envs), reset_key)

    def collect(self, state: EnvBatch, actor: Actor, source: GoalSource, key: jax.Array) -> tuple[EnvBatch, Experience]:
        draw_key, roll_key = jax.random.split(key)
        steps, envs = actor.rollout.steps, actor.rollout.envs
        draws = jax.tree.map(lambda x: x.reshape(steps, envs), source.draw(draw_key, steps * envs))
        state, rollout, episodes = roll_out(actor, state, source.goals, draws, roll_key)
        if not source.needs_advantage:
            # If the learner needs no Q while acting either, the compiler drops the critic's passes from the rollout.
            state, episodes = state._replace(advantage=jnp.zeros(envs)), episodes._replace(advantage=None)
        before, after = flattened((rollout.text.prompt, rollout.next_text.prompt))
        episodes = episodes._replace(news=actor.agent.lexicon.prompt(jnp.where(after != before, after, 0)))
        attempts = Attempt(goal_prompts(actor.env, source.goals.at(episodes.index)), episodes.success)
        return state, Experience(rollout, episodes, attempts, episodes.ended)

    def evaluate(self, actor: Actor, rows: jax.Array, key: jax.Array) -> Played:
        return play(actor.env, actor.agent, actor.policy, rows, key)

    def value(self, actor: Actor, rows: jax.Array) -> jax.Array:
        text = first_text(actor.env, rows)
        critic = policy_and_q(actor.agent, actor.policy, text).critic
        return jnp.where(text.offered, actor.q_values(critic), 0).max(axis=-1)


def reset_batch(env: Environment, goals: GoalSpace, draws: Draws, key: jax.Array) -> EnvBatch:
    count = len(draws.index)
    states = jax.vmap(env.reset)(goals.at(draws.index), jax.random.split(key, count))
    return EnvBatch(states, draws, jnp.zeros(count, jnp.int32), jnp.zeros(count))


def roll_out(
    actor: Actor, batch: EnvBatch, goals: GoalSpace, draws: Draws, key: jax.Array
) -> tuple[EnvBatch, Rollout, Episodes]:
    """Take one step for each row of draws[time, envs]. An episode that ends is followed by its column's draw."""
    env, agent = actor.env, actor.agent

    def step_envs(batching: Batching, envs: tuple[EnvBatch, Draws, jax.Array, jax.Array]) -> _Stepped:
        batch, next_draws, noise, keys = envs
        text = render(env, batch.states)
        log_policy, critic = policy_and_q(agent.replace(batching=batching), actor.policy, text)
        action = jnp.argmax(noise + log_policy, axis=-1)
        states, outcome, final = jax.vmap(lambda *episode: step_and_reset(env, *episode))(
            batch.states, action, goals.at(next_draws.index), jax.random.wrap_key_data(keys)
        )
        q = actor.q_values(critic)
        value = jnp.sum(jnp.exp(log_policy) * q, axis=-1)
        step = Rollout(text, action, pick(log_policy, action), pick(q, action), value, outcome, render(env, final))

        done, steps = outcome.done, batch.steps + 1
        advantage = batch.advantage + jnp.maximum(jnp.where(done, outcome.reward, step.q) - value, 0)
        index, expected, source = batch.draws
        ended = Episodes(done, index, expected, outcome.success, advantage / steps, outcome.reward, source)
        following = jax.tree.map(lambda new, old: jnp.where(done, new, old), next_draws, batch.draws)
        return EnvBatch(states, following, jnp.where(done, 0, steps), jnp.where(done, 0, advantage)), (step, ended)

    def one_step(batch: EnvBatch, inputs: tuple[Draws, jax.Array]) -> _Stepped:
        # Noise is drawn for all the environments at once, so that it does not depend on how they are sharded.
        next_draws, key = inputs
        action_key, env_key = jax.random.split(key)
        noise = jax.random.gumbel(action_key, choices)
        keys = jax.random.key_data(jax.random.split(env_key, len(noise)))
        return agent.batching.share(step_envs, (batch, next_draws, noise, keys), min_size=MIN_ENVS)

    choices = jax.eval_shape(partial(render, env), batch.states).candidates.shape[:2]  # [envs, candidates]
    stepped: _Stepped = jax.lax.scan(one_step, batch, (draws, jax.random.split(key, len(draws.index))))
    batch, (rollout, episodes) = stepped
    return batch, rollout, jax.tree.map(jnp.ravel, episodes)


@partial(jax.jit, static_argnames="env")  # for the cache of traces
def _one_transition(env: Environment, goals: GoalSpace) -> Rollout:
    """A batch of one, which has the shapes and dtypes of what `roll_out` gives and needs no model."""
    action, number, keys = jnp.zeros(1, jnp.int32), jnp.zeros(1), jax.random.split(jax.random.key(0), 1)
    states = jax.vmap(env.reset)(goals.at(action), keys)
    text = render(env, states)
    return Rollout(text, action, number, number, number, jax.vmap(env.step)(states, action, keys)[1], text)
