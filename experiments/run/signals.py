"""Signal handling: a signal becomes a request to save and stop."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2, signal.SIGHUP)


class Interrupted(Exception):
    """A signal stopped a run or a sweep after it saved. Repeating the call resumes it."""

    def __init__(self, number: int, where: str | None = None) -> None:
        super().__init__(number, where)
        self.signal, self.where = signal.Signals(number), where

    def __str__(self) -> str:
        where = "" if self.where is None else f" at {self.where}"
        return f"stopped by {self.signal.name} and saved{where}; the same command continues"


class Alarm(Exception):
    """A self-regulated run saved and stopped, because it detected a failure that it was set to stop at."""

    def __init__(self, failure: str, where: str, folder: str) -> None:
        super().__init__(failure, where, folder)
        self.failure, self.where, self.folder = failure, where, folder

    def __str__(self) -> str:
        return (
            f"stopped by the {self.failure} alarm and saved at {self.where}; the run's report has the "
            f"numbers. The same command with --out {self.folder} continues, and may change the bounds"
        )


class HostLost(OSError):
    """Another process of the run has died, so JAX cannot shut down cleanly."""


class _SignalRecorder:
    """A signal handler that records the first signal."""

    number: int | None = None
    arrived = 0.0

    def __call__(self, number: int, frame: object) -> None:
        if self.number is None:
            self.number, self.arrived = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() > self.arrived + 1:  # a launcher may forward one Ctrl-C twice
            raise KeyboardInterrupt


@contextlib.contextmanager
def deferred_signals() -> Iterator[Callable[[], int | None]]:
    """Defer stop signals, and yield a function that returns the signal received, if any.

    A second Ctrl-C interrupts without waiting for the save. Nested blocks share the recorded signal.
    """
    outer = signal.getsignal(signal.SIGTERM)
    recorder = outer if isinstance(outer, _SignalRecorder) else _SignalRecorder()
    main = threading.current_thread() is threading.main_thread()
    ignored = {signal.SIGHUP} if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else set()  # as under nohup
    previous = {number: signal.signal(number, recorder) for number in STOP_SIGNALS if main and number not in ignored}
    try:
        yield lambda: recorder.number
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
