"""Ordered execution of a run's writes, either inline or on background threads while the device trains."""

import contextlib
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, NamedTuple

Job = Callable[[], object]

MAX_THREADS = 8  # each may hold one state in the host's memory


class Writer:
    """Runs each job inline, so an error is raised where the job is submitted."""

    saving = False
    """Whether a checkpoint has been submitted and is not yet on disk."""

    def submit(self, job: Job) -> None:
        job()

    def submit_save(self, job: Job, *, kept: bool = False) -> None:
        job()

    def hold_until(self, future: Future[Any]) -> None:
        """Make later jobs wait for `future`."""
        future.result()


class _Entry(NamedTuple):
    job: Job
    after: Future[Any] | None = None  # the job may not start until this is done
    is_save: bool = False
    kept: bool = False  # a save that no later one may replace


class BackgroundWriter(Writer):
    """Runs one run's jobs in order, on threads shared with other runs.

    Jobs after a failed one are dropped, so a checkpoint is written only after every metrics line that it counts.
    """

    def __init__(self, threads: Executor) -> None:
        self.error: Exception | None = None  # from the job that failed
        self._threads = threads
        self._queue: deque[_Entry] = deque()
        self._changed = threading.Condition()
        self._working = False  # a thread is draining the queue, or is scheduled to
        self._ending: tuple[Callable[[Exception | None], object], Future[None]] | None = None

    @property
    def backlog(self) -> int:
        return len(self._queue)

    @property
    def keeping(self) -> bool:
        """Whether a save that cannot be replaced has yet to begin."""
        with self._changed:
            return any(entry.kept for entry in self._queue)

    def submit(self, job: Job) -> None:
        self._add(_Entry(job))

    def submit_save(self, job: Job, *, kept: bool = False) -> None:
        """Queue a save in place of any that has not begun, unless that is `kept`, so that states do not pile up."""
        with self._changed:
            self._queue = deque(entry for entry in self._queue if entry.kept or not entry.is_save)
            self.saving = True
            self._add(_Entry(job, is_save=True, kept=kept))

    def hold_until(self, future: Future[Any]) -> None:
        """Make later jobs wait for `future`, without blocking a thread."""
        with self._changed:
            self._queue.append(_Entry(future.result, after=future))
        future.add_done_callback(lambda _: self._wake())

    def wait_for_backlog(self, max_backlog: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: len(self._queue) <= max_backlog)

    def close(self, last: Callable[[Exception | None], object]) -> Future[None]:
        """After all other jobs, call `last` with the error of the one that failed, if any."""
        self._ending = (last, closed := Future[None]())
        self._wake()
        return closed

    def abandon(self) -> None:
        """Drop the jobs that have not begun."""
        with self._changed:
            self._queue.clear()
            self._ending = None

    def _add(self, entry: _Entry) -> None:
        with self._changed:
            self._queue.append(entry)
            self._wake()

    def _wake(self) -> None:
        with self._changed:
            if not self._working and not self._held():
                self._working = True
                self._threads.submit(self._work)

    def _held(self) -> bool:
        after = self._queue[0].after if self._queue else None
        return after is not None and not after.done() and self.error is None

    def _work(self) -> None:
        while self._work_once():
            pass

    def _work_once(self) -> bool:
        with self._changed:
            if self._held() or not (self._queue or self._ending):
                self._working = False
                return False
            entry = self._queue.popleft() if self._queue else None
            ending = self._ending
            self._changed.notify_all()
        if entry is not None:
            self._do(entry)
        elif ending is not None:
            self._ending = None
            self._end(*ending)
        return True

    def _do(self, entry: _Entry) -> None:
        try:
            if self.error is None:
                entry.job()
        except Exception as error:
            self.error = error
        if entry.is_save:
            with self._changed:
                self.saving = any(waiting.is_save for waiting in self._queue)

    def _end(self, last: Callable[[Exception | None], object], closed: Future[None]) -> None:
        try:
            last(self.error)
        except Exception as error:
            closed.set_exception(error)
        else:
            closed.set_result(None)


@contextlib.contextmanager
def writer_threads(cores: int) -> Iterator[Executor]:
    """Yield a pool of low-priority threads, since the device idles whenever the calling thread waits."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)  # by default a writer would hold the GIL for 5 ms at each JAX call of this thread
    try:
        with ThreadPoolExecutor(max(1, min(cores - 1, MAX_THREADS)), "writer", _lower_priority) as threads:
            yield threads
    finally:
        sys.setswitchinterval(before)


def _lower_priority() -> None:
    if sys.platform == "linux":  # only there is it per thread, and inherited by the threads that Orbax starts
        with contextlib.suppress(OSError):
            os.nice(5)
