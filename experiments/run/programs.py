"""The compiled programs of a run, or of a batch of runs."""

from collections.abc import Sequence
from concurrent.futures import Executor, Future
from functools import cached_property
from typing import Any

import jax
import numpy as np

from magellax.engine import Engine, TrainState, advance
from magellax.engine.evaluation import census_of, embed_goals, estimate_goals, play_goals, snapshot
from magellax.engine.lockstep import Snapshots, advance_with_snapshots, evaluate_stack, stack_settings, stacked_shapes
from magellax.engine.step import initial_state
from magellax.envs import GoalSpace
from magellax.experiments.config import RunConfig
from magellax.experiments.run import costs
from magellax.experiments.run.compiler import compile_program
from magellax.experiments.run.diagnostics import shown_episodes
from magellax.experiments.run.suites import Suites
from magellax.experiments.run.transcripts import lower_replay
from magellax.experiments.runtime import return_freed_memory

SEED = np.uint32(0)  # of every evaluation, whatever the run's


class Programs:
    """Everything that a run calls, compiled ahead. A call with other shapes is an error, never a second compile.

    A lone run is evaluated by `play`, `estimate` and `embed`, and a batch by `evaluate`.
    """

    def __init__(
        self,
        config: RunConfig,
        engine: Engine,
        goals: Sequence[GoalSpace],
        template: TrainState,
        compiler: Executor,
        batch: int = 1,
    ) -> None:
        def compiled(lowered: jax.stages.Lowered, *, seldom_run: bool = True) -> Future[Any]:
            # XLA compiles one program on `compiler` while Python traces the next.
            return compiler.submit(self._compile, lowered, seldom_run)

        self._config, self._engine, batching = config, engine, engine.agent.batching
        self._first_goals = batching.place(goals[0])
        if batch == 1:
            self.advance = compiled(advance.lower(engine, template, 0, 0), seldom_run=False)
        else:
            agent, settings, counts = engine.agent, stack_settings([engine] * batch), np.zeros(batch, np.int32)
            states, kept = stacked_shapes(batching, (template, jax.eval_shape(snapshot, template)), batch)
            slots = Snapshots(kept, counts, counts.astype(bool))
            lowered = advance_with_snapshots.lower(agent, settings, states, slots, counts, counts, 0, 0)
            self.advance, self.slot_shapes = compiled(lowered, seldom_run=False), (states, kept)

        self.suites = Suites(engine.env, goals, config.evaluation.counts)
        (rows, place), embedded = self.suites.padded[0], self.suites.embedded_rows
        if batch > 1:
            by_run = (np.stack([x] * batch) for x in (rows, place))
            self.evaluate = compiled(evaluate_stack.lower(agent, settings, kept, *by_run, embedded))
        else:
            policy, estimator = template.policy, template.estimator.network
            self.play = compiled(
                play_goals.lower(engine, policy, rows, SEED)
                if engine.mind is None
                else census_of.lower(engine, policy, estimator, SEED, worlds=len(rows))
            )
            self.estimate = compiled(estimate_goals.lower(engine, template, rows, place))
        self.embed = compiled(embed_goals.lower(engine, template.estimator.network, embedded))
        if engine.mind is None:
            self.replay = compiled(lower_replay(engine.env, rows, shown_episodes(engine.env)))

    def first_state(self, engine: Engine, seed: int) -> TrainState:
        """`init_state` on the first goals."""
        engine.check(self._first_goals)
        return self.initial(engine, self._first_goals, engine.agent.batching.place(np.uint32(seed)))

    @cached_property
    def initial(self) -> Any:
        """It is compiled on first use, as a run that resumes has no need of it."""
        batching = self._engine.agent.batching
        placed = jax.jit(initial_state, out_shardings=batching.sharding)
        return self._compile(
            placed.lower(self._engine, self._first_goals, batching.place(np.uint32(0))), seldom_run=True
        )

    @cached_property
    def step_bytes(self) -> int:
        return costs.step_bytes(self.advance.result())

    def _compile(self, lowered: jax.stages.Lowered, seldom_run: bool) -> Any:
        program = compile_program(lowered, self._config, seldom_run=seldom_run)
        return_freed_memory()
        return program
