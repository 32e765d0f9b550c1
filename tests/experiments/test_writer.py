"""A run's writes on another thread."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from magellax.experiments.run.writer import Writer


@pytest.fixture
def thread():
    with ThreadPoolExecutor(1) as executor:
        yield executor


def finish(writer):
    """Wait for its jobs, and return the error of the one that failed."""
    writer.close(lambda: None).result(30)
    return writer.error


def test_no_checkpoint_follows_a_line_that_was_not_written(thread):
    def full():
        raise OSError("No space left on device")

    done, failing, other = [], Writer(thread), Writer(thread)
    failing.submit(full)
    failing.submit_save(partial(done.append, "its save"))
    other.submit_save(partial(done.append, "another save"))
    assert isinstance(finish(failing), OSError) and finish(other) is None
    assert done == ["another save"]


def test_a_save_replaces_one_that_has_not_begun_unless_that_is_kept(thread):
    done, begun, disk, writer = [], threading.Event(), threading.Event(), Writer(thread)
    writer.submit_save(lambda: (begun.set(), disk.wait(30), done.append("begun")))
    assert begun.wait(30)
    writer.submit_save(partial(done.append, "replaced"))
    writer.submit(partial(done.append, "line"))
    writer.submit_save(partial(done.append, "kept"), kept=True)
    assert writer.saving
    threading.Timer(0.05, disk.set).start()
    writer.submit_save(partial(done.append, "last"))
    assert finish(writer) is None and done == ["begun", "line", "kept", "last"] and not writer.saving


def test_an_abandoned_writer_begins_no_more_jobs(thread):
    done, disk, writer = [], threading.Event(), Writer(thread)
    thread.submit(disk.wait, 30)
    writer.submit(partial(done.append, "line"))
    writer.abandon()
    disk.set()
    assert finish(writer) is not None and done == []


def test_an_error_of_the_end_itself_is_in_its_future(thread):
    for writer in (Writer(), Writer(thread)):
        assert isinstance(writer.close(lambda: 1 / 0).exception(30), ZeroDivisionError)
