import os

import huggingface_hub.constants  # noqa: F401 (it reads HF_HUB_OFFLINE once, and must do so before it is set below)
import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache


@pytest.fixture(scope="module", autouse=True)
def shared_compiles(request):
    """One persistent cache, outside the user's own, for these tests and the processes that they start."""
    settings = {
        "jax_compilation_cache_dir": os.environ.get("JAX_COMPILATION_CACHE_DIR")
        or str(request.config.rootpath / ".pytest_cache" / "jax"),
        "jax_persistent_cache_min_compile_time_secs": 0.0,
        "jax_disable_most_optimizations": True,  # tiny runs end long before optimized code would pay
    }
    before = {name: jax.config.values[name] for name in settings}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")  # for subprocesses: a test marked `download` fetches for them
        for name, value in settings.items():
            patch.setenv(name.upper(), str(value))
            jax.config.update(name, value)
        compilation_cache.reset_cache()
        # A program that an earlier module compiled with other options would round differently from a subprocess's.
        jax.clear_caches()
        yield
    for name, value in before.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()
