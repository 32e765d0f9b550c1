"""Kill a run and a batched sweep at random moments. Each must end exactly as an undisturbed one does.

    python -m tests.soak --kills 100 --seed 0

The seed fixes the metrics line and the delay after which each kill comes. The exact moment depends on the machine.
"""

import argparse
import contextlib
import math
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from magellax.experiments.cli import main
from magellax.experiments.storage.folder import CHECKPOINTS, CONFIG, SUMMARY, RunFolder
from magellax.experiments.storage.metrics import read_lines
from tests.experiments.doors import DOORS, ROOT, sweep_file, wait_until
from tests.experiments.tiny import flags, untimed

SWEEP_SHARE = 0.2  # of the kills. A sweep starts three processes, and so takes longer to restart
EARLY_SHARE = 0.1  # of the kills fall during start-up
MAX_LINES, MAX_DELAY = 3, 0.5  # any other kill waits for a save, up to so many new lines, and then these seconds
TIMEOUT = 600

PROCESSES = multiprocessing.get_context("forkserver")  # a restart need not import JAX again
PROCESSES.set_forkserver_preload(["magellax.experiments.run.training", "magellax.experiments.sweep.launch"])


def run_folders(out):
    return [RunFolder(path.parent) for path in sorted([*out.glob(CONFIG), *out.glob(f"runs/*/{CONFIG}")])]


def results(out):
    """Each run's metrics and summary, which has its state's digest, without the timings."""
    return [untimed([*read_lines(folder), folder.read_json(SUMMARY)]) for folder in run_folders(out)]


def run_command(words, log):
    os.setsid()
    with log.open("ab") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    sys.exit(main(words))


def attempt(command, out, lines=0, delay=TIMEOUT):
    """Run a command, and SIGKILL all its processes `delay` seconds after it has saved and logged `lines` more lines.

    With None for `lines`, the delay begins at once. Return whether it was killed, and the seconds until it saved.
    """

    def has_saved():
        return any(path.stat().st_mtime > began for run in run_folders(out) for path in run.path.glob(CHECKPOINTS))

    def logged():
        return max((len(list(read_lines(folder))) for folder in run_folders(out)), default=0)

    began, log = time.time(), out.with_suffix(".log")
    process = PROCESSES.Process(target=run_command, args=([*command, "--out", str(out)], log))
    process.start()
    try:
        wait_until(lambda: lines is None or has_saved() or not process.is_alive(), TIMEOUT)
        startup, wanted = time.time() - began, logged() + (lines or 0)
        wait_until(lambda: not lines or logged() >= wanted or not process.is_alive(), TIMEOUT)
        process.join(delay)
        assert delay < TIMEOUT or not process.is_alive(), f"it hangs; see {log}"
    finally:
        if process.is_alive():
            with contextlib.suppress(ProcessLookupError):  # it may not have its own process group yet
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
        process.join()
    wait_until(lambda: not any(folder.is_claimed() for folder in run_folders(out)))  # a sweep's workers die too
    printed = "".join(path.read_text() for path in [log, *out.glob("logs/*")] if path.exists())
    assert process.exitcode in (0, -signal.SIGKILL) and "damaged" not in printed, printed
    return process.exitcode != 0, startup


def soak(command, home, kills, rng):
    """Restart a command after every kill. Each time it ends, compare its results and begin in a new folder."""
    home.mkdir()
    _, startup = attempt(command, home / "undisturbed")
    expected, counts = results(home / "undisturbed"), Counter()
    assert expected
    while counts["kills"] < kills:
        out, killed = home / str(counts["finished"]), True
        while killed:
            early = rng.random() < EARLY_SHARE
            moment = (
                (None, rng.uniform(0, startup)) if early else (rng.randint(0, MAX_LINES), rng.uniform(0, MAX_DELAY))
            )
            killed, _ = attempt(command, out, *moment) if counts["kills"] < kills else attempt(command, out)
            counts["kills"] += killed
            counts["in mid-save"] += killed and not early and any(out.glob(f"**/{CHECKPOINTS}/[0-9]*-tmp*"))
        assert results(out) == expected, f"{out} differs from the undisturbed one"
        counts["finished"] += 1
        print(f"{home.name}: {dict(counts)}", flush=True)
    return counts


def soak_both(home, kills, seed, episodes=1500):
    settings = {"episodes": episodes, "checkpoint_seconds": 0}  # always saving, which is when a kill can do harm
    rng, of_sweep = random.Random(seed), math.ceil(kills * SWEEP_SHARE)
    train = ["train", *flags(DOORS | settings)]
    sweep = ["sweep", sweep_file(home / "sweep.toml", "seeds = 3", **settings), "--batch", "3", "--workers", "1"]
    return soak(train, home / "run", kills - of_sweep, rng) + soak(sweep, home / "sweep", of_sweep, rng)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments, home = parser.parse_args(), Path(tempfile.mkdtemp(prefix="soak-"))
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(ROOT / ".pytest_cache" / "jax"))  # as in the tests
    os.environ.update(JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0", JAX_DISABLE_MOST_OPTIMIZATIONS="True")
    print(f"writing in {home}", flush=True)
    print(f"all equal to the undisturbed ones: {dict(soak_both(home, arguments.kills, arguments.seed))}")
