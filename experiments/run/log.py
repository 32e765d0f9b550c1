"""The metrics log, written to metrics.jsonl and as TensorBoard events."""

import struct
import time
from collections.abc import Callable

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import masked_crc32c

from magellax.experiments.storage.budget import EPISODES
from magellax.experiments.storage.folder import EVENTS, METRICS, RunFolder
from magellax.experiments.storage.metrics import Line, LineLog, read_lines


class MetricsLog:
    """Appends metrics lines, after truncating the log to its first `lines`."""

    def __init__(self, folder: RunFolder, lines: int, clock: str = EPISODES) -> None:
        self.folder, self.lines, self._clock = folder, lines, clock
        self.mirrors: list[Callable[[Line], None]] = []  # callbacks that also receive every new line
        self._log = LineLog(folder, METRICS, lines)

        # A running TensorBoard remembers its place in a file, so the events start again under a new name.
        for old in (folder.path / EVENTS).glob("events.out.tfevents.*"):
            old.unlink()
        self._events = f"{EVENTS}/events.out.tfevents.{int(time.time())}.magellax"
        header = _record(Event(wall_time=time.time(), file_version="brain.Event:2"))
        folder.write(self._events, header + b"".join(_scalars(line, clock) for line in read_lines(folder)))

    def add(self, line: Line) -> None:
        self._log.add(line)
        self.folder.append(self._events, _scalars(line, self._clock), sync=False)
        self.lines += 1
        for mirror in self.mirrors:
            mirror(line)

    def sync(self) -> None:
        """Flush every line to disk. Only a checkpoint needs this, as later lines are recomputed on resuming."""
        self._log.sync()
        self.folder.sync(self._events)


def _scalars(line: Line, clock: str) -> bytes:
    event = Event(wall_time=time.time(), step=line[clock])
    values = event.summary.value
    for name, value in line.items():
        values.add(tag=name, simple_value=value)
    return _record(event)


def _record(event: Event) -> bytes:
    """Frame an event as a TFRecord. SummaryWriter would write it from a thread, where a full disk goes unnoticed."""
    data = event.SerializeToString()
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (struct.pack("<Q", len(data)), data))
