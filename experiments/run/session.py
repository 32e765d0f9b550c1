"""The life cycle of a run around the host loop: lock the folder, start or resume, and write the summary."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import jax

from magellax.engine import Engine
from magellax.engine.batching import MODEL
from magellax.engine.checkpoint import Checkpoints, Restored
from magellax.envs import RewardError
from magellax.experiments.config import RunConfig
from magellax.experiments.config.choices import is_pretrained
from magellax.experiments.config.resolve import check_branch
from magellax.experiments.config.stored import check_same_run, origin_of, read_config
from magellax.experiments.formatting import counted
from magellax.experiments.pages.run import write_run_report
from magellax.experiments.run import hosts, wandb_log
from magellax.experiments.run.assembly import hook_classes
from magellax.experiments.run.branching import start_branch
from magellax.experiments.run.compiled_run import CompiledRun
from magellax.experiments.run.display import Display
from magellax.experiments.run.evaluators import Evaluator, evaluate_alone
from magellax.experiments.run.history import retained
from magellax.experiments.run.log import MetricsLog
from magellax.experiments.run.loop import Progress
from magellax.experiments.run.signals import Alarm, Interrupted
from magellax.experiments.run.stored import lost_checkpoint
from magellax.experiments.run.trainer import Trainer
from magellax.experiments.run.writer import Writer
from magellax.experiments.runtime import describe_devices, idle_accelerators, provenance
from magellax.experiments.statistics import objective
from magellax.experiments.storage import migration
from magellax.experiments.storage.folder import AUDIT, CHECKPOINTS, CONFIG, LAST_EVALUATION, METRICS, SUMMARY, RunFolder
from magellax.experiments.storage.metrics import Line, checksum_of, damaged, mastered_at, read_lines
from magellax.models.pretrained.files import hub_revision


class Session:
    """One run. Inside `opened`, call `prepare`; if it returns True, call `begin`, run the loop, and call `finish`."""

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
        check_parent(config, folder)
        if config.wandb is not None:
            wandb_log.require_wandb()
        with self._cleanup:
            if hosts.is_first():
                self._cleanup.enter_context(folder.claimed())
            self._record = folder.read_record() if folder.has(CONFIG) else {}
            if self._record:
                check_same_run(read_config(folder), config, folder)
            else:
                preset, given = origin_of(config)
                self._record = {"preset": preset, "given": sorted(given)}
            hosts.agree()
            with _explained_write_errors(folder):
                try:
                    yield
                except (Interrupted, Alarm, RewardError, FloatingPointError) as stop:
                    if hosts.is_first():
                        write_run_report(folder)
                    if isinstance(stop, Interrupted | RewardError):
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
        retention = partial(retained, config.keep_checkpoints)
        checkpoints = self._checkpoints = Checkpoints(self.folder.path / CHECKPOINTS, compiled.fingerprint, retention)
        restored, summary = (
            checkpoints.restore(compiled.template, display.warn, migrate=migration.arrays),
            self.folder.read_json(SUMMARY),
        )
        if len(set(hosts.gather(int(restored.state.updates) + 1 if restored else 0))) > 1:
            raise ValueError(
                f"the hosts see different checkpoints in {self.folder.path}; give an --out that they share"
            )

        state = None
        if restored:
            notes = migration.notes(restored.notes, self._score_at)
            state, self.progress, self._hook_notes = restored.state, Progress.of(notes), notes["hooks"]
            self._resumed = True
        if (restored or summary) and self._has_finished(restored, summary):
            return False
        if restored:
            if config.keep_checkpoints < (before := self._record["settings"].get("keep_checkpoints", 0)):
                display.warn(
                    f"the run kept {before} checkpoints, and from its next save keeps {config.keep_checkpoints}"
                )
            display.note(f"resuming at {int(restored.state.episodes):,} episodes")
        elif config.branch_from is not None:
            state, self.progress, self._record["parent"] = start_branch(config, engine, goals, display.warn)
            display.note(f"branching from {config.branch_from} at {self.progress.evaluated_at:,} episodes")
        if corrected := self._record.get("corrected"):
            episodes = 0 if state is None else int(state.episodes)
            corrected["episodes"] = min(episodes, corrected.get("episodes", episodes))
            display.warn(f"{migration.correction_words(corrected)}, from {corrected['episodes']:,} episodes on")
        if not restored:
            self._open_files(engine, rewinding=_has_results(self.folder))
        hosts.agree()

        with compiled.compiling(display.note, starting=state is None) as programs:
            state = programs.first_state(engine, config.seed) if state is None else state
        if restored:  # only now, so that interrupting the compile of an extension leaves the finished run unchanged
            self._open_files(engine, rewinding=lost_checkpoint(self.folder.path, summary, restored) is not None)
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
        """Evaluate a new run and, with `save`, write a checkpoint. Signals should be deferred by now.

        An early save reveals a bad disk at once. A branch always saves, so that it no longer needs its parent.
        """
        if not self._resumed:
            self.trainer.write_first_embeddings()
            if save or self.config.branch_from is not None:
                self.trainer.save(self.progress)
        if not self._resumed or self.trainer.updates == 0:
            self.trainer.evaluate_start(self.progress.changes)

    def finish(self, progress: Progress) -> None:
        """Write the summary of a run whose last state has been saved."""
        if not hosts.is_first():
            return
        lines = self._logged_lines(progress)
        categories, evaluation = self.compiled.plan.engine.env.categories, self.config.evaluation
        mastered = mastered_at(lines, categories, evaluation.train, evaluation.every)
        self.summary = lines[-1] | {f"mastered_at/{category}": episodes for category, episodes in mastered.items()}
        self.summary |= {"compile_seconds": round(progress.compile_seconds, 3), "step_bytes": progress.step_bytes}
        self.summary["state_digest"] = self._checkpoints.digest
        self.folder.write_json(SUMMARY, self.summary)

    def _has_finished(self, restored: Restored | None, summary: Line | None) -> bool:
        """Return whether a stored run has reached its episodes, and if so set its summary. Refuse a damaged run."""
        folder, wanted = self.folder, self.config.episodes
        record = folder.read_full_record()
        self._logged_lines(self.progress)  # damaged logs are refused before anything is compiled or written
        list(read_lines(folder, AUDIT))
        episodes = int(restored.state.episodes) if restored else 0
        finished = wanted <= episodes == self.progress.evaluated_at
        is_final = restored and summary and summary.get("state_digest") == self._checkpoints.digest
        lost = None if is_final else lost_checkpoint(folder.path, summary, restored)
        if summary and lost:
            episodes, finished = summary["episodes"], wanted <= summary["episodes"]
        # An extension that stopped before it trained has left the last state of the shorter run, and no summary.
        ends_here = finished and not summary and episodes - wanted < self.compiled.plan.engine.env_steps
        if wanted < min(episodes, record["settings"]["episodes"]) and not ends_here:
            raise ValueError(f"{folder.path} already has {episodes:,} episodes; ask for more, or give another --out")
        if not finished:
            if not restored:
                raise ValueError(f"a run cannot be extended without a checkpoint: {lost}")
            return False
        if summary and (lost or not folder.has(checksum_of(METRICS))):  # a rebuilt summary could not be trusted
            mastery = (f"mastered_at/{category}" for category in self.compiled.plan.engine.env.categories)
            folder.require(SUMMARY, summary, [*mastery, "compile_seconds", "step_bytes", "state_digest"])
            if not list(read_lines(folder))[-1].items() <= summary.items():
                raise ValueError(f"{folder.path / SUMMARY} and {METRICS} disagree; restore them from a copy")
            self.summary = summary
        else:
            self.finish(self.progress)
        self.display.note("this run has finished" + ("" if lost else "; a larger --episodes extends it"))
        return True

    def _logged_lines(self, progress: Progress) -> list[Line]:
        """Read the metrics lines that a checkpoint counts. Raise a ValueError if any is missing."""
        lines = list(islice(read_lines(self.folder), progress.lines))
        if len(lines) < progress.lines or (lines and lines[-1]["episodes"] != progress.evaluated_at):
            raise damaged(self.folder)
        return lines

    def _score_at(self, episodes: int) -> float | None:
        return next((objective(line) for line in read_lines(self.folder) if line["episodes"] == episodes), None)

    def _ensure_checkpoint(self) -> None:
        """If the run diverged before its first save, save its initial state, rebuilt from the seed."""
        if hosts.is_first() and not self._checkpoints.stored():
            state = self.trainer.programs.first_state(self.trainer.engine, self.config.seed)
            self._checkpoints.save(state, self.progress._asdict())

    def _open_files(self, engine: Engine, *, rewinding: bool) -> None:
        """Write config.json and open the logs. `rewinding` means that results outlived their checkpoint."""
        config, folder, lines = self.config, self.folder, self.progress.lines
        if not hosts.is_first():
            self.log = MetricsLog(None, lines)
            self._hooks = [hook(engine, None, self._hook_notes) for hook in hook_classes(engine)]
            return
        if rewinding:
            self.display.warn(f"recomputing results that have no checkpoint; the old are in {folder.set_aside()}")
            (folder.path / LAST_EVALUATION).unlink(missing_ok=True)
        if config.wandb is not None:
            self._record.setdefault("wandb_id", wandb_log.new_id())
        mesh = self.compiled.plan.engine.agent.batching.mesh
        layout = provenance(list(mesh.devices.flat)) | {"mesh": dict(mesh.shape), "batch": self.compiled.batch}
        if is_pretrained(config.model):
            layout["model_revision"] = hub_revision(config.model)
        elif vectors := getattr(config.backbone, "word_vectors", None):
            layout["word_vectors_revision"] = hub_revision(vectors)
        layout["captions"] = dict(getattr(engine.env, "captions", {}))  # so that a report needs no environment
        if added := config.settings().keys() - self._record.get("settings", config.settings()).keys():
            layout["added"] = sorted({*added, *self._record.get("added", ())})  # so that its command still finds it
        folder.write_record(self._record | {"settings": config.settings()} | layout | self.compiled.fingerprint)
        self._hooks = [hook(engine, folder, self._hook_notes, self._writer) for hook in hook_classes(engine)]
        (folder.path / SUMMARY).unlink(missing_ok=True)  # only a finished run has one
        self.log = MetricsLog(folder, lines)
        if config.wandb is not None:
            mirror = wandb_log.mirror(config, folder, self._record["wandb_id"], self.display.warn)
            self.log.mirrors.append(self._cleanup.enter_context(mirror))

    def _announce(self) -> None:
        """Print the run's estimated cost, and refuse one that cannot fit, before any weights are read."""
        config, note = self.config, self.display.note
        (engine, (goals, *_)), estimate = self.compiled.fitted
        batching = engine.agent.batching
        devices = list(batching.mesh.devices.flat)
        shards = f", the frozen weights split {batching.size(MODEL)} ways" * (batching.size(MODEL) > 1)
        note(
            f"{self.folder.path}: {config.env} with {counted(int(goals.size), 'goal')}, model {config.model}, "
            f"curriculum {config.settings()['curriculum']}, learner {config.settings()['learner']}, "
            f"seed {config.seed}, on {describe_devices(devices)}{shards}"
        )
        if idle := idle_accelerators(devices, jax.local_devices()):
            note(idle)
        for line in estimate.opening_lines():
            note(line)


def _has_results(folder: RunFolder) -> bool:
    return any(folder.has(name) and (folder.path / name).stat().st_size for name in (METRICS, SUMMARY, LAST_EVALUATION))


def check_parent(config: RunConfig, folder: RunFolder) -> None:
    if config.branch_from is None:
        return
    parent = RunFolder(Path(config.branch_from))
    if folder.path.resolve().is_relative_to(parent.path.resolve()):
        raise ValueError(f"a branch never writes in its parent; give an --out outside {parent.path}")
    if not folder.has(CONFIG):
        check_branch(read_config(parent), config)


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
