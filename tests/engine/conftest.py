import functools

import jax
import pytest
from jax._src import compiler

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
