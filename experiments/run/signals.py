"""Turning a signal into a request to save and stop."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)


class Interrupted(Exception):
    """A signal stopped the run, or the runs of a sweep, which saved first. The same call continues."""

    def __init__(self, number: int, episodes: int | None = None) -> None:
        super().__init__(number, episodes)
        self.signal, self.episodes = signal.Signals(number), episodes

    def __str__(self) -> str:
        where = "" if self.episodes is None else f" at {self.episodes:,} episodes"
        return f"stopped by {self.signal.name} and saved{where}; the same command continues"


class Alarm(Exception):
    """A self-regulated agent has detected a failure that it was told to stop at, and has saved."""

    def __init__(self, failure: str, episodes: int, folder: str = "") -> None:
        super().__init__(failure, episodes, folder)
        self.failure, self.episodes, self.folder = failure, episodes, folder

    def __str__(self) -> str:
        return (
            f"stopped by the {self.failure} alarm and saved at {self.episodes:,} episodes; the run's report has the "
            f"numbers. The same command with --out {self.folder} continues, and may change the bounds"
        )


class HostLost(OSError):
    """Another process of the run has died, so JAX cannot shut down in order."""


class _Note:
    """A handler that remembers the first signal."""

    number: int | None = None
    arrived = 0.0

    def __call__(self, number: int, frame: object) -> None:
        if self.number is None:
            self.number, self.arrived = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() > self.arrived + 1:  # a launcher may pass one Ctrl-C on twice
            raise KeyboardInterrupt


@contextlib.contextmanager
def deferred_signals() -> Iterator[Callable[[], int | None]]:
    """Gives a function that tells which signal has arrived, if any. A second Ctrl-C does not wait for the save.

    Within another such block, it knows what that one knows.
    """
    outer = signal.getsignal(signal.SIGTERM)
    note = outer if isinstance(outer, _Note) else _Note()
    main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, note) for number in STOP_SIGNALS if main}
    try:
        yield lambda: note.number
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
