"""Studies from their arms to their report. Training is made up, except in the slow tests at the end."""

import json
import re
import shutil
import xml.etree.ElementTree as ET
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from magellax.experiments import make_config, run_study
from magellax.experiments.cli import main
from magellax.experiments.statistics import estimate
from magellax.experiments.studies import findings, scaling
from magellax.experiments.studies.catalogue import STUDIES
from magellax.experiments.studies.findings import Claim, Results
from magellax.experiments.studies.introspection import at_equal_calls
from magellax.experiments.studies.learning import lapses
from magellax.experiments.studies.paper.adaptation import gain
from magellax.experiments.studies.paper.generalization import purity
from magellax.experiments.studies.regulation.comparison import switching_gain
from magellax.experiments.studies.regulation.retention import summary
from magellax.experiments.studies.regulation.self_regulation import scored_success
from magellax.experiments.studies.study import Options
from tests.experiments.studying import made_up_trainer, rows, study, verdicts
from tests.experiments.tiny import contents

ROOT = Path(__file__).parents[2]
KEPT = sorted((ROOT / "results").glob("*/results.json"))


trainer = pytest.fixture(made_up_trainer, name="trainer")


@pytest.mark.parametrize(
    ("values", "verdict"),
    [
        ([1, 1.1, 1.2], "reproduced"),
        ([-1, -1.1, -1.2], "not reproduced"),
        ([-1, 1, 2], "undecided"),
        ([1, 1], "undecided"),
    ],
)
def test_a_verdict_needs_three_seeds_and_a_whole_interval(values, verdict):
    test, sure = (findings.Test("x", estimate(dict(enumerate(own))), above=0) for own in (values, [1, 1, 1]))
    assert test.verdict == Claim("", "", [sure, test]).verdict == verdict
    assert Claim("", "", []).verdict == "undecided"


def test_the_measures_have_their_hand_worked_values():
    assert gain(0.5, [0.5, 0.9]) == pytest.approx(0.1)  # flat, and then a triangle of height 0.4
    assert gain(0.5, [0.7, 0.1], share=0.25) == pytest.approx(0.05)
    assert purity({"a": [[0, 0], [0, 0], [0, 1]], "b": [[5, 5], [0, 1.5]]}) == 2 / 4
    kept = summary(np.array([[0.9, 0.6, 0.3], [0.1, 0.8, 0.7], [0.0, 0.4, 1.0]]))
    assert [list(kept[name]) for name in ("first", "before", "after")] == [[0.1, 0], [0.1, 0.4], [0.9, 0.8, 1]]
    assert kept["so_far"] == pytest.approx([0.9, 0.7, 2 / 3])


@pytest.mark.slow
def test_curricula_judges_known_curves_and_other_studies_share_its_runs(trainer, tmp_path):
    results = study("curricula", tmp_path)
    assert verdicts(results) == ["reproduced"] * 4 and len(trainer.trained) == 4 * 5 + 3 * 3
    mastery = rows(results, "Episodes to mastery")
    assert mastery["magellan"]["all"] == {"median": 90_000, "low": None, "high": None, "mastered": 5, "of": 5}
    assert mastery["plr"]["all"] == {"median": None, "low": None, "high": None, "mastered": 0, "of": 3}
    assert rows(results, "Success")["uniform"]["over training"]["mean"] == 0.6

    trainer.trained.clear()
    errors = study("generalization", tmp_path)
    assert verdicts(errors) == ["reproduced"] * 5 and not trainer.trained
    assert rows(errors, "Error on unseen objects")["online-alp"]["mean"]["mean"] == 0.4
    assert verdicts(study("adapters", tmp_path)) == ["reproduced", *["not reproduced"] * 3]
    assert {label[0] for label, *_ in trainer.trained} == set("BCD")


def test_estimation_computes_what_eval_alp_would_cost(trainer, tmp_path):
    table = rows(study("estimation", tmp_path), "Error over training")
    assert table["25k"]["of eval-alp"] == 24_992 * 2048 * 51
    assert (table["50k"]["magellan"]["mean"], table["full"]["online-alp"]["seeds"]) == (0.06, 0)


def test_scaling_stops_at_mastery_and_recovers_a_known_exponent(trainer, tmp_path):
    results = study("scaling", tmp_path, seeds=1)
    assert [episodes for label, seed, episodes in trainer.trained if (label, seed) == ("100k goals", 201)] == [
        25_000,
        50_000,
        75_000,  # mastered at 60,000, and confirmed two evaluations later
    ]
    trend = rows(results, "Trends")["environments"]
    mastery = stats.linregress(np.log([32, 128, 512, 4096]), np.log([6, 6, 6, 8])).slope  # the widest is seen late
    assert [cell["mean"] for cell in list(trend.values())[1:]] == pytest.approx([0.5, 1, mastery], abs=0.01)


def test_scaling_fits_the_flops_that_each_size_needs(trainer, tmp_path):
    table = rows(study("scaling", tmp_path, only=["size"]), "The size of the model: fit")
    assert len(trainer.trained) == 3 * (len(scaling.WIDTHS) + 1)
    assert (table["0.2"]["cheapest"], table["0.2"]["exponent"]["mean"]) == ("width 32", pytest.approx(0.5, abs=0.002))


def test_scaling_models_the_time_to_mastery_at_each_width(trainer, tmp_path, monkeypatch):
    monkeypatch.setattr(scaling, "_modelled_ms", lambda settings: json.loads(settings)["rollout.envs"] / 128)
    table = rows(study("scaling", tmp_path, seeds=1), "Time to mastery")
    # Mastery is seen at 60,000 episodes, or at the second evaluation of 40,000 with 4,096 environments.
    assert [row["updates"]["mean"] for row in table.values()] == [7500, 1875, 468, 78]
    assert table["4096 envs"]["modelled seconds"]["mean"] == pytest.approx(78 * 32 / 1000)


def test_mastery_counts_lapses_only_in_categories_that_were_mastered_earlier():
    success = {"a": [0.95, 0.95, 0.95, 0.9, 1, 0.2], "b": [0, 0, 1, 1, 1, 0.5], "c": [0] * 6}
    assert lapses({"episodes": [10, 60, 10], "success": success, "mastered": {"a": 10, "b": 30, "c": None}}) == (2, 5)
    del success["c"]
    record = {"episodes": [10, 60, 10], "success": success, "mastered": {"a": 10, "b": 30}}
    assert lapses(record, after_all=True) == (1, 1)


def test_mastery_compares_with_magellan_seed_by_seed(trainer, tmp_path):
    results = study("mastery", tmp_path, seeds=3)
    # Each seed is 40,000 ahead. magellan's second has no time to confirm it, and counts with its budget of 5,000 more.
    assert verdicts(results) == ["reproduced"]
    assert results["claims"][0]["tests"][0]["mean"] == pytest.approx(40_000 + 5_000 / 3)
    ours = rows(results, "Reliability")["balanced"]
    assert (ours["end with all over 0.9"], ours["error"]["mean"]) == ({"number": 3, "of": 3}, 0.06)
    assert rows(results, "Episodes to mastery")["balanced"]["lapses"] == {"number": 0, "of": 57}


def test_ingredients_changes_one_setting_in_each_arm(trainer, tmp_path):
    results = study("ingredients", tmp_path, seeds=1)
    stored = [json.loads(path.read_text())["settings"] for path in (tmp_path / "store").glob("*/config.json")]
    usual = json.loads(make_config("balanced", {"seed": 201}).to_json())
    assert sorted(sum(one[name] != usual[name] for name in usual) for one in stored) == [0] + [1] * 8
    assert rows(results, "Success")["no critic"]["minus the default"]["mean"] == 0


def test_scaling_times_each_run_alone(trainer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="times each run alone"):
        study("scaling", tmp_path, batch=2)
    assert main(["study", "scaling", "--seeds", "1", "--episodes", "40000"]) == 0
    assert {launch.batch for launch in trainer.launches} == {1} and not Path("runs/studies/runs").exists()


@pytest.mark.parametrize("name", ["curricula", "adapters", "scaling"])
def test_mastery_is_never_counted_from_evaluations_too_small_to_judge_it(trainer, tmp_path, name):
    with pytest.raises(ValueError, match=r"evaluation\.train must be at least 256"):
        study(name, tmp_path, settings={"base": {"evaluation.train": 255}})
    assert not trainer.trained


def test_the_quick_form_says_so_and_judges_nothing(trainer, tmp_path):
    results = study("curricula", tmp_path, quick=True, seeds=3)
    assert main(["report", str(tmp_path / "curricula")]) == 0
    assert results == json.loads((tmp_path / "curricula/results.json").read_text())
    assert results["quick"] and set(verdicts(results)) == {"undecided"}
    assert "This is the quick form" in (tmp_path / "curricula/report.html").read_text()


@pytest.mark.parametrize("name", [name for name in STUDIES if not STUDIES[name].trial])
def test_the_quick_form_plans_a_few_short_runs(name, tmp_path, capsys):
    run_study(name, tmp_path, quick=True, dry_run=True)
    *arms, total = capsys.readouterr().out.splitlines()
    assert len(arms) in (1, 2) and total.startswith(f"{2 * len(arms)} of {2 * len(arms)} runs")
    budgets = [re.search(r"(episodes|env_steps) = (\d+)", arm).groups() for arm in arms]
    assert all(int(length) <= {"episodes": 240, "env_steps": 1280}[clock] for clock, length in budgets)


def test_fewer_seeds_keep_the_others_and_say_that_they_are_left_out(trainer, tmp_path):
    whole = study("adapters", tmp_path)
    assert len(study("adapters", tmp_path, seeds=2)["runs"]) == 12
    assert "not asked for: 4 stored runs" in (tmp_path / "adapters/report.html").read_text()
    assert study("adapters", tmp_path) == whole and len(trainer.trained) == 12
    assert [(test["above"], test["below"]) for test in whole["claims"][0]["tests"]] == [(3.5, None)]


def test_embeddings_from_a_later_time_are_not_taken_for_a_shorter_runs(trainer, tmp_path):
    study("curricula", tmp_path, seeds=1, episodes=10_000)
    results = study("generalization", tmp_path, seeds=2, episodes=5_000)
    assert [claim["tests"][0]["seeds"] for claim in results["claims"]] == [2, 2, 2, 2, 1]


def test_domains_never_compares_a_model_with_itself(trainer, tmp_path):
    results = study("domains", tmp_path, model="google/flan-t5-small", seeds=1)
    assert [test["seeds"] for test in results["claims"][1]["tests"]] == [0, 0] and len(trainer.trained) == 4


def test_a_dry_run_counts_what_is_left_and_writes_nothing(trainer, tmp_path, monkeypatch, capsys):
    study("curricula", tmp_path, seeds=1)
    monkeypatch.chdir(tmp_path)
    before, flags = contents(tmp_path), ["--dry-run", "--out", "new", "--store", "store"]
    assert main(["study", "adapters", *flags]) == 0
    printed = capsys.readouterr().out
    assert "A: separate: 2 of 3 to train" in printed and "11 of 12 runs to train" in printed
    assert main(["study", "adapters", *flags, "--only", "A: separate"]) == 0
    assert "2 of 12 runs to train" in capsys.readouterr().out
    assert main(["study", "adapters", *flags, "--only", "A: seperate"]) == 2
    assert "did you mean A: separate" in capsys.readouterr().err
    assert main(["study", "adaptation", "--preset", "paper", *flags]) == 0
    assert "uniform from 500,000: 3 of 3" in capsys.readouterr().out  # as far as the preset's own length
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_introspection_recovers_each_facultys_known_effect(trainer, tmp_path):
    results = study("introspection", tmp_path, seeds=3)
    effects = [claim["tests"][0]["mean"] for claim in results["claims"]]
    assert effects == pytest.approx(
        [0.75, 0.1, 0.1, 0, 0.2, 0.3, 0.15, 0.05, 0.7, 0.65, 0, 0, 0, 0.2, 0.3, 0.15, 0.05, 0.7]
    )
    assert len(trainer.trained) == 2 * 9 * 3 and {episodes for *_, episodes in trainer.trained} == {11_520}


def test_at_equal_calls_the_run_that_calls_more_is_cut_short():
    thrifty = {"episodes": [10, 30, 10], "calls_curve": [1, 2, 2], "curve": [0.1, 0.2, 0.3]}  # 50 calls in all
    lavish = {"episodes": [10, 30, 10], "calls_curve": [4, 4, 4], "curve": [0.2, 0.6, 0.7]}
    assert at_equal_calls(thrifty, lavish) == pytest.approx([0.3, 0.2 + 0.4 / 4])
    assert np.isnan(at_equal_calls(thrifty, lavish | {"calls_curve": [6, 6, 6]})[1])  # before its first evaluation


@pytest.mark.parametrize("name", ["domains", "adaptation", "calibration", "self-regulation", "retention"])
@pytest.mark.slow
def test_a_study_goes_through_all_its_stages(trainer, tmp_path, name):
    results = study(name, tmp_path, seeds=1)
    assert results["missing_runs"] == 0 and len(trainer.trained) == sum(len(arm["seeds"]) for arm in results["arms"])
    assert all(test["seeds"] == 1 for claim in results["claims"] for test in claim["tests"])
    assert set(verdicts(results)) == {"undecided"}


def life(areas, unrun=()):
    """Self-regulation's results, from each method's area by seed."""
    arms = {arm.label: arm.settings for arm in STUDIES["self-regulation"].arms_under(Options())}
    records = {
        f"life: {method}": {seed: {"env_steps": [1, 1, 1], "success": [area]} for seed, area in own.items()}
        for method, own in areas.items()
    }
    return Results({label: arms[label] for label in (*records, *unrun)}, records)


def test_the_strategy_to_beat_is_picked_on_other_seeds():
    areas = {
        "full loop": {1: 0.7, 2: 0.7},
        "progress": {1: 0.6, 2: 0.6, 3: 0.8},
        "always explore": {1: 0.8, 2: 0.8, 3: 0.7},
    }
    claim, *rest = STUDIES["self-regulation"].analyse(life(areas))
    (test,) = claim.tests
    assert test.quantity.endswith("minus progress") and test.found.mean == pytest.approx(0.1)
    table = next(one for one in rest if one[0] == "life").parts[-1]
    assert [(row[2].seeds, row[-1].seeds) for row in table.rows] == [(2, 0), (2, 1), (2, 1)]


def test_beating_the_strategies_that_have_run_decides_nothing_while_one_has_not():
    areas = {"full loop": {0: 0.9, 1: 0.91, 2: 0.92}, "progress": dict.fromkeys(range(3), 0.5)}

    def verdict(*unrun):
        return next(STUDIES["self-regulation"].analyse(life(areas, unrun))).verdict

    assert verdict() == verdict("farmable: no reflection") == "reproduced"
    assert verdict("life: always review") == "undecided"
    areas["always review"] = {3: 0.6}  # the best, but only on a seed for picking
    assert verdict() == "undecided"


def test_each_world_of_the_life_lasts_as_in_the_suite_and_a_users_budget_scales_them():
    usual, own = (STUDIES["self-regulation"].arms_under(Options(given))[0] for given in ({}, {"episodes": 2200}))
    assert usual.settings["goal_changes"] == ["256000:replace:frozen-lake", "409600:replace:chain"]
    assert own.settings["goal_changes"] == ["1000:replace:frozen-lake", "1600:replace:chain"]
    assert (usual.settings["env_steps"], own.settings["evaluation.every"]) == (563_200, 100)


def test_a_life_is_scored_as_the_suite_scores_its_present_world():
    def line(**success):
        return {f"success/train/{name}": value for name, value in success.items()}

    assert scored_success(line(impossible=0, grasp=1, grow_plant=0.5)) == 0.75
    assert scored_success(line(icy=0.9, wet=0.2, firm=0.4)) == pytest.approx(0.3)


def test_a_study_of_the_shifting_zoo_still_reports(tmp_path):
    def arm(label, **own):
        settings = {"preset": "balanced", "env": "shifting-zoo", "sampler": "self-regulated", "episodes": 20}
        settings |= {"goal_changes": ["15:shift:rules"], "evaluation.every": 10, **own}
        return {"label": f"shifting: {label}", "settings": settings, "seeds": [1, 2, 3]}

    arms = [arm("full loop"), arm("always review", **{"curriculum.may_choose": ["review"], "curriculum.focus": 0.55})]
    runs = [
        {"arm": one["label"], "seed": seed, "record": {"episodes": [10, 20, 10], "success": [area, area]}}
        for one, area in zip(arms, (0.75, 0.5), strict=True)
        for seed in one["seeds"]
    ]
    stored = {"format": 1, "study": "self-regulation", "quick": False, "machines": [], "arms": arms, "runs": runs}
    (tmp_path / "results.json").write_text(json.dumps(stored))
    assert main(["report", str(tmp_path)]) == 0
    (claim,) = json.loads((tmp_path / "results.json").read_text())["claims"]
    assert claim["tests"][0]["mean"] == 0.25 and "always review" in claim["tests"][0]["quantity"]


def test_the_oracle_switches_only_between_phases_and_alike_on_every_seed():
    curves = {
        "early": {1: [0.9, 0.5, 0.2], 2: [0.9, 0.5, 0.5], 3: [0, 0, 0]},  # the other lacks seed 3
        "late": {1: [0.1, 0.6, 0.8], 2: [0.1, 0.6, 0.2]},
    }
    gain = switching_gain(curves, np.array([0, 0, 1]))
    assert (gain.mean, gain.seeds) == (pytest.approx((0.6 / 3 - 0.3 / 3) / 2), 2)
    assert switching_gain(curves, np.zeros(3, int)).mean == 0


@pytest.mark.parametrize("path", KEPT, ids=lambda path: path.parent.name)
def test_the_kept_findings_follow_from_the_kept_records(trainer, tmp_path, path):
    shutil.copy(path, tmp_path)
    assert main(["report", str(tmp_path)]) == 0
    assert json.loads((tmp_path / "results.json").read_text()) == json.loads(path.read_text())
    assert path.stat().st_size < 150_000 and "<h2>Runs</h2>" in (tmp_path / "report.html").read_text()


def test_the_manuals_figure_is_that_of_the_kept_records(tmp_path):
    shutil.copy(ROOT / "results/mastery/results.json", tmp_path)
    assert main(["report", str(tmp_path)]) == 0
    drawn, shown = (
        {*ET.parse(path).getroot().itertext()}
        for path in (tmp_path / "figures/success.svg", ROOT / "docs/results/success.svg")
    )
    assert {"balanced", "magellan", "grow_carnivore", "100k"} <= drawn & shown


LONGEST = dict.fromkeys(STUDIES.keys() - {"suite", "curricula", "reasoning", "prompts"}, pytest.mark.exhaustive)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", [pytest.param(name, marks=LONGEST.get(name, ())) for name in STUDIES])
def test_the_quick_form_trains_and_reports(name, tmp_path, tmp_path_factory):
    store = tmp_path_factory.getbasetemp() / "quick-runs"
    assert main(["study", name, "--quick", "--out", str(tmp_path), "--store", str(store)]) == 0
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["missing_runs"] == 0 and any(table["rows"] for table in results["tables"])
    assert "<svg" in (tmp_path / "report.html").read_text()
    assert main(["status", str(tmp_path)]) == (2 if STUDIES[name].trial else 0)  # trials leave no run folders
