"""The model, goals and compiled programs, shared by runs that differ only in seed and traced settings."""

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
from magellax.experiments.run.assembly import Plan, load_weights, with_settings
from magellax.experiments.run.costs import CostEstimate, plan_to_fit
from magellax.experiments.run.programs import Programs


class CompiledRun:
    """Builds each part lazily. With `batch` above 1, the step is vmapped over that many runs."""

    def __init__(self, config: RunConfig, batch: int = 1, folder: Path | None = None) -> None:
        """`config` is the first run's. A resumed simulation reads its goals from `folder`."""
        self.config, self.batch, self._folder = config, batch, folder
        self._programs: Programs | None = None
        self.unbilled_seconds = 0.0  # compile time not yet attributed to a run

    @cached_property
    def fitted(self) -> tuple[Plan, CostEstimate]:
        """The plan and its estimate, or a ValueError if it cannot fit. It reads no weights."""
        return plan_to_fit(self.config, self.batch, self._folder)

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
        self.unbilled_seconds += time.monotonic() - started
        note(f"compiled in {duration(self.unbilled_seconds)}")

    @cached_property
    def _engine(self) -> Engine:
        return load_weights(self.plan.engine, self.config)
