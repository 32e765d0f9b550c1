"""A run from the claim on its folder to its summary: all that happens around the host loop."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import jax

from magellax.engine import Engine
from magellax.engine.batching import MODEL
from magellax.engine.checkpoint import Checkpoints
from magellax.experiments.config import RunConfig
from magellax.experiments.config.choices import is_builtin
from magellax.experiments.config.releases import PRESENT, stored_config
from magellax.experiments.config.resolve import check_branch, conflicts
from magellax.experiments.formatting import duration
from magellax.experiments.goals.entries import counted
from magellax.experiments.pages.run import write_run_report
from magellax.experiments.run import costs, hosts, wandb_log
from magellax.experiments.run.assembly import hook_classes
from magellax.experiments.run.branching import start_branch
from magellax.experiments.run.compiled_run import CompiledRun
from magellax.experiments.run.display import Display
from magellax.experiments.run.evaluators import Evaluator, evaluate_alone
from magellax.experiments.run.log import MetricsLog
from magellax.experiments.run.loop import Progress
from magellax.experiments.run.signals import Alarm, Interrupted
from magellax.experiments.run.trainer import Trainer
from magellax.experiments.run.writer import Writer
from magellax.experiments.runtime import describe_devices, idle_accelerators, provenance
from magellax.experiments.storage.folder import CHECKPOINTS, CONFIG, METRICS, SUMMARY, RunFolder
from magellax.experiments.storage.metrics import Line, mastered_at, read_lines
from magellax.models.pretrained.files import hub_revision


class Session:
    """Within `opened`: if `prepare` finds work, `begin`, run the loop and `finish`."""

    trainer: Trainer
    log: MetricsLog
    _checkpoints: Checkpoints

    def __init__(
        self,
        config: RunConfig,
        folder: RunFolder,
        compiled: CompiledRun,
        display: Display,
        writer: Writer | None = None,
        evaluator: Evaluator = evaluate_alone,
    ) -> None:
        self.config, self.folder, self.compiled, self.display = config, folder, compiled, display
        self._writer, self._evaluator = writer or Writer(), evaluator
        self.progress, self.summary = Progress(), Line()
        self._record: dict[str, Any] = {}
        self._hook_notes: dict[str, Any] = {}
        self._resumed = False
        self._cleanup = ExitStack()

    @contextmanager
    def opened(self) -> Iterator[None]:
        config, folder = self.config, self.folder
        _check_parent(config, folder)
        if config.wandb is not None:
            wandb_log.require_wandb()
        with self._cleanup:
            if hosts.is_first():
                self._cleanup.enter_context(folder.claimed())
            self._record = folder.read_record() if folder.has(CONFIG) else {}
            if self._record:
                _check_same_run(stored_config(self._record["settings"]), config, folder)
            else:
                self._record["release"] = PRESENT.number
            hosts.agree()
            with _explained_write_errors(folder):
                try:
                    yield
                except (Interrupted, Alarm, FloatingPointError) as stop:
                    if hosts.is_first():
                        write_run_report(folder)
                    if isinstance(stop, Interrupted):
                        raise
                    if isinstance(stop, Alarm):
                        raise Alarm(stop.failure, stop.episodes, str(folder.path)) from None
                    self._ensure_checkpoint()
                    raise FloatingPointError(
                        f"{stop}, with another --out. --branch-from {folder.path} starts from the last good checkpoint"
                    ) from stop
                if hosts.is_first():
                    self.display.closing(self.summary, str(write_run_report(folder)), config.evaluation.train)

    def prepare(self) -> bool:
        """Restore or start the state, and compile. False if the run has finished already."""
        config, compiled, display = self.config, self.compiled, self.display
        self._announce()
        engine, goals = compiled.engine(config), compiled.plan.goals
        checkpoints = self._checkpoints = Checkpoints(self.folder.path / CHECKPOINTS, compiled.fingerprint)
        restored = checkpoints.restore(compiled.template, display.warn)
        if len(set(hosts.gather(int(restored.state.updates) + 1 if restored else 0))) > 1:
            raise ValueError(
                f"the hosts see different checkpoints in {self.folder.path}; give an --out that they share"
            )

        state = None
        if restored:
            state, self.progress, self._resumed = restored.state, Progress.of(restored.notes), True
            self._hook_notes = restored.notes
            episodes = int(state.episodes)
            if config.episodes < min(episodes, self._record["settings"]["episodes"]):
                raise ValueError(
                    f"{self.folder.path} already has {episodes:,} episodes; ask for more, or give another --out"
                )
            if config.episodes <= episodes == self.progress.evaluated_at:
                display.note("this run has finished; a larger --episodes extends it")
                self.finish(self.progress)
                return False
            display.note(f"resuming at {episodes:,} episodes")
        elif config.branch_from is not None:
            state, self.progress, self._record["parent"] = start_branch(config, engine, goals, display.warn)
            display.note(f"branching from {config.branch_from} at {self.progress.evaluated_at:,} episodes")
        if not restored:
            self._open_files(engine)
        hosts.agree()

        with compiled.compiling(display.note, starting=state is None) as programs:
            state = programs.first_state(engine, config.seed) if state is None else state
        if restored:  # only now, so that an extension given up while it compiles leaves the finished run as it was
            self._open_files(engine)
        seconds, compiled.unbilled_seconds = compiled.unbilled_seconds, 0.0
        self.progress = self.progress._replace(
            compile_seconds=self.progress.compile_seconds + seconds, step_bytes=programs.step_bytes
        )
        for hook in self._hooks:
            state = hook.begin(state, display.warn)
        self.trainer = Trainer(
            config,
            engine,
            goals,
            state,
            programs,
            self._evaluator,
            self.folder,
            checkpoints,
            self.log,
            self._writer,
            self._hooks,
            self._hook_notes,
        )
        return True

    def begin(self, *, save: bool = True) -> None:
        """The first writes of a new run. Signals should be deferred by now.

        A first `save` shows a bad disk at once. Only a branch needs one, to free it from its parent's checkpoints.
        """
        if self._resumed:
            return
        self.trainer.write_first_embeddings()
        if save or self.config.branch_from is not None:
            self.trainer.save(self.progress)

    def finish(self, progress: Progress) -> None:
        """Write the summary of a run whose last state has been saved."""
        folder = self.folder
        if not hosts.is_first():
            return
        last = deque(read_lines(folder), maxlen=1)
        if not last:
            raise ValueError(
                f"{folder.path / METRICS} has lost its lines; restore it, or extend the run with --episodes"
            )
        categories, evaluation = self.compiled.plan.engine.env.categories, self.config.evaluation
        mastered = mastered_at(read_lines(folder), categories, evaluation.train, evaluation.every)
        self.summary = last[0] | {f"mastered_at/{category}": episodes for category, episodes in mastered.items()}
        self.summary |= {"compile_seconds": round(progress.compile_seconds, 3), "step_bytes": progress.step_bytes}
        self.summary["state_digest"] = self._checkpoints.digest
        folder.write_json(SUMMARY, self.summary)

    def _ensure_checkpoint(self) -> None:
        """A run that diverged before any save gets that of its first state, which its seed gives again."""
        if hosts.is_first() and not self._checkpoints.stored():
            state = self.trainer.programs.first_state(self.trainer.engine, self.config.seed)
            self._checkpoints.save(state, self.progress._asdict())

    def _open_files(self, engine: Engine) -> None:
        config, folder, lines = self.config, self.folder, self.progress.lines
        if not hosts.is_first():
            self.log = MetricsLog(None, lines)
            self._hooks = [hook(engine, None, self._hook_notes) for hook in hook_classes(engine)]
            return
        if config.wandb is not None:
            self._record.setdefault("wandb_id", wandb_log.new_id())
        mesh = self.compiled.plan.engine.agent.batching.mesh
        layout = provenance(list(mesh.devices.flat)) | {"mesh": dict(mesh.shape), "batch": self.compiled.batch}
        if not is_builtin(config.model):
            layout["model_revision"] = hub_revision(config.model)
        folder.write_record(self._record | {"settings": config.settings()} | layout | self.compiled.fingerprint)
        self._hooks = [hook(engine, folder, self._hook_notes, self._writer) for hook in hook_classes(engine)]
        (folder.path / SUMMARY).unlink(missing_ok=True)  # only a finished run has one
        self.log = MetricsLog(folder, lines)
        if self.log.lines < lines:
            self.display.warn(f"{folder.path / METRICS} has lost {lines - self.log.lines} of its lines")
        if config.wandb is not None:
            mirror = wandb_log.mirror(config, folder, self._record["wandb_id"], self.display.warn)
            self.log.mirrors.append(self._cleanup.enter_context(mirror))

    def _announce(self) -> None:
        """Say what the run will take, and refuse one that cannot fit, before any weights are read."""
        config, note = self.config, self.display.note
        (engine, (goals, *_)), memory = self.compiled.fitted
        batching = engine.agent.batching
        devices = list(batching.mesh.devices.flat)
        shards = f", the frozen weights split {batching.size(MODEL)} ways" * (batching.size(MODEL) > 1)
        note(
            f"{self.folder.path}: {config.env} with {counted(int(goals.size), 'goal')}, model {config.model}, "
            f"curriculum {config.sampler}, learner {config.settings()['learner']}, "
            f"seed {config.seed}, on {describe_devices(devices)}{shards}"
        )
        if idle := idle_accelerators(devices, jax.local_devices()):
            note(idle)
        note(f"estimated memory: {memory}")
        if devices[0].platform == "cpu" and not is_builtin(config.model):
            seconds = costs.estimate_cpu_seconds(engine, goals, config)
            note(f"estimated time: {config.episodes:,} episodes would take roughly {duration(seconds)} on this CPU")


def _check_parent(config: RunConfig, folder: RunFolder) -> None:
    if config.branch_from is None:
        return
    parent = RunFolder(Path(config.branch_from))
    if folder.path.resolve().is_relative_to(parent.path.resolve()):
        raise ValueError(f"a branch never writes in its parent; give an --out outside {parent.path}")
    if not folder.has(CONFIG):
        check_branch(stored_config(parent.read_record()["settings"]), config)


def _check_same_run(stored: RunConfig, config: RunConfig, folder: RunFolder) -> None:
    if found := conflicts(stored, config).values():
        raise ValueError(
            f"{folder.path} holds a run with other settings: {'; '.join(found)}. "
            "Repeat its settings to continue it, or give another --out"
        )


@contextmanager
def _explained_write_errors(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except (BrokenPipeError, hosts.OtherHostFailed):
        raise
    except OSError as error:
        raise OSError(
            f"the run in {folder.path} stopped: {error}. Free some space or make the folder writable; "
            "the same command then continues from the last good checkpoint"
        ) from error
