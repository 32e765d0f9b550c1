import os
import subprocess
import sys

import jax
import pytest

from magellax.experiments import runtime


@pytest.fixture
def no_cache_yet():
    before = {name: value for name, value in jax.config.values.items() if "_cache_" in name}
    jax.config.update("jax_compilation_cache_dir", None)
    yield
    for name in ("jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"):
        jax.config.update(name, before[name])


def test_the_cache_goes_to_the_users_folder_unless_jax_has_one(no_cache_yet, monkeypatch, tmp_path):
    for home in ("first", "second"):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / home))
        runtime.enable_compilation_cache()
        assert jax.config.values["jax_compilation_cache_dir"] == str(tmp_path / "first" / "magellax" / "jax")


def test_an_unwritable_cache_is_gone_without(no_cache_yet, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    runtime.enable_compilation_cache()
    assert jax.config.values["jax_compilation_cache_dir"] is None


@pytest.mark.parametrize(("cores", "builtin", "count"), [(1, True, 1), (64, True, 2), (64, False, 1)])
def test_the_automatic_device_count(monkeypatch, cores, builtin, count):
    monkeypatch.setattr(runtime, "usable_cores", lambda: cores)
    assert len(runtime.start_runtime(builtin=builtin)) == (count if jax.default_backend() == "cpu" else 1)


def test_importing_the_trainer_leaves_jax_free_to_make_devices():
    script = (
        "from magellax.experiments import train, runtime, make_config\n"
        "make_config('paper'); assert len(runtime.start_runtime(3)) == 3"
    )
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"JAX_PLATFORMS": "cpu"})
