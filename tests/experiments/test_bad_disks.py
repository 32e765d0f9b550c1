"""File systems with no locks or no space, simulated below Python so that TensorStore sees them too."""

import os
import shutil
import subprocess
import sys

import pytest

# Every lock fails as on Lustre. With FULL set, so does every write of a checkpoint's arrays.
SHIM = r"""
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

int flock(int file, int kind) { return errno = ENOSYS, -1; }

int fcntl(int file, int command, ...) {
    va_list rest;
    va_start(rest, command);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    int locks = command == F_SETLK || command == F_SETLKW || command == F_OFD_SETLK || command == F_OFD_SETLKW;
    return locks ? (errno = ENOSYS, -1) : syscall(SYS_fcntl, file, command, argument);
}
int fcntl64(int, int, ...) __attribute__((alias("fcntl")));

static int full(int file) {
    char link[64], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    return getenv("FULL") && readlink(link, path, sizeof path - 1) > 0 && strstr(path, "/ocdbt.process_0/d/");
}
ssize_t write(int file, const void *data, size_t size) {
    return full(file) ? (errno = ENOSPC, -1) : syscall(SYS_write, file, data, size);
}
ssize_t writev(int file, const struct iovec *parts, int count) {
    return full(file) ? (errno = ENOSPC, -1) : syscall(SYS_writev, file, parts, count);
}
"""

SAVES = """
import os, sys, pathlib, numpy as np
from magellax.engine.checkpoint import Checkpoints

checkpoints = Checkpoints(pathlib.Path(sys.argv[1]), {})
state = {str(number): np.random.default_rng(number).random(2**15) for number in range(40)}
checkpoints.save(state, {})
os.environ["FULL"] = "1"
try:
    checkpoints.save(state, {})
except OSError as error:
    print(error)
del os.environ["FULL"]
checkpoints.save(state, {})
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler")
def test_a_save_needs_no_locks_and_a_full_disk_prints_no_traceback(tmp_path):
    shim, folder = tmp_path / "shim.so", tmp_path / "checkpoints"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", shim, "-x", "c", "-"], input=SHIM, text=True, check=True)
    variables = os.environ | {"LD_PRELOAD": str(shim), "JAX_PLATFORMS": "cpu"}
    done = subprocess.run([sys.executable, "-c", SAVES, folder], env=variables, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "No space left on device" in done.stdout
    assert sorted(path.name for path in folder.iterdir()) == ["00000000", "00000001"]
