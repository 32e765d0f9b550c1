"""Turning the arrays of an evaluation into a metrics line and diagnostics. Any thread may do it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from magellax.engine import Engine
from magellax.engine.collectors.town.census import Census
from magellax.engine.episodes import Played
from magellax.engine.evaluation import Estimates, Evaluation, group_means, summarize_counters
from magellax.experiments.run import diagnostics
from magellax.experiments.run.chronicle import census_line, chronicle
from magellax.experiments.run.programs import Programs
from magellax.experiments.run.suites import Selection
from magellax.experiments.storage.metrics import Line


@dataclass(frozen=True)
class Findings:
    """One evaluation of one run. Both methods raise FloatingPointError if its estimates are not finite."""

    engine: Engine
    programs: Programs
    stage: int  # goal changes made
    place: np.ndarray  # as `Suites.inputs` gave it
    evaluation: Evaluation  # on the host

    def line(self) -> Line:
        self._check()
        engine, (played, estimates, _, counted) = self.engine, self.evaluation
        if isinstance(played, Census):
            line = census_line(engine, self.programs.suites.stages[0], played, estimates)
        else:
            selection, played, estimates = self._selected
            line = group_means(selection.groups, played, estimates)
            for split, calibration in self._calibrations.items():
                line |= {f"brier/{split}": calibration.brier, f"calibration_error/{split}": calibration.error}
        return line | summarize_counters(engine, counted)

    def details(self) -> dict[str, Any]:
        """What last_evaluation.json holds. It costs many times as much as the line."""
        self._check()
        engine, programs, (played, _, vectors, counted) = self.engine, self.programs, self.evaluation
        if isinstance(played, Census):
            return {"episodes": int(counted.episodes), "world": chronicle(engine, played.first)}
        selection, played, _ = self._selected
        return {
            "episodes": int(counted.episodes),
            "calibration": {split: calibration._asdict() for split, calibration in self._calibrations.items()},
            "embeddings": diagnostics.projection(np.asarray(vectors), programs.suites.embedded_categories),
            "transcripts": diagnostics.sample_episodes(
                engine.env, selection.suite, selection.groups, played, programs.replay.result()
            ),
        }

    def _check(self) -> None:
        _, estimates, _, counted = self.evaluation
        if not np.isfinite(estimates.competence).all():  # a loss shows broken weights only in the next update
            raise FloatingPointError(
                f"competence stopped being finite at update {int(counted.updates):,}; try a lower learning rate"
            )

    @cached_property
    def _selected(self) -> tuple[Selection, Played, Estimates]:
        selection = self.programs.suites.selection(self.stage, self.place)
        played, estimates = jax.tree.map(lambda x: x[selection.episodes], self.evaluation[:2])
        return selection, played, estimates

    @cached_property
    def _calibrations(self) -> dict[str, diagnostics.Calibration]:
        selection, played, estimates = self._selected
        predicted, success = np.asarray(estimates.competence), np.asarray(played.success)
        return {
            split: diagnostics.calibration(predicted[rows], success[rows]) for split, rows in selection.splits.items()
        }
