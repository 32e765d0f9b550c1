"""Reading a run back, while it trains or afterwards. Nothing here writes in its folder."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from magellax.engine import Engine, TrainState
from magellax.engine.checkpoint import Checkpoints, Restored, fingerprint, state_template
from magellax.engine.collectors import HostScored
from magellax.engine.collectors.writing import Written
from magellax.engine.evaluation import build_suite, estimate_goals, places, play_goals
from magellax.envs import Environment, GoalSpace
from magellax.experiments.config import RunConfig
from magellax.experiments.config.choices import is_builtin, is_pretrained
from magellax.experiments.config.stored import read_config
from magellax.experiments.config.values import typed_value
from magellax.experiments.goals.tokens import with_goals
from magellax.experiments.parsing import local_path
from magellax.experiments.run.assembly import hook_classes, load_weights, plan_run
from magellax.experiments.run.audit import read_audit
from magellax.experiments.run.compiler import compile_program
from magellax.experiments.run.findings import evaluation_metrics
from magellax.experiments.run.history import Choice, find_checkpoint
from magellax.experiments.run.hooks import Evaluated
from magellax.experiments.run.loop import Progress
from magellax.experiments.run.suites import select, trained_scenes
from magellax.experiments.run.town import play_world
from magellax.experiments.run.transcripts import transcripts
from magellax.experiments.run.written import answers, judged
from magellax.experiments.scenarios import PROBLEMS
from magellax.experiments.storage import migration
from magellax.experiments.storage.folder import CHECKPOINTS, SUMMARY, RunFolder, warn
from magellax.experiments.storage.metrics import Line, read_lines
from magellax.models.pretrained import export_peft


class Prediction(NamedTuple):
    goal: str
    competence: float  # according to the curriculum that drove the run
    alp: float  # the estimator's, with no floor
    uncertainty: float | None = None  # of the competence, in a self-regulated run


@dataclass(frozen=True)
class Run:
    """A stored run. The model and the checkpoint are loaded when first needed."""

    folder: Path
    config: RunConfig
    checkpoint: Choice = None

    def metrics(self) -> list[Line]:
        return list(read_lines(RunFolder(self.folder)))

    def audit(self) -> list[Line]:
        """The entries of a self-regulated run's audit log. Any other run has none."""
        return list(read_audit(RunFolder(self.folder)))

    def summary(self) -> Line | None:
        """The content of summary.json, or None until the run has finished."""
        return RunFolder(self.folder).read_json(SUMMARY)

    @property
    def engine(self) -> Engine:
        return self._loaded[0]

    @property
    def state(self) -> TrainState:
        return self._loaded[1]

    def evaluate(self, episodes: int | None = None, seed: int | None = None) -> Line:
        """Evaluate every split with `episodes` per category. The defaults repeat the run's own evaluation.

        `seed` decides the goals, the worlds and the sampled actions.
        """
        if episodes is not None and not 1 <= episodes <= 100_000:
            raise ValueError(f"episodes must be between 1 and 100,000, but got {episodes}")
        check_seed(seed := self.config.seed if seed is None else seed)
        engine, state, earlier = self._loaded
        counts = self.config.evaluation.counts(engine.env)
        counts = counts if episodes is None else dict.fromkeys(counts, episodes)
        if corrected := RunFolder(self.folder).read_record().get("corrected"):
            warn(f"{migration.correction_words(corrected)}, so this may differ from what it logged")
        suite = build_suite(engine.env, state.goals, counts, seed)
        estimates = self._as_trained(estimate_goals, engine, state, suite.rows, suite.place)
        arguments = engine, state.policy, suite.rows, np.uint32(seed), state.estimator.network
        played, estimates = jax.device_get((self._as_trained(play_goals, *arguments), estimates))
        hooks = [hook(engine, None, {}) for hook in hook_classes(engine)]
        selection = select(engine.env, suite, trained_scenes(engine.env, *earlier))
        played, selection = judged(engine, suite.rows, played, selection)
        evaluated = Evaluated(played, estimates, selection, {}, seed)
        return {"episodes": int(state.episodes)} | evaluation_metrics(evaluated, hooks)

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
        if self.config.mind is not None:
            raise ValueError("the people of a town play together; call follow instead")
        engine = with_goals(self.engine, goals, self.config.text) if self.config.env == PROBLEMS else self.engine
        rows = _rows(engine.env, goals)
        played = jax.device_get(play_goals(engine, self.state.policy, rows, np.uint32(seed)))
        if isinstance(engine.collector, HostScored):
            played = engine.collector.judge(engine.env, engine.agent, rows, played)[0]
        if isinstance(played, Written):
            return answers(engine, rows, played)
        return transcripts(engine.env, rows, played.actions, np.arange(len(rows)), seed)

    def follow(self, seed: int = 0) -> dict[str, Any]:
        """One world of a town: its map, and each step's positions, actions and thoughts."""
        check_seed(seed)
        if self.config.mind is None:
            raise ValueError(
                f"only a town has worlds to follow, and this run is in {self.config.env}; call play instead"
            )
        return play_world(self.engine, self.state.policy, self.state.estimator.network, seed)

    def export(self, out: str | os.PathLike[str]) -> None:
        """Write the policy's adapters into a new folder, as PEFT loads them."""
        if not is_pretrained(self.config.model):
            kind = "built-in model" if is_builtin(self.config.model) else "model"
            raise ValueError(
                f"{self.folder} trained the {kind} {self.config.model}, which PEFT cannot load; "
                "export a run whose --model is a Hugging Face id or folder"
            )
        export_peft(self.engine.agent.backbone, self.state.policy.adapters, local_path(out))

    def _as_trained(self, function: Any, *arguments: Any) -> Any:
        """Call a jitted function, with training's compiler options, so that it hits the compilation cache."""
        return compile_program(function.lower(*arguments), self.config.anywhere(), seldom_run=True)(*arguments)

    @cached_property
    def _loaded(self) -> tuple[Engine, TrainState, Sequence[GoalSpace]]:
        """The engine, the chosen state, and the goals that came before that state's."""
        plan = plan_run(self.config.anywhere(), folder=self.folder, training=False)
        engine = load_weights(plan.engine, self.config)
        summary, checkpoints = self.summary(), Checkpoints(self.folder / CHECKPOINTS, fingerprint(engine))
        step = find_checkpoint(checkpoints, self.checkpoint)
        restored = checkpoints.restore(state_template(engine, plan.goals[0]), warn, step, migration.arrays)
        lost = lost_checkpoint(self.folder, summary, restored) if step is None else None
        if restored is None:
            raise ValueError(lost or f"{self.folder} has no checkpoint yet; train it first")
        if lost:
            warn(f"{lost}. Using the one at {int(restored.state.episodes):,} episodes")
        return engine, restored.state, plan.goals[: Progress.of(restored.notes).changes]


def load_run(
    folder: str | os.PathLike[str], model: str | os.PathLike[str] | None = None, checkpoint: Choice = None
) -> Run:
    """Open a run at its newest checkpoint, or at the one for a count of episodes, or at the "best".

    `model` locates its pretrained model if that has moved: a folder, or `id@commit`.
    """
    config, checkpoint = read_config(RunFolder(Path(folder))), typed_value("checkpoint", checkpoint, Choice)
    find_checkpoint(Checkpoints(Path(folder, CHECKPOINTS), {}), checkpoint)  # before a model is loaded
    if model is not None:
        if not (is_pretrained(config.model) and is_pretrained(os.fspath(model))):
            raise ValueError(f"--model only finds a pretrained model that has moved, and {folder} has {config.model}")
        config = dataclasses.replace(config, model=os.fspath(model))
    return Run(Path(folder), config, checkpoint)


def lost_checkpoint(folder: Path, summary: Line | None, restored: Restored | None) -> str | None:
    """Return a message if the run has finished, and `restored` is not its final checkpoint."""
    if summary is None or (restored and int(restored.state.episodes) >= summary["episodes"]):
        return None
    return (
        f"{folder} finished at {summary['episodes']:,} episodes, but its final checkpoint is missing or damaged; "
        f"restore {folder / CHECKPOINTS}, or train again with another --out"
    )


def _rows(env: Environment, goals: Sequence[str]) -> np.ndarray:
    if isinstance(goals, str) or not goals:
        raise ValueError("give a list of one or more goals")
    return np.stack([env.parse_goal(goal) for goal in goals])


def check_seed(seed: int) -> None:
    if not 0 <= seed < 2**32:
        raise ValueError(f"the seed must be between 0 and 2**32 - 1, but got {seed}")
