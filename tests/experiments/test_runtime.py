import os
import subprocess
import sys
import types
from unittest import mock

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from magellax.experiments import runtime
from magellax.experiments.cli import main
from magellax.experiments.run import programs, training
from magellax.experiments.run.compiler import DETERMINISTIC
from tests.experiments.doors import DOORS, MAGELLAX, doors_config, record
from tests.experiments.tiny import TINY, flags


@pytest.fixture
def no_cache_yet():
    before = {name: value for name, value in jax.config.values.items() if "_cache_" in name}
    jax.config.update("jax_compilation_cache_dir", None)
    yield
    for name in ("jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"):
        jax.config.update(name, before[name])
    compilation_cache.reset_cache()


def test_the_cache_goes_to_the_users_folder_unless_jax_has_one(no_cache_yet, monkeypatch, tmp_path):
    for home in ("first", "second"):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / home))
        runtime.enable_compilation_cache()
        assert jax.config.values["jax_compilation_cache_dir"] == str(tmp_path / "first" / "magellax" / "jax")


def test_the_least_recently_used_programs_leave_a_full_cache(no_cache_yet, monkeypatch, tmp_path):
    (folder := tmp_path / "magellax" / "jax").mkdir(parents=True)
    for name, (read, written) in {"a-cache": (4, 1), "b-cache": (2, 2), "c-cache": (3, 3), "notes": (1, 1)}.items():
        (folder / name).write_bytes(bytes(10))
        os.utime(folder / name, (read, written))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(runtime, "MAX_CACHE_BYTES", 25)
    runtime.enable_compilation_cache()
    assert sorted(path.name for path in folder.iterdir()) == ["a-cache", "c-cache", "notes"]


def test_an_unwritable_cache_is_gone_without(no_cache_yet, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    runtime.enable_compilation_cache()
    assert jax.config.values["jax_compilation_cache_dir"] is None


def test_a_cut_cache_entry_is_compiled_again(no_cache_yet, monkeypatch, tmp_path):
    def compiled():
        return jax.jit(lambda x: 5 * x + 2).lower(1.0).compile()

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    runtime.enable_compilation_cache()
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compiled()
    (entry,) = tmp_path.rglob("*-cache")
    entry.write_bytes(entry.read_bytes()[:100])
    with pytest.warns(UserWarning, match="Error reading"):
        assert compiled()(1.0) == 7


def test_quick_compiles_end_with_their_block(monkeypatch):
    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS", raising=False)
    before = dict(os.environ)
    with runtime.quick_compiles():
        assert os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] == "true"
    assert os.environ == before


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


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a machine with no accelerator")
def test_asking_for_a_gpu_and_getting_none_is_an_error(tmp_path, capsys):
    assert main(["train", "--platform", "gpu", "--out", str(tmp_path / "run")]) == 2
    assert "platform is gpu, but JAX has only" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_a_run_says_so_when_it_leaves_accelerators_idle(monkeypatch, tmp_path, capsys):
    gpus = [types.SimpleNamespace(id=n, platform="gpu", device_kind="H100", process_index=0) for n in range(4)]
    assert runtime.idle_accelerators(gpus, gpus) is None
    assert runtime.idle_accelerators(jax.devices("cpu")[:1], jax.devices("cpu")) is None
    monkeypatch.setattr(
        training, "idle_accelerators", lambda used, _: runtime.idle_accelerators(gpus[: len(used)], gpus)
    )
    monkeypatch.setattr(programs.Programs, "engine", mock.Mock(side_effect=KeyboardInterrupt))  # before any compile
    main(["train", *flags(DOORS), "--out", str(tmp_path)])
    assert "leaves 3 of this host's 4 H100 devices idle; --devices 4 shares it" in capsys.readouterr().out


def test_a_slurm_job_keeps_to_its_allocation(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "3")
    assert (runtime.usable_cores(), runtime.memory_limit(jax.devices("cpu")[0])) == (1, 3 * 2**20)


@pytest.mark.parametrize("unit", ["CPU", "GPU"])
def test_slurms_memory_may_be_given_for_each_cpu_or_gpu(monkeypatch, unit):
    monkeypatch.setenv(f"SLURM_MEM_PER_{unit}", "3")
    monkeypatch.setenv(f"SLURM_{unit}S_ON_NODE", "4")
    assert runtime.memory_limit(jax.devices("cpu")[0]) == 12 * 2**20


@pytest.mark.parametrize(
    ("own", "files"),
    [
        (
            "0::/slurm/job/step",
            {
                "slurm/memory.max": 9000,
                "slurm/job/memory.max": 5000,
                "slurm/job/step/memory.max": "max",
                "slurm/other/memory.max": 1000,
                "slurm/job/cpu.max": "250000 100000",
                "slurm/job/step/cpu.max": "max 100000",
            },
        ),
        (
            "5:cpu,cpuacct:/job/step\n4:memory:/slurm/job\n3:cpuset:/other\n0::/",
            {
                "memory/memory.limit_in_bytes": 2**63 - 4096,
                "memory/slurm/job/memory.limit_in_bytes": 5000,
                "memory/other/memory.limit_in_bytes": 1000,
                "cpu/job/cpu.cfs_quota_us": 250000,
                "cpu/job/cpu.cfs_period_us": 100000,
                "cpu/job/step/cpu.cfs_quota_us": -1,
                "cpu/job/step/cpu.cfs_period_us": 100000,
            },
        ),
        ("0::/not/mounted/here", {"memory.max": 5000, "cpu.max": "250000 100000"}),
    ],
)
def test_the_tightest_cgroup_above_the_process_sets_the_limit(monkeypatch, tmp_path, own, files):
    for name, content in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(runtime, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(runtime, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert (runtime.usable_cores(), runtime.memory_limit(jax.devices("cpu")[0])) == (3, 5000)


@pytest.mark.parametrize("deterministic", [False, True])
def test_the_deterministic_mode_reaches_the_compiler(monkeypatch, deterministic):
    jax.jit(abs).lower(1.0).compile(DETERMINISTIC)  # XLA refuses an option that it does not know
    options = []
    lowered = types.SimpleNamespace(compile=options.append)
    for name in ("advance", "evaluate_run"):
        monkeypatch.setattr(programs, name, types.SimpleNamespace(lower=lambda *arguments: lowered))
    with programs.Programs(doors_config(deterministic=deterministic)).compiling(lambda message: None, starting=False):
        pass
    assert [(given or {}).items() >= DETERMINISTIC.items() for given in options] == [deterministic] * 2


@pytest.mark.gpu
def test_a_deterministic_run_repeats_on_a_gpu(tmp_path):
    settings = flags(TINY | {"platform": "gpu", "deterministic": True})
    variables = {"JAX_ENABLE_COMPILATION_CACHE": "false", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    for name in "ab":  # each compiles for itself, as a choice of kernels is one source of difference
        subprocess.run(
            [*MAGELLAX, "train", "--out", tmp_path / name, *settings], check=True, env=os.environ | variables
        )
    assert record(tmp_path / "a") == record(tmp_path / "b")
