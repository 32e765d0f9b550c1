"""`magellax train --dry-run`. It writes nothing, and reads no weights."""

from pathlib import Path

from magellax.experiments.config import RunConfig
from magellax.experiments.formatting import as_toml, duration
from magellax.experiments.run import costs
from magellax.experiments.run.compiled_run import CompiledRun
from magellax.experiments.run.session import check_same_run
from magellax.experiments.run.stored import read_config
from magellax.experiments.runtime import describe_devices
from magellax.experiments.storage.folder import CONFIG, RunFolder


def describe_run(config: RunConfig, out: Path) -> str:
    """Every setting, as a file for --config, with the estimates as its comments. What `train` would refuse raises."""
    folder = RunFolder(out)
    if folder.has(CONFIG):
        check_same_run(read_config(folder), config, folder)
    (engine, (goals, *_)), memory = CompiledRun(config, folder=out).fitted
    devices = list(engine.agent.batching.mesh.devices.flat)
    if devices[0].platform == "cpu":
        time = f"roughly {duration(costs.estimate_cpu_seconds(engine, goals, config))}"
    else:  # a small model cannot keep an accelerator busy
        seconds = costs.run_flops(engine, goals, config) / costs.product_rate(4096) / len(devices)
        time = f"at least {duration(seconds)}"
    notes = (
        f"{'continues' if folder.has(CONFIG) else 'starts'} in {str(out)!r}, on {describe_devices(devices)}",
        f"estimated time: {time} for all {config.episodes:,} episodes, plus compiling",
        f"estimated memory: {memory}",
    )
    return as_toml(config.settings()) + "".join(f"\n# {note}" for note in notes)
