"""`train`: start or resume a run, and train it to the end."""

import os
import time
from contextlib import ExitStack
from pathlib import Path

from magellax.envs.tracing import explained_tracers
from magellax.experiments.config import RunConfig
from magellax.experiments.config.choices import is_builtin
from magellax.experiments.config.stored import continued
from magellax.experiments.run import hosts
from magellax.experiments.run.compiled_run import CompiledRun
from magellax.experiments.run.display import Display, plain_console
from magellax.experiments.run.loop import run_loop
from magellax.experiments.run.profile import Profiler
from magellax.experiments.run.session import Session
from magellax.experiments.run.signals import deferred_signals
from magellax.experiments.runtime import start_runtime
from magellax.experiments.storage.folder import SUMMARY, RunFolder
from magellax.experiments.storage.metrics import Line


def train(config: RunConfig, out: str | os.PathLike[str], *, quiet: bool = False, profile: bool = False) -> Line:
    """Train in the folder `out`, from its newest checkpoint if it has one, and return the contents of summary.json.

    Bad settings or a wrong folder raise ValueError, a signal `Interrupted`, a diverged loss FloatingPointError and
    a failed write OSError. None of them harms the last checkpoint. After `join_hosts`, every host calls it alike.
    `profile` traces the first updates into the folder's profile/.
    """
    config = continued(config, Path(out))
    return train_with(CompiledRun(config, folder=Path(out)), config, Path(out), quiet=quiet, profile=profile)


@explained_tracers()
def train_with(
    compiled: CompiledRun, config: RunConfig, out: Path, *, quiet: bool = False, profile: bool = False
) -> Line:
    """Run `train` with a `CompiledRun` that other runs may share."""
    if hosts.several():  # asking for the host's index starts JAX, so the devices must be configured first
        start_runtime(config.devices, builtin=is_builtin(config.model), kind=config.platform)
    display = Display(config.episodes, plain_console(quiet=quiet or not hosts.is_first()))
    run = Session(config, RunFolder(out), compiled, display)
    with hosts.together(), run.opened():
        unfinished = run.prepare()
        if profile and not unfinished:
            display.warn("a finished run has no update to profile; ask for more --episodes")
        if unfinished:
            with deferred_signals() as own_signal, ExitStack() as cleanup:

                def stop_signal() -> int | None:
                    return hosts.agree(own_signal() or 0) or None

                run.begin()
                trainer, clock = run.trainer, time.monotonic
                if profile:
                    trainer.hooks = [*trainer.hooks, profiler := Profiler(trainer, display.note)]
                    cleanup.callback(profiler.close)
                    clock = profiler.clock
                with display.training(trainer.episodes, trainer.updates * trainer.env_steps):
                    progress = run_loop(config, trainer, run.progress, run.log, display, stop_signal, clock)
                run.finish(progress)
    return run.summary or run.folder.read_json(SUMMARY)
