"""The estimate of a run's memory, arithmetic, time and disk, from shapes alone."""

import math
import timeit
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from magellax.engine import Engine, GroupSettings, RolloutSettings, TrainState
from magellax.engine.batching import DATA, RUNS
from magellax.engine.collectors.base import Spec
from magellax.engine.step import state_without_losses
from magellax.engine.tallies import Tokens
from magellax.engine.text import goal_prompts
from magellax.engine.tuning import count_candidates, state_cost
from magellax.envs import GoalSpace
from magellax.experiments.config import RunConfig
from magellax.experiments.config.choices import is_pretrained
from magellax.experiments.formatting import duration, size_words
from magellax.experiments.run.assembly import RunPlan, plan_run
from magellax.experiments.runtime import memory_limit
from magellax.models import Cost
from magellax.models.device import FORWARD_FACTOR, Device
from magellax.models.heads import Head

_PROCESS_BYTES = 1.8e9  # Python, JAX and the compiler at its peak
_DRAW_BYTES = 40  # for each sampled row: its random bits, its index and its weight


class Memory(NamedTuple):
    """Bytes on one accelerator or, for CPU devices, on the host that they share."""

    frozen: float
    state: float  # two copies, as a step, a save or a batch holds a second
    activations: float
    process: float
    batches: float  # the rows sampled for one update, which are gathered before they are cut into micro-batches

    @property
    def total(self) -> float:
        return sum(self)

    def __str__(self) -> str:
        names = ("frozen weights", "state", "activations", "JAX itself", "batches")
        parts = (f"{name} {size_words(size)}" for name, size in zip(names, self, strict=True) if size)
        return f"{size_words(self.total)} ({', '.join(parts)})"


@dataclass(frozen=True)
class CostEstimate:
    """What a planned run will cost. Its memory is for a batch of `runs` in one program, and all else for one run."""

    config: RunConfig
    engine: Engine  # the frozen weights may be shapes only
    goals: GoalSpace
    runs: int = 1

    @cached_property
    def state(self) -> TrainState:
        """A state's shapes without its loss metrics, which would take a trace of the whole step."""
        return jax.eval_shape(state_without_losses, self.engine, self.goals, np.uint32(0))

    @property
    def micro_batch(self) -> int:
        """The states or completions in one gradient pass on a device."""
        return self.engine.agent.trained_at_once(self._decisions.steps)

    @cached_property
    def memory(self) -> Memory:
        engine, agent, batching = self.engine, self.engine.agent, self.engine.agent.batching
        decisions, attempts = self._decisions, engine.estimator.batch_size
        passes = engine.learner.passes(decisions)

        def per_device(rows: int, micro_batch: int) -> int:
            return min(micro_batch, math.ceil(rows / batching.size(DATA)))

        state_bytes = state_cost(agent, engine.learner, self._candidates).backward_bytes
        goal_bytes = self._estimator_cost(agent.lexicon.prompt_length).backward_bytes
        forward_batch = batching.forward_factor * batching.micro_batch
        activations = max(
            agent.peak_bytes(decisions.envs, decisions.steps, passes.backward, state_bytes),
            per_device(attempts, batching.micro_batch) * goal_bytes,
            per_device(self._goals_scored, forward_batch) * goal_bytes / FORWARD_FACTOR,
        )
        activations += 2 * _bytes(self.state.policy)  # a micro-batch's gradient, and the sum of them
        decision_bytes = _bytes(self._spec.rollout) / (decisions.envs * decisions.steps)
        sampled = passes.backward * (decision_bytes + _DRAW_BYTES)
        sampled += attempts * (_bytes(self._spec.prompt) + _DRAW_BYTES)
        frozen = sum(
            math.prod(batching.frozen_sharding(leaf.shape).shard_shape(leaf.shape)) * leaf.dtype.itemsize
            for leaf in jax.tree.leaves(agent.frozen)
        )
        copies = len(batching.mesh.local_devices) if self._on_cpu else 1
        stepped = self.runs // batching.size(RUNS)
        return Memory(
            frozen=copies * frozen,
            state=copies * (self.runs + stepped) * _bytes(self.state),
            activations=copies * stepped * activations,
            process=_PROCESS_BYTES if self._on_cpu else 0,
            batches=copies * stepped * sampled,
        )

    def check_fit(self, limit: int | None) -> None:
        """Refuse a run that needs over `limit` bytes, naming the settings behind its largest parts."""
        memory, state, config = self.memory, self.state, self.config
        if limit is None or memory.total <= limit:
            return
        model = "a smaller --model"
        micro_batch = "shorter prompts" if config.agent.micro_batch == 1 else "a lower --agent.micro-batch"
        if not self._on_cpu:
            model += ", or more --devices to split it over"
        elif is_pretrained(config.model):
            model += ", or --backbone.dtype bfloat16"
        if not getattr(config.backbone, "remat", True):
            micro_batch += ", or --backbone.remat True"
        buffers = {
            "a lower --learner.replay-size or --rollout.envs": (state.learner, state.collector),
            "a lower --estimator.memory, --estimator.queue-length or --backbone.lora-rank": state.estimator,
            "smaller tables in the curriculum (--curriculum.*) or fewer watchers": (state.curriculum, state.watchers),
        }
        remedies = [
            (memory.frozen, model),
            (memory.activations, micro_batch),
            (memory.state, max(buffers, key=lambda remedy: _bytes(buffers[remedy]))),
            (memory.batches, "a lower --learner.batch-size or --estimator.batch-size"),
        ]
        helpful = "; or ".join(text for size, text in sorted(remedies, reverse=True) if size >= max(remedies)[0] / 4)
        raise ValueError(f"this run needs about {memory}, and there is {size_words(limit)}; use {helpful}")

    def work(self, counted: Tokens, updates: int) -> dict[str, float]:
        """The metrics `tokens` and `flops` after so many updates. The FLOPs are those of texts of the mean length."""
        sums = counted.per_update()
        prompt, following = (total / (self._decisions.envs * self._decisions.steps) for total in sums)
        # A backbone prices whole tokens. Rounding would let the total fall as a mean drifts.
        flops = sum(
            share * other * self.update_flops(max(tokens, 1), more)
            for tokens, share in _between(prompt)
            for more, other in _between(following)
        )
        return {"tokens": round(updates * sum(sums)), "flops": float(f"{updates * flops:.6g}")}

    @cached_property
    def parameters(self) -> dict[str, int]:
        """The policy's, for the summary. The estimator's own are left out."""
        agent = self.engine.agent
        frozen = getattr(agent.backbone, "fixed", lambda frozen: frozen)(agent.frozen)
        return {"trained_parameters": _floats(self.state.policy), "frozen_parameters": _floats(frozen)}

    def update_flops(self, prompt_tokens: int | None = None, following: int | None = None) -> float:
        """The model's matrix products in one update, 2 for a multiply-add, for texts of these lengths or the longest.

        Evaluations are not counted, nor are episodes that a curriculum plays to evaluate its goals.
        """
        engine, agent, candidates = self.engine, self.engine.agent, self._candidates
        tokens = prompt_tokens or agent.lexicon.prompt_length
        played, passes = self._decisions.envs * self._decisions.steps, engine.learner.passes(self._decisions)

        actor, has_pairs = agent.policy_cost(tokens, candidates, following), agent.settings.critic == "pair"
        pair = agent.backbone.cost(tokens + agent.lexicon.candidate_length, 0, 0) if has_pairs else Cost(0, 0, 0)
        critic = self._with_head(pair, agent.critic_head, trains_backbone=passes.pair_gradient != "none")
        judged = actor.forward_flops + candidates * critic.forward_flops
        if has_pairs and passes.pair_gradient != "all":
            policy = played * actor.forward_flops + passes.forward * judged
            policy += passes.backward * (actor.backward_flops + critic.forward_flops + critic.backward_flops)
        else:
            policy = (played + passes.forward + passes.backward) * judged
            policy += passes.backward * (actor.backward_flops + candidates * critic.backward_flops)

        goal = self._estimator_cost(tokens)
        refresh = self._goals_scored * goal.forward_flops / engine.estimator.refresh_every
        return policy + engine.estimator.batch_size * (goal.forward_flops + goal.backward_flops) + refresh

    @cached_property
    def unit_seconds(self) -> float:
        """The time of an episode or step of the budget, evaluations included, if episodes last half the step limit.

        It is rough on a CPU. On accelerators it is a lower bound, as a small model cannot keep one busy.
        """
        engine, env, evaluation = self.engine, self.engine.env, self.config.evaluation
        prompts = jax.jit(lambda goals: goal_prompts(env, goals.at(jnp.arange(64) % goals.size)))(self.goals)
        tokens = round(np.asarray(engine.agent.lexicon.lengths)[np.asarray(prompts)].sum(axis=-1).mean())

        extra = [one.evaluation_rate(int(self.goals.size), len(env.categories)) for one in engine.curricula]
        agent_steps = engine.env_steps * self._decisions.envs / engine.rollout.envs  # a world may hold several agents
        # A written episode is priced whole, at all the turns that it may take.
        length = engine.rollout.turns_in(env) if isinstance(engine.rollout, GroupSettings) else (env.max_steps + 1) / 2
        # The training episodes in a unit. The curriculum's extra episodes take their share of a budget of steps.
        episodes = agent_steps / engine.env_steps / length / (1 + extra[0]) if self.config.env_steps else 1
        evaluated = sum(evaluation.counts(env).values()) * len(env.categories) / evaluation.every / episodes + sum(
            extra
        )
        step_flops = self.update_flops(tokens) / agent_steps
        decisions = self._decisions.envs * self._decisions.steps / agent_steps  # a written episode is one decision
        step_flops += evaluated * decisions * engine.agent.policy_cost(tokens, self._candidates).forward_flops

        if self._on_cpu:  # the shares of a large product's rate that runs reach
            rate = matmul_rate(1024) * (0.6 if is_pretrained(self.config.model) else 0.3)
        else:
            rate = matmul_rate(4096) * engine.agent.batching.mesh.size
        return step_flops * length * episodes / rate

    def opening_lines(self) -> list[str]:
        """What `train` prints. It gives a time only where that may surprise."""
        lines = [f"estimated memory: {self.memory}"]
        if self._on_cpu and is_pretrained(self.config.model):
            time = duration(self.config.budget.length * self.unit_seconds)
            lines.append(f"estimated time: {self.config.budget} would take roughly {time} on this CPU")
        return lines

    def dry_run_lines(self) -> list[str]:
        config = self.config
        time = f"{'roughly' if self._on_cpu else 'at least'} {duration(config.budget.length * self.unit_seconds)}"
        milestones = config.budget.length // config.keep_every if config.keep_every else 0
        kept = config.keep_checkpoints + (config.keep_best is not False) + milestones
        disk = size_words(kept * _bytes(self.state))
        return [
            f"estimated time: {time} for all {config.budget}, plus compiling",
            f"estimated memory: {self.memory}",
            f"estimated disk: up to {disk} for {kept:,} checkpoints, before they are compressed",
        ]

    @cached_property
    def _spec(self) -> Spec:
        return self.engine.collector.spec(self.engine.env, self.engine.agent, self.engine.rollout, self.goals)

    @cached_property
    def _candidates(self) -> int:
        return count_candidates(self.engine.env, self.goals)

    @property
    def _decisions(self) -> RolloutSettings:
        """The shape of the experience that the learner is given."""
        steps, envs = self._spec.rollout.action.shape[:2]
        return RolloutSettings(envs, steps)

    @property
    def _goals_scored(self) -> int:
        return sum(curriculum.goals_scored(self.goals) for curriculum in self.engine.curricula)

    @property
    def _on_cpu(self) -> bool:
        return not self.engine.agent.batching.device.is_accelerator

    def _estimator_cost(self, tokens: int) -> Cost:
        agent, trains = self.engine.agent, self.engine.estimator.trains_adapters
        return self._with_head(agent.backbone.cost(tokens, 0, 0), agent.competence_head, trains_backbone=trains)

    def _with_head(self, cost: Cost, head: Head, *, trains_backbone: bool) -> Cost:
        flops = head.flops(self.engine.agent.backbone.width)
        if not trains_backbone:
            return Cost(cost.forward_flops + flops, 2 * flops, 0)
        return Cost(cost.forward_flops + flops, cost.backward_flops + 2 * flops, cost.backward_bytes)


def plan_to_fit(
    config: RunConfig, runs: int = 1, folder: Path | None = None, target: Device | None = None
) -> tuple[RunPlan, CostEstimate]:
    """`plan_run` with the fewest weight shards that fit. Without a `target`, a run that cannot fit is refused."""

    def planned(config: RunConfig) -> tuple[RunPlan, CostEstimate]:
        plan = plan_run(config, runs, folder=folder, target=target)
        return plan, CostEstimate(config, plan.engine, plan.goals[0], runs)

    plan, estimate = planned(config)
    mesh = plan.engine.agent.batching.mesh
    limit = memory_limit(mesh.local_devices[0]) if target is None else target.memory
    for shards in range(2, mesh.size + 1) if config.frozen_shards is None else ():
        if mesh.size % shards == 0 and limit is not None and estimate.memory.total > limit:
            plan, estimate = planned(replace(config, frozen_shards=shards))
    if target is None:
        estimate.check_fit(limit)
    return plan, estimate


def step_bytes(program: Any) -> int:
    """A compiled program's arguments and working memory on one device, as the compiler has laid them out."""
    memory = program.memory_analysis()
    return 0 if memory is None else int(memory.argument_size_in_bytes + memory.temp_size_in_bytes)


@cache
def matmul_rate(size: int) -> float:
    """The best FLOP/s of a few float32 matrix products on the first device."""
    matrix = jnp.ones((size, size))
    return 2 * size**3 / min(timeit.repeat(lambda: (matrix @ matrix).block_until_ready(), number=1, repeat=4))


def _between(mean: float) -> list[tuple[int, float]]:
    """The whole numbers on either side, with the weights under which they have this mean."""
    return [(int(mean), 1 - mean % 1), (int(mean) + 1, mean % 1)]


def _floats(tree: Any) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.floating))


def _bytes(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
