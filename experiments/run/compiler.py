"""Compiler options for a run's programs, and the sharing of compiles between worker processes."""

import contextlib
import fcntl
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax._src import compiler

from magellax.experiments.config import RunConfig
from magellax.experiments.config.choices import is_builtin
from magellax.experiments.runtime import DETERMINISTIC

LIGHT: dict[str, Any] = {
    "xla_cpu_use_fusion_emitters": False,
    "xla_backend_optimization_level": 1,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_parallel_codegen_split_count": 4,
}
"""CPU options that compile faster, into code that is about a fifth slower."""


def compile_program(lowered: jax.stages.Lowered, config: RunConfig, *, seldom_run: bool = False) -> Any:
    """Compile a run's program. A CPU uses LIGHT if the run asks for it, or for a built-in model if `seldom_run`."""
    options: dict[str, Any] = DETERMINISTIC if config.deterministic else {}
    if (config.quick_compile or (seldom_run and is_builtin(config.model))) and jax.default_backend() == "cpu":
        return _compile_with_known(lowered, options, LIGHT)
    return lowered.compile(options or None)


def _compile_with_known(lowered: jax.stages.Lowered, options: dict[str, Any], optional: dict[str, Any]) -> Any:
    """Compile, dropping any `optional` option that this XLA version rejects. XLA names it before doing any work."""
    try:
        return lowered.compile(options | optional)
    except jax.errors.JaxRuntimeError as error:
        supported = {name: value for name, value in optional.items() if name not in str(error)}
        if supported == optional:
            raise
    return _compile_with_known(lowered, options, supported)


@contextlib.contextmanager
def shared_compiles() -> Iterator[None]:
    """Make a process wait for another that is compiling the same program, and then read the result from the cache.

    JAX has no public hook around a compile, and only a hook also reaches the programs that `jit` compiles on first use.
    """
    original = getattr(compiler, "compile_or_get_cached", None)
    if original is None:  # sharing is only an optimization
        yield
        return

    def locked_compile(backend: Any, computation: Any, *arguments: Any, **kwargs: Any) -> Any:
        with _program_lock(computation.operation.get_asm(enable_debug_info=False)):
            return original(backend, computation, *arguments, **kwargs)

    compiler.compile_or_get_cached = locked_compile
    try:
        yield
    finally:
        compiler.compile_or_get_cached = original


@contextlib.contextmanager
def _program_lock(text: str) -> Iterator[None]:
    """Lock a file for this program, if the compilation cache is a folder with locks. A dead process's lock is freed."""
    folder = (
        jax.config.values["jax_compilation_cache_dir"] if jax.config.values["jax_enable_compilation_cache"] else None
    )
    with contextlib.ExitStack() as held:
        if folder and "://" not in folder:
            path = Path(folder, f".{hashlib.sha256(text.encode()).hexdigest()}.lock")
            with contextlib.suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                fcntl.flock(held.enter_context(path.open("a")), fcntl.LOCK_EX)
                held.callback(_remove, path)  # later processes find the program in the cache
        yield


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
