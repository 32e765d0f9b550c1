"""Sharing a machine among a sweep's runs: how many worker processes, on which devices, with how many runs at once."""

import math
import os
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from magellax.experiments.sweep.folder import Task

MOST_AUTOMATIC_BATCH = 16
_ALL_SURVEYED, _SAMPLED = 12, 3  # groups


class Machine(NamedTuple):
    platform: str
    device_kind: str
    devices: int
    cores: int
    memory: int | None  # bytes of one accelerator, or of the host


class Need(NamedTuple):
    """An estimate for one group."""

    shared_bytes: float  # for a process, however many runs it has
    run_bytes: float
    episode_seconds: float  # of arithmetic, with one accelerator or all cores to itself
    batches_well: bool


class Survey(NamedTuple):
    machine: Machine
    needs: dict[int, Need]  # for the sampled groups

    def need(self, group: int) -> Need:
        """A group that was not sampled gets the most memory and the mean time of those that were."""
        if group in self.needs:
            return self.needs[group]
        shared, run, seconds, batches = zip(*self.needs.values(), strict=True)
        return Need(max(shared), max(run), statistics.fmean(seconds), all(batches))


class Layout(NamedTuple):
    workers: int
    width: int  # a worker's accelerators, or the fewest cores that it needs
    batches: dict[int, int]  # for each group, the runs in one program


def sample_groups(groups: Mapping[int, Mapping[str, Any]]) -> dict[int, Mapping[str, Any]]:
    """All of a few groups. Of many, some evenly spaced, and one for each name that has to be looked up."""
    if len(groups) <= _ALL_SURVEYED:
        return dict(groups)
    numbers = list(groups)
    chosen = {numbers[place * (len(numbers) - 1) // (_SAMPLED - 1)] for place in range(_SAMPLED)}
    for names in (("env", "goals", "goal_changes"), ("model",)):
        chosen.update({str([groups[number][name] for name in names]): number for number in reversed(numbers)}.values())
    return {number: groups[number] for number in sorted(chosen)}


def survey_request(tasks: Sequence[Task]) -> dict[int, tuple[Mapping[str, Any], str | None]]:
    """For each sampled group, the settings and the home of one of its runs."""
    members = {task.group: task for task in tasks}
    sampled = sample_groups({group: task.settings for group, task in members.items()})
    return {group: (settings, members[group].home) for group, settings in sampled.items()}


def wanted_kind(tasks: Sequence[Task]) -> str:
    """The platform to survey: an accelerator if any run names one."""
    kinds = {task.settings["platform"] for task in tasks}
    return max(kinds - {"auto", "cpu"}, default="cpu" if kinds == {"cpu"} else "auto")


def lay_out(survey: Survey, tasks: Sequence[Task], workers: int | None = None, batch: int | None = None) -> Layout:
    """None chooses by the platform: a process for each core, or for each GPU a process with a batch of runs."""
    machine, missing = survey.machine, Counter(task.group for task in tasks)
    # A run resumes exactly only in a batch of the same size, so that size must not follow what is left to do.
    sizes = missing + Counter({task.group: task.peers for task in tasks})
    width = max(task.settings["devices"] or 1 for task in tasks)
    on_cpu = machine.platform == "cpu"
    if not on_cpu and width > machine.devices:
        raise ValueError(f"devices is {width}, but JAX has only {machine.devices} {machine.device_kind}; ask for fewer")
    if machine.platform == "tpu" and workers not in (None, 1):
        raise ValueError("a TPU serves one process; leave --workers out, and set devices to use all its chips")
    needs = {group: survey.need(group) for group in sizes}
    if workers is None:
        workers = {"cpu": machine.cores // width, "tpu": 1}.get(machine.platform, machine.devices // width)
        if on_cpu and machine.memory is not None:
            each = max(need.shared_bytes + (batch or 1) * width * need.run_bytes for need in needs.values())
            workers = min(workers, int(machine.memory // each))
    workers = max(1, workers)

    def batch_of(group: int) -> int:
        need, most = needs[group], batch or 1
        if batch is None and not on_cpu and need.batches_well:
            room = ((machine.memory or 0) / 2 - need.shared_bytes) // need.run_bytes
            share = math.ceil(sizes.total() / workers)  # no device idles while another has several runs
            most = max(1, min(MOST_AUTOMATIC_BATCH * width, int(room), share))
        return math.ceil(sizes[group] / math.ceil(sizes[group] / most))  # even batches leave few empty slots

    batches = {group: batch_of(group) for group in sizes}
    return Layout(min(workers, sum(math.ceil(missing[group] / batches[group]) for group in sizes)), width, batches)


def worker_environment(machine: Machine, layout: Layout, number: int) -> dict[str, str]:
    """The variables that give a worker its own GPUs, or its share of their memory."""
    if machine.platform != "gpu":
        return {}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(machine.devices)))).split(",")
    places = machine.devices // layout.width
    first = number % places * layout.width
    variables = {"CUDA_VISIBLE_DEVICES": ",".join(visible[first : first + layout.width])}
    if layout.workers > places:
        variables["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    return variables


def worker_cores(layout: Layout, number: int) -> list[int]:
    """Cores of its own keep a worker's threads out of the others' way. Empty where they cannot be given."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    return cores[number :: layout.workers] if layout.workers <= len(cores) else []
