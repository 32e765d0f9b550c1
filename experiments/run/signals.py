"""Turning a signal into a request to save and stop."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)


class Interrupted(Exception):
    """A signal stopped the run, which saved first. The same call continues it."""

    def __init__(self, number: int, episodes: int) -> None:
        super().__init__(number, episodes)
        self.signal, self.episodes = signal.Signals(number), episodes

    def __str__(self) -> str:
        return f"stopped by {self.signal.name} and saved at {self.episodes:,} episodes; the same command continues"


@contextlib.contextmanager
def deferred_signals() -> Iterator[Callable[[], int | None]]:
    """Gives a function that tells which signal has arrived, if any. A second Ctrl-C does not wait for the save."""
    first: list[tuple[int, float]] = []

    def note(number: int, frame: object) -> None:
        if not first:
            first.append((number, time.monotonic()))
        elif number == signal.SIGINT and time.monotonic() > first[0][1] + 1:  # a launcher may pass one Ctrl-C on twice
            raise KeyboardInterrupt

    main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, note) for number in STOP_SIGNALS if main}
    try:
        yield lambda: first[0][0] if first else None
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
