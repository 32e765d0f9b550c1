"""A run's arithmetic, memory and time, from shapes alone."""

import math
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from magellax.engine import Engine, RolloutSettings, TrainState
from magellax.engine.batching import DATA, RUNS
from magellax.engine.learners import SAC
from magellax.engine.step import state_without_losses
from magellax.engine.text import goal_prompts
from magellax.engine.tuning import count_candidates, policy_cost, random_play
from magellax.envs import Environment, GoalSpace
from magellax.experiments.config import RunConfig
from magellax.experiments.formatting import size_words
from magellax.models import Cost
from magellax.models.device import FORWARD_FACTOR
from magellax.models.heads import Head
from magellax.models.pretrained import PretrainedSettings

_PROCESS_BYTES = 1.8e9  # Python, JAX and the compiler at its peak
_DRAW_BYTES = 40  # for each sampled row: its random bits, its index and its weight


class _PassCosts(NamedTuple):
    """The cost of each model pass on one state, heads included."""

    actor: Cost  # scoring the candidates
    critic: Cost  # what the Q of one candidate adds to that
    estimator: Cost
    candidates: int


def step_flops(engine: Engine, goals: GoalSpace, prompt_tokens: int | None = None) -> float:
    """The model's matrix products in one step, 2 for a multiply-add, for prompts of this length or else the longest.

    Episodes that a curriculum plays to evaluate its goals are not counted.
    """
    actor, critic, estimator, candidates = _pass_costs(engine, goals, prompt_tokens)
    judged = actor.forward_flops + candidates * critic.forward_flops
    rollout = _decisions(engine, goals)
    played = rollout.envs * rollout.steps
    if isinstance(engine.learner, SAC) and engine.agent.settings.critic == "pair":
        # Here the actor and the critic are separate passes, and SAC asks for each only where it uses it.
        trained = critic.forward_flops + critic.backward_flops + actor.backward_flops
        policy = played * actor.forward_flops + engine.learner.batch_size * (2 * judged + trained)
    else:
        forward, backward, _ = engine.learner.passes(rollout)
        gradient = actor.backward_flops + candidates * critic.backward_flops
        policy = (played + forward + backward) * judged + backward * gradient
    refresh = _goals_scored(engine, goals) * estimator.forward_flops / engine.estimator.refresh_every
    return policy + engine.estimator.batch_size * (estimator.forward_flops + estimator.backward_flops) + refresh


class Memory(NamedTuple):
    """Bytes on one accelerator or, for CPU devices, on the host that they share."""

    frozen: float
    state: float
    activations: float
    process: float
    batches: float = 0  # the rows sampled for one update, which are gathered before they are cut into micro-batches

    def __str__(self) -> str:
        names = ("frozen weights", "state", "activations", "JAX itself", "batches")
        parts = (f"{name} {size_words(size)}" for name, size in zip(names, self, strict=True) if size)
        return f"{size_words(sum(self))} ({', '.join(parts)})"


def state_shapes(engine: Engine, goals: GoalSpace) -> TrainState:
    """Return a state's shapes without its loss metrics, which is much faster than `state_template`."""
    return jax.eval_shape(state_without_losses, engine, goals, np.uint32(0))


def estimate_memory(engine: Engine, goals: GoalSpace, template: TrainState, batch: int = 1) -> Memory:
    """Estimate the memory of `batch` runs in one program."""
    *_, estimator, candidates = _pass_costs(engine, goals, None)
    batching, policy = engine.agent.batching, policy_cost(engine.agent, engine.learner, candidates).backward_bytes

    def held(rows: int, each: float, micro_batches: int = 1) -> float:
        return min(micro_batches * batching.micro_batch, math.ceil(rows / batching.size(DATA))) * each

    spec = engine.collector.spec(engine.env, engine.agent, engine.rollout, goals)
    steps, envs = spec.rollout.action.shape[:2]
    trained = engine.learner.passes(RolloutSettings(envs, steps)).backward
    sampled = trained * tree_bytes(spec.rollout) / (steps * envs) + engine.estimator.batch_size * tree_bytes(
        spec.prompt
    )
    sampled += (trained + engine.estimator.batch_size) * _DRAW_BYTES
    activations = max(
        engine.agent.peak_bytes(envs, steps, trained, policy),
        held(engine.estimator.batch_size, estimator.backward_bytes),
        held(_goals_scored(engine, goals), estimator.backward_bytes / FORWARD_FACTOR, batching.forward_factor),
    )
    on_cpu = not batching.device.is_accelerator
    copies = len(batching.mesh.local_devices) if on_cpu else 1
    frozen = sum(
        math.prod(batching.frozen_sharding(leaf.shape).shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf in jax.tree.leaves(engine.agent.frozen)
    )
    stepped = batch // batching.size(RUNS)
    state = (batch + stepped) * tree_bytes(template)  # a step, a save or a batch holds a second copy
    activations, sampled = copies * stepped * activations, copies * stepped * sampled
    return Memory(copies * frozen, copies * state, activations, on_cpu * _PROCESS_BYTES, sampled)


def step_bytes(program: Any) -> int:
    """A compiled program's arguments and working memory on one device, as the compiler has laid them out."""
    memory = program.memory_analysis()
    return 0 if memory is None else int(memory.argument_size_in_bytes + memory.temp_size_in_bytes)


def check_fit(memory: Memory, limit: int | None, config: RunConfig, template: TrainState) -> None:
    """Refuse a run that cannot fit, naming the settings behind its largest parts."""
    if limit is None or sum(memory) <= limit:
        return
    pretrained = config.backbone if isinstance(config.backbone, PretrainedSettings) else None
    halve = ", or --backbone.dtype bfloat16" if pretrained and jax.default_backend() == "cpu" else ""
    halve += ", or more --devices to split it over" if jax.default_backend() != "cpu" else ""
    remat = ", or --backbone.remat True" if pretrained and not pretrained.remat else ""
    state = {
        "a lower --learner.replay-size or --rollout.envs": tree_bytes((template.learner, template.collector)),
        "a lower --estimator.memory, --estimator.queue-length or --backbone.lora-rank": tree_bytes(template.estimator),
        "smaller tables in the curriculum (--curriculum.*) or fewer watchers": tree_bytes(
            (template.curriculum, template.watchers)
        ),
    }
    smaller = "shorter prompts" if config.agent.micro_batch == 1 else "a lower --agent.micro-batch"
    remedies = {
        f"a smaller --model{halve}": memory.frozen,
        f"{smaller}{remat}": memory.activations,
        max(state, key=state.__getitem__): memory.state,
        "a lower --learner.batch-size or --estimator.batch-size": memory.batches,
    }
    largest = sorted(remedies, key=remedies.__getitem__, reverse=True)
    helpful = [remedy for remedy in largest if remedies[remedy] >= remedies[largest[0]] / 4]
    raise ValueError(f"this run needs about {memory}, and there is {size_words(limit)}; use {'; or '.join(helpful)}")


def usual_rate(config: RunConfig, peak: float) -> float:
    """The FLOP/s of a run on a CPU whose large matrix products reach `peak`. A small model gets less of that."""
    return peak * (0.6 if isinstance(config.backbone, PretrainedSettings) else 0.3)


def estimate_cpu_seconds(engine: Engine, goals: GoalSpace, config: RunConfig) -> float:
    """A rough time for the whole run, from the rate of a matrix product here and the length of random episodes."""
    prompts = jax.jit(lambda goals: goal_prompts(engine.env, goals.at(jnp.arange(64) % goals.size)))(goals)
    tokens = round(np.asarray(engine.agent.lexicon.lengths)[np.asarray(prompts)].sum(axis=-1).mean())
    length = random_episode_steps(engine.env, goals)
    return run_flops(engine, goals, config, tokens, length) / usual_rate(config, product_rate())


def random_episode_steps(env: Environment, goals: GoalSpace, episodes: int = 256) -> float:
    """The mean length of an episode under random actions."""
    return float(np.asarray(random_play(env, goals, episodes)[1]).sum(axis=1).mean())


def run_flops(
    engine: Engine, goals: GoalSpace, config: RunConfig, tokens: int | None = None, episode_steps: float | None = None
) -> float:
    """Count the FLOPs of training and evaluation. By default an episode takes half of `max_steps`."""
    steps = config.episodes * (episode_steps or engine.env.max_steps / 2)
    evaluated = (
        sum(config.evaluation.counts(engine.env).values()) * len(engine.env.categories) / config.evaluation.every
    )
    evaluated += sum(one.evaluation_rate(int(goals.size), len(engine.env.categories)) for one in engine.curricula)
    each_step = step_flops(engine, goals, tokens) / (
        _decisions(engine, goals).envs * engine.env_steps / engine.rollout.envs
    )
    return steps * (each_step + evaluated * _pass_costs(engine, goals, tokens).actor.forward_flops)


def _goals_scored(engine: Engine, goals: GoalSpace) -> int:
    return sum(curriculum.goals_scored(goals) for curriculum in engine.curricula)


def _decisions(engine: Engine, goals: GoalSpace) -> RolloutSettings:
    """The shape of the rollout that the learner is given."""
    steps, envs = engine.collector.spec(engine.env, engine.agent, engine.rollout, goals).rollout.action.shape[:2]
    return RolloutSettings(envs, steps)


def _pass_costs(engine: Engine, goals: GoalSpace, prompt_tokens: int | None) -> _PassCosts:
    env, agent = engine.env, engine.agent
    backbone, prompt, action = (
        agent.backbone,
        prompt_tokens or agent.lexicon.prompt_length,
        agent.lexicon.candidate_length,
    )
    candidates = count_candidates(env, goals)

    def with_head(cost: Cost, head: Head) -> Cost:
        flops = head.flops(backbone.width)
        return Cost(cost.forward_flops + flops, cost.backward_flops + 2 * flops, cost.backward_bytes)

    pair = backbone.cost(prompt + action, 0, 0) if agent.settings.critic == "pair" else Cost(0, 0, 0)
    if isinstance(engine.learner, SAC) and not engine.learner.critic_trains_adapters:
        pair = Cost(pair.forward_flops, 0, 0)
    embedding = backbone.cost(prompt, 0, 0)
    if not engine.estimator.trains_adapters:
        embedding = Cost(embedding.forward_flops, 0, 0)
    return _PassCosts(
        agent.policy_cost(prompt, candidates),
        with_head(pair, agent.critic_head),
        with_head(embedding, agent.competence_head),
        candidates,
    )


def product_rate(size: int = 1024) -> float:
    """FLOP/s of a float32 matrix product on the first device."""
    matrix, seconds = jnp.ones((size, size)), []
    for _ in range(4):
        started = time.perf_counter()
        (matrix @ matrix).block_until_ready()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)


def tree_bytes(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
