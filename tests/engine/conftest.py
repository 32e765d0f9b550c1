import jax
import pytest


@pytest.fixture(scope="module")
def quick_compile():
    """A toy program runs for milliseconds, so optimizing its machine code would cost far more than it saves."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
