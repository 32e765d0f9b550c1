"""The compiled programs of a run, or of a batch of runs."""

from collections.abc import Sequence
from concurrent.futures import Executor, Future
from functools import cache, cached_property, partial
from typing import Any

import jax
import numpy as np

from magellax.engine import Engine, TrainState, advance
from magellax.engine.batched_runs import Snapshots, advance_with_snapshots, evaluate_stack, stacked_shapes
from magellax.engine.collectors import HostScored
from magellax.engine.evaluation import embed_goals, estimate_goals, play_goals, snapshot
from magellax.engine.hosted import propose
from magellax.engine.step import initial_state
from magellax.envs import GoalSpace
from magellax.experiments.config import RunConfig
from magellax.experiments.run import costs
from magellax.experiments.run.assembly import hook_classes
from magellax.experiments.run.compiler import compile_program
from magellax.experiments.run.suites import Suites


def lower_step(engine: Engine, template: TrainState, batch: int = 1) -> jax.stages.Lowered:
    """Lower the training loop for one run or a batch. The engine's arrays may be shapes only."""
    if batch == 1:
        return advance.lower(engine, template, 0, 0)
    (settings, states, kept), counts = _slot_shapes(engine, template, batch), np.zeros(batch, np.int32)
    snapshots = Snapshots(kept, counts, counts.astype(bool))
    return advance_with_snapshots.lower(engine.agent, settings, states, snapshots, counts, counts, 0, 0)


def _slot_shapes(engine: Engine, template: TrainState, batch: int) -> tuple[Engine, TrainState, TrainState]:
    """Return the shapes of a batch's traced settings, states and snapshots."""
    one = jax.eval_shape(
        lambda settings, state: (settings, state, snapshot(state)), engine.replace(agent=None), template
    )
    return stacked_shapes(engine.agent.batching, one, batch)


class Programs:
    """A run's programs, compiled ahead of time. A call with other shapes raises instead of recompiling.

    A single run is evaluated by `play`, `estimate` and `embed`, and a batch by `evaluate`.
    """

    def __init__(
        self,
        config: RunConfig,
        engine: Engine,
        goals: Sequence[GoalSpace],
        template: TrainState,
        compiler: Executor,
        batch: int = 1,
        *,
        starting: bool = True,
    ) -> None:
        """If not `starting`, the program for the initial state is compiled on first use."""

        def compiled(lowered: jax.stages.Lowered, *, seldom_run: bool = True) -> Future[Any]:
            # XLA compiles one program on `compiler` while Python traces the next.
            return compiler.submit(self._compile, lowered, seldom_run)

        self._config, self._engine, batching = config, engine, engine.agent.batching
        self._first_goals = batching.place(goals[0])
        # Submitted first: it is already traced, so it compiles while the step is being traced.
        self._initial = compiled(self._lower_initial()) if starting else None
        self.advance = compiled(lower_step(engine, template, batch), seldom_run=False)
        on_host = isinstance(engine.collector, HostScored)
        self.propose = compiled(propose.lower(engine, template), seldom_run=False) if on_host else None

        self.suites = cache(
            partial(Suites, engine.env, goals, config.evaluation.counts(engine.env))
        )  # by seed, all of one shape
        rows, place, embedded, seed = inputs = self.suites(config.seed).inputs()
        if batch > 1:
            settings, states, kept = _slot_shapes(engine, template, batch)
            self.slot_shapes, by_run = (states, kept), (np.stack([x] * batch) for x in inputs)
            self.evaluate = compiled(evaluate_stack.lower(engine.agent, settings, kept, *by_run))
        else:
            policy, estimator = template.policy, template.estimator.network
            self.play = compiled(play_goals.lower(engine, policy, rows, seed, estimator))
            self.estimate = compiled(estimate_goals.lower(engine, template, rows, place))
        self.embed = compiled(embed_goals.lower(engine, template.estimator.network, embedded))
        lowered = (item for hook in hook_classes(engine) for item in hook.programs(engine, rows).items())
        self.hooks = {name: compiled(program) for name, program in lowered}

    def first_state(self, engine: Engine, seed: int) -> TrainState:
        """`init_state` on the first goals."""
        engine.check(self._first_goals)
        return self.initial(engine, self._first_goals, engine.agent.batching.place(np.uint32(seed)))

    @cached_property
    def initial(self) -> Any:
        return self._initial.result() if self._initial else self._compile(self._lower_initial(), seldom_run=True)

    @cached_property
    def step_bytes(self) -> int:
        return costs.step_bytes(self.advance.result())

    def _lower_initial(self) -> jax.stages.Lowered:
        batching = self._engine.agent.batching
        placed = jax.jit(initial_state, out_shardings=batching.sharding)
        return placed.lower(self._engine, self._first_goals, batching.place(np.uint32(0)))

    def _compile(self, lowered: jax.stages.Lowered, seldom_run: bool) -> Any:
        return compile_program(lowered, self._config, seldom_run=seldom_run)
