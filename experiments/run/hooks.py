"""The one hook through which a part of the engine adds to a run's metrics, report and folder."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from magellax.engine import Engine, TrainState
from magellax.engine.evaluation import Estimates, Suite, play_goals
from magellax.engine.tallies import Sample
from magellax.experiments.run.transcripts import transcripts
from magellax.experiments.run.writer import Writer
from magellax.experiments.storage.folder import RunFolder
from magellax.experiments.storage.metrics import Line


class Evaluated(NamedTuple):
    """One evaluation, on the host. The arrays cover a padded suite; `selection.episodes` are those that count."""

    played: Any  # from the collector's `evaluate`
    estimates: Estimates
    selection: Suite
    seed: int  # of the goals and the keys


class RunHook:
    """Adds nothing. An environment, collector, learner or curriculum names a subclass as its attribute `run_hook`.

    A run makes one each time it starts or resumes. `folder` is None where it must not write, as on a second host.
    `metrics` and `details` may be called from another thread, and after training has gone on.
    """

    review_every: int | None = None
    """If set, `review` sees the state once at each positive multiple of this many updates."""

    plays_any_text: ClassVar[bool] = False
    """Whether `play` can attempt a goal that the run's file does not list."""

    def __init__(
        self, engine: Engine, folder: RunFolder | None, notes: dict[str, Any], writer: Writer | None = None
    ) -> None:
        self.engine, self.folder, self.writer = engine, folder, writer or Writer()
        self.notes = notes  # JSON values, shared by a run's hooks and saved with each checkpoint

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

    def rollouts(self, sample: Sample) -> dict[str, list[dict[str, Any]]]:
        """The sample of training episodes that a collector keeps, as text, by kind."""
        return {}

    @staticmethod
    def remark(summary: Line) -> str:
        """A line to print under a finished run's table, in place of the one on mastery."""
        return ""

    def play(self, state: TrainState, rows: np.ndarray, seed: int) -> list[dict[str, Any]]:
        """One episode on each goal, as text. Only the collector's hook is asked."""
        played = jax.device_get(play_goals(self.engine, state.policy, rows, np.uint32(seed)))
        return transcripts(self.engine.env, rows, played.actions, np.arange(len(rows)), seed)

    def follow(self, state: TrainState, seed: int) -> dict[str, Any]:
        """One world that several agents share. Only the collector's hook is asked."""
        raise ValueError("only a town has worlds to follow; call play instead")
