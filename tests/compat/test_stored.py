"""What each release stored opens, answers as it did, and continues with its stored settings."""

import functools
import json
import re
import tarfile
from pathlib import Path

import orbax.checkpoint as ocp
import pytest

from magellax.experiments import GoalSampler, load_run, make_config, sweep_runs
from magellax.experiments.cli.train_flags import parse_train
from magellax.experiments.presets import PRESETS
from magellax.experiments.storage import migration
from tests.compat.make_fixtures import (
    PLACEHOLDER,
    WITH_PATHS,
    array_digests,
    printed,
    report_cells,
    run_answers,
    sampler_answers,
    states,
)
from tests.experiments.tiny import contents

slow = pytest.mark.slow
TOLERANCE = 3e-5  # another processor sums in another order, which moves a float32 estimate by about 1e-6


HERE = Path(__file__).parent
FIRST, SECOND = RELEASES = "00f9ce1", "23a04eb"
OTHERS = ("sweep", "study", "sampler")
WITH_TEST_SPLIT = ("simulated", "file", "reasoning", "problems", "sweep")
OF_PLANNERS = {
    f"curriculum.{name}"
    for name in ("planner", "bandit_discount", "focus", "may_choose", "solved_size", "max_progress", "max_follow_up")
}
# Each compiles a training step, so CI continues a kind from one release: the older, where there is a choice.
REPEATS = [(SECOND, kind) for kind in ("sac", "ppo", "self-regulated", "file", "town", "study")]
REPEATS += [(FIRST, "simulated"), (FIRST, "pretrained")]


def each(kinds=None, exhaustive=()):
    """Each release with each of these kinds, or else with each kind of run that it stored."""
    cases = [
        pytest.param(release, kind, marks=[pytest.mark.exhaustive] * ((release, kind) in exhaustive))
        for release in RELEASES
        for kind in json.loads((HERE / release / "answers.json").read_bytes())
        if (kind in kinds if kinds else kind not in OTHERS)
    ]
    return pytest.mark.parametrize(("release", "kind"), cases)


def upgraded(text, kind):
    """Follow the changelog's upgrade steps in a command, a sweep's file or expected JSON."""
    text = re.sub(r'(?<=--)sampler\b|^sampler(?= =)|(?<=")sampler(?=": "|=)', "curriculum", text, flags=re.MULTILINE)
    text = re.sub(r"most_(?=explore|progress|follow_up|review)", "max_", text)
    if kind == "self-regulated":
        text = text.replace('"--curriculum.solved-size", "8", ', "")
    if kind in ("reasoning", "problems"):
        text = text.replace("rollout.steps", "rollout.group_size")
    if kind in WITH_TEST_SPLIT:
        text = text.replace("unseen_scenes", "test")
    return text.replace('"--goals", "goals.csv"', '"--env", "simulated", "--goals", "goals.csv"')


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
    Path("rates.toml").write_text(upgraded(Path("rates.toml").read_text(), "sweep"))
    return json.loads(upgraded(answers.replace(PLACEHOLDER, here), kind))[kind]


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


def settings_in(folder, kind):
    """The settings in a run's config.json, read with no help from the migration, that it must keep."""
    stored = json.loads(upgraded(Path(folder, "config.json").read_text(), kind))["settings"]
    gone = {"rollout.steps"} if kind == "town" else OF_PLANNERS if kind == "self-regulated" else set()
    gone = gone | (set() if kind in WITH_TEST_SPLIT else {"text.longest"})
    return {name: value for name, value in stored.items() if name not in gone}


def of_planners(folder, kind):
    """The digests of the arrays that went with the released ways of drawing goals under self-regulated."""
    if kind != "self-regulated":
        return set()
    stored = ocp.PyTreeCheckpointer().restore(max((folder / "checkpoints").glob("0*")).resolve() / "state")
    gone = "curriculum/(bandit/|plan/choice|plan/trust|portfolio/|reached/|recent|scored/)"
    return set(array_digests([array for path, array in stored.items() if re.match(gone, path)]))


def parsed(command):
    _, *flags = command
    preset = flags.pop(0) if flags[0] in PRESETS else None
    return parse_train(preset, flags)[:2]


def command_of(made, release, kind):
    """The command that began a run. One whose defaults have changed must name its folder."""
    has_changed = release == FIRST or kind in ("default", "reasoning", "ppo", "town", "self-regulated")
    return made["command"] + ["--out", made["folder"]] * (has_changed and "--out" not in made["command"])


@each()
def test_a_run_opens_and_a_command_finds_it(made, release, kind):
    run, folder = load_run(made["folder"]), Path(made["folder"])
    assert_has(run.config.settings(), settings_in(folder, kind), tolerance=0)
    assert_has([run.metrics(), run.audit()], [made["metrics"], made["audit"]], tolerance=0)
    assert parsed(["train", "--out", str(folder)]) == (run.config, folder)
    assert parsed(command_of(made, release, kind)) == (run.config, folder)


@slow
@each()
def test_a_run_answers_as_before(made, release, kind):
    folder = Path(made["folder"])
    before = contents(folder)
    answers = run_answers(folder, made["goals"], play=bool(made["play"]))
    assert set(made["arrays"]) - of_planners(folder, kind) <= set(answers.pop("arrays"))
    assert_has(answers, {name: made[name] for name in answers})
    assert contents(folder) == before
    unused = {"1000"} if release == FIRST and kind not in WITH_TEST_SPLIT else set()  # text.longest, with no file
    if kind == "self-regulated":  # the report lists today's settings
        stored = json.loads((folder / "config.json").read_text())["settings"]
        unused |= {str(stored[name]) for name in ("curriculum.bandit_discount", "curriculum.focus")}
    assert set(made["report"]) - unused <= set(report_cells(folder))


@slow
@each(exhaustive=REPEATS)
def test_a_run_continues(made, release, kind, capsys):
    folder, settings = Path(made["folder"]), settings_in(made["folder"], kind)
    said = printed("train", "--out", folder) + capsys.readouterr().err
    assert f"resuming at {made['eval']['episodes']} episodes" in said
    assert ("planner, which has no curriculum.may_choose" in said) == (kind == "self-regulated")
    if kind == "self-regulated":
        assert json.loads((folder / "config.json").read_text())["corrected"]["dropped"]["curriculum.solved_size"] == 8
    run, last = load_run(folder), made["metrics"][-1]
    assert_has(settings_in(folder, kind), settings, tolerance=0)
    assert release == FIRST or parsed(command_of(made, release, kind)) == (run.config, folder)
    assert kind not in WITH_TEST_SPLIT or "unseen_scenes" not in (folder / "metrics.jsonl").read_text()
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


@each(["study"])
def test_a_study_knows_what_it_lacks(made):
    assert "1 of 2 runs to train" in printed(*made["command"], "--dry-run")


@pytest.mark.parametrize(("release", "kind"), [(SECOND, "sweep")])
def test_a_sweeps_best_settings_give_the_run_that_it_trained(made):
    config = parsed(["train", "--config", str(Path(made["folder"], "best.toml"))])[0]
    assert config.text.verbatim
    assert config.settings() | {"seed": 0} in [
        load_run(path.parent).config.anywhere().settings() | {"seed": 0}
        for path in Path(made["folder"]).glob("runs/*/config.json")
    ]


@slow
@each(["sweep", "study"])
def test_a_sweep_or_study_reports_as_before(made):
    assert set(made["report"]) <= set(report_cells(made["folder"]))


@slow
@each(["sweep", "study"], REPEATS)
def test_a_sweep_or_study_continues(made, kind):
    done, interrupted, *_ = before = sweep_runs(made["folder"])
    files, lines = contents(done.folder), interrupted.metrics()
    printed(*made["command"])

    assert {path.name for path in done.folder.parent.iterdir()} == {run.name for run in before}
    assert {run.state for run in sweep_runs(made["folder"])} == {"done"}
    assert contents(done.folder) == files
    assert interrupted.metrics()[: len(lines)] == lines != interrupted.metrics()
    for run in before:  # also one that had not begun
        assert_has(load_run(run.folder).config.settings(), run.settings | {"devices": 1}, tolerance=0)
    if kind == "study":
        assert json.loads(Path(made["folder"], "results.json").read_bytes())["missing_runs"] == 0


@slow
@each(["sampler"])
def test_a_sampler_answers_as_before_and_goes_on_learning(made):
    assert_has(sampler_answers(GoalSampler.load("sampler.npz")), made, tolerance=1e-3)


@pytest.mark.parametrize("preset", ["zombies", "party"])
def test_a_released_town_study_keeps_its_mind_for_runs_that_are_added(preset):
    stored = {"format": 1, "release": 2, "study": "introspection", "runs": []}
    stored["arms"] = [{"label": "both", "settings": {"preset": preset}}]
    settings = migration.study_results(stored, has_sweep=False)["arms"][0]["settings"]
    config = make_config(settings.pop("preset"), settings)
    assert (config.mind.judged, config.mind.trigger, config.mind.close) == ("life", "news", 3)
    assert (config.mind.think_every, config.mind.patience, config.learner.entropy_weight) == (2, 16, 0.02)
