"""Which options a program is compiled with, and who compiles it."""

import fcntl
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest
from jax._src import compiler as jax_compiler
from jax.experimental.compilation_cache import compilation_cache

from magellax.experiments import make_config, runtime
from magellax.experiments.run import compiler


@pytest.fixture
def empty_cache(tmp_path):
    before = jax.config.values["jax_compilation_cache_dir"]
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    compilation_cache.reset_cache()
    yield tmp_path
    jax.config.update("jax_compilation_cache_dir", before)
    compilation_cache.reset_cache()


def test_of_two_that_need_a_program_at_once_one_compiles_it_and_the_other_reads_it(empty_cache, monkeypatch):
    compiled, both = [], threading.Barrier(2, timeout=60)

    def flock(file, kind, real=fcntl.flock):
        if str(getattr(file, "name", "")).endswith(".lock"):
            both.wait()
        real(file, kind)

    def counted(*arguments, real=jax_compiler.backend_compile_and_load, **named):
        compiled.append(arguments)
        return real(*arguments, **named)

    programs = [jax.jit(lambda x: 3 * x + 1).lower(1.0) for _ in range(2)]
    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(jax_compiler, "backend_compile_and_load", counted)
    with compiler.shared_compiles(), ThreadPoolExecutor(2) as workers:
        programs = list(workers.map(lambda lowered: lowered.compile(), programs))
    assert len(compiled) == 1 and not list(empty_cache.glob(".*.lock"))
    assert [program(2.0) for program in programs] == [7, 7]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kept", [0, 100])
def test_a_cut_cache_entry_is_replaced(empty_cache, kept):
    def compiled():
        return jax.jit(lambda x: 5 * x + 2).lower(1.0).compile()

    runtime.enable_compilation_cache()
    compiled()
    (entry,) = empty_cache.glob("*-cache")
    entry.write_bytes(entry.read_bytes()[:kept])
    with pytest.warns(UserWarning, match="Error reading"):
        compiled()
    assert entry.stat().st_size > kept and compiled()(1.0) == 7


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
