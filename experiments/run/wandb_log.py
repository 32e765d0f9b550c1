"""A mirror of a run's metrics on Weights & Biases. The run folder is the record, so an outage only warns."""

import importlib.util
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from magellax.experiments.config import RunConfig
from magellax.experiments.storage.folder import SUMMARY, RunFolder
from magellax.experiments.storage.metrics import Line, read_lines


def require_wandb() -> None:
    if importlib.util.find_spec("wandb") is None:
        raise ValueError("logging to Weights & Biases needs the package wandb; install magellax with the extra wandb")


def new_id() -> str:
    return secrets.token_hex(8)


@contextmanager
def mirror(
    config: RunConfig, folder: RunFolder, run_id: str, warn: Callable[[str], None]
) -> Iterator[Callable[[Line], None]]:
    """Yield a function that logs a line. A resumed run keeps its id, and first sends the lines that W&B lacks."""
    import wandb

    # Only what the run itself records is sent: no console output, and no system metrics or machine details.
    settings = wandb.Settings(
        console="off", quiet=True, x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True
    )
    try:
        run = wandb.init(
            project=config.wandb,
            id=run_id,
            name=folder.path.resolve().name,
            group=re.sub(r"-s\d+$", "", folder.path.resolve().name),  # in a sweep, the seeds of one variant
            dir=folder.path,
            config=config.settings(),
            resume="allow",
            reinit="create_new",
            settings=settings,
        )
    except (wandb.errors.CommError, TimeoutError) as error:  # a rejected key is a CommError too
        run, cause = None, str(error).partition("\n")[0][:200]
        warn(f"training without Weights & Biases ({cause}); resuming or extending the run sends the missing lines")
    except wandb.Error as error:
        raise ValueError(
            f"Weights & Biases did not start ({error}); run `wandb login`, or set WANDB_MODE=offline"
        ) from error
    if run is None:
        yield lambda line: None
        return
    first, clock = run.step, config.budget.clock

    def send(line: Line) -> None:
        try:
            if line[clock] >= first:
                run.log(line, step=line[clock], commit=True)
        except Exception as error:
            warn(f"a line did not reach Weights & Biases ({error})")

    try:
        for line in read_lines(folder):
            send(line)
        yield send
    finally:
        with suppress(Exception):
            summary = folder.read_json(SUMMARY)
            run.summary.update(summary or {})
            run.finish(exit_code=int(summary is None))
