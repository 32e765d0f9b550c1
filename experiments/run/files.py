"""The folder of a run that trains: its lock, config.json, logs, checkpoints and summary."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

from magellax.engine import TrainState
from magellax.engine.checkpoint import Checkpoints, Notes, Restored
from magellax.envs import RewardError
from magellax.experiments.config import RunConfig
from magellax.experiments.config.choices import is_pretrained
from magellax.experiments.config.resolve import check_branch
from magellax.experiments.config.stored import check_same_run, origin_of, read_config
from magellax.experiments.goals import examples
from magellax.experiments.pages.run import write_run_report
from magellax.experiments.run import hosts, wandb_log
from magellax.experiments.run.assembly import hook_classes
from magellax.experiments.run.display import Display
from magellax.experiments.run.findings import Findings
from magellax.experiments.run.history import Progress, lost_checkpoint, reached, retained
from magellax.experiments.run.log import MetricsLog
from magellax.experiments.run.programs import Programs
from magellax.experiments.run.signals import Alarm, Interrupted
from magellax.experiments.runtime import provenance
from magellax.experiments.statistics import objective
from magellax.experiments.storage import migration
from magellax.experiments.storage.folder import (
    AUDIT,
    CHECKPOINTS,
    CONFIG,
    FIRST_EMBEDDINGS,
    FIRST_EVALUATION,
    LAST_EVALUATION,
    METRICS,
    SAMPLES,
    SUMMARY,
    RunFolder,
)
from magellax.experiments.storage.metrics import Line, checksum_of, damaged, mastered_at, read_lines
from magellax.models.builtin.backbone import BuiltinBackbone
from magellax.models.pretrained.files import hub_revision

_REPORTED = Interrupted | Alarm | RewardError | FloatingPointError  # after these the folder is sound


def check_folder(config: RunConfig, folder: RunFolder) -> None:
    """Refuse a folder that holds another run, and a branch that could not start."""
    if config.branch_from is not None:
        parent = RunFolder(Path(config.branch_from))
        if folder.path.resolve().is_relative_to(parent.path.resolve()):
            raise ValueError(f"a branch never writes in its parent; give an --out outside {parent.path}")
        if not folder.has(CONFIG):
            check_branch(read_config(parent), config)
    if config.init_from is not None and folder.path.resolve().is_relative_to(config.init_from):
        raise ValueError(f"a run never writes in the one that it starts from; give an --out outside {config.init_from}")
    if folder.has(CONFIG):
        check_same_run(read_config(folder), config, folder)


class RunFiles:
    """Every host calls `claim`, `restore`, `has_finished` and `close`. Only the first calls the other methods."""

    def __init__(self, config: RunConfig, out: Path, programs: Programs, display: Display) -> None:
        self.config, self.folder, self.programs, self.display = config, RunFolder(out), programs, display
        self.budget = config.budget
        self.held = ExitStack()  # the lock, and the connection to W&B
        self.record: dict[str, Any] = {}  # config.json
        self.summary: Line | None = None
        self._unwritten: Findings | None = None  # the last evaluation, until its details are written

    @cached_property
    def checkpoints(self) -> Checkpoints:
        retention = partial(retained, self.config.keep_checkpoints, clock=self.budget.clock)
        return Checkpoints(self.folder.path / CHECKPOINTS, self.programs.fingerprint, retention)

    def claim(self) -> None:
        config, folder = self.config, self.folder
        check_folder(config, folder)  # before the lock, which would make a folder inside a parent
        if config.wandb is not None:
            wandb_log.require_wandb()
        if hosts.is_first():
            self.held.enter_context(folder.claimed())
        if folder.has(CONFIG):
            check_same_run(read_config(folder), config, folder)  # another process may have made it meanwhile
            self.record = folder.read_record()
        else:
            preset, given = origin_of(config)
            self.record = {"preset": preset, "given": sorted(given)}
        hosts.agree()

    def restore(self) -> Restored | None:
        """Read the newest sound checkpoint, and the summary."""
        restored = self.checkpoints.restore(self.programs.template, self.display.warn, migrate=migration.arrays)
        self.summary = self.folder.read_json(SUMMARY)
        if len(set(hosts.gather(int(restored.state.updates) + 1 if restored else 0))) > 1:
            raise ValueError(
                f"the hosts see different checkpoints in {self.folder.path}; give an --out that they share"
            )
        return restored and restored._replace(notes=migration.notes(restored.notes, self._score_at))

    def has_finished(self, restored: Restored | None, progress: Progress) -> bool:
        """Return whether a stored run has spent its budget, and if so check its summary. Refuse a damaged run."""
        folder, summary, (clock, wanted) = self.folder, self.summary, self.budget
        if not (restored or summary):
            return False
        record = folder.read_full_record()
        self._logged_lines(progress)  # damaged logs are refused before anything is compiled or written
        list(read_lines(folder, AUDIT))
        at = reached(restored, clock) if restored else 0
        finished = wanted <= at == progress.evaluated_at
        is_final = restored and summary and summary.get("state_digest") == self.checkpoints.digest
        lost = None if is_final else lost_checkpoint(folder.path, summary, restored)
        if summary and lost:
            at, finished = summary[clock], wanted <= summary[clock]
        # An extension that stopped before it trained has left the last state of the shorter run, and no summary.
        ends_here = finished and not summary and at - wanted < self.programs.plan.engine.env_steps
        if wanted < min(at, record["settings"][clock]) and not ends_here:
            raise ValueError(f"{folder.path} already has {self.budget.words(at)}; ask for more, or give another --out")
        if not finished:
            if not restored:
                raise ValueError(f"a run cannot be extended without a checkpoint: {lost}")
            return False
        if summary and (lost or not folder.has(checksum_of(METRICS))):  # a rebuilt summary could not be trusted
            mastery = (f"mastered_at/{category}" for category in self.programs.plan.engine.env.categories)
            folder.require(SUMMARY, summary, [*mastery, "compile_seconds", "step_bytes", "state_digest"])
            if not list(read_lines(folder))[-1].items() <= summary.items():
                raise ValueError(f"{folder.path / SUMMARY} and {METRICS} disagree; restore them from a copy")
        elif hosts.is_first():
            self.write_summary(progress)
        self.display.note("this run has finished" + ("" if lost else f"; a larger {self.budget.flag} extends it"))
        return True

    def write_record(self, episodes: int, restored: Restored | None) -> None:
        """Write config.json for a run that trains on from `episodes`, after copying results that it will overwrite."""
        config, folder, record, warn = self.config, self.folder, self.record, self.display.warn
        if lost_checkpoint(folder.path, self.summary, restored) if restored else self._has_results():
            warn(f"recomputing results that have no checkpoint; the old are in {folder.set_aside()}")
            (folder.path / LAST_EVALUATION).unlink(missing_ok=True)
        if restored and config.keep_checkpoints < (before := record["settings"].get("keep_checkpoints", 0)):
            warn(f"the run kept {before} checkpoints, and from its next save keeps {config.keep_checkpoints}")
        record |= migration.continued_record(record, config.settings(), episodes, warn)

        engine = self.programs.plan.engine
        mesh = engine.agent.batching.mesh
        record |= {"settings": config.settings()} | provenance(list(mesh.devices.flat)) | self.programs.fingerprint
        record |= {"mesh": dict(mesh.shape), "batch": self.programs.batch}
        record["captions"] = dict(getattr(engine.env, "captions", {}))  # so that a report needs no environment
        if is_pretrained(config.model):
            record["model_revision"] = hub_revision(config.model)
        elif vectors := getattr(config.backbone, "word_vectors", None):
            record["word_vectors_revision"] = hub_revision(vectors)
        if (config.init_from or config.branch_from) and isinstance(engine.agent.backbone, BuiltinBackbone):
            record["base_words"] = engine.agent.backbone.base_words
        if config.wandb is not None:
            record.setdefault("wandb_id", wandb_log.new_id())
        folder.write_record(record)
        if self.programs.examples and not folder.has(examples.COPY):
            folder.write_json(examples.COPY, self.programs.examples, indent=0)

    def open_log(self, lines: int) -> None:
        """Cut the metrics back to a checkpoint's `lines`, as the run will recompute later ones."""
        (self.folder.path / SUMMARY).unlink(missing_ok=True)  # only a finished run has one
        self.summary, self.log = None, MetricsLog(self.folder, lines, self.budget.clock)
        if self.config.wandb is not None:
            mirror = wandb_log.mirror(self.config, self.folder, self.record["wandb_id"], self.display.warn)
            self.log.mirrors.append(self.held.enter_context(mirror))

    def write_first_evaluation(self, at: int, findings: Findings) -> None:
        """Write the evaluation before training. It stays out of the log, whose means are over training."""
        self.folder.write_json(FIRST_EVALUATION, findings.scores() | {self.budget.clock: at})
        self.folder.write_json(FIRST_EMBEDDINGS, findings.details["embeddings"], indent=None)
        self._write_samples(0, findings)

    def write_evaluation(self, line: Line, findings: Findings) -> None:
        """Log a line. In a batch the details wait for the next save, as they take far longer."""
        self._unwritten = findings
        self._write_samples(self.log.lines + 1, findings)
        if self.programs.batch == 1:
            self._write_details()
        self.log.add(line)

    def save(self, states: Sequence[tuple[TrainState, Notes]]) -> None:
        self._write_details()
        self.log.sync()  # the lines that a checkpoint counts must reach the disk before it does
        for state, notes in states:
            self.checkpoints.save(state, notes)

    def write_summary(self, progress: Progress) -> None:
        """Write the summary of a run whose last state has been saved."""
        lines, evaluation = self._logged_lines(progress), self.config.evaluation
        categories = self.programs.plan.engine.env.categories
        mastered = mastered_at(lines, categories, evaluation.train, evaluation.every, self.budget.clock)
        self.summary = lines[-1] | {f"mastered_at/{category}": at for category, at in mastered.items()}
        self.summary |= {"compile_seconds": round(progress.compile_seconds, 3), "step_bytes": progress.step_bytes}
        self.summary |= self.programs.fitted[1].parameters
        self.summary["state_digest"] = self.checkpoints.digest
        self.folder.write_json(SUMMARY, self.summary)

    def close(self, error: Exception | None) -> None:
        """Write the report and unlock the folder. Then raise the run's error, if it has one, with its mend."""
        path = self.folder.path
        try:
            with self.held:
                if hosts.is_first() and isinstance(error, _REPORTED | None):
                    self._write_ending(error)
                if error is not None:
                    raise error
        except (BrokenPipeError, hosts.OtherHostFailed):
            raise
        except OSError as cause:
            raise OSError(
                f"the run in {path} stopped: {cause}. Free some space or make the folder writable; "
                "the same command then continues from the last good checkpoint"
            ) from cause
        except FloatingPointError as cause:
            raise FloatingPointError(
                f"{cause}, with another --out. --branch-from {path} starts from the last good checkpoint"
            ) from cause

    def _write_ending(self, error: Exception | None) -> None:
        config, engine, report = self.config, self.programs.engine(self.config), write_run_report(self.folder)
        if isinstance(error, FloatingPointError) and not self.checkpoints.stored():  # a batch has no early save
            self.checkpoints.save(self.programs.first_state(engine, config.seed), Progress()._asdict() | {"hooks": {}})
        if error is None and self.summary:
            remark = "".join(hook.remark(self.summary) for hook in hook_classes(engine))
            first = self.folder.read_json(FIRST_EVALUATION) or {}
            self.display.closing(self.summary, first, str(report), config.evaluation.train, remark)

    def _write_samples(self, number: int, findings: Findings) -> None:
        """Keep the episodes of evaluations 0, 1, 2, 4, 8 and so on."""
        if number.bit_count() <= 1 and "transcripts" in findings.details:
            kept = {
                name: findings.details[name]
                for name in findings.details.keys() & {"episodes", "transcripts", "rollouts"}
            }
            self.folder.write_json(SAMPLES.format(number), kept, indent=None)

    def _write_details(self) -> None:
        findings, self._unwritten = self._unwritten, None
        if findings is not None:
            self.folder.write_json(LAST_EVALUATION, findings.details, indent=None)

    def _logged_lines(self, progress: Progress) -> list[Line]:
        """Read the metrics lines that a checkpoint counts. Raise a ValueError if any is missing."""
        lines = list(islice(read_lines(self.folder), progress.lines))
        if len(lines) < progress.lines or (lines and lines[-1][self.budget.clock] != progress.evaluated_at):
            raise damaged(self.folder)
        return lines

    def _has_results(self) -> bool:
        paths = (self.folder.path / name for name in (METRICS, SUMMARY, LAST_EVALUATION))
        return any(path.exists() and path.stat().st_size for path in paths)

    def _score_at(self, episodes: int) -> float | None:
        return next((objective(line) for line in read_lines(self.folder) if line["episodes"] == episodes), None)
