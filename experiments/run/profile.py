"""`train --profile`: a trace of real training steps, with each operation put down to a phase of the step."""

import gzip
import json
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from magellax.engine import TrainState
from magellax.engine.hosted import needs_host
from magellax.engine.step import PHASES
from magellax.experiments.formatting import counted
from magellax.experiments.run import hosts
from magellax.experiments.run.hooks import RunHook
from magellax.experiments.run.training_run import TrainingRun
from magellax.experiments.storage.folder import PROFILE, Folder

OTHER = "other"
# XLA's own trace on a CPU names only the operations, so ours gives each phase a process in Perfetto.
_PROCESSES = {phase: number for number, phase in enumerate((*PHASES, OTHER), 1)}
_TRACE, _SHARES = "phases.json.gz", "shares.json"
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(?P<name>\S+) = (?:\(.*?\)|\S+) (?P<opcode>[a-z-]+)\(")
_CONTAINERS = ("while", "conditional", "call")  # their time is that of the operations inside them


class Profiler(RunHook):
    """Traces one refresh period, after a first update that warms up. Training goes on unchanged."""

    def __init__(self, run: TrainingRun) -> None:
        super().__init__(run.engine, None, {})
        run.hooks, run.clock = [*run.hooks, self], self.clock
        self.review_every = 1
        self._run, self._out = run, Folder(run.files.folder.path / PROFILE)
        self._began: int | None = None  # the count of updates, while tracing
        self._writing_seconds = 0.0

    def clock(self) -> float:
        """The run's time, which stands still while the trace is read and written."""
        return time.monotonic() - self._writing_seconds

    def review(self, state: TrainState) -> None:
        if self._began is None:
            self._began, options = int(state.updates), jax.profiler.ProfileOptions()
            options.python_tracer_level = 0
            if hosts.is_first():
                jax.profiler.start_trace(self._out.path, profiler_options=options)
        elif int(state.updates) - self._began >= self.engine.estimator.refresh_every:
            started = time.monotonic()
            self.close()
            self._writing_seconds += time.monotonic() - started

    def close(self) -> None:
        """Stop tracing, if the run has ended first, and write what there is."""
        began, self._began, self.review_every = self._began, None, None
        if began is None or not hosts.is_first():
            return
        jax.profiler.stop_trace()
        updates, programs = self._run.now.updates - began, self._run.programs
        texts = [programs.program(name).as_text() for name in ["advance", *["propose"] * needs_host(self.engine)]]
        newest = max(self._out.path.rglob("*.xplane.pb"), key=lambda path: path.stat().st_mtime)
        events = list(_read_events(newest, dict(map(phases_of, texts))))
        shares = dict.fromkeys(_PROCESSES, 0.0)
        total = sum(event["dur"] for event in events) or 1
        for event in events:
            shares[event["cat"]] += event["dur"] / total
        names = [{"ph": "M", "name": "process_name", "pid": n, "args": {"name": key}} for key, n in _PROCESSES.items()]
        self._out.write(_TRACE, gzip.compress(json.dumps({"traceEvents": names + events}).encode(), compresslevel=1))
        self._out.write_json(_SHARES, {"updates": updates, "shares": shares})
        lines = [
            f"each phase's share of the operations' time, over {counted(updates, 'update')}:",
            *(f"  {phase:<11}{share:6.1%}" for phase, share in shares.items()),
            f"profile: open {self._out.path / _TRACE} in Perfetto, or {self._out.path} in TensorBoard",
        ]
        self._run.display.note("\n".join(lines) if events else "the profile holds no update; train for longer")


def phases_of(program: str) -> tuple[str, dict[str, str]]:
    """A compiled program's name, and the phase of each of its operations. A fusion has that of its last operation."""
    phases = {}
    for line in program.splitlines():
        if (match := _INSTRUCTION.match(line)) and match["opcode"] not in _CONTAINERS:
            scopes = line.partition('op_name="')[2].partition('"')[0].split("/")
            phases[match["name"]] = next((scope for scope in scopes if scope in PHASES), OTHER)
    return re.split(r"[ ,]", program, maxsplit=2)[1], phases


def _read_events(trace: Path, programs: Mapping[str, Mapping[str, str]]) -> Iterator[dict[str, Any]]:
    """The operations of these programs as Perfetto's events. An evaluation that fell within the trace is left out."""
    threads = (line for plane in jax.profiler.ProfileData.from_file(str(trace)).planes for line in plane.lines)
    for number, thread in enumerate(threads, 1):
        for event in thread.events:
            facts = dict(event.stats)
            name = str(facts.get("hlo_op"))
            if phase := programs.get(str(facts.get("hlo_module")), {}).get(name):
                times = {"ts": event.start_ns / 1e3, "dur": event.duration_ns / 1e3}
                yield {"ph": "X", "name": name, "cat": phase, "pid": _PROCESSES[phase], "tid": number, **times}
