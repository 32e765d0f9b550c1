"""Converts an evaluation's arrays to a metrics line and diagnostics."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from magellax.engine import Engine
from magellax.engine.evaluation import Evaluation, summarize
from magellax.engine.hosted import judge
from magellax.envs import GoalSpace, RewardError
from magellax.experiments.run.diagnostics import projection
from magellax.experiments.run.hooks import Evaluated, RunHook
from magellax.experiments.run.suites import Suites
from magellax.experiments.storage.metrics import Line


class Findings:
    """One evaluation of a run. Evaluate its `inputs`, and pass the result to `receive`. Any thread may then read it."""

    def __init__(
        self, engine: Engine, hooks: Sequence[RunHook], suites: Suites, stage: int, grown: GoalSpace | None = None
    ) -> None:
        self._engine, self._hooks, self._suites = engine, hooks, suites
        self.inputs, self._selection = suites.inputs(stage, grown), suites.selection(stage, grown)

    def receive(self, evaluation: Evaluation) -> None:
        """Let the collector score what it has played. An episode that gets no reward does not count."""
        played, scored = judge(self._engine, self.inputs.rows, evaluation.played)
        selection = self._selection if scored.all() else self._selection.where(scored[self._selection.episodes])
        if "train" not in selection.splits:
            raise RewardError("the reward function returned None for every training problem of an evaluation")
        self._evaluated = Evaluated(played, evaluation.estimates, selection, self._suites.seed)
        self._vectors, self.counters = evaluation.vectors, evaluation.counters

    def check_finite(self) -> None:
        """A loss shows broken weights only in the next update, so the estimates are checked too."""
        if not np.isfinite(self._evaluated.estimates.competence).all():
            raise FloatingPointError(
                f"competence stopped being finite at update {int(self.counters.updates):,}; try a lower learning rate"
            )

    def scores(self) -> Line:
        """The count of episodes, the means for each split and category, and the metrics of the hooks."""
        played, estimates, selection, _ = self._evaluated
        line = {"episodes": int(self.counters.episodes)} | summarize(selection, played, estimates)
        for hook in self._hooks:
            added = {name: np.asarray(value).item() for name, value in hook.metrics(self._evaluated).items()}
            if taken := added.keys() & {"episodes", "env_steps", "updates", "seconds", "tokens", "flops"}:
                raise ValueError(f"{type(hook).__name__} logs {taken.pop()}, which is the run's own counter; rename it")
            line |= added
        return line

    @cached_property
    def details(self) -> dict[str, Any]:
        """The content of last_evaluation.json, which takes much longer than `scores`."""
        embeddings = projection(np.asarray(self._vectors), self._suites.embedded_categories)
        details: dict[str, Any] = {"episodes": int(self.counters.episodes), "embeddings": embeddings, "charts": {}}
        for hook in self._hooks:
            added = hook.details(self._evaluated)
            details |= added | {"charts": details["charts"] | added.get("charts", {})}
            if (sample := self.counters.metrics.sample) is not None and (rollouts := hook.rollouts(sample)):
                details["rollouts"] = rollouts
        return details
