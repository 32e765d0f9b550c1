"""`magellax train --dry-run`. It writes nothing, and reads no weights."""

from pathlib import Path

from magellax.engine.checkpoint import Checkpoints
from magellax.experiments.config import RunConfig
from magellax.experiments.formatting import as_toml, duration, size_words
from magellax.experiments.run import costs
from magellax.experiments.run.compiled_run import CompiledRun
from magellax.experiments.run.history import find_checkpoint
from magellax.experiments.run.session import check_parent, check_same_run
from magellax.experiments.run.stored import read_config
from magellax.experiments.runtime import describe_devices
from magellax.experiments.storage.folder import CHECKPOINTS, CONFIG, SUMMARY, RunFolder


def describe_run(config: RunConfig, out: Path) -> str:
    """Every setting, as a file for --config, with the estimates as its comments. Bad settings raise, as in `train`."""
    folder = RunFolder(out)
    _check(config, folder)
    (engine, (goals, *_)), memory = CompiledRun(config, folder=out).fitted
    devices = list(engine.agent.batching.mesh.devices.flat)
    if devices[0].platform == "cpu":
        time = f"roughly {duration(costs.estimate_cpu_seconds(engine, goals, config))}"
    else:  # a small model cannot keep an accelerator busy
        seconds = costs.run_flops(engine, goals, config) / costs.product_rate(4096) / len(devices)
        time = f"at least {duration(seconds)}"
    kept = config.keep_checkpoints + (config.keep_best is not False) + config.episodes // (config.keep_every or 2**31)
    disk = kept * costs.tree_bytes(costs.state_shapes(engine, goals))
    notes = (
        f"{'continues' if folder.has(CONFIG) else 'starts'} in {str(out)!r}, on {describe_devices(devices)}",
        f"estimated time: {time} for all {config.episodes:,} episodes, plus compiling",
        f"estimated memory: {memory}",
        f"estimated disk: up to {size_words(disk)} for {kept:,} checkpoints, before they are compressed",
    )
    return as_toml(config.settings()) + "".join(f"\n# {note}" for note in notes)


def _check(config: RunConfig, folder: RunFolder) -> None:
    folder.check_usable()
    check_parent(config, folder)
    if folder.has(CONFIG):
        check_same_run(stored := read_config(folder), config, folder)
        if config.episodes < stored.episodes and (summary := folder.read_json(SUMMARY)):
            raise ValueError(f"{folder.path} already has {summary['episodes']:,} episodes; ask for more")
    elif config.branch_from is not None:
        find_checkpoint(Checkpoints(Path(config.branch_from, CHECKPOINTS), {}), config.checkpoint)
