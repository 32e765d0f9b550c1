"""Training a sweep's runs on this machine, in worker processes. This process uses no device."""

import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from magellax.experiments.run.signals import STOP_SIGNALS, Interrupted, deferred_signals
from magellax.experiments.sweep import layout as layouts
from magellax.experiments.sweep.folder import LOGS, SweepFolder, Task
from magellax.experiments.sweep.layout import Cost, Layout, Machine, Preflight
from magellax.experiments.sweep.status import last_line

_Program = tuple[int, int]  # a group and a batch size


class Worker(subprocess.Popen[bytes]):
    """A process that runs worker.py on these cores, and writes its errors to `log`."""

    command = (sys.executable, "-P", "-m", f"{__package__}.worker")
    stdin: Any
    stdout: Any

    def __init__(self, log: Path, cores: Sequence[int], variables: Mapping[str, str]) -> None:
        # It gets this process's sys.path, so that it finds a user's own classes.
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        env = {**os.environ, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1", **variables}
        with log.open("ab") as errors:
            arguments, pipe = [*self.command, *map(str, cores)], subprocess.PIPE
            super().__init__(arguments, stdin=pipe, stdout=pipe, stderr=errors, env=env)
        self.log, self.tasks = log, dict[str, Task]()  # the runs in progress

    def send(self, message: Any) -> None:
        with contextlib.suppress(BrokenPipeError):  # its exit is noticed at the end of its output
            self.stdin.write(f"{json.dumps(message)}\n".encode())
            self.stdin.flush()

    def receive(self) -> Any:
        """Its next reply, or None once it has exited."""
        line = self.stdout.raw.readline()  # `wait` would not see a reply that was left in a buffer
        return json.loads(line) if line.endswith(b"\n") else None

    def dismiss(self) -> None:
        """Close its input, which makes it save its runs and exit."""
        with contextlib.suppress(OSError):
            self.stdin.close()

    def exit_reason(self) -> str:
        if (code := self.wait()) >= 0:
            return f"its process exited with status {code}"
        name = signal.Signals(-code).name
        return f"its process was ended by {name}{', perhaps for want of memory' * (name == 'SIGKILL')}"


def preflight_in_subprocess(tasks: Sequence[Task], kind: str | None = None, workers: int | None = None) -> Preflight:
    """Run the preflight in a subprocess, because a process that has used an accelerator holds its memory."""
    with tempfile.TemporaryDirectory() as scratch:
        with Worker(Path(scratch, "log"), [], {}) as worker:
            worker.send({"preflight": [layouts.preflight_request(tasks), kind or layouts.wanted_kind(tasks), workers]})
            reply = worker.receive()
        printed = worker.log.read_text(errors="replace").splitlines()
    if reply is None:
        raise OSError("\n".join([f"the runs could not be set up, as {worker.exit_reason()}:", *printed[-12:]]))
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
    (folder.path / LOGS).mkdir(exist_ok=True)
    pool = _Pool(folder, tasks, machine, layout, note)
    with deferred_signals() as stop_signal:
        try:
            while pool.workers or (pool.waiting and stop_signal() is None):
                if stop_signal() is None:
                    pool.dispatch()
                else:
                    for worker in pool.workers.values():
                        worker.dismiss()
                ready = wait([worker.stdout for worker in pool.workers.values()], timeout=0.2)
                for number in [number for number, worker in pool.workers.items() if worker.stdout in ready]:
                    pool.receive(number)
        finally:
            for worker in pool.workers.values():  # only after an error, or a second Ctrl-C
                worker.kill()
                worker.wait()
        if (received := stop_signal()) is not None:
            raise Interrupted(received)


class _Pool:
    """The workers, by number. Each serves one program, so it compiles once, and exits when no run of it is left."""

    def __init__(
        self, folder: SweepFolder, tasks: Sequence[Task], machine: Machine, layout: Layout, note: Callable[[str], None]
    ) -> None:
        self.folder, self.machine, self.layout, self.note = folder, machine, layout, note
        self.total, self.ended = len(tasks), 0
        self.workers: dict[int, Worker] = {}
        self.programs: dict[int, _Program] = {}
        self.waiting: dict[_Program, deque[Task]] = {}
        for task in tasks:
            self.waiting.setdefault((task.group, layout.batch_of(task)), deque()).append(task)

    def dispatch(self) -> None:
        """Give each idle worker a batch, and start workers for the programs with the most runs for each."""
        for number, worker in self.workers.items():
            if not worker.tasks and not worker.stdin.closed:
                self._assign(worker, self.programs[number])
        for number in range(self.layout.workers):
            if number not in self.workers and self.waiting:
                serving = Counter(self.programs.values())
                program = min(self.waiting, key=lambda one: (serving[one] + 1) / len(self.waiting[one]))
                cores = layouts.worker_cores(self.layout, number)
                variables = layouts.worker_environment(self.machine, self.layout, number)
                worker = Worker(self.folder.log(self.waiting[program][0].name), cores, variables)
                self.workers[number], self.programs[number] = worker, program
                self._assign(worker, program)

    def receive(self, number: int) -> None:
        """Take the end of a run from a worker, or else deal with the runs that it left when it exited."""
        worker = self.workers[number]
        if (reply := worker.receive()) is not None:
            return self._end(worker.tasks.pop(reply["run"]), reply["outcome"], reply["cause"])
        del self.workers[number]
        worker.dismiss()
        worker.stdout.close()
        (group, batch), reason, left = self.programs.pop(number), worker.exit_reason(), worker.tasks.values()
        if -worker.returncode in STOP_SIGNALS:
            for task in left:
                self._end(task, "stopped", reason)
        elif left and batch > 1:
            # The cause may be memory, or one bad run. Halving the batch handles both, and keeps most of the speed.
            smaller = min(len(left), math.ceil(batch / 2))
            how = "alone" if smaller == 1 else f"in batches of {smaller}"
            self.note(f"a batch died, so its {len(left)} unfinished run(s) will train {how}; see {worker.log}")
            self.waiting.setdefault((group, smaller), deque()).extend(left)
        else:
            for task in left:
                self._end(task, "failed", f"{reason}; its last words in {worker.log}: {last_line(worker.log)}")
        return None

    def _assign(self, worker: Worker, program: _Program) -> None:
        if not (waiting := self.waiting.get(program)):
            return worker.dismiss()
        tasks = [waiting.popleft() for _ in range(min(program[1], len(waiting)))]
        if not waiting:
            del self.waiting[program]
        worker.tasks, worker.log = {task.name: task for task in tasks}, self.folder.log(tasks[0].name)
        return worker.send({"tasks": tasks, "batch": program[1], "log": str(worker.log)})

    def _end(self, task: Task, outcome: str, cause: str) -> None:
        self.ended += 1
        self.note(f"[{self.ended}/{self.total}] {outcome} {task.name}{': ' * bool(cause)}{cause}")
        if outcome in ("failed", "diverged"):
            with contextlib.suppress(OSError):  # a full disk may be the cause, and the other runs must still save
                self.folder.record_failure(task.name, cause, diverged=outcome == "diverged")
