"""Ordered execution of a run's writes: at once, or on another thread while the device trains."""

import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial

from magellax.experiments.run import hosts

Job = Callable[[], object]

MAX_BACKLOG = 64  # of one run's jobs, beyond which training waits for the disk


class Writer:
    """Runs a run's jobs in order, on the first host only.

    With no `thread`, a job runs where it is submitted, and raises there. On `thread`, an executor with one worker,
    jobs after a failed one are dropped, so a checkpoint is written only after every metrics line that it counts.
    """

    def __init__(self, thread: Executor | None = None) -> None:
        self.error: Exception | None = None  # of the job that failed on the thread
        self._thread, self._room = thread, threading.Semaphore(MAX_BACKLOG)
        self._last_save: Future[None] | None = None
        self._waiting_save: list[Job] = []  # that save, until it begins
        self._save_is_kept = False

    @property
    def saving(self) -> bool:
        """Whether a checkpoint has been submitted and is not yet on disk."""
        return self._last_save is not None and not self._last_save.done()

    def submit(self, job: Job) -> Future[None] | None:
        if self._thread is not None:
            self._room.acquire()
            return self._thread.submit(self._attempt, job)
        if hosts.is_first():
            job()
        return None

    def submit_save(self, job: Job, *, kept: bool = False) -> None:
        """Submit a save in place of one that has not begun, or after one that is `kept`. States must not pile up."""
        if self._last_save is not None and self._save_is_kept:
            self._last_save.result()
        _pop(self._waiting_save)
        self._waiting_save, self._save_is_kept = [job], kept
        self._last_save = self.submit(partial(lambda waiting: _pop(waiting)(), self._waiting_save))

    def close(self, last: Callable[[], None]) -> Future[None]:
        """Call `last` after all other jobs, even if one failed. The future holds what it raises."""
        if self._thread is not None:
            return self._thread.submit(last)
        closed = Future[None]()
        try:
            last()
            closed.set_result(None)
        except Exception as error:
            closed.set_exception(error)
        return closed

    def abandon(self) -> None:
        """Drop the jobs that have not begun."""
        self.error = self.error or InterruptedError("its batch has stopped")

    def _attempt(self, job: Job) -> None:
        try:
            if self.error is None:
                job()
        except Exception as error:
            self.error = error
        self._room.release()


def _pop(jobs: list[Job]) -> Job:
    """Take the job out, or a job that does nothing if another thread has taken it."""
    try:
        return jobs.pop()
    except IndexError:
        return lambda: None
