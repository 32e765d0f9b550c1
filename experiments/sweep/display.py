"""A sweep's layout and status as terminal text."""

from collections.abc import Sequence

from magellax.experiments.formatting import printable
from magellax.experiments.sweep.layout import Layout, Machine
from magellax.experiments.sweep.status import SweepRun, count_states

_MAX_SHOWN = 50  # runs of each state


def describe_layout(machine: Machine, layout: Layout) -> str:
    largest = max(layout.batches.values())
    each = "one run at a time" if largest == 1 else f"up to {largest} runs at a time, batched with vmap"
    cores = f"{machine.cores} CPU core{'s' * (machine.cores > 1)}"
    devices = cores if machine.platform == "cpu" else f"{machine.devices} {machine.device_kind}"
    resumed = f"; {len(layout.resumed):,} that began in smaller batches will end in those" * bool(layout.resumed)
    return f"{layout.workers} worker process{'es' * (layout.workers > 1)} on {devices}, each training {each}{resumed}"


def run_lines(runs: Sequence[SweepRun]) -> list[str]:
    width = max(len(run.name) for run in runs)
    return [f"  {run.state:<8} {run.name:<{width}}  {printable(run.variant.label)}{_detail(run)}" for run in runs]


def status_lines(runs: Sequence[SweepRun]) -> list[str]:
    lines = []
    for state in ("done", "pending", "running", "failed"):
        chosen = [run for run in runs if run.state == state]
        lines += run_lines(chosen[:_MAX_SHOWN]) if chosen else []
        lines += [f"  and {len(chosen) - _MAX_SHOWN:,} more {state}"] * (len(chosen) > _MAX_SHOWN)
    return [*lines, f"{len(runs):,} runs: {count_states(runs)}"]


def _detail(run: SweepRun) -> str:
    at = 0 if run.state == "done" else run.latest()
    parts = [f"{at:,}/{run.variant.budget}"] * (at > 0)
    parts += [f"stopped by halving at {run.variant.budget}"] * run.variant.stopped
    parts += [f"Slurm job {run.job}"] * (run.job is not None) + [printable(run.cause)] * bool(run.cause)
    return f"  ({'; '.join(parts)})" if parts else ""
