"""From a sweep file to its runs, groups and layout."""

import codecs
import os
import types
from unittest import mock

import jax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from magellax.experiments import RunConfig, make_config, make_sweep, read_sweep
from magellax.experiments.cli import main
from magellax.experiments.storage.folder import RunFolder
from magellax.experiments.sweep import preflight
from magellax.experiments.sweep.folder import SweepFolder, Task
from magellax.experiments.sweep.layout import Cost, Machine, Preflight, lay_out, sample_groups, worker_environment
from magellax.experiments.sweep.planning import plan_sweep
from magellax.experiments.sweep.status import read_states
from magellax.experiments.sweep.tasks import missing_tasks
from tests.experiments.doors import ROOT, sweep_file

EVERY_KIND = """
preset = "smoke"
seeds = [3, 5]
[base]
episodes = 5e3
backbone.lora-rank = "None"
[grid]
learner.gamma = [0.5, 1]
[zip]
"rollout.envs" = [8, 16]
"learner.batch_size" = [32, 64]
[[list]]
curriculum = "uniform"
[[list]]
name = "wary"
curriculum = "magellan"
"curriculum.epsilon_end" = 0.5
"""


def plan(**content):
    return plan_sweep(make_sweep(content))


@pytest.mark.parametrize("saved", [str.encode, lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode()])
def test_grid_zip_and_list_multiply(tmp_path, saved):
    (tmp_path / "sweep.toml").write_bytes(saved(EVERY_KIND))
    found = plan_sweep(read_sweep(tmp_path / "sweep.toml"))
    assert (len({name for name, _, _ in found.runs()}), len({one.group for one in found.variants})) == (16, 4)
    last = found.variants[-1]
    assert last.label == "learner.gamma=1, rollout.envs=16, learner.batch_size=64, wary"
    changes = {"episodes": 5000, "backbone.lora_rank": None, "learner.gamma": 1.0, "rollout.envs": 16}
    changes |= {"learner.batch_size": 64, "curriculum": "magellan", "curriculum.epsilon_end": 0.5}
    assert last.settings == make_config("smoke", changes).settings()


CHOICES = {
    "preset": ["smoke", "default", "paper"],
    "model": ["tiny", "a/b"],
    "learner": ["sac", "rehearsal"],
    "learner.learning_rate": [1, 1e-5],
    "learner.weight_decay": [None, 0.1, 0.2],  # None compiles another program, and the numbers share one
    "agent.micro_batch": [8, 512],
    "agent.critic_layers": [[4], [8, 8]],
    "estimator.learning_rate": [0.5, 0.25],
    "evaluation.every": [10, 20],
}


@given(st.sets(st.sampled_from(sorted(CHOICES)), min_size=1, max_size=3), st.randoms())
def test_the_fast_plan_equals_make_config_and_groups_by_tree_structure(names, random):
    base = {name: random.choice(values) for name, values in CHOICES.items() if random.random() < 0.3}
    entries = [{name: random.choice(CHOICES[name]) for name in sorted(names)} | {"name": str(n)} for n in range(3)]
    programs = {}
    for variant in plan(base=base, list=entries).variants:
        overrides = base | {name: value for name, value in entries[int(variant.label)].items() if name != "name"}
        config = make_config(overrides.pop("preset", "default"), overrides)
        assert variant.settings == config.settings()
        parts = jax.tree.structure((config.learner, config.estimator, config.curriculum, config.agent, config.rollout))
        program = (
            parts,
            config.model,
            config.backbone,
            config.goals,
            config.evaluation.train,
            config.evaluation.held_out,
        )
        assert programs.setdefault(program, variant.group) == variant.group
    assert len(set(programs.values())) == len(programs)


def test_a_run_keeps_its_name_as_the_sweep_grows():
    (first,) = plan().variants
    default = first.value("learner.gamma")
    grown = plan(base={"episodes": 10**6, "devices": 2}, grid={"learner.gamma": [0.1, default, default]})
    assert [variant.name == first.name for variant in grown.variants] == [False, True]
    assert len(plan(grid={"episodes": [10, 20]}).variants) == 2
    entries = [{}, {"model": "base", "agent.micro_batch": 4}, {"episodes": 6000}, {"name": "again", "devices": "None"}]
    grown = plan(list=entries)
    assert [variant.name == first.name for variant in grown.variants] == [True, False, False]
    assert grown.notes() == ["again has the same settings as base, and is left out"]


@pytest.mark.parametrize("base", [{"env": "simulated"}, {"learner": "grpo"}, {"env": "own:Env", "goals": "v1.2"}])
def test_a_sweep_takes_the_preset_that_train_would(base):
    assert plan(base=base).variants[0].settings == make_config("default", base).settings()


def test_a_sweep_keeps_to_the_goals_that_it_began_with(tmp_path):
    (goals := tmp_path / "goals.txt").write_text("one\ntwo")
    folder = SweepFolder(tmp_path / "out")
    runs = read_states(folder, plan(seeds=2, base={"env": "simulated", "goals": str(goals)}), tmp_path)
    runs[1].folder.mkdir()
    RunFolder(runs[1].folder).write_json(
        "goals.json", {"format": 1, "source": str(goals), "groups": {"all": ["one", "two"]}}
    )
    goals.write_text("one\nthree")
    with pytest.raises(ValueError, match="has changed since"):
        missing_tasks(runs)
    goals.unlink()
    assert [task.goal_folder for task in missing_tasks(runs)] == [str(runs[1].folder)] * 2


def test_a_plan_comes_back_from_its_folder(tmp_path):
    planned = plan(grid={"curriculum": ["uniform", "magellan"], "learner.gamma": [0.1, 0.2]})
    SweepFolder(tmp_path).write_plan(planned, "runs")
    for ours, stored in zip(planned.variants, SweepFolder(tmp_path).read_plan()[0].variants, strict=True):
        assert ours[:4] == stored[:4]
        assert RunConfig.from_settings(ours.settings) == RunConfig.from_settings(stored.settings)


@pytest.mark.parametrize("path", sorted((ROOT / "examples" / "sweeps").glob("*.toml")), ids=lambda path: path.name)
def test_the_examples_plan(path):
    assert len(list(plan_sweep(read_sweep(path)).runs())) > 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed = 3", "did you mean seeds"),
        ("[gird]", "did you mean grid"),
        ("[base]\nepisods = 3", "did you mean episodes"),
        ("[grid]\nlearner.gama = [1]", "did you mean gamma"),
        ("[grid]\nlearning_rate = [1]", "did you mean learner.learning_rate or estimator.learning_rate"),
        ("[slurm]\nmem = 3", "did you mean memory_gb"),
        ("[slurm]\nminute = 3", "did you mean minutes"),
        ('preset = "smok"', "did you mean smoke"),
        ("preset = 3", "preset must be text"),
        ('seeds = "3"', "seeds must be"),
        ("seeds = []", "seeds is empty"),
        ("seeds = [1, 1]", "must all differ"),
        ("seeds = [-1]", "between 0 and"),
        ("base = 3", "must be a table"),
        ("[base]\nseed = 3", "list the seeds"),
        ('[base]\nepisodes = "many"', "episodes must be a whole number"),
        ("[base]\nepisodes = 2020-01-01", "episodes must be a whole number"),
        ("[grid]\nepisodes = [5, 0]", "episodes must be between"),
        ("[grid]\nlearner.gamma = [0.5, nan]", "(in the sweep's learner.gamma=nan)"),
        ('[grid]\ncurriculum = "uniform"', "must be a list"),
        ("[grid]\ncurriculum = []", "the axis curriculum is empty"),
        ("[grid]\ncurriculum = [{ a = 1 }]", "curriculum must be text"),
        ("list = []", "the axis list is empty"),
        ("[list]\nepisodes = 3", "[[list]]"),
        ("[zip]", "table is empty"),
        ("[zip]\nepisodes = [1, 2]\ngoals = [1]", "episodes has 2, goals has 1"),
        ("[grid]\nepisodes = [1]\n[[list]]\nepisodes = 2", "episodes is on 2 axes"),
        ('[base]\nlearner = "sac"\nlearner.gamma = 0.5', "quote such names"),
        ('[base]\n"rollout.envs" = 1\nrollout.envs = 2', "rollout.envs twice"),
        (
            '[base]\ncurriculum.epsilon_end = 0.5\n[grid]\ncurriculum = ["magellan", "uniform"]',
            "uniform has no setting",
        ),
        ('[base]\ngoal_changes = ["50:extend:25k"]\n[grid]\nepisodes = [99, 10]', "below episodes"),
        ("seeds = 50_001\n[grid]\nepisodes = [1, 2]", "100,002 runs, and the limit is 100,000"),
        ("seeds = 1e18", "the limit is 100,000"),
        ('[slurm]\npartition = "a\\nreboot"', "no line break"),
        ('[slurm.options]\n"a\\nb" = 1', "long options"),
        ('[slurm.options]\noutput = "a"', "sets sbatch's --output itself"),
        ("[slurm]\nminutes = 1\nsignal_seconds = 60", "less than the job's time"),
        ("[grid", "not valid TOML"),
    ],
)
def test_a_bad_file_is_refused_before_anything_starts(tmp_path, capsys, text, message):
    (tmp_path / "sweep.toml").write_text(text)
    assert main(["sweep", str(tmp_path / "sweep.toml"), "--out", str(tmp_path / "out")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_folder_that_is_not_a_sweep_is_left_alone(tmp_path, capsys):
    file = sweep_file(tmp_path / "sweep.toml", "")
    assert (main(["sweep", file, "--out", str(tmp_path)]), main(["status", str(tmp_path)])) == (2, 2)
    assert capsys.readouterr().err.count("is not a sweep") == 2
    assert [path.name for path in tmp_path.iterdir()] == ["sweep.toml"]


def test_a_dry_run_shows_runs_groups_and_estimates_and_writes_nothing(tmp_path, capsys):
    file = sweep_file(tmp_path / "a.toml", 'seeds = 3\n[grid]\n"rollout.steps" = [1, 2]\n"learner.gamma" = [0.1, 0.2]')
    assert main(["sweep", file, "--out", str(tmp_path / "out"), "--dry-run"]) == 0
    shown = capsys.readouterr().out
    assert (shown.count("  pending  uniform-"), shown.count("6 runs of one compiled program")) == (12, 2)
    assert "estimated time: " in shown and "estimated memory: " in shown
    assert not (tmp_path / "out").exists()
    assert main(["sweep", sweep_file(tmp_path / "b.toml", "", env="zoo"), "--dry-run"]) == 2


GB = 1e9


@pytest.mark.parametrize(
    ("platform", "memory", "well", "runs", "asked", "expected"),
    [
        ("cpu", 100, True, 20, {}, (8, 1)),
        ("cpu", 100, True, 3, {}, (3, 1)),
        ("cpu", 7, True, 20, {}, (2, 1)),
        ("cpu", 100, True, 10, {"batch": 8}, (2, 5)),
        ("gpu", 100, True, 128, {}, (4, 32)),
        ("gpu", 100, True, 704, {}, (4, 88)),
        ("gpu", 100, True, 688, {"workers": 8}, (8, 43)),
        ("gpu", 100, True, 8, {}, (4, 2)),
        ("gpu", 12, True, 128, {}, (4, 8)),
        ("gpu", 100, False, 128, {}, (4, 1)),
        ("gpu", 100, True, 128, {"workers": 8, "batch": 1}, (8, 1)),
    ],
)
def test_the_layout_follows_cores_devices_and_memory(platform, memory, well, runs, asked, expected):
    preflight = Preflight(Machine(platform, platform, 4, 8, memory * GB), {0: Cost(2 * GB, GB, 1, well)})
    layout = lay_out(preflight, [Task("", "", 0, {"devices": None})] * runs, **asked)
    assert (layout.workers, layout.batches[0]) == expected


def test_the_last_run_of_a_group_resumes_in_a_batch_of_the_size_that_it_began_in():
    preflight = Preflight(Machine("gpu", "H100", 1, 8, 80 * GB), {0: Cost(GB, GB, 1, True)})
    whole, last = [Task("", "", 0, {"devices": None})] * 100, [Task("", "", 0, {"devices": None}, peers=99)]
    assert lay_out(preflight, whole).batches == lay_out(preflight, last).batches == {0: 50}


def test_a_run_stopped_in_a_smaller_batch_ends_in_one_of_that_size(tmp_path):
    preflight = Preflight(Machine("gpu", "H100", 1, 8, 80 * GB), {0: Cost(GB, GB, 1, True)})
    began = {"stopped": (16, "H100"), "extended": (16, "H100"), "moved": (1, "cpu"), "larger": (99, "H100")}
    for name, (batch, kind) in began.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(f'{{"batch": {batch}, "devices": ["{kind}:0"]}}')
    (tmp_path / "extended" / "summary.json").write_text("{}")
    tasks = [Task(name, str(tmp_path / name), 0, {"devices": None}, peers=35) for name in (*began, "new")]
    assert list(map(lay_out(preflight, tasks).batch_of, tasks)) == [16, 40, 40, 40, 40]
    assert set(map(lay_out(preflight, tasks, batch=20).batch_of, tasks)) == {20}


def test_each_worker_gets_its_own_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    preflight = Preflight(Machine("gpu", "H100", 4, 8, 80 * GB), {0: Cost(GB, GB, 1, False)})
    layout = lay_out(preflight, [Task("", "", 0, {"devices": 2})] * 9)
    given = [worker_environment(preflight.machine, layout, number) for number in range(layout.workers)]
    assert given == [{"CUDA_VISIBLE_DEVICES": "4,5"}, {"CUDA_VISIBLE_DEVICES": "6,7"}]


@pytest.mark.parametrize(
    ("given", "share"),
    [
        ({}, {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.1875"}),
        ({"XLA_PYTHON_CLIENT_MEM_FRACTION": ".9"}, {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.225"}),
        ({"XLA_CLIENT_MEM_FRACTION": ".5"}, {"XLA_CLIENT_MEM_FRACTION": "0.125"}),
    ],
)
def test_workers_on_one_gpu_split_its_memory(monkeypatch, given, share):
    monkeypatch.setattr(os, "environ", given)
    preflight = Preflight(Machine("gpu", "H100", 2, 8, 60 * GB), {0: Cost(GB, GB, 1, False)})
    layout = lay_out(preflight, [Task("", "", 0, {"devices": None})] * 9, workers=8)
    expected = share | {"CUDA_VISIBLE_DEVICES": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    assert worker_environment(preflight.machine, layout, 5) == expected


def test_the_preflight_plans_for_a_workers_share_of_a_gpu(monkeypatch):
    gpu = types.SimpleNamespace(platform="gpu", device_kind="H100", memory_stats=lambda: {"bytes_limit": 60 * GB})
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    monkeypatch.setattr(preflight, "start_runtime", lambda *_, **__: [gpu])
    monkeypatch.setattr(preflight.jax, "local_device_count", lambda: 1)
    monkeypatch.setattr(preflight.Device, "of", lambda _: preflight.Device("gpu", 60 * GB))
    monkeypatch.setattr(preflight, "plan_run", plan_run := mock.Mock(side_effect=InterruptedError))
    with pytest.raises(InterruptedError):
        preflight.run_preflight({0: (make_config().settings(), None)}, "gpu", workers=4)
    assert plan_run.call_args.kwargs["target"].memory == 15 * GB


def test_of_many_groups_every_model_and_goal_set_is_surveyed():
    groups = {n: {"env": "e", "goals": n == 7, "goal_changes": (), "model": n == 90} for n in range(101)}
    assert list(sample_groups(groups)) == [0, 7, 50, 90, 100]


@pytest.mark.parametrize("text", ["", "\ufeff\r\n", "# seeds = 3\n", "[base]\n[grid]\n"])
def test_a_file_with_no_settings_plans_no_run(tmp_path, capsys, text):
    (tmp_path / "empty.toml").write_text(text)
    assert main(["sweep", str(tmp_path / "empty.toml"), "--out", str(tmp_path / "out"), "--dry-run"]) == 2
    assert "empty.toml has no settings" in capsys.readouterr().err
