"""Tuning an agent for its device: the micro-batch size and the packed token buffers."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from magellax.engine.agent import Agent
from magellax.engine.batching import MODEL, RUNS
from magellax.engine.learners import Learner
from magellax.engine.rollout import RolloutSettings
from magellax.envs import Environment, GoalSpace, Text
from magellax.models.backbone import Cost
from magellax.models.pretrained import Pretrained

_SAMPLED_STATES = 1024


def tune(agent: Agent, learner: Learner, env: Environment, goals: GoalSpace | None, *, runs: int, pack: bool) -> Agent:
    """Tune the agent. `pack` needs text that comes from `env.render`."""
    if agent.batching.size(MODEL) > 1 and isinstance(agent.backbone, Pretrained) and agent.backbone.kernel == "cudnn":
        # JAX cannot partition cuDNN's call over split weights.
        agent = agent.replace(backbone=dataclasses.replace(agent.backbone, kernel="xla"))
    agent = agent.replace(batching=dataclasses.replace(agent.batching, runs=-(-runs // agent.batching.size(RUNS))))
    on_cpu = not agent.batching.device.is_accelerator
    if on_cpu and not isinstance(agent.backbone, Pretrained):
        return with_micro_batch(agent, Cost(0, 0, 0))
    goals = env.goal_space() if goals is None else goals
    agent = with_micro_batch(agent, state_cost(agent, learner, count_candidates(env, goals)))
    return with_packing(agent, env, goals) if pack and not on_cpu else agent


def state_cost(agent: Agent, learner: Learner, candidates: int) -> Cost:
    """Return the cost of scoring one state, with the peak memory of the learner's backward pass."""
    prompt, candidate = agent.lexicon.prompt_length, agent.lexicon.candidate_length
    cost = agent.policy_cost(prompt, candidates)
    if agent.settings.critic != "pair":
        return cost
    actor, pair = cost.backward_bytes, agent.backbone.cost(prompt + candidate, 0, 0).backward_bytes
    held = {"all": actor + candidates * pair, "taken": max(actor, pair), "none": actor}
    return cost._replace(backward_bytes=held[learner.passes(RolloutSettings()).pair_gradient])


def with_micro_batch(agent: Agent, state: Cost) -> Agent:
    """Choose the micro-batch size from the device and the cost of one state, unless it is set."""
    if agent.settings.micro_batch is not None:
        return agent
    batching = agent.batching
    sizes = batching.device.micro_batch(
        tokens=agent.lexicon.prompt_length,
        pretrained=isinstance(agent.backbone, Pretrained),
        flops=state.forward_flops,
        activation_bytes=state.backward_bytes * batching.runs,
        frozen_bytes=agent.frozen_bytes,
    )
    return agent.replace(batching=batching.sized(*sizes))


def with_packing(agent: Agent, env: Environment, goals: GoalSpace) -> Agent:
    """Add a packed backbone, sized on text from random actions, if the model supports packing."""
    if not isinstance(agent.backbone, Pretrained):
        return agent
    text, playing = jax.device_get(random_play(env, goals))
    chosen = np.random.default_rng(0).choice(np.flatnonzero(playing), _SAMPLED_STATES)
    prompt, candidates, pairs = _tokens(agent.replace(frozen=None), jax.tree.map(lambda x: _flat(x)[chosen], text))
    calls = [("score", prompt, candidates), ("score_only", prompt, candidates), ("embed", prompt, None)]
    calls += [("embed", pairs, None)] * (agent.settings.critic == "pair")
    steps = float(playing.sum(axis=1).mean() + env.max_steps) / 2  # a curriculum may come to favour the long tasks
    return agent.replace(packed=agent.backbone.packed_for(calls), episode_steps=steps)


@partial(jax.jit, static_argnames=("env", "episodes"))
def random_play(env: Environment, goals: GoalSpace, episodes: int = 256) -> tuple[Text, jax.Array]:
    """Take random actions. Return the text [episodes, steps], and a mask that is False after an episode ends."""

    def play(key: jax.Array) -> tuple[Text, jax.Array]:
        def step(carry: tuple[Any, jax.Array], key: jax.Array) -> tuple[Any, tuple[Text, jax.Array]]:
            (state, playing), (action_key, step_key) = carry, jax.random.split(key)
            text = env.render(state)
            action = jax.random.categorical(action_key, jnp.where(text.offered, 0.0, -jnp.inf))
            state, outcome = env.step(state, action, step_key)
            return (state, playing & ~outcome.done), (text, playing)

        keys = jax.random.split(key, env.max_steps + 2)
        start = env.reset(goals.at(jax.random.randint(keys[0], (), 0, goals.size)), keys[1])
        return jax.lax.scan(step, (start, jnp.bool(True)), keys[2:])[1]

    return jax.vmap(play)(jax.random.split(jax.random.key(0), episodes))


def count_candidates(env: Environment, goals: GoalSpace) -> int:
    """Count the rows of `Text.candidates`, including padding."""
    text = jax.eval_shape(lambda goals: env.render(env.reset(goals.at(jnp.int32(0)), jax.random.key(0))), goals)
    return text.candidates.shape[0]


@jax.jit
def _tokens(agent: Agent, text: Text) -> tuple[jax.Array, jax.Array, jax.Array]:
    return *agent.tokens(text), agent.pair_tokens(text)


def _flat(x: np.ndarray) -> np.ndarray:
    return x.reshape(-1, *x.shape[2:])
