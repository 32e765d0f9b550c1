"""`train`: start a run, or continue it, and see it to its summary."""

import os
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from magellax.engine import Engine, TrainState, init_state
from magellax.engine.checkpoint import Checkpoints, fingerprint, state_digest, state_template
from magellax.experiments.config import RESUMABLE, RunConfig, check_branch, differences
from magellax.experiments.config.choices import is_builtin
from magellax.experiments.goals.simulation import keep_goals
from magellax.experiments.report import write_report
from magellax.experiments.run import costs
from magellax.experiments.run.assembly import Plan, load_weights, plan_run
from magellax.experiments.run.branching import start_branch
from magellax.experiments.run.display import Display, duration, plain_console
from magellax.experiments.run.folder import CHECKPOINTS, CONFIG, FIRST_EMBEDDINGS, METRICS, SUMMARY, RunFolder
from magellax.experiments.run.log import MetricsLog
from magellax.experiments.run.loop import Progress, run_loop
from magellax.experiments.run.metrics import Line, mastered_at, read_lines
from magellax.experiments.run.signals import Interrupted, deferred_signals
from magellax.experiments.run.trainer import Programs, Trainer
from magellax.experiments.runtime import describe_devices, memory_limit, provenance


def train(config: RunConfig, out: str | os.PathLike[str], *, quiet: bool = False) -> Line:
    """Train in the folder `out`, from its newest checkpoint if it has one, and give what summary.json holds.

    Bad settings or a wrong folder raise ValueError, a signal `Interrupted`, a diverged loss FloatingPointError and
    a failed write OSError. None of them harms the last checkpoint.
    """
    folder, display = RunFolder(Path(out)), Display(config.episodes, plain_console(quiet=quiet))
    _check_parent(config, folder)
    with folder.claimed():
        record = folder.read_record() if folder.has(CONFIG) else {}
        if record:
            _check_same_run(RunConfig.from_settings(record["settings"]), config, folder)
        with _explained_write_errors(folder):
            try:
                summary = _train(config, folder, record, display)
            except (Interrupted, FloatingPointError):
                write_report(folder.path)
                raise
            display.closing(summary, str(write_report(folder.path)))
    return summary


def _train(config: RunConfig, folder: RunFolder, record: dict[str, Any], display: Display) -> Line:
    plan = plan_run(config, folder.path)
    started = time.monotonic()
    template = state_template(plan.engine, plan.goals[0])
    tracing = time.monotonic() - started
    _announce(config, plan, template, folder, display)
    engine, goals = load_weights(plan.engine, config), plan.goals
    checkpoints = Checkpoints(folder.path / CHECKPOINTS, fingerprint(engine))

    state, progress = None, Progress()
    if restored := checkpoints.restore(template, display.warn):
        state, progress = restored.state, Progress(**restored.notes)
        episodes = int(state.episodes)
        if config.episodes < min(episodes, record["settings"]["episodes"]):
            raise ValueError(f"{folder.path} already has {episodes:,} episodes; ask for more, or give another --out")
        if config.episodes <= episodes == progress.evaluated_at:
            display.note("this run has finished; a larger --episodes extends it")
            return _write_summary(config, engine, state, progress, folder)
        display.note(f"resuming at {episodes:,} episodes")
    elif config.branch_from is not None:
        state, progress, record["parent"] = start_branch(config, engine, goals, display.warn)
        display.note(f"branching from {config.branch_from} at {progress.evaluated_at:,} episodes")

    devices = list(engine.agent.batching.mesh.devices.flat)
    folder.write_record(record | {"settings": config.settings()} | provenance(devices) | checkpoints.fingerprint)
    keep_goals(engine.env, folder)
    (folder.path / SUMMARY).unlink(missing_ok=True)  # only a finished run has one
    log = MetricsLog(folder, progress.lines)
    if log.lines < progress.lines:
        display.warn(f"{folder.path / METRICS} has lost {progress.lines - log.lines} of its lines")

    display.note("compiling")
    started = time.monotonic()
    with ThreadPoolExecutor(1) as compiler:
        programs = Programs(config, engine, goals, template, compiler)
        state = init_state(engine, goals[0], config.seed) if state is None else state
    compiling = tracing + time.monotonic() - started
    display.note(f"compiled in {duration(compiling)}")
    progress = progress._replace(compile_seconds=progress.compile_seconds + compiling)

    trainer = Trainer(config, engine, goals, state, programs, folder, checkpoints)
    with deferred_signals() as stop_signal:
        if not restored:
            folder.write_json(FIRST_EMBEDDINGS, trainer.embeddings(), indent=None)
            trainer.save(progress)  # shows a bad disk at once, and frees a branch from its parent's checkpoints
        with display.training(trainer.episodes, trainer.updates * config.rollout.envs * config.rollout.steps):
            progress = run_loop(config, trainer, progress, log, display, stop_signal)
        return _write_summary(config, engine, trainer.state, progress, folder)


def _check_parent(config: RunConfig, folder: RunFolder) -> None:
    if config.branch_from is None:
        return
    parent = RunFolder(Path(config.branch_from))
    if folder.path.resolve().is_relative_to(parent.path.resolve()):
        raise ValueError(f"a branch never writes in its parent; give an --out outside {parent.path}")
    if not folder.has(CONFIG):
        check_branch(RunConfig.from_settings(parent.read_record()["settings"]), config)


def _check_same_run(stored: RunConfig, config: RunConfig, folder: RunFolder) -> None:
    found = [
        words for name, words in differences(stored.settings(), config.settings()).items() if name not in RESUMABLE
    ]
    if found:
        raise ValueError(
            f"{folder.path} holds a run with other settings: {'; '.join(found)}. "
            "Repeat its settings to continue it, or give another --out"
        )


def _announce(config: RunConfig, plan: Plan, template: TrainState, folder: RunFolder, display: Display) -> None:
    """Say what the run will take, and refuse one that cannot fit, before any weights are read."""
    engine, goals = plan.engine, plan.goals[0]
    devices = list(engine.agent.batching.mesh.devices.flat)
    display.note(
        f"{folder.path}: {config.env} with {int(goals.size):,} goals, model {config.model}, sampler {config.sampler}, "
        f"learner {config.settings()['learner']}, seed {config.seed}, on {describe_devices(devices)}"
    )
    memory = costs.estimate_memory(engine, goals, template)
    costs.check_fit(memory, memory_limit(devices[0]), config, template)
    display.note(f"estimated memory: {memory}")
    if devices[0].platform == "cpu" and not is_builtin(config.model):
        seconds = costs.estimate_cpu_seconds(engine, goals, config)
        display.note(f"estimated time: {config.episodes:,} episodes would take roughly {duration(seconds)} on this CPU")


def _write_summary(config: RunConfig, engine: Engine, state: TrainState, progress: Progress, folder: RunFolder) -> Line:
    last = deque(read_lines(folder), maxlen=1)
    if not last:
        raise ValueError(f"{folder.path / METRICS} has lost its lines; restore it, or extend the run with --episodes")
    mastered = mastered_at(read_lines(folder), engine.env.categories, config.evaluation.train)
    summary = last[0] | {f"mastered_at/{category}": episodes for category, episodes in mastered.items()}
    summary |= {"compile_seconds": round(progress.compile_seconds, 3), "state_digest": state_digest(state)}
    folder.write_json(SUMMARY, summary)
    return summary


@contextmanager
def _explained_write_errors(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise OSError(
            f"the run in {folder.path} stopped: {error}. Free some space or make the folder writable; "
            "the same command then continues from the last good checkpoint"
        ) from error
