"""Converts an evaluation's arrays to a metrics line and diagnostics, on any thread."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from magellax.engine import Engine
from magellax.engine.evaluation import Evaluation, group_means, summarize_counters
from magellax.experiments.run import diagnostics
from magellax.experiments.run.hooks import Evaluated, RunHook
from magellax.experiments.run.programs import Programs
from magellax.experiments.run.suites import Selection, Suites
from magellax.experiments.storage.metrics import Line


def evaluation_metrics(evaluated: Evaluated, hooks: Sequence[RunHook]) -> Line:
    """The means for each split and category, and the metrics of the hooks."""
    played, estimates, selection, *_ = evaluated
    line = group_means(selection.groups, *jax.tree.map(lambda x: x[selection.episodes], (played.success, estimates)))
    for hook in hooks:
        added = {name: np.asarray(value).item() for name, value in hook.metrics(evaluated).items()}
        if taken := added.keys() & {"episodes", "env_steps", "updates", "seconds"}:
            raise ValueError(f"{type(hook).__name__} logs {taken.pop()}, which is the run's own counter; rename it")
        line |= added
    return line


@dataclass(frozen=True)
class Findings:
    """One evaluation of one run. Both methods raise FloatingPointError if its estimates are not finite."""

    engine: Engine
    programs: Programs
    suites: Suites
    selection: Selection
    evaluation: Evaluation  # on the host

    def line(self, hooks: Sequence[RunHook]) -> Line:
        return evaluation_metrics(self._evaluated, hooks) | summarize_counters(self.engine, self.evaluation.counters)

    def first_line(self, hooks: Sequence[RunHook]) -> Line:
        """The line of an evaluation before training, which has no losses or draws."""
        return {"episodes": int(self.evaluation.counters.episodes)} | evaluation_metrics(self._evaluated, hooks)

    def details(self, hooks: Sequence[RunHook]) -> dict[str, Any]:
        """Build the content of last_evaluation.json, which is much slower than `line`."""
        evaluated, (*_, vectors, counters) = self._evaluated, self.evaluation
        embeddings = diagnostics.projection(np.asarray(vectors), self.suites.embedded_categories)
        details: dict[str, Any] = {"episodes": int(counters.episodes), "embeddings": embeddings, "charts": {}}
        for hook in hooks:
            added = hook.details(evaluated)
            details |= added | {"charts": details["charts"] | added.get("charts", {})}
        return details

    @cached_property
    def _evaluated(self) -> Evaluated:
        played, estimates, _, counters = self.evaluation
        if not np.isfinite(estimates.competence).all():  # a loss shows broken weights only in the next update
            raise FloatingPointError(
                f"competence stopped being finite at update {int(counters.updates):,}; try a lower learning rate"
            )
        return Evaluated(played, estimates, self.selection, self.programs.hooks, int(self.suites.seed))
