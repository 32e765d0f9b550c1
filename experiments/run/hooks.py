"""The one hook through which a part of the engine adds to a run's metrics, report and folder."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax

from magellax.engine import Engine, TrainState
from magellax.engine.evaluation import Estimates
from magellax.experiments.run.suites import Selection
from magellax.experiments.run.writer import Writer
from magellax.experiments.storage.folder import RunFolder
from magellax.experiments.storage.metrics import Line


class Evaluated(NamedTuple):
    """One evaluation, on the host. The arrays cover a padded suite; `selection` says which count."""

    played: Any  # from the collector's `evaluate`
    estimates: Estimates
    selection: Selection
    programs: Mapping[str, Future[Any]]  # from `RunHook.programs`, compiled
    seed: int  # of the goals and the keys


class RunHook:
    """Does nothing. An environment, collector, learner or curriculum names a subclass as its attribute `run_hook`.

    A run makes one each time it starts or resumes. `folder` is None where it must not write, as on a second host.
    `metrics` and `details` may be called from another thread, and after training has gone on.
    """

    review_every: int | None = None
    """If set, `review` sees the state once at each positive multiple of this many updates."""

    def __init__(
        self, engine: Engine, folder: RunFolder | None, notes: dict[str, Any], writer: Writer | None = None
    ) -> None:
        self.engine, self.folder, self.writer = engine, folder, writer or Writer()
        self.notes = notes  # JSON values, shared by a run's hooks and saved with each checkpoint

    @staticmethod
    def programs(engine: Engine, rows: Any) -> dict[str, jax.stages.Lowered]:
        """Programs to compile along with the run's own, given the goal rows of an evaluation."""
        return {}

    def begin(self, state: TrainState, warn: Callable[[str], None]) -> TrainState:
        """Return the state to train from."""
        return state

    def review(self, state: TrainState) -> str | None:
        """A name that it returns is an alarm, at which the run saves and stops."""
        return None

    def metrics(self, evaluated: Evaluated) -> Line:
        """More fields for a line of metrics.jsonl."""
        return {}

    def details(self, evaluated: Evaluated) -> dict[str, Any]:
        """More for diagnostics/last_evaluation.json. The report draws its "charts": {title: [names of metrics]}."""
        return {}
