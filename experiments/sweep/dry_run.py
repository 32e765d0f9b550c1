"""`magellax sweep --dry-run`. It writes nothing."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from magellax.experiments.formatting import counted, duration, size_words
from magellax.experiments.storage.budget import CLOCKS, Budget
from magellax.experiments.sweep.description import Sweep
from magellax.experiments.sweep.display import describe_layout, run_lines
from magellax.experiments.sweep.folder import SweepFolder, Task
from magellax.experiments.sweep.halving import likely_end
from magellax.experiments.sweep.launch import Launch, check_confirmation, store_of
from magellax.experiments.sweep.layout import Layout, Preflight, lay_out, preflight_request, wanted_kind
from magellax.experiments.sweep.planning import plan_sweep
from magellax.experiments.sweep.preflight import run_preflight
from magellax.experiments.sweep.status import SweepRun, count_states, read_states
from magellax.experiments.sweep.stored import StoredSweep
from magellax.experiments.sweep.tasks import missing_tasks

_MAX_SHOWN = 200  # runs


def dry_run(sweep: Sweep, out: Path, launch: Launch, store: Path | None, confirm: int = 0) -> None:
    """Print the runs by group, with estimates of time and memory."""
    folder = SweepFolder(out)
    folder.check_usable()
    plan = plan_sweep(sweep, stored := StoredSweep(folder, store_of(folder, store)))
    check_confirmation(sweep, plan, stored, confirm)
    notes = [f"the estimates leave out the {2 * confirm:,} runs that confirm the best"] * bool(confirm)
    if sweep.halving is not None:
        rounds = sweep.halving.rounds(plan)
        plan, steps = (
            likely_end(plan, sweep.halving),
            (f"{counted(count, 'variant')} to {end:,}" for end, count in rounds),
        )
        unit = CLOCKS[plan.variants[0].budget.clock]
        notes.append(
            f"halving: {', '.join(steps)} {unit}. States and estimates are as if the first variants won, with no tie"
        )
    runs = read_states(folder, plan, store_of(folder, store))
    tasks = missing_tasks(runs)
    samples = preflight_request(tasks)
    workers = launch.workers if launch.launcher == "local" else None
    kind = "cpu" if wanted_kind(tasks) == "cpu" else "auto"
    found = run_preflight(samples, kind, workers, timed=True) if tasks else None

    groups: dict[int, list[SweepRun]] = {}
    for run in runs:
        groups.setdefault(run.variant.group, []).append(run)
    room = _MAX_SHOWN
    for number, (group, members) in enumerate(groups.items(), 1):
        about = f"group {number}: {len(members):,} runs of one compiled program"
        if found and group in samples:
            cost = found.cost(group)
            about += f"; memory {size_words(cost.shared_bytes)} a process and {size_words(cost.run_bytes)} a run"
        print(about, *run_lines(members[:room]), sep="\n")
        if (room := room - len(members)) <= 0:
            break
    if len(runs) > _MAX_SHOWN:
        print(f"and {len(runs) - _MAX_SHOWN:,} more runs")
    counts = f"{len(runs):,} runs ({len(plan.variants):,} variants x {len(plan.seeds):,} seeds)"
    print(f"\n{counts} in {len(groups):,} group(s): {count_states(runs)}", *plan.notes(), *notes, sep="\n")
    if found is None:
        return
    if launch.launcher == "slurm":
        jobs = math.ceil(len(tasks) / sweep.slurm.runs_per_job)
        print(
            f"on Slurm: {jobs:,} jobs of up to {sweep.slurm.runs_per_job} runs, in arrays of up to "
            f"{sweep.slurm.array_size:,}. The estimates below are for this machine alone"
        )
        layout = lay_out(found, [task._replace(settings=task.settings | {"devices": 1}) for task in tasks])
    else:
        layout = lay_out(found, tasks, launch.workers, launch.batch)
    print(describe_layout(found.machine, layout))
    print(_estimates(found, layout, tasks))


def _estimates(found: Preflight, layout: Layout, tasks: Sequence[Task]) -> str:
    units: Counter[int] = Counter()
    for task in tasks:
        units[task.group] += Budget.of(task.settings.get).length
    costs = {group: found.cost(group) for group in units}
    seconds = sum(costs[group].unit_seconds * count for group, count in units.items())
    memory = max(cost.shared_bytes + layout.batches[group] * cost.run_bytes for group, cost in costs.items())
    if found.machine.platform == "cpu":
        time, memory, where = f"roughly {duration(seconds)}", memory * layout.workers, "in all"
    else:  # a small model cannot keep an accelerator busy
        sharing = min(layout.sharing, layout.workers)
        time, where = f"at least {duration(seconds * sharing / layout.workers)}", "on each device"
        memory *= sharing
    limit = "" if found.machine.memory is None else f", of {size_words(found.machine.memory)}"
    sampled = f"\nboth are from {len(found.costs)} of the {len(costs):,} groups" * (len(found.costs) < len(costs))
    return (
        f"estimated time: {time}, plus a compile for each group\n"
        f"estimated memory: {size_words(memory)} {where}{limit}{sampled}"
    )
