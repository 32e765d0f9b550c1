"""Which options a program is compiled with."""

import types

import jax
import pytest

from magellax.experiments import make_config
from magellax.experiments.run import compiler


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the light options are a CPU's")
@pytest.mark.parametrize(
    ("preset", "seldom_run", "light"), [("default", False, False), ("default", True, True), ("smoke", False, True)]
)
def test_a_light_compile_takes_the_options_that_xla_still_knows(preset, seldom_run, light, monkeypatch):
    known, real, given = {"xla_backend_optimization_level": 1}, jax.jit(abs).lower(-2.0), []
    lowered = types.SimpleNamespace(compile=lambda options: given.append(options) or real.compile(options))
    monkeypatch.setattr(compiler, "LIGHT", known | {"xla_cpu_dropped_since": False})
    assert compiler.compile_program(lowered, make_config(preset), seldom_run=seldom_run)(-2.0) == 2
    assert given[-1] == (known if light else None)
