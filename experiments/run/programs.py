"""The model, the goals and the compiled programs, which runs share if they differ only in seed and traced settings."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np

from magellax.engine import Engine, TrainState, advance
from magellax.engine.batched_runs import Snapshots, advance_stack, evaluate_stack, stacked_shapes
from magellax.engine.checkpoint import fingerprint, state_template
from magellax.engine.completions import writer
from magellax.engine.evaluation import Evaluation, Inputs, evaluate_run, snapshot
from magellax.engine.hosted import needs_host, propose
from magellax.engine.state import Start
from magellax.engine.step import initial_state
from magellax.experiments.config import RunConfig
from magellax.experiments.config.choices import is_pretrained
from magellax.experiments.formatting import duration
from magellax.experiments.goals.examples import Example, as_tokens, without_tested
from magellax.experiments.goals.overlap import forms_in
from magellax.experiments.goals.posing import Poser
from magellax.experiments.run.assembly import RunPlan, load_weights, plan_run, with_settings, worked_examples
from magellax.experiments.run.compiler import compile_program
from magellax.experiments.run.costs import CostEstimate, plan_to_fit, step_bytes
from magellax.experiments.run.suites import Suites


class Programs:
    """Builds each part when it is first needed. With `batch` above 1, the programs are vmapped over that many runs.

    They are compiled ahead of time, so a call with other shapes raises instead of recompiling.
    """

    def __init__(self, config: RunConfig, batch: int = 1, folder: Path | None = None, *, training: bool = True) -> None:
        """`config` is that of any of the runs. A run on a file of goals reads its copy of them in `folder`."""
        self.config, self.batch, self._folder, self._training = config, batch, folder, training
        self.unbilled_seconds = 0.0  # of compiling, which no run has yet counted as its own
        self.suites = cache(self._suites)
        self._compiled: dict[str, Future[Any]] = {}

    @cached_property
    def fitted(self) -> tuple[RunPlan, CostEstimate]:
        """The plan for training and its estimate, or a ValueError if it cannot fit. It reads no weights."""
        return plan_to_fit(self.config, self.batch, self._folder)

    @cached_property
    def plan(self) -> RunPlan:
        return self.fitted[0] if self._training else plan_run(self.config, folder=self._folder, training=False)

    @cached_property
    def template(self) -> TrainState:
        started = time.monotonic()
        template = state_template(self.plan.engine, self.plan.goals[0])
        self.unbilled_seconds += time.monotonic() - started
        return template

    @cached_property
    def fingerprint(self) -> dict[str, Any]:
        return fingerprint(self._engine)

    @cached_property
    def step_bytes(self) -> int:
        return step_bytes(self.program("advance"))

    def engine(self, config: RunConfig) -> Engine:
        """The engine of one of the runs, with its weights."""
        return with_settings(self._engine, config)

    def program(self, name: str) -> Any:
        """Wait for a program that `compiling` has begun: "initial", "advance", "propose" or "evaluate"."""
        return self._compiled[name].result()

    @cached_property
    def examples(self) -> list[Example]:
        return worked_examples(self.config, self._folder)

    @cached_property
    def example_tokens(self) -> tuple[Any, Any] | None:
        """What a supervised start from a file imitates. A test problem is never among it."""
        if not self.examples:
            return None
        tested, model = forms_in(self.plan.engine.env).tested, self.config.model
        templated = bool(Poser(model if is_pretrained(model) else None, self.config.text).template)
        return as_tokens(without_tested(self.examples, tested), writer(self.plan.engine.agent), templated=templated)

    def first_state(self, engine: Engine, seed: int, weights: Start | None = None) -> TrainState:
        engine.check(self.plan.goals[0])
        start = (weights or Start())._replace(examples=self.example_tokens)
        return self.program("initial")(
            engine, *engine.agent.batching.place((self.plan.goals[0], np.uint32(seed), start))
        )

    def evaluate_once(self, state: TrainState, inputs: Inputs) -> Evaluation:
        """Evaluate goals of any shape. For those of training, the program is found in the compilation cache."""
        lowered = evaluate_run.lower(self._engine, self.template, inputs)
        return jax.device_get(compile_program(lowered, self.config, seldom_run=True)(self._engine, state, inputs))

    @contextmanager
    def compiling(self, note: Callable[[str], None], *, starting: bool = True) -> Iterator[None]:
        """Compile what is missing in the background, and wait for it on leaving. Only a new run needs `starting`."""
        wanted = {"initial": starting, "advance": True, "propose": needs_host(self._engine), "evaluate": True}
        missing = [name for name in wanted if wanted[name] and name not in self._compiled]
        if not missing:
            yield
            return
        note("compiling")
        template, started = self.template, time.monotonic()
        threads = ThreadPoolExecutor(2)  # one for the step, which takes longer than all the rest
        try:
            for name in missing:  # XLA compiles one program while Python traces the next
                lowered, seldom_run = self._lower(name, template), name in ("initial", "evaluate")
                self._compiled[name] = threads.submit(compile_program, lowered, self.config, seldom_run=seldom_run)
            yield
            threads.shutdown()
        finally:
            threads.shutdown(wait=False)  # Ctrl-C need not wait for minutes of compiling
        self.unbilled_seconds += time.monotonic() - started
        note(f"compiled in {duration(self.unbilled_seconds)}")

    def _lower(self, name: str, template: TrainState) -> jax.stages.Lowered:
        engine, batching = self._engine, self._engine.agent.batching
        if name == "initial":
            placed = jax.jit(initial_state, out_shardings=batching.sharding)
            goals, seed, examples = batching.place((self.plan.goals[0], np.uint32(0), self.example_tokens))
            start = Start(template.policy, template.estimator.network) if self.config.init_from else Start()
            return placed.lower(engine, goals, seed, start._replace(examples=examples))
        if name == "advance":
            return lower_step(engine, template, self.batch)
        if name == "propose":
            return propose.lower(engine, template)
        inputs = self.suites(self.config.seed).inputs(0)
        if self.batch == 1:
            return evaluate_run.lower(engine, template, inputs)
        settings, _, snapshots = _slot_shapes(engine, template, self.batch)
        inputs = Inputs(*(np.stack([x] * self.batch) for x in inputs))
        return evaluate_stack.lower(engine.agent, settings, snapshots, inputs)

    def _suites(self, seed: int) -> Suites:
        """The evaluation goals of a seed. Those of all seeds have one shape."""
        env = self.plan.engine.env
        return Suites(env, self.plan.goals, self.config.evaluation.counts(env), seed)

    @cached_property
    def _engine(self) -> Engine:
        return load_weights(self.plan.engine, self.config)


def lower_step(engine: Engine, template: TrainState, batch: int = 1) -> jax.stages.Lowered:
    """Lower the training loop for one run or a batch. The engine's arrays may be shapes only."""
    if batch == 1:
        return advance.lower(engine, template, 0, 0)
    (settings, states, kept), counts = _slot_shapes(engine, template, batch), np.zeros(batch, np.int32)
    snapshots = Snapshots(kept, counts, counts, counts.astype(bool))
    return advance_stack.lower(engine.agent, settings, states, snapshots, counts, 0, 0)


def _slot_shapes(engine: Engine, template: TrainState, batch: int) -> tuple[Engine, TrainState, TrainState]:
    """Return the shapes of a batch's traced settings, states and snapshots."""
    one = jax.eval_shape(
        lambda settings, state: (settings, state, snapshot(state)), engine.replace(agent=None), template
    )
    return stacked_shapes(engine.agent.batching, one, batch)
