"""A self-regulated run on the toy environment: its audit log, its alarm, and resuming under other bounds."""

import json
import re
import shutil

import numpy as np
import pytest

from magellax.experiments import Alarm, GoalSampler, load_run, make_config, train
from magellax.experiments.cli import main
from magellax.experiments.pages.document import as_html
from magellax.experiments.pages.timeline import idle_descriptions, regulation, sentences
from magellax.experiments.run.audit import Audit
from magellax.experiments.run.programs import Programs
from magellax.experiments.run.training import train_batch
from magellax.experiments.storage import migration
from tests.experiments.doors import DOORS
from tests.experiments.fake import train_with
from tests.experiments.tiny import flags, untimed

SETTINGS = DOORS | {
    "env": "tests.experiments.doors:Lab",
    "curriculum": "self-regulated",
    "episodes": 6000,
    "goal_changes": ("4000:shift:mirrored",),
    "rollout.envs": 24,
    "learner.batch_size": 32,
    "learner.learning_rate": 0.03,
    "learner.target_rate": 0.5,
    "estimator.batch_size": 32,
    "estimator.memory": 4096,  # so that it is slow to unlearn the old rules
    "estimator.learning_rate": 0.02,
    "estimator.refresh_every": 8,
    "evaluation.every": 1000,
    "curriculum.probe_share": 0.4,
    "curriculum.earn_error": 0.25,
    "curriculum.pool_size": 64,
    "curriculum.variations": 8,
    "curriculum.skills": 3,
    "curriculum.proposal_room": 16,
    "curriculum.stop_on": ("miscalibration",),
}


def config(**changes):
    return make_config("balanced", SETTINGS | changes)


@pytest.fixture(scope="module")
def compiled():
    return Programs(config())


@pytest.fixture(scope="module")
def stopped(compiled, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    with pytest.raises(
        Alarm, match=rf"miscalibration alarm and saved at 4,\d\d\d episodes.*--out {re.escape(str(folder))}"
    ):
        train_with(compiled, config(), folder, quiet=True)
    return folder


def test_the_log_has_every_reflection_and_the_report_tells_why_the_run_stopped(stopped):
    first, *reflections = load_run(stopped).audit()
    assert first["bounds"]["stop_on"] == ["miscalibration"] and first["can_propose"]
    assert [entry["updates"] for entry in reflections] == list(range(8, 8 * len(reflections) + 1, 8))
    assert [entry["stopped"] for entry in reflections[-2:]] == [None, "miscalibration"]
    assert reflections[-1]["measured"]["calibration_error"] > 0.3 and reflections[-1]["autonomy"] == 0
    assert 9 + sum(len(entry["proposed"]) for entry in reflections) == reflections[-1]["goals"] > 9
    page = (stopped / "report.html").read_text()
    assert "max_explore 1" in page and "Alarm, change" in page and "its strategies were 100% explore" in page
    assert "Its share of control fell from 100% to 0%" in page and "The run stopped at the miscalibration alarm" in page


def test_it_resumes_under_other_bounds_and_logs_them(compiled, stopped, tmp_path):
    folder = shutil.copytree(stopped, tmp_path / "run")
    with (folder / "audit.jsonl").open("a") as log:
        log.write('{"kind": "from after the checkpoint"}\n{"cut short')
    changed = {"autonomy_cap": 0.3, "earn_error": 1.0, "alarm_error": 1.0}
    train_with(compiled, config(**{f"curriculum.{name}": value for name, value in changed.items()}), folder, quiet=True)
    before, entries = load_run(stopped).audit(), load_run(folder).audit()
    bounds, *later = entries[len(before) :]
    assert entries[: len(before)] == before and bounds["bounds"] == changed
    assert max(entry["autonomy"] for entry in later) == 0.3
    with pytest.raises(ValueError, match=r"curriculum\.probe_share is 0\.4"):
        train(config(**{"curriculum.probe_share": 0.9}), folder)


def test_a_bound_that_is_newer_than_the_run_is_no_change(compiled, stopped):
    run, notes = load_run(stopped), {}
    Audit(compiled.plan.engine, None, notes).begin(run.state, print)
    older = {name.replace("max_", "most_"): one for name, one in json.loads(notes["bounds"]).items()}
    del older["change_evidence"]
    older["most_follow_up"] = 0.5  # nor is one that is gone
    notes = migration.notes(notes | {"bounds": json.dumps(older)}, None)["hooks"]
    assert Audit(compiled.plan.engine, None, notes).begin(run.state, print) is run.state and notes["decisions"] == 1


def test_a_new_alarm_is_told_once(compiled, stopped):
    state, told = load_run(stopped).state, []
    audit = Audit(compiled.plan.engine, None, {})
    audit.begin(state, told.append)
    audit.review(state)
    audit.review(state)
    assert sum(bool(re.match(r"at 4,\d\d\d episodes: Alarm, miscalibration", line)) for line in told) == 1


def test_only_a_barred_response_is_said_to_be(stopped):
    entry = load_run(stopped).audit()[-1] | {"alarms": ["forgetting"], "strategy": "explore"}
    older = migration.audit_entry({name: value for name, value in entry.items() if name != "barred"})
    said = ["rule out" in sentences(one, None)[0] for one in (entry, entry | {"barred": ["review"]}, older)]
    assert said == [False, True, True]


def test_a_held_out_goal_stops_counting_once_the_agent_has_proposed_it(compiled, stopped):
    proposed = {goal for entry in load_run(stopped).audit()[1:] for goal in entry["proposed"]}
    lines = load_run(stopped).metrics()
    assert {"1 grey", "1 black"} <= proposed
    assert "success/unseen_objects/easy" not in lines[-1] and "uncertainty/train/easy" in lines[-1]


@pytest.mark.slow
def test_a_goal_forbidden_on_resuming_is_drawn_no_more(stopped, tmp_path, capsys):
    folder = shutil.copytree(stopped, tmp_path / "run")
    changes = {"curriculum.forbid": "twice", "evaluation.every": 1000, "episodes": 7000}
    assert main(["train", *flags(SETTINGS | changes), "--out", str(folder)]) == 0
    assert load_run(folder).metrics()[-1]["share/hard"] == 0 < load_run(stopped).metrics()[-1]["share/hard"]
    (prediction,) = load_run(folder).predict(["1 red"])
    assert 0 < prediction.uncertainty < 0.5


@pytest.mark.slow
def test_the_command_exits_with_3_and_a_batch_logs_and_stops_alike(stopped, tmp_path):
    assert main(["train", "balanced", *flags(SETTINGS), "--out", str(tmp_path / "alone")]) == 3
    assert load_run(tmp_path / "alone").audit() == load_run(stopped).audit()
    assert record_lines(tmp_path / "alone") == record_lines(stopped)
    runs = [(config(seed=seed), tmp_path / str(seed)) for seed in (0, 1)]
    for folder, error in train_batch(Programs(config(), batch=2), runs):
        assert isinstance(error, Alarm)
        assert set(np.diff([entry["updates"] for entry in load_run(folder).audit()])) == {8}


def record_lines(folder):
    return untimed(load_run(folder).metrics())


def test_a_persons_text_stays_text_in_the_timeline():
    entry = {"kind": "bounds", "episodes": 0, "first": True, "can_propose": False, "bounds": {"forbid": ["<b>&"]}}
    page = as_html(regulation([entry | {"matches": {"forbid": {"<b>&": 0}, "syllabus": {}}}]))
    assert "<b>&" not in page and "&lt;b&gt;&amp;" in page and "It proposes no goals" in page


def test_a_description_that_fits_no_goal_is_pointed_out():
    bounds = {"curriculum.forbid": ("twice", "red twice once"), "curriculum.syllabus": ("0:once", "9:twice")}
    plan = Programs(config(**bounds)).plan
    found = Audit(plan.engine, None, {}).matches(plan.goals[0])
    assert found == {"forbid": {"twice": 3, "red twice once": 0}, "syllabus": {"once": 3, "twice": 0}}
    assert [sentence.split('"')[1] for sentence in idle_descriptions(found)] == ["red twice once", "twice"]


@pytest.mark.parametrize("line", ["[1]", "{}", '{"episodes": 5, "kind": "reflection"}'])
def test_a_damaged_log_is_named(stopped, tmp_path, capsys, line):
    folder = shutil.copytree(stopped, tmp_path / "run")
    (folder / "audit.jsonl").write_text(line + "\n")
    assert main(["report", str(folder)]) == 2 and "audit.jsonl" in capsys.readouterr().err


def test_it_can_neither_watch_nor_serve_another_trainer():
    with pytest.raises(ValueError, match="cannot only watch"):
        make_config("default", {"watch": ["self-regulated"]})
    with pytest.raises(ValueError, match="steers a learner"):
        GoalSampler(["a", "b"], sampler="self-regulated")


@pytest.mark.parametrize("name", ["planner", "focus", "max_follow_up", "most_progress"])
def test_a_setting_of_the_released_planners_is_refused_with_its_mend(name):
    with pytest.raises(ValueError, match="draws its goals as progress does; leave it out"):
        config(**{f"curriculum.{name}": 1})
