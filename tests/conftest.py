import gc
import gzip
import json
import os
import shutil
import signal
from pathlib import Path

import jax
import psutil  # which Orbax brings
import pytest
from hypothesis import settings

# The tests and the processes that they start share one compile cache. Their programs end before optimizing would pay.
COMPILING = {
    "jax_compilation_cache_dir": os.environ.get("JAX_COMPILATION_CACHE_DIR")
    or str(Path(__file__).parents[1] / ".pytest_cache" / "jax"),
    "jax_persistent_cache_min_compile_time_secs": 0.0,
    "jax_disable_most_optimizations": True,
}
for name, value in COMPILING.items():
    jax.config.update(name, value)
    os.environ[name.upper()] = str(value)
jax.config.update("jax_num_cpu_devices", 2)
if jax.__version_info__ < (0, 11):  # while XLA has its older CPU emitters, which compile much sooner
    quick = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ["XLA_FLAGS"] = f"{quick} {os.environ.get('XLA_FLAGS', '')}".strip()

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


@pytest.fixture(scope="module", autouse=True)
def bounded_memory():
    """JAX keeps every program that a process has compiled, which over all the tests would fill the machine."""
    yield
    if psutil.Process().memory_info().rss > 4e9:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def zoo_traces():
    """The episodes recorded from the original Little-Zoo. A test that uses them is marked `traces`."""
    with gzip.open(Path(os.environ["MAGELLAX_TRACES"]) / "little-zoo.jsonl.gz", "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


@pytest.fixture(scope="module")
def optimized():
    """Compile as a user would, for a module whose programs run for long or whose point is the compiler's output."""
    jax.config.update("jax_disable_most_optimizations", False)
    jax.clear_caches()  # the two kinds of code round differently, and these caches do not tell them apart
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS")
        yield
    jax.config.update("jax_disable_most_optimizations", True)
    jax.clear_caches()
