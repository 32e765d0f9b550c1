"""The model, goals and compiled programs, shared by runs that differ only in seed and traced settings."""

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
    """Plan with the fewest weight shards that fit. Also return the memory estimate, state shapes and memory limit."""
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
    """Builds each part lazily. With `batch` above 1, the step is vmapped over that many runs."""

    def __init__(self, config: RunConfig, batch: int = 1, folder: Path | None = None) -> None:
        """`config` is the first run's. A resumed simulation reads its goals from `folder`."""
        self.config, self.batch, self._folder = config, batch, folder
        self._programs: Programs | None = None
        self.unbilled_seconds = 0.0  # compile time not yet attributed to a run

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
        """Yield the programs. On first use they compile in the background, and leaving the block waits for them."""
        if self._programs is not None:
            yield self._programs
            return
        note("compiling")
        engine, template, started = self._engine, self.template, time.monotonic()
        compiler = ThreadPoolExecutor(2)  # one thread for the step, which takes longer than all the rest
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
