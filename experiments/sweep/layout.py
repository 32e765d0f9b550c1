"""Sharing a machine among a sweep's runs: how many worker processes, on which devices, with how many runs at once."""

import math
import os
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from magellax.experiments.storage.folder import CONFIG, SUMMARY, RunFolder
from magellax.experiments.sweep.folder import Task

MEMORY_SHARE = 0.9  # of what JAX may allocate on an accelerator. The rest allows for the error of the estimates
_JAX_FRACTION = 0.75  # of a GPU's memory, which JAX allocates by default
_MAX_CHECKED, _SAMPLED = 12, 3  # groups


class Machine(NamedTuple):
    """The devices, cores and memory that JAX reports."""

    platform: str
    device_kind: str
    devices: int
    cores: int
    memory: int | None  # bytes of one accelerator, or of the host


class Cost(NamedTuple):
    """The estimated memory and time of one group."""

    shared_bytes: float  # for a process, however many runs it has
    run_bytes: float
    unit_seconds: (
        float  # of arithmetic for an episode or step of the budget, with one accelerator or all cores to itself
    )
    batches_well: bool


class Preflight(NamedTuple):
    """The machine, and what the groups would cost on it."""

    machine: Machine
    costs: dict[int, Cost]  # for the sampled groups

    def cost(self, group: int) -> Cost:
        """A group that was not sampled gets the maximum memory and the mean time of those that were."""
        if group in self.costs:
            return self.costs[group]
        shared, run, seconds, batches = zip(*self.costs.values(), strict=True)
        return Cost(max(shared), max(run), statistics.fmean(seconds), all(batches))


class Layout(NamedTuple):
    """The worker processes and batch sizes for one launch."""

    workers: int
    width: int  # a worker's accelerators, or its minimum number of cores
    batches: dict[int, int]  # for each group, the runs in one program
    resumed: Mapping[str, int] = MappingProxyType({})  # the batch size of each run that must resume in a smaller one
    sharing: int = 1  # workers on one accelerator

    def batch_of(self, task: Task) -> int:
        return self.resumed.get(task.name, self.batches[task.group])


def sample_groups(groups: Mapping[int, Mapping[str, Any]]) -> dict[int, Mapping[str, Any]]:
    """The groups to preflight: all if few, or else some evenly spaced and one for each environment and model."""
    if len(groups) <= _MAX_CHECKED:
        return dict(groups)
    numbers = list(groups)
    chosen = {numbers[place * (len(numbers) - 1) // (_SAMPLED - 1)] for place in range(_SAMPLED)}
    for names in (("env", "goals", "goal_changes"), ("model",)):
        chosen.update({str([groups[number][name] for name in names]): number for number in reversed(numbers)}.values())
    return {number: groups[number] for number in sorted(chosen)}


def preflight_request(tasks: Sequence[Task]) -> dict[int, tuple[Mapping[str, Any], str | None]]:
    """For each sampled group, the settings and the goal folder of one of its runs."""
    members = {task.group: task for task in tasks}
    sampled = sample_groups({group: task.settings for group, task in members.items()})
    return {group: (settings, members[group].goal_folder) for group, settings in sampled.items()}


def wanted_kind(tasks: Sequence[Task]) -> str:
    """The platform to check: an accelerator if any run names one."""
    kinds = {task.settings["platform"] for task in tasks}
    return max(kinds - {"auto", "cpu"}, default="cpu" if kinds == {"cpu"} else "auto")


def lay_out(
    preflight: Preflight, tasks: Sequence[Task], workers: int | None = None, batch: int | None = None
) -> Layout:
    """Choose workers and batch sizes: by default a process per core, or one per GPU with all the runs that fit."""
    machine, missing = preflight.machine, Counter(task.group for task in tasks)
    # A run resumes exactly only in a batch of the same size, so that size must not follow what is left to do.
    sizes = missing + Counter({task.group: task.peers for task in tasks})
    width = max(task.settings["devices"] or 1 for task in tasks)
    on_cpu = machine.platform == "cpu"
    if not on_cpu and width > machine.devices:
        raise ValueError(f"devices is {width}, but JAX has only {machine.devices} {machine.device_kind}; ask for fewer")
    if machine.platform == "tpu" and workers not in (None, 1):
        raise ValueError("a TPU serves one process; leave --workers out, and set devices to use all its chips")
    costs = {group: preflight.cost(group) for group in sizes}
    if workers is None:
        workers = {"cpu": machine.cores // width, "tpu": 1}.get(machine.platform, machine.devices // width)
        if on_cpu and machine.memory is not None:
            each = max(cost.shared_bytes + (batch or 1) * width * cost.run_bytes for cost in costs.values())
            workers = min(workers, int(machine.memory // each))
    workers = max(1, workers)
    automatic = batch is None and not on_cpu
    sharing = workers_per_device(machine, workers, width)

    def batch_of(group: int) -> int:
        cost, max_batch = costs[group], batch or 1
        if automatic and cost.batches_well:
            room = (MEMORY_SHARE * (machine.memory or 0) / sharing - cost.shared_bytes) // cost.run_bytes
            share = math.ceil(sizes.total() / workers)  # no device idles while another has several runs
            max_batch = max(1, min(int(room), share))
        return math.ceil(sizes[group] / math.ceil(sizes[group] / max_batch))  # even batches leave few empty slots

    batches = {group: batch_of(group) for group in sizes}
    resumed = {
        task.name: size
        for task in (tasks if automatic else ())
        if (size := _resumed_batch(task, machine)) is not None and size < batches[task.group]
    }
    layout = Layout(workers, width, batches, resumed, sharing)
    programs = Counter((task.group, layout.batch_of(task)) for task in tasks)
    return layout._replace(workers=min(workers, sum(math.ceil(runs / size) for (_, size), runs in programs.items())))


def workers_per_device(machine: Machine, workers: int, width: int) -> int:
    """Count the workers that share one GPU's memory, if each takes `width` GPUs."""
    return max(1, math.ceil(workers / max(machine.devices // width, 1))) if machine.platform == "gpu" else 1


def _resumed_batch(task: Task, machine: Machine) -> int | None:
    """The batch size of a run that was stopped on this kind of device. It resumes exactly only at that size."""
    folder = RunFolder(Path(task.folder))
    try:
        record = None if folder.has(SUMMARY) else folder.read_json(CONFIG)
        return record["batch"] if record and record["devices"][0].rpartition(":")[0] == machine.device_kind else None
    except (ValueError, OSError, LookupError, TypeError):  # the run will say what is wrong with its folder
        return None


def worker_environment(machine: Machine, layout: Layout, number: int) -> dict[str, str]:
    """The variables that give a worker its own GPUs, or its share of their memory."""
    if machine.platform != "gpu":
        return {}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(machine.devices)))).split(",")
    places = machine.devices // layout.width
    first = number % places * layout.width
    variables = {"CUDA_VISIBLE_DEVICES": ",".join(visible[first : first + layout.width])}
    if layout.sharing > 1:  # a worker sizes its micro-batches from the limit that JAX reports
        # JAX has two names for the fraction, and refuses both at once.
        name = "XLA_CLIENT_MEM_FRACTION" if os.getenv("XLA_CLIENT_MEM_FRACTION") else "XLA_PYTHON_CLIENT_MEM_FRACTION"
        variables[name] = str(float(os.getenv(name) or _JAX_FRACTION) / layout.sharing)
        variables["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    return variables


def worker_cores(layout: Layout, number: int) -> list[int]:
    """The cores to pin a worker to, so that workers' threads do not compete. Empty if it cannot be pinned."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    return cores[number :: layout.workers] if layout.workers <= len(cores) else []
