"""A process that trains the runs of one group, sharing their compiled programs. It speaks JSON, a message a line.

In: {"tasks", "batch", "log"}, or {"preflight": the arguments of `run_preflight`}.
Out: {"run", "outcome", "cause"} as each run ends, or the preflight.
"""

import contextlib
import json
import os
import queue
import resource
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from magellax.experiments.run.display import exploded_losses
from magellax.experiments.run.output import LossyStream
from magellax.experiments.run.signals import Alarm, Interrupted
from magellax.experiments.storage.folder import SUMMARY, Busy, RunFolder
from magellax.experiments.sweep.folder import Task

if TYPE_CHECKING:
    from magellax.experiments.run.programs import Programs


def main(cores: list[int]) -> None:
    if cores:
        os.sched_setaffinity(0, cores)  # before JAX loads and sizes its thread pools
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # outside a run there is nothing to save
    replies = LossyStream(os.fdopen(os.dup(1), "w"))  # if the sweep is killed, the rest of a batch must still save
    os.dup2(2, 1)
    requests: queue.Queue[Any] = queue.Queue()
    threading.Thread(target=_listen, args=[requests], daemon=True).start()
    _allow_open_files()

    programs: list[Programs] = []  # made for the first batch, and kept for the others
    while (request := requests.get()) is not None:
        for reply in _preflight(request) if "preflight" in request else _train(request, programs):
            replies.write(json.dumps(reply) + "\n")


def _allow_open_files() -> None:
    """Raise the limit on open files, which can be as low as 256. Each run of a batch holds a lock file."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (10_240 if hard == resource.RLIM_INFINITY else hard, hard))


def _listen(requests: queue.Queue[Any]) -> None:
    with os.fdopen(os.dup(0)) as lines:
        for line in lines:
            requests.put(json.loads(line))
    # The sweep has no more work, or was killed. A run in progress saves and stops.
    os.kill(os.getpid(), signal.SIGTERM)
    requests.put(None)


def _preflight(request: Any) -> Iterator[Any]:
    from magellax.experiments.sweep.preflight import run_preflight

    try:
        yield {"preflight": run_preflight(*request["preflight"])}
    except ValueError as error:
        yield {"error": str(error)}


def _train(request: Any, programs: list["Programs"]) -> Iterator[Any]:
    _log_to(Path(request["log"]))

    from magellax.experiments.config.stored import stored_config
    from magellax.experiments.run.programs import Programs
    from magellax.experiments.run.training import train_batch

    tasks = {Path(task.folder): task for task in map(Task._make, request["tasks"])}
    # One device unless the sweep says otherwise, so that no result depends on how many workers there were.
    runs = [
        (stored_config(task.settings | {"devices": task.settings["devices"] or 1}), folder)
        for folder, task in tasks.items()
    ]
    if not programs:
        first = next(iter(tasks.values()))
        programs.append(Programs(runs[0][0], request["batch"], Path(first.goal_folder or first.folder)))
    try:
        for folder, error in train_batch(programs[0], runs):
            yield _reply(tasks[folder], error)
    except Exception as error:
        if request["batch"] > 1:  # this process ends, and the pool retries in smaller batches
            raise
        yield _reply(tasks[runs[0][1]], error)


def _log_to(path: Path) -> None:
    with path.open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)


def _reply(task: Task, error: BaseException | None) -> dict[str, str]:
    if error is None:
        warnings = exploded_losses(RunFolder(Path(task.folder)).read_json(SUMMARY) or {})
        return {"run": task.name, "outcome": "done", "cause": "; ".join(warnings.values())}
    if isinstance(error, Interrupted | Busy):
        return {"run": task.name, "outcome": "stopped", "cause": str(error)}
    LossyStream(sys.stderr).write("".join(traceback.format_exception(error)))  # the log's disk may be full
    explained = isinstance(error, ValueError | OSError | FloatingPointError | Alarm)
    outcome = "diverged" if isinstance(error, FloatingPointError) else "failed"
    return {"run": task.name, "outcome": outcome, "cause": f"{type(error).__name__}: " * (not explained) + str(error)}


if __name__ == "__main__":
    main(list(map(int, sys.argv[1:])))
