"""A run's writes on other threads."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import pytest

from magellax.experiments.run.writer import BackgroundWriter


@pytest.fixture
def threads():
    with ThreadPoolExecutor(1) as pool:
        yield pool


def finish(writer):
    """Gives the error that its end was told of."""
    told = []
    writer.close(told.append).result(30)
    return told[0]


def test_jobs_keep_their_order_behind_an_evaluation_and_hold_up_no_other_run(threads):
    done, evaluation, held, other = [], Future(), BackgroundWriter(threads), BackgroundWriter(threads)
    held.submit(partial(done.append, "before"))
    held.hold_until(evaluation)
    held.submit(partial(done.append, "line"))
    held.submit_save(partial(done.append, "save"))
    other.submit(partial(done.append, "other"))
    assert finish(other) is None
    assert done == ["before", "other"] and held.saving
    evaluation.set_result(None)
    assert finish(held) is None
    assert done == ["before", "other", "line", "save"] and not held.saving


def test_no_checkpoint_follows_a_line_that_was_not_written(threads):
    def full():
        raise OSError("No space left on device")

    done, failing, other = [], BackgroundWriter(threads), BackgroundWriter(threads)
    failing.submit(full)
    failing.hold_until(Future())  # a failed run ends without its evaluation
    failing.submit_save(partial(done.append, "its save"))
    other.submit_save(partial(done.append, "another save"))
    assert isinstance(finish(failing), OSError) and finish(other) is None
    assert done == ["another save"]


def test_a_save_replaces_one_that_has_not_begun(threads):
    done, begun, disk, writer = [], threading.Event(), threading.Event(), BackgroundWriter(threads)
    writer.submit_save(lambda: (begun.set(), disk.wait(30), done.append(0)))
    assert begun.wait(30)
    for number in (1, 2, 3):
        writer.submit_save(partial(done.append, number))
    assert writer.backlog == 1
    disk.set()
    writer.wait_for_backlog(0)
    assert finish(writer) is None and done == [0, 3]


def test_an_error_of_the_end_itself_is_in_its_future(threads):
    assert isinstance(BackgroundWriter(threads).close(lambda _: 1 / 0).exception(30), ZeroDivisionError)
