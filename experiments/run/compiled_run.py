"""What runs share when they differ only in seed and traced settings: the model, the goals and every program."""

import dataclasses
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from magellax.engine import Engine, TrainState
from magellax.engine.checkpoint import fingerprint, state_template
from magellax.experiments.config import RunConfig
from magellax.experiments.formatting import duration
from magellax.experiments.run import costs
from magellax.experiments.run.assembly import Plan, load_weights, plan_run, with_settings
from magellax.experiments.run.programs import Programs
from magellax.experiments.runtime import memory_limit, return_freed_memory
from magellax.models.device import Device


def plan_to_fit(
    config: RunConfig, batch: int, folder: Path | None = None, target: Device | None = None
) -> tuple[Plan, costs.Memory, TrainState, int | None]:
    """The plan with the fewest shards of the frozen weights that fits, its memory, its state's shapes and the limit."""
    plan = plan_run(config, batch, folder=folder, target=target)
    mesh, shapes = plan.engine.agent.batching.mesh, costs.state_shapes(plan.engine, plan.goals[0])
    memory = costs.estimate_memory(plan.engine, plan.goals[0], shapes, batch)
    limit = memory_limit(mesh.local_devices[0]) if target is None else target.memory
    for shards in range(2, mesh.size + 1) if config.frozen_shards is None else ():
        if mesh.size % shards == 0 and limit is not None and sum(memory) > limit:
            plan = plan_run(dataclasses.replace(config, frozen_shards=shards), batch, folder=folder, target=target)
            memory = costs.estimate_memory(plan.engine, plan.goals[0], shapes, batch)
    return plan, memory, shapes, limit


class CompiledRun:
    """Each part is made when a run first needs it. With a `batch` above 1, the step is that of so many runs."""

    def __init__(self, config: RunConfig, batch: int = 1, folder: Path | None = None) -> None:
        """`config` is the first run's. A simulation takes its goals from the run in `folder`, if that has begun."""
        self.config, self.batch, self._folder = config, batch, folder
        self._programs: Programs | None = None
        self.unbilled_seconds = 0.0  # of compiling, which no run has counted as its own yet

    @cached_property
    def fitted(self) -> tuple[Plan, costs.Memory]:
        """The plan and its memory, or a ValueError if it cannot fit. It reads no weights."""
        plan, memory, shapes, limit = plan_to_fit(self.config, self.batch, self._folder)
        costs.check_fit(memory, limit, self.config, shapes)
        return plan, memory

    @property
    def plan(self) -> Plan:
        return self.fitted[0]

    @cached_property
    def template(self) -> TrainState:
        started = time.monotonic()
        template = state_template(self.plan.engine, self.plan.goals[0])
        self.unbilled_seconds += time.monotonic() - started
        return template

    @cached_property
    def fingerprint(self) -> dict[str, Any]:
        return fingerprint(self._engine)

    def engine(self, config: RunConfig) -> Engine:
        return with_settings(self._engine, config)

    @contextmanager
    def compiling(self, note: Callable[[str], None], *, starting: bool = True) -> Iterator[Programs]:
        """The first time, they compile in the background, and the block ends when they are ready."""
        if self._programs is not None:
            yield self._programs
            return
        note("compiling")
        engine, template, started = self._engine, self.template, time.monotonic()
        compiler = ThreadPoolExecutor(2)  # the step takes one for longer than all the others need the second
        try:
            programs = Programs(self.config, engine, self.plan.goals, template, compiler, self.batch, starting=starting)
            yield programs
            compiler.shutdown()
        finally:
            compiler.shutdown(wait=False, cancel_futures=True)  # Ctrl-C need not wait for minutes of compiling
        self._programs = programs
        return_freed_memory()
        self.unbilled_seconds += time.monotonic() - started
        note(f"compiled in {duration(self.unbilled_seconds)}")

    @cached_property
    def _engine(self) -> Engine:
        return load_weights(self.plan.engine, self.config)
