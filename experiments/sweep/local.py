"""Training a sweep's runs on this machine, in worker processes. This process uses no device."""

import contextlib
import json
import math
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from magellax.experiments.run.signals import STOP_SIGNALS, Interrupted, deferred_signals
from magellax.experiments.sweep.folder import LOGS, SweepFolder, Task
from magellax.experiments.sweep.layout import (
    Cost,
    Layout,
    Machine,
    Preflight,
    preflight_request,
    wanted_kind,
    worker_cores,
    worker_environment,
)
from magellax.experiments.sweep.status import last_line

_Program = tuple[int, int]  # a group and a batch size


def preflight_in_subprocess(tasks: Sequence[Task], kind: str | None = None, workers: int | None = None) -> Preflight:
    """Run the preflight in a subprocess, because a process that has used an accelerator holds its memory."""
    with tempfile.TemporaryDirectory() as scratch, (log := Path(scratch, "log")).open("wb") as errors:
        with _spawn([], {}, errors) as process:
            _send(
                process, {"preflight": preflight_request(tasks), "kind": kind or wanted_kind(tasks), "workers": workers}
            )
            assert process.stdout is not None
            reply = json.loads(process.stdout.readline() or "{}")
        printed = log.read_text(errors="replace").splitlines()
    if not reply:
        raise OSError(
            "\n".join([f"the runs could not be set up, as {_exit_reason(process.returncode)}:", *printed[-12:]])
        )
    for warning in dict.fromkeys(line for line in printed if line.startswith("warning: ")):
        print(warning, file=sys.stderr)
    if "error" in reply:
        raise ValueError(reply["error"])
    machine, costs = reply["preflight"]
    return Preflight(Machine(*machine), {int(group): Cost(*cost) for group, cost in costs.items()})


def train_tasks(
    folder: SweepFolder, tasks: Sequence[Task], machine: Machine, layout: Layout, note: Callable[[str], None]
) -> None:
    """Try every task once, and record those that fail. A signal saves the runs in progress and raises `Interrupted`."""
    pool = _Pool(folder, tasks, machine, layout, note)
    with deferred_signals() as stop_signal:
        try:
            while pool.workers or (pool.waiting and stop_signal() is None):
                if stop_signal() is None:
                    pool.dispatch()
                else:
                    pool.stop()
                with contextlib.suppress(queue.Empty):
                    pool.receive(*pool.events.get(timeout=0.2))
        finally:
            for worker in pool.workers.values():  # only after an error, or a second Ctrl-C
                worker.process.kill()
                worker.process.wait()
        if (number := stop_signal()) is not None:
            raise Interrupted(number)


@dataclass
class _Worker:
    process: subprocess.Popen[str]
    program: _Program
    log: Path
    tasks: dict[str, Task] = field(default_factory=dict)  # in progress
    closed: bool = False

    def close(self) -> None:
        """Close its input, which makes it save its runs and exit."""
        self.closed = True
        with contextlib.suppress(OSError):
            assert self.process.stdin is not None
            self.process.stdin.close()


class _Pool:
    """The worker processes. Each serves one program, so it compiles once, and exits when no run of it is left."""

    def __init__(
        self, folder: SweepFolder, tasks: Sequence[Task], machine: Machine, layout: Layout, note: Callable[[str], None]
    ) -> None:
        self.folder, self.machine, self.layout, self.note = folder, machine, layout, note
        self.total, self.ended = len(tasks), 0
        self.workers: dict[int, _Worker] = {}
        self.events: queue.Queue[tuple[int, Any]] = queue.Queue()
        self.waiting: dict[_Program, deque[Task]] = {}
        for task in tasks:
            self.waiting.setdefault((task.group, layout.batch_of(task)), deque()).append(task)
        (folder.path / LOGS).mkdir(exist_ok=True)

    def dispatch(self) -> None:
        for worker in self.workers.values():
            if not worker.tasks and not worker.closed:
                self._assign(worker)
        for number in range(self.layout.workers):
            if number not in self.workers and self.waiting:
                serving = Counter(worker.program for worker in self.workers.values())
                program = min(self.waiting, key=lambda one: (serving[one] + 1) / len(self.waiting[one]))
                self.workers[number] = self._start(number, program)
                self._assign(self.workers[number])

    def stop(self) -> None:
        for worker in self.workers.values():
            worker.close()

    def receive(self, number: int, reply: Any) -> None:
        worker = self.workers[number]
        if reply is not None:
            self._end(worker.tasks.pop(reply["run"]), reply["outcome"], reply["cause"])
            return
        del self.workers[number]
        code = worker.process.wait()
        worker.close()
        # The cause may be memory, or one bad run. Halving the batch handles both, and keeps most of the speed.
        smaller = min(len(worker.tasks), math.ceil(worker.program[1] / 2)) if worker.program[1] > 1 else 0
        if smaller and -code not in STOP_SIGNALS:
            how = "alone" if smaller == 1 else f"in batches of {smaller}"
            self.note(f"a batch died, so its {len(worker.tasks)} unfinished run(s) will train {how}; see {worker.log}")
        for task in worker.tasks.values():
            if -code in STOP_SIGNALS:
                self._end(task, "stopped", _exit_reason(code))
            elif smaller:
                self.waiting.setdefault((task.group, smaller), deque()).append(task)
            else:
                self._end(
                    task, "failed", f"{_exit_reason(code)}; its last words in {worker.log}: {last_line(worker.log)}"
                )

    def _start(self, number: int, program: _Program) -> _Worker:
        log = self.folder.log(self.waiting[program][0].name)
        with log.open("ab") as errors:
            environment = worker_environment(self.machine, self.layout, number)
            process = _spawn(worker_cores(self.layout, number), environment, errors)

        def relay() -> None:
            assert process.stdout is not None
            with process.stdout as lines:
                for line in lines:
                    if line.endswith("\n"):  # a kill may cut the last one short
                        self.events.put((number, json.loads(line)))
            self.events.put((number, None))

        threading.Thread(target=relay, daemon=True).start()
        return _Worker(process, program, log)

    def _assign(self, worker: _Worker) -> None:
        waiting, batch = self.waiting.get(worker.program), worker.program[1]
        if not waiting:
            worker.close()
            return
        tasks = [waiting.popleft() for _ in range(min(batch, len(waiting)))]
        if not waiting:
            del self.waiting[worker.program]
        worker.tasks, worker.log = {task.name: task for task in tasks}, self.folder.log(tasks[0].name)
        _send(worker.process, {"tasks": tasks, "batch": batch, "log": str(worker.log)})

    def _end(self, task: Task, outcome: str, cause: str) -> None:
        self.ended += 1
        self.note(f"[{self.ended}/{self.total}] {outcome} {task.name}{': ' * bool(cause)}{cause}")
        if outcome in ("failed", "diverged"):
            with contextlib.suppress(OSError):  # a full disk may be the cause, and the other runs must still save
                self.folder.record_failure(task.name, cause, diverged=outcome == "diverged")


def _spawn(cores: Sequence[int], variables: Mapping[str, str], errors: IO[bytes]) -> subprocess.Popen[str]:
    # Workers get this process's sys.path, so that they find a user's own classes.
    path = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "PYTHONUNBUFFERED": "1"}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", f"{__package__}.worker", *map(str, cores)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=errors,
        env={**os.environ, **path, **variables},
        text=True,
    )


def _send(process: subprocess.Popen[str], message: Any) -> None:
    with contextlib.suppress(BrokenPipeError):  # its exit is noticed at the end of its output
        print(json.dumps(message), file=process.stdin, flush=True)


def _exit_reason(code: int) -> str:
    if code >= 0:
        return f"its process exited with status {code}"
    name = signal.Signals(-code).name
    return f"its process was ended by {name}{', perhaps for want of memory' * (name == 'SIGKILL')}"
