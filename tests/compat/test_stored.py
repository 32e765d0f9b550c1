"""What each release stored opens, answers as it did, and continues under its original command."""

import functools
import json
import tarfile
from pathlib import Path

import pytest

from magellax.experiments import GoalSampler, load_run, read_sweep, sweep_runs
from magellax.experiments.cli.train_flags import parse_train
from magellax.experiments.config.releases import EARLIER, stored_config
from magellax.experiments.presets import PRESETS
from magellax.experiments.runtime import quick_compiles
from magellax.experiments.storage.folder import RunFolder
from magellax.experiments.sweep.folder import SweepFolder
from magellax.experiments.sweep.planning import plan_sweep
from tests.compat.make_fixtures import (
    PLACEHOLDER,
    WITH_PATHS,
    printed,
    report_cells,
    run_answers,
    sampler_answers,
    states,
)
from tests.experiments.tiny import contents

pytestmark = pytest.mark.usefixtures("quick_compile")
slow = pytest.mark.slow
# Each of these compiles a training step of its own, and together they take longer than CI can spare.
COSTLY = ("sac", "ppo", "self-regulated", "town", "study")

TOLERANCE = 3e-5  # another processor sums in another order, which moves a float32 estimate by about 1e-6


HERE = Path(__file__).parent
RELEASES = [release.version for release in EARLIER]
OTHERS = ("sweep", "study", "sampler")


def each(kinds=None, costly=()):
    """Each release with each of these kinds, or else with each kind of run that it stored."""
    cases = [
        pytest.param(release, kind, marks=[pytest.mark.exhaustive] * (kind in costly))
        for release in RELEASES
        for kind in json.loads((HERE / release / "answers.json").read_bytes())
        if (kind in kinds if kinds else kind not in OTHERS)
    ]
    return pytest.mark.parametrize(("release", "kind"), cases)


@functools.cache
def packed(release):
    """A release's files by name, and the text of its answers."""
    with tarfile.open(HERE / release / "stored.tar.xz") as archive:
        files = {Path(entry.name): archive.extractfile(entry).read() for entry in archive}
    return files, (HERE / release / "answers.json").read_text()


@pytest.fixture
def made(release, kind, tmp_path, monkeypatch):
    """Put a release's files in the working directory, and give what it answered of this kind."""
    (files, answers), here = packed(release), str(tmp_path.resolve())
    monkeypatch.chdir(tmp_path)
    for path, content in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.replace(PLACEHOLDER.encode(), here.encode()) if path.suffix in WITH_PATHS else content)
    return json.loads(answers.replace(PLACEHOLDER, here))[kind]


def assert_has(found, expected, place="", tolerance=TOLERANCE):
    """`found` has all that `expected` has, with floats near enough. A mapping may have gained keys."""
    if isinstance(expected, dict):
        for name, value in expected.items():
            assert_has(found[name], value, f"{place}/{name}", tolerance)
    elif isinstance(expected, list):
        assert len(found) == len(expected), place
        for number, pair in enumerate(zip(found, expected, strict=True)):
            assert_has(*pair, f"{place}/{number}", tolerance)
    else:
        assert found == (pytest.approx(expected, abs=tolerance) if isinstance(expected, float) else expected), place


def settings_in(folder):
    return RunFolder(Path(folder)).read_record()["settings"]


@each()
def test_a_run_opens_and_its_command_finds_it(made):
    run, settings = load_run(made["folder"]), settings_in(made["folder"])
    assert_has(run.config.settings(), settings, tolerance=0)
    assert run.config == stored_config(settings), "load_run must read through stored_config"
    assert_has([run.metrics(), run.audit()], [made["metrics"], made["audit"]], tolerance=0)
    _, *flags = made["command"]
    preset = flags.pop(0) if flags[0] in PRESETS else None
    assert parse_train(preset, flags)[:2] == (run.config, Path(made["folder"]))


@slow
@each()
def test_a_run_answers_as_before(made):
    folder = Path(made["folder"])
    before = contents(folder)
    answers = run_answers(folder, made["goals"], play=bool(made["play"]))
    assert set(made["arrays"]) <= set(answers.pop("arrays"))
    assert_has(answers, {name: made[name] for name in answers})
    assert contents(folder) == before
    assert set(made["report"]) <= set(report_cells(folder))


@slow
@each(costly=COSTLY)
def test_a_run_continues(made):
    folder, settings = Path(made["folder"]), settings_in(made["folder"])
    assert f"resuming at {made['eval']['episodes']} episodes" in printed(*made["command"])
    run, last = load_run(folder), made["metrics"][-1]
    assert_has(settings_in(folder), settings, tolerance=0)
    assert_has(run.metrics()[: len(made["metrics"])], made["metrics"], tolerance=0)
    assert_has(run.audit()[: len(made["audit"])], made["audit"], tolerance=0)
    assert run.summary()["episodes"] >= settings["episodes"] > last["episodes"]
    assert run.summary()["updates"] > last["updates"]


@each(["file"])
def test_a_run_predicts_as_before(made):
    Path("goals.csv").unlink()  # it has its own copy
    assert_has(json.loads(printed("predict", made["folder"], *made["goals"], "--json")), made["predict"])


@each(["sweep", "study"])
def test_a_sweep_or_study_has_its_states(made):
    assert_has(states(made["folder"]), made["status"])


@each(["sweep"])
def test_a_sweep_is_planned_as_it_was(made):
    folder = SweepFolder(Path(made["folder"]))
    planned, (before, _) = plan_sweep(read_sweep("rates.toml"), folder.release()), folder.read_plan()
    runs = [[[name, variant.settings] for name, variant, _ in plan.runs()] for plan in (planned, before)]
    assert_has(*runs, tolerance=0)


@each(["study"])
def test_a_study_knows_what_it_lacks(made):
    assert "1 of 2 runs to train" in printed(*made["command"], "--dry-run")


@slow
@each(["sweep", "study"])
def test_a_sweep_or_study_reports_as_before(made):
    assert set(made["report"]) <= set(report_cells(made["folder"]))


@slow
@each(["sweep", "study"], COSTLY)
def test_a_sweep_or_study_continues(made, kind):
    done, interrupted, *_ = before = sweep_runs(made["folder"])
    files, lines = contents(done.folder), interrupted.metrics()
    with quick_compiles():
        printed(*made["command"])

    assert {path.name for path in done.folder.parent.iterdir()} == {run.name for run in before}
    assert {run.state for run in sweep_runs(made["folder"])} == {"done"}
    assert contents(done.folder) == files
    assert interrupted.metrics()[: len(lines)] == lines != interrupted.metrics()
    for run in before:  # also one that had not begun
        assert_has(settings_in(run.folder), run.settings | {"devices": 1}, tolerance=0)
    if kind == "study":
        assert json.loads(Path(made["folder"], "results.json").read_bytes())["missing_runs"] == 0


@slow
@each(["sampler"])
def test_a_sampler_answers_as_before_and_goes_on_learning(made):
    assert_has(sampler_answers(GoalSampler.load("sampler.npz")), made, tolerance=1e-3)
