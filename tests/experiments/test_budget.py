"""Budgets in environment steps. All tests but the last have the fake step, whose update is 16 steps."""

import json
import signal
from pathlib import Path

import pytest

from magellax.engine.curricula import Curriculum
from magellax.experiments import (
    Interrupted,
    branch_config,
    load_run,
    make_config,
    make_sweep,
    run_study,
    run_sweep,
    sweep_runs,
    train,
)
from magellax.experiments.cli import main
from magellax.experiments.cli.train_flags import parse_train
from magellax.experiments.pages.parts import Row, contents
from magellax.experiments.pages.run import run_page
from magellax.experiments.run import training
from magellax.experiments.run.display import Display
from magellax.experiments.run.programs import Programs
from magellax.experiments.storage.folder import RunFolder
from magellax.experiments.studies import launch, learning
from magellax.experiments.studies.catalogue import STUDIES
from magellax.experiments.studies.study import Arm, Study
from magellax.experiments.sweep.display import status_lines
from magellax.experiments.sweep.results import load_results
from magellax.experiments.sweep.variants import by_variant
from tests.experiments.doors import DOORS, record
from tests.experiments.fake import FakePrograms, sharing
from tests.experiments.test_sweep_runs import here  # noqa: F401
from tests.experiments.tiny import flags

BASE = {name: value for name, value in DOORS.items() if name not in ("episodes", "evaluation.every")}
STEPS = BASE | {"env_steps": 800, "evaluation.every": 160}
PLAYING = "tests.experiments.test_budget:Playing"
fake = pytest.mark.usefixtures("here")


class Playing(Curriculum):
    """Plays 200 extra episodes at every 15th update."""

    def evaluation_episodes(self, state):
        return int(state) // 15 * 200


def config(**changes):
    return make_config("default", STEPS | changes)


def logged(folder, name="env_steps"):
    return [line[name] for line in load_run(folder).metrics()]


def test_steps_replace_the_episodes_and_the_schedule_of_a_preset_or_a_file(tmp_path):
    (file := tmp_path / "a.toml").write_text('episodes = 500\n"evaluation.every" = 50\n')
    for preset, more in [("smoke", []), (None, ["--config", str(file)])]:
        found = parse_train(preset, ["--env-steps", "1e6", *more]).config
        assert (found.episodes, found.env_steps, found.evaluation.every) == (None, 10**6, 50_000)
    assert config().evaluation.every == 160
    with pytest.raises(ValueError, match="exactly one of --episodes and --env-steps"):
        parse_train(None, ["--env-steps", "9", "--episodes", "9"])
    file.write_text("episodes = 500\nkeep_every = 50\n")
    with pytest.raises(ValueError, match="keep_every was set for a budget in episodes"):
        parse_train(None, ["--env-steps", "9", "--config", str(file)])


@fake
def test_runs_with_any_length_of_episode_meet_everything_at_the_same_step(tmp_path, capsys):
    for seed in (0, 2):
        train(config(seed=seed, env_steps=700, keep_every=300, goal_changes=["200:replace:a"]), tmp_path / str(seed))
        assert logged(tmp_path / str(seed)) == [160, 320, 480, 640, 704]
        assert load_run(tmp_path / str(seed), checkpoint=300).state.updates == 19
        said = capsys.readouterr().out
        assert "goals changed at 208 steps" in said and "320/700 steps" in said
    assert logged(tmp_path / "0", "episodes") != logged(tmp_path / "2", "episodes")
    assert load_run(tmp_path / "0", checkpoint="best").state.updates == 44
    parts = contents(run_page(RunFolder(tmp_path / "0")).parts)
    chart = next(part for _, part in parts if isinstance(part, Row)).charts[0]
    assert (chart.x_title, [point.x for point in chart.series[0].points[:2]]) == ("steps", [0, 160])


@fake
def test_a_larger_budget_extends_a_run_on_its_schedule_and_no_run_changes_its_clock(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for steps in (640, 1280):
        assert main(["train", *flags(BASE), "--env-steps", str(steps)]) == 0
    (folder,) = Path("runs").iterdir()
    assert logged(folder) == list(range(32, 1281, 32))
    assert parse_train(None, flags(BASE | {"evaluation.every": 32})).out != folder
    assert main(["train", "--out", str(folder), "--dry-run"]) == 0
    assert "for all 1,280 steps" in capsys.readouterr().out
    for start in ("--out", "--branch-from"):
        assert main(["train", start, str(folder), "--episodes", "5000"]) == 2
        assert "set by --env-steps, not --episodes" in capsys.readouterr().err


@fake
@pytest.mark.parametrize("curriculum", ["uniform", PLAYING])
def test_chunks_signals_extensions_and_batches_change_no_result(tmp_path, monkeypatch, curriculum):
    configs = [config(curriculum=curriculum, seed=seed, env_steps=1600) for seed in range(2)]
    for seed, one in enumerate(configs):
        train(one, tmp_path / f"alone-{seed}", quiet=True)
    if curriculum == PLAYING:  # an episode has lasted 16 / 7 steps, so 200 cost 457
        assert logged(tmp_path / "alone-0") == [160, 697, 809, 1394, 1442, 1602]

    runs = [(one, tmp_path / str(seed)) for seed, one in enumerate(configs)]
    train(config(curriculum=curriculum), tmp_path / "0", quiet=True)
    with monkeypatch.context() as patch, pytest.raises(Interrupted, match=r"at [\d,]+ steps"):
        patch.setattr(training, "CHUNK_SECONDS", 0)
        patch.setattr(Display, "advanced", lambda _, at, steps: at > 400 and signal.raise_signal(signal.SIGTERM))
        train(*runs[1], quiet=True)
    assert not any(error for _, error in training.train_batch(FakePrograms(configs[0], 3), runs, quiet=True))
    assert all(record(tmp_path / seed) == record(tmp_path / f"alone-{seed}") for seed in "01")


@fake
def test_a_sweep_aligns_halves_and_extends_by_steps(tmp_path):
    def sweep(steps, **more):
        content = {"base": BASE | {"env_steps": steps}, "grid": {"curriculum": ["uniform", PLAYING]}}
        return run_sweep(make_sweep(content | more), tmp_path, quiet=True)

    first = sweep(640, halving={"first": 480})
    assert "stopped by halving at 480 steps" in "".join(status_lines(sweep_runs(tmp_path)))
    assert [run.name for run in sweep(1280)] == [run.name for run in first]
    for one in by_variant(sweep_runs(tmp_path)):
        assert one.done and one.schedule.tolist() == list(range(32, 1281, 32))
    assert [run.state for run in sweep(320)] == ["done"] * 2  # the longer runs count
    assert {row["env_steps"] for row in load_results(tmp_path)} == {*range(32, 321, 32), 697}


@fake
def test_a_study_has_the_same_evaluations_for_all_arms(tmp_path, monkeypatch):
    def analyse(results):
        assert results.chart("Success", learning.success, "success").x_title == "steps"
        return [learning.success_section(results, "uniform"), learning.mastery_section(results)]

    arms = [Arm("uniform", {}), Arm("playing", {"curriculum": PLAYING})]
    monkeypatch.setitem(STUDIES, "steps", Study("?", STEPS, arms, learning.record, analyse))
    monkeypatch.setattr(launch, "_draw_figures", lambda *_: None)
    results = run_study("steps", tmp_path, seeds=1, quiet=True)
    assert [run["record"]["env_steps"] for run in results["runs"]] == [[160, 800, 160]] * 2
    assert all(0 < learning.area(run["record"]) < 1 for run in results["runs"])


def test_a_real_curriculum_pays_for_its_extra_episodes_and_so_does_its_branch(tmp_path):
    own = config(curriculum="eval-alp", env_steps=1600, keep_every=800, **{"curriculum.evaluate_every": 50})
    with sharing(programs := Programs(own)):
        whole = train(own, tmp_path / "whole", quiet=True)
        branch = train(branch_config(tmp_path / "whole", {"checkpoint": 800}), tmp_path / "branch", quiet=True)
    extra, played = whole["env_steps"] - 16 * whole["updates"], whole["evaluation_episodes"]
    assert 0 < played <= extra <= played * programs.plan.engine.env.max_steps
    assert all(branch[name] == whole[name] for name in ("env_steps", "episodes", "evaluation_episodes"))
    start = json.loads((tmp_path / "branch" / "config.json").read_text())["parent"]["env_steps"]
    assert 800 <= start < logged(tmp_path / "branch")[0]
