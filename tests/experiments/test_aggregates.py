"""Statistics over tasks, their sections, and those of sweeps and comparisons. All scores are made up."""

import csv
import json
import math
from pathlib import Path

import numpy as np
import pytest

from magellax.engine.curricula import Learnability
from magellax.experiments import make_config, make_sweep
from magellax.experiments.aggregates import interquartile_mean, performance_profile, probability_of_improvement
from magellax.experiments.pages.aggregates import aggregate_sections
from magellax.experiments.pages.document import as_html
from magellax.experiments.pages.latex import escaped
from magellax.experiments.pages.parts import Page, Row, Section, Table, cell_text, contents
from magellax.experiments.pages.publish import publish
from magellax.experiments.report.comparison import comparison_page
from magellax.experiments.sweep import launch
from magellax.experiments.sweep.folder import SweepFolder
from magellax.experiments.sweep.page import View, sweep_page
from tests.experiments.invented import invent_run, inventing

RLIABLE = json.loads(Path(__file__).with_name("rliable.json").read_text())  # from peers/record_rliable.py
SHORT = {"episodes": 200, "evaluation.every": 100}
ENVS = ["little-zoo", "babyai-text"]


def by_task(*tasks):
    return {f"task {number}": dict(enumerate(scores)) for number, scores in enumerate(tasks)}


def table(parts, title):
    """A section's table as text, by its first column."""
    found = next(part for titles, part in contents(parts) if titles == (title,) and isinstance(part, Table))
    return {row[0]: dict(zip(found.header[1:], map(cell_text, row[1:]), strict=True)) for row in found.rows}


def means(parts):
    return {name: row["interquartile mean"].partition(" [")[0] for name, row in table(parts, "Over all tasks").items()}


def test_values_are_rliables_and_so_are_intervals_up_to_resampling():
    ours, theirs = (by_task(*np.transpose(RLIABLE[name])) for name in ("ours", "theirs"))
    for name, found, tolerance in (
        ("iqm", interquartile_mean(ours), 0.01),
        ("improvement", probability_of_improvement(ours, theirs), 0.015),
        ("profile", performance_profile(ours, RLIABLE["thresholds"]), 0.03),  # one run in 35
    ):
        np.testing.assert_allclose(found.value, RLIABLE[name][0], atol=1e-12)
        np.testing.assert_allclose(found[1:], RLIABLE[name][1:], atol=tolerance)


def test_hand_worked_values():
    assert interquartile_mean(by_task([-9, 1, 2, 3], [0, 4, 5, 99])).value == pytest.approx(2.5)
    # Three pairs ahead and a tie, of four; then none of two.
    assert probability_of_improvement(by_task([1, 2], [0]), by_task([0, 1], [1, 2])).value == (3.5 / 4 + 0) / 2
    assert performance_profile(by_task([0, 1], [1, 2]), [-1, 0, 1, 2]).value.tolist() == [1, 0.75, 0.25, 0]


def test_a_task_weighs_the_same_however_many_seeds_it_has():
    assert interquartile_mean(by_task([0] * 2, [1] * 10)) == pytest.approx((0.5, 0.5, 0.5))  # no resample mixes tasks
    assert performance_profile(by_task([0] * 2, [1] * 10), [0.5]).value == [0.5]
    # The middle half is a quarter of ones and a quarter of fours.
    assert interquartile_mean(by_task([0, 0, 0, 1, 1, 1], [4, 9])).value == pytest.approx(2.5)


def test_order_changes_nothing():
    ours, theirs = by_task([0.1, 0.7, 0.4], [0.9, 0.2]), by_task([0.3, 0.5], [0.6, 0.1, 0.8, 0.15])
    turned = [{task: dict(reversed(one[task].items())) for task in reversed(one)} for one in (ours, theirs)]
    assert interquartile_mean(ours) == interquartile_mean(turned[0])
    assert probability_of_improvement(ours, theirs) == probability_of_improvement(*turned)


def test_a_task_with_one_seed_leaves_no_interval_and_one_with_none_is_refused():
    assert np.isnan(interquartile_mean(by_task([1, 2, 3], [1]))[1:]).all()
    for scores in (by_task(), by_task([1], []), by_task([math.nan])):
        with pytest.raises(ValueError, match="one finite score"):
            interquartile_mean(scores)
    with pytest.raises(ValueError, match="has the task 'task 1'"):
        probability_of_improvement(by_task([1], [1]), by_task([1]))


def test_a_method_that_lacks_a_task_is_in_no_aggregate():
    scores = {"low": by_task([-1, -1], [0, 0]), "high": by_task([2, 2], [1, 1]), "part": by_task([9, 9], [math.nan])}
    parts = aggregate_sections(scores, "gain", "low")
    assert [*means(parts).items()] == [("high", "1.500"), ("low", "-0.500"), ("part", "not aggregated: lacks task 1")]
    assert table(parts, "Probability of improvement") == {
        "high": {"probability that low is better": "0.000 [0.000, 0.000]"}
    }
    assert table(parts, "On each task")["part"] == {"task 0": "9.000 [9.000, 9.000]", "task 1": "-"}
    dots, _, profile = (part.charts[0] for _, part in contents(parts) if isinstance(part, Row))
    assert dots.rows == ["high", "low"]
    assert [(one.name, one.points[0].y, one.points[-1].y) for one in profile.series] == [("low", 1, 0), ("high", 1, 0)]

    for reference in ("part", "absent"):
        first, *rest = aggregate_sections(scores, "gain", reference)
        assert f"Nothing is compared with {reference}" in first.about and len(rest) == 2
    assert aggregate_sections({"a": by_task([])}, "gain", "a") == []


def test_a_users_text_stays_text_in_the_page_and_the_papers_files(tmp_path):
    text = "=cmd <b> $x^2$ \\input{a}"
    own = {text: {0: 0.5, 1: 1.0}, "method": {0: 0.0, 1: 0.25}}
    parts = aggregate_sections({text: own, "b": own}, text, text)
    assert "<b>" not in as_html(parts)
    publish(Page("study", "", "", parts), tmp_path)
    assert len(list(tmp_path.glob("*.pdf"))) == len(list(tmp_path.glob("*.tex"))) == 3
    assert f"{escaped(text)} & 4 & 0.375" in (tmp_path / "over-all-tasks.tex").read_text()
    header, row, _ = csv.reader((tmp_path / "on-each-task.csv").read_text().splitlines())
    assert (header[1], row[0], header[4], row[4]) == (f"'{text}", f"'{text}", "method", "0.125")


@pytest.fixture
def swept(tmp_path, monkeypatch):
    def parts(content, result, baseline=None):
        monkeypatch.setattr(launch, "run_plan", inventing(lambda run, at: result(run.settings, at), []))
        launch.run_sweep(make_sweep({"seeds": 2, "base": SHORT} | content), tmp_path, quiet=True)
        return sweep_page(SweepFolder(tmp_path), baseline, tmp_path).parts

    return parts


def note(parts):
    return next(part.about for part in parts if isinstance(part, Section) and part.title == "Across environments")


def result(settings, _):
    return 0.4 * (settings["env"] == "little-zoo") + 0.2 * (settings["curriculum"] == "magellan") + 0.1


def test_a_sweep_over_environments_has_short_labels_and_follows_its_baseline(swept):
    own = "examples.paint_shop:Hardest"
    grid = {"env": ENVS, "curriculum": ["uniform", "magellan", own]}
    parts = swept({"grid": grid}, result, "env=babyai-text, curriculum=magellan")
    assert means(parts) == {"magellan": "0.500", "uniform": "0.300", "Hardest": "0.300"}
    assert list(table(parts, "On each task")["Hardest"]) == ENVS
    assert table(parts, "Probability of improvement")["Hardest"]["probability that magellan is better"].startswith(
        "1.000"
    )


def test_classes_of_one_name_keep_their_modules(swept):
    names = [
        "uniform",
        "examples.paint_shop:Hardest",
        "tests.experiments.test_aggregates:Hardest",
    ]
    assert {*means(swept({"grid": {"env": ENVS, "curriculum": names}}, result))} == {*names}


class Hardest(Learnability):
    """It has the name of the example's curriculum."""


def test_a_setting_that_follows_the_environment_belongs_to_the_task(swept):
    content = {"zip": {"env": ENVS, "episodes": [200, 400]}, "grid": {"learner.gamma": [0.5, 0.9]}, "rank_by": "final"}
    parts = swept(content, lambda settings, at: settings["learner.gamma"] * at / settings["episodes"])
    assert means(parts) == {"learner.gamma=0.9": "0.900", "learner.gamma=0.5": "0.500"}
    assert "The success at the end" in as_html(parts)


def test_one_environment_has_no_aggregates(swept):
    assert "Over all tasks" not in as_html(swept({"grid": {"learner.gamma": [0.5, 0.9]}}, result))


def test_a_variant_that_halving_stopped_counts_as_lacking(swept):
    content = {"grid": {"env": ENVS, "curriculum": ["uniform", "magellan"]}, "halving": {"first": 100}}
    parts = swept(content, result)
    assert means(parts) == {"magellan": "0.500", "uniform": "not aggregated: lacks little-zoo; babyai-text"}
    assert "halving stopped them early: 2 variants" in note(parts)


def test_failed_runs_are_left_out_and_counted(swept):
    def failing(settings, at):
        if settings["env"] == "little-zoo" and (settings["seed"] or settings["curriculum"] == "uniform"):
            raise FloatingPointError
        return result(settings, at)

    parts = swept({"grid": {"env": ENVS, "curriculum": ["magellan", "uniform"]}}, failing)
    assert means(parts) == {"magellan": "0.500", "uniform": "not aggregated: lacks little-zoo"}
    assert "unfinished or failed: 3 runs" in note(parts)


def test_rewards_are_rescaled_within_each_task(swept):
    grid = {"reward": ["mine:small", "mine:large"], "learner.learning_rate": [1e-4, 2e-4, 5e-4]}
    scale = {"mine:small": 1, "mine:large": 1e6}
    parts = swept(
        {"preset": "problems", "grid": grid}, lambda own, _: scale[own["reward"]] * own["learner.learning_rate"]
    )
    assert list(means(parts).values()) == ["1.000", "0.250", "0.000"] and "rescaled" in note(parts)


def test_a_comparison_joins_runs_across_environments_but_never_two_in_one(tmp_path):
    def compared(*runs):
        for name, env, curriculum in runs:
            settings = make_config("default", SHORT | {"env": env, "curriculum": curriculum}).settings()
            invent_run(tmp_path / name, settings, lambda at, settings=settings: result(settings, at))
        return means(comparison_page([tmp_path / name for name, *_ in runs], None, tmp_path, View()).parts)

    runs = [(f"{env}-{name}", env, name) for env in ENVS for name in ("uniform", "magellan")]
    assert compared(*runs) == {"magellan": "0.500", "uniform": "0.300"}
    assert compared(*runs, ("again", "little-zoo", "uniform"))["again"] == "not aggregated: lacks babyai-text"
