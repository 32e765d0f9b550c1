"""`magellax train --dry-run`. It writes nothing, and reads no weights."""

from pathlib import Path

from magellax.engine.checkpoint import Checkpoints
from magellax.experiments.config import RunConfig
from magellax.experiments.config.stored import read_config
from magellax.experiments.formatting import as_toml
from magellax.experiments.run.costs import plan_to_fit
from magellax.experiments.run.files import check_folder
from magellax.experiments.run.history import find_checkpoint
from magellax.experiments.runtime import describe_devices
from magellax.experiments.storage.folder import CHECKPOINTS, CONFIG, SUMMARY, RunFolder


def describe_run(config: RunConfig, out: Path) -> str:
    """Every setting, as a file for --config, with the estimates as its comments. Bad settings raise, as in `train`."""
    folder = RunFolder(out)
    _check(config, folder)
    plan, estimate = plan_to_fit(config, folder=out)
    devices = describe_devices(list(plan.engine.agent.batching.mesh.devices.flat))
    where = f"{'continues' if folder.has(CONFIG) else 'starts'} in {str(out)!r}, on {devices}"
    return as_toml(config.settings()) + "".join(f"\n# {note}" for note in (where, *estimate.dry_run_lines()))


def _check(config: RunConfig, folder: RunFolder) -> None:
    folder.check_usable()
    check_folder(config, folder)
    clock, length = config.budget
    if folder.has(CONFIG):
        if length < read_config(folder).budget.length and (summary := folder.read_json(SUMMARY)):
            raise ValueError(f"{folder.path} already has {config.budget.words(summary[clock])}; ask for more")
    elif config.branch_from is not None:
        find_checkpoint(Checkpoints(Path(config.branch_from, CHECKPOINTS), {}), config.checkpoint, clock)
