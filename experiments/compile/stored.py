"""The modelled H100 time of a stored run's update. It is compiled in a process of its own, which JAX starts afresh."""

import os
import subprocess
import sys
import warnings

from magellax.experiments.compile.step import compile_step
from magellax.experiments.compile.summary import summarize
from magellax.experiments.compile.targets import find_target
from magellax.experiments.config import RunConfig
from magellax.models.cuda import has_cuda_compiler


def modelled_ms(settings: str) -> float | None:
    """The time for `RunConfig.to_json`, or None unless this Python or MAGELLAX_CUDA_PYTHON has the extra cuda."""
    python = os.environ.get("MAGELLAX_CUDA_PYTHON", "").split(os.pathsep)[-1]
    python = python or (sys.executable if has_cuda_compiler() else "")
    if not python:
        return None
    env = os.environ | {"XLA_FLAGS": ""}  # this process's are for its own JAX
    done = subprocess.run([python, "-P", "-m", __spec__.name], input=settings, capture_output=True, text=True, env=env)
    if done.returncode:
        warnings.warn(f"compiling for an H100 failed, so no time is modelled: {done.stderr[-300:]}", stacklevel=2)
        return None
    return float(done.stdout.split()[-1])


if __name__ == "__main__":
    target = find_target("h100")
    print(summarize(compile_step(RunConfig.from_json(sys.stdin.read()), target), target, runs=1)["modelled_ms"])
