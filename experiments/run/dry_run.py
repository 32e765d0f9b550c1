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
    state = _state(config, folder)
    plan, estimate = plan_to_fit(config, folder=out)
    devices = describe_devices(list(plan.engine.agent.batching.mesh.devices.flat))
    where = f"{state} in {str(out)!r}, on {devices}"
    return as_toml(config.settings()) + "".join(f"\n# {note}" for note in (where, *estimate.dry_run_lines()))


def _state(config: RunConfig, folder: RunFolder) -> str:
    """Say whether the run starts, continues or has finished. Refuse what `train` would, as far as notes can tell."""
    folder.check_usable()
    check_folder(config, folder)
    clock, length = config.budget
    if not folder.has(CONFIG):
        if source := config.branch_from or config.init_from:
            theirs = read_config(RunFolder(Path(source))).budget.clock
            find_checkpoint(Checkpoints(Path(source, CHECKPOINTS), {}), config.checkpoint, theirs)
        return "starts"
    summary, saved = folder.read_json(SUMMARY), Checkpoints(folder.path / CHECKPOINTS, {}).notes().values()
    at = summary[clock] if summary else max((notes.get(clock, 0) for notes in saved), default=0)
    if length < min(at, read_config(folder).budget.length):
        raise ValueError(f"{folder.path} already has {config.budget.words(at)}; ask for more, or give another --out")
    return "has finished" if summary and length <= at else f"continues from {config.budget.words(at)}"
