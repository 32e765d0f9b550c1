"""Reading a run back, while it trains or afterwards. Nothing here writes in its folder."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from magellax.engine import Engine, TrainState
from magellax.engine.checkpoint import Checkpoints, Restored
from magellax.engine.evaluation import estimate_goals, places
from magellax.envs import Environment
from magellax.experiments.config import RunConfig
from magellax.experiments.config.choices import is_builtin, is_pretrained
from magellax.experiments.config.stored import read_config
from magellax.experiments.config.values import typed_value
from magellax.experiments.goals.tokens import with_goals
from magellax.experiments.parsing import local_path
from magellax.experiments.run.assembly import hook_classes, hooks_of
from magellax.experiments.run.audit import read_audit
from magellax.experiments.run.findings import Findings
from magellax.experiments.run.history import Choice, Progress, find_checkpoint, lost_checkpoint
from magellax.experiments.run.hooks import RunHook
from magellax.experiments.run.programs import Programs
from magellax.experiments.run.suites import Suites
from magellax.experiments.storage import migration
from magellax.experiments.storage.folder import CHECKPOINTS, SUMMARY, RunFolder, warn
from magellax.experiments.storage.metrics import Line, read_lines
from magellax.models.pretrained import export_peft


class Prediction(NamedTuple):
    goal: str
    competence: float  # according to the curriculum that drove the run
    alp: float  # the estimator's, with no floor
    uncertainty: float | None = None  # of the competence, from a curriculum that has one


@dataclass(frozen=True)
class Run:
    """A stored run. The model and the checkpoint are loaded when first needed."""

    folder: Path
    config: RunConfig
    checkpoint: Choice = None

    is_trained_here: ClassVar[bool] = True  # False once it has been taken to another environment

    def metrics(self) -> list[Line]:
        return list(read_lines(RunFolder(self.folder)))

    def audit(self) -> list[Line]:
        """The entries of a self-regulated run's audit log. Any other run has none."""
        return list(read_audit(RunFolder(self.folder)))

    def summary(self) -> Line | None:
        """The content of summary.json, or None until the run has finished."""
        return RunFolder(self.folder).read_json(SUMMARY)

    @cached_property
    def engine(self) -> Engine:
        return self._programs.engine(self.config)

    @property
    def state(self) -> TrainState:
        return self._restored.state

    def evaluate(self, episodes: int | None = None, seed: int | None = None) -> Line:
        """Evaluate every split with `episodes` per category. The defaults repeat the run's own evaluation.

        `seed` decides the goals, the worlds and the sampled actions.
        """
        if episodes is not None and not 1 <= episodes <= 100_000:
            raise ValueError(f"episodes must be between 1 and 100,000, but got {episodes}")
        check_seed(seed := self.config.seed if seed is None else seed)
        engine, state, stage = self.engine, self.state, Progress.of(self._restored.notes).changes
        counts = self.config.evaluation.counts(engine.env)
        counts = counts if episodes is None else dict.fromkeys(counts, episodes)
        if corrected := RunFolder(self.folder).read_record().get("corrected"):
            warn(f"{migration.correction_words(corrected)}, so this may differ from what it logged")
        stages = [state.goals if number == stage else goals for number, goals in enumerate(self._programs.plan.goals)]
        suites = Suites(engine.env, stages, counts, seed)
        findings = Findings(engine, [hook(engine, None, {}) for hook in hook_classes(engine)], suites, stage)
        findings.receive(self._programs.evaluate_once(state, findings.inputs))
        return findings.scores()

    def predict(self, goals: Sequence[str]) -> list[Prediction]:
        """Predict competence and ALP for goals in the environment's notation, trained on or not."""
        engine, state = with_goals(self.engine, goals, self.config.text), self.state
        rows = _rows(engine.env, goals)
        padded = np.resize(rows, (max(16, 1 << (len(rows) - 1).bit_length()), rows.shape[1]))  # few shapes to compile
        estimates = jax.device_get(estimate_goals(engine, state, padded, places(state.goals, padded)))
        columns = [one for one in (estimates.competence, estimates.alp, estimates.uncertainty) if one is not None]
        return [
            Prediction(engine.env.format_goal(row), *map(float, numbers))
            for row, *numbers in zip(rows, *columns, strict=False)
        ]

    def play(self, goals: Sequence[str], seed: int = 0) -> list[dict[str, Any]]:
        """One episode of the sampled policy on each goal, as text."""
        check_seed(seed)
        hook = self._collector_hook
        engine = with_goals(self.engine, goals, self.config.text) if hook.plays_any_text else self.engine
        return hook(engine, None, {}).play(self.state, _rows(engine.env, goals), seed)

    def follow(self, seed: int = 0) -> dict[str, Any]:
        """One world of a town: its map, and each step's positions, actions and thoughts."""
        check_seed(seed)
        return self._collector_hook(self.engine, None, {}).follow(self.state, seed)

    def export(self, out: str | os.PathLike[str]) -> None:
        """Write the policy's adapters into a new folder, as PEFT loads them."""
        if not is_pretrained(self.config.model):
            kind = "built-in model" if is_builtin(self.config.model) else "model"
            raise ValueError(
                f"{self.folder} trained the {kind} {self.config.model}, which PEFT cannot load; "
                "export a run whose --model is a Hugging Face id or folder"
            )
        export_peft(self.engine.agent.backbone, self.state.policy.adapters, local_path(out))

    @property
    def _collector_hook(self) -> type[RunHook]:
        return next(iter(hooks_of(self.engine.collector)), RunHook)

    @cached_property
    def _programs(self) -> Programs:
        return Programs(self.config.anywhere(), folder=self.folder, training=False)

    @cached_property
    def _restored(self) -> Restored:
        summary, checkpoints = self.summary(), Checkpoints(self.folder / CHECKPOINTS, self._programs.fingerprint)
        step = find_checkpoint(checkpoints, self.checkpoint, self.config.budget.clock)
        restored = checkpoints.restore(self._programs.template, warn, step, migration.arrays)
        lost = lost_checkpoint(self.folder, summary, restored) if step is None else None
        if restored is None:
            raise ValueError(lost or f"{self.folder} has no checkpoint yet; train it first")
        if lost:
            warn(f"{lost}. Using the one at {int(restored.state.episodes):,} episodes")
        return restored


def load_run(
    folder: str | os.PathLike[str], model: str | os.PathLike[str] | None = None, checkpoint: Choice = None
) -> Run:
    """Open a run at its newest checkpoint, or at the one for a count of episodes or steps, or at the "best".

    `model` locates its pretrained model if that has moved: a folder, or `id@commit`.
    """
    config, checkpoint = read_config(RunFolder(Path(folder))), typed_value("checkpoint", checkpoint, Choice)
    find_checkpoint(Checkpoints(Path(folder, CHECKPOINTS), {}), checkpoint, config.budget.clock)  # before a model loads
    if model is not None:
        if not (is_pretrained(config.model) and is_pretrained(os.fspath(model))):
            raise ValueError(f"--model only finds a pretrained model that has moved, and {folder} has {config.model}")
        config = dataclasses.replace(config, model=os.fspath(model))
    return Run(Path(folder), config, checkpoint)


def _rows(env: Environment, goals: Sequence[str]) -> np.ndarray:
    if isinstance(goals, str) or not goals:
        raise ValueError("give a list of one or more goals")
    return np.stack([env.parse_goal(goal) for goal in goals])


def check_seed(seed: int) -> None:
    if not 0 <= seed < 2**32:
        raise ValueError(f"the seed must be between 0 and 2**32 - 1, but got {seed}")
