"""Compiler options for a run's programs."""

from typing import Any

import jax

from magellax.experiments.config import RunConfig
from magellax.experiments.config.choices import is_builtin

DETERMINISTIC: dict[str, Any] = {"xla_gpu_deterministic_ops": True, "xla_gpu_autotune_level": 0}
"""No atomic sums, whose order varies, and no kernel autotuning."""

LIGHT: dict[str, Any] = {
    "xla_cpu_use_fusion_emitters": False,
    "xla_backend_optimization_level": 1,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_parallel_codegen_split_count": 4,
}
"""CPU options that compile faster, into code that is about a fifth slower."""


def compile_program(lowered: jax.stages.Lowered, config: RunConfig, *, seldom_run: bool = False) -> Any:
    """Compile a run's program. A CPU uses LIGHT if the run asks for it, or for a built-in model if `seldom_run`."""
    options = DETERMINISTIC if config.deterministic else {}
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
