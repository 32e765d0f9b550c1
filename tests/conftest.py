import functools
import gzip
import json
import os
import shutil
import signal
from pathlib import Path

import jax
import pytest
from hypothesis import settings
from jax._src import compiler

jax.config.update("jax_num_cpu_devices", 2)
if jax.__version_info__ < (0, 11):  # while XLA has its older CPU emitters, which compile much sooner
    os.environ["XLA_FLAGS"] = f"--xla_cpu_use_fusion_emitters=false {os.environ.get('XLA_FLAGS', '')}".strip()

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

NEEDS = {
    "traces": ("MAGELLAX_TRACES", "set MAGELLAX_TRACES to the folder of recorded episodes"),
    "download": ("MAGELLAX_DOWNLOAD", "set MAGELLAX_DOWNLOAD=1 to fetch models from Hugging Face"),
    "cuda": ("MAGELLAX_CUDA_PYTHON", "set MAGELLAX_CUDA_PYTHON to a Python that has magellax with the extra cuda"),
    "slow": ("MAGELLAX_SLOW", "set MAGELLAX_SLOW=1 to run the slow tests"),
}


def pytest_runtest_setup(item):
    for marker, (variable, reason) in NEEDS.items():
        if item.get_closest_marker(marker) and not os.environ.get(variable):
            pytest.skip(reason)
    if item.get_closest_marker("exhaustive") and os.environ.get("MAGELLAX_SLOW") != "all":
        pytest.skip("takes longer than CI can spare; set MAGELLAX_SLOW=all")
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
    if item.get_closest_marker("browser") and not shutil.which("chromium"):
        pytest.skip("needs chromium on the PATH")


@pytest.fixture(scope="session", autouse=True)
def hangups_are_heard():
    """Under nohup, runs and their subprocesses would ignore the SIGHUP that tests send. A handler is not inherited."""
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.fixture(scope="session")
def zoo_traces():
    """The episodes recorded from the original Little-Zoo. A test that uses them is marked `traces`."""
    with gzip.open(Path(os.environ["MAGELLAX_TRACES"]) / "little-zoo.jsonl.gz", "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


QUICK = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": 1,
}


@functools.cache
def is_known(option):
    try:
        jax.jit(abs, compiler_options={option: QUICK[option]})(1)
    except jax.errors.JaxRuntimeError:
        return False
    return True


@pytest.fixture(scope="module")
def quick_compile():
    """A toy program runs for milliseconds, so optimizing its machine code would cost far more than it saves.

    JAX has no public way to set compiler options for a while, and XLA_FLAGS would reach the other tests too.
    """
    original, known = compiler.get_compile_options, {option: QUICK[option] for option in filter(is_known, QUICK)}

    def quick(*arguments, env_options_overrides=None, **named):
        return original(*arguments, env_options_overrides=known | (env_options_overrides or {}), **named)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "get_compile_options", quick)
        yield
