"""Compares formulas with math-verify, in a process of its own.

SymPy can work on `9^{9^{9^9}}` for ever. math-verify's own limit is a signal handler, which needs the main thread.
"""

import atexit
import json
import signal
import subprocess
import sys
import threading
from functools import cache, lru_cache
from importlib.util import find_spec

_SECONDS = 3  # of processor time for one comparison, so that a busy machine gives the same rewards
_LOCK = threading.Lock()


def require_verifier() -> None:
    if find_spec("math_verify") is None:
        raise ValueError("matching answers needs math-verify: pip install 'magellax[math]', or give --reward")


@lru_cache(maxsize=4096)  # a group often repeats an answer
def are_equal(right: str, given: str) -> bool:
    with _LOCK:
        worker = _worker()
        assert worker.stdin and worker.stdout
        reply = ""
        try:
            print(json.dumps([_SECONDS, right, given]), file=worker.stdin, flush=True)
            reply = worker.stdout.readline()
        finally:
            if not reply:  # it ran out of time, or we were interrupted and its reply would answer the next question
                _worker.cache_clear()
                _stop(worker)
        return reply == "True\n"


@cache
def _worker() -> subprocess.Popen[str]:
    require_verifier()
    pipe = subprocess.PIPE
    # In a session of its own, as Ctrl-C asks a run to finish its update.
    worker = subprocess.Popen(
        [sys.executable, "-P", __file__], stdin=pipe, stdout=pipe, text=True, start_new_session=True
    )
    atexit.register(_stop, worker)
    if not worker.stdout or not worker.stdout.readline():
        raise RuntimeError("math-verify did not start; its error is above")
    return worker


def _stop(worker: subprocess.Popen[str]) -> None:
    with worker:
        worker.kill()


def _serve() -> None:
    import logging

    from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify

    logging.disable()
    # It must not drop what it takes for a unit, such as the `t` of `2 t`.
    tidying = LatexNormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="all")
    config = [LatexExtractionConfig(boxed_match_priority=0, normalization_config=tidying)]

    @lru_cache(maxsize=4096)
    def parsed(text: str) -> object:
        return parse(f"$\\boxed{{{text}}}$", config, extraction_mode="first_match", parsing_timeout=None)

    # The first comparison loads much of SymPy, so it is made before any is timed.
    print(verify(parsed(r"\frac{x}{2}"), parsed("0.5x"), timeout_seconds=None), flush=True)
    for line in sys.stdin:
        seconds, *formulas = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # with no handler, the signal ends this process
        print(verify(*map(parsed, formulas), timeout_seconds=None), flush=True)


if __name__ == "__main__":
    _serve()
