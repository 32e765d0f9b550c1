"""Random ranges, successive halving, and confirming the best, on runs that are made up."""

import re
import shutil
import tomllib

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from magellax.experiments import make_sweep, run_sweep, sweep_runs
from magellax.experiments.cli.train_flags import parse_train
from magellax.experiments.report import write_report
from magellax.experiments.sweep import launch
from magellax.experiments.sweep.halving import likely_end
from magellax.experiments.sweep.planning import plan_sweep
from magellax.experiments.sweep.ranges import Range
from tests.experiments.invented import inventing

RATE, GAMMA = "learner.learning_rate", "learner.gamma"
HALVED = {"seeds": 2, "base": {"episodes": 1000, "evaluation.every": 100}, "halving": {"first": 100}}
NINE = HALVED | {"grid": {GAMMA: [number / 10 for number in range(1, 10)]}}


def drawn(**table):
    return [point.settings for point in make_sweep({"random": table}).axes[0]]


def test_each_kind_of_range_has_its_distribution():
    ranges = {RATE: {"log": [1e-4, 1e-2]}, GAMMA: {"uniform": [0, 1]}, "learner.n-step": {"uniform": [1, 3]}}
    points = drawn(count=600, curriculum={"choice": ["uniform", "magellan"]}, **ranges)
    rates, gammas, steps, names = (
        [one[name] for one in points] for name in (RATE, GAMMA, "learner.n_step", "curriculum")
    )
    assert scipy.stats.kstest(rates, scipy.stats.loguniform(1e-4, 1e-2).cdf).pvalue > 0.01
    assert scipy.stats.kstest(gammas, "uniform").pvalue > 0.01
    assert {*steps} == {1, 2, 3} and scipy.stats.chisquare(np.bincount(steps)[1:]).pvalue > 0.01
    assert 250 < names.count("uniform") < 350
    assert abs(np.corrcoef(np.log(rates), gammas)[0, 1]) < 0.1


def test_more_points_or_ranges_keep_what_was_drawn_and_a_seed_changes_it():
    rate = {RATE: {"log": [1e-4, 1e-2]}}
    few, more = drawn(count=3, **rate), drawn(count=9, **{GAMMA: {"uniform": [0.5, 1]}}, **rate)
    assert few == [{RATE: one[RATE]} for one in more[:3]] != drawn(count=3, seed=1, **rate)
    assert [one[RATE] for one in few] == [
        0.000506,
        0.000244,
        0.00818,
    ]  # a stored sweep must draw these in every release


@given(
    st.sampled_from(["uniform", "log"]), st.floats(1e-9, 1e6), st.floats(1e-6, 1e6), st.floats(0, 1, exclude_max=True)
)
def test_a_value_stays_within_its_range(kind, low, width, share):
    assert low <= Range(kind, [low, low + width], False).at(share) <= low + width
    assert 1 <= Range(kind, [1, 2 + int(width)], True).at(share) <= 2 + int(width)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"random": {RATE: {"log": [1, 2]}}}, "needs a count"),
        ({"random": {"count": 2}}, "has no range"),
        ({"random": {"count": 10**9, RATE: {"log": [1, 2]}}}, "between 1 and 100,000"),
        ({"random": {"count": 2, RATE: [1, 2]}}, "must be {uniform"),
        ({"random": {"count": 2, RATE: {"log": [0, 2]}}}, "rising numbers above 0"),
        ({"random": {"count": 2, RATE: {"log": [1, 2], "uniform": [1, 2]}}}, "two ranges"),
        ({"random": {"count": 2, "learner.n_step": {"log": [1.5, 4]}}}, "each item a whole number"),
        ({"random": {"count": 2, "learner.gama": {"log": [1, 2]}}}, "did you mean gamma"),
        (NINE | {"random": {"count": 2, GAMMA: {"uniform": [0, 1]}}}, "on 2 axes"),
        (NINE | {"halving": {"first": 150}}, "multiple of evaluation.every"),
        (NINE | {"halving": {"first": 1000}}, "less than episodes"),
        (NINE | {"halving": {"first": 100, "factor": 1}}, "at least 2"),
        (NINE | {"halving": {"eta": 3}}, "takes first"),
        (HALVED | {"grid": {"episodes": [500, 600]}}, "of one length"),
        (NINE | {"rank_by": "loss"}, "one of mean, final"),
    ],
)
def test_a_bad_search_is_refused_before_anything_is_written(tmp_path, content, words):
    with pytest.raises(ValueError, match=words):
        run_sweep(make_sweep(content), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.fixture
def search(tmp_path, monkeypatch):
    """Launch a sweep, and give what it trained. Success peaks at a discount of 0.7."""

    def peaked(run, episodes):
        return (1 - abs(run.settings[GAMMA] - 0.71)) * episodes / 1000

    def launched(content, success=peaked, **options):
        monkeypatch.setattr(launch, "run_plan", inventing(success, trained := []))
        run_sweep(make_sweep(content), tmp_path, **{"quiet": True} | options)
        return [(label.removeprefix(f"{GAMMA}="), seed, episodes) for label, seed, episodes in trained]

    launched.peaked = peaked
    return launched


def test_halving_takes_the_best_third_further_and_names_the_winner(search, tmp_path):
    trained = search(NINE)
    assert [(label, episodes) for label, seed, episodes in trained[18:] if seed] == [
        ("0.6", 300),
        ("0.7", 300),
        ("0.8", 300),
        ("0.7", 1000),
    ]
    assert [run.variant.stopped for run in sweep_runs(tmp_path) if run.seed] == [True] * 6 + [False, True, True]
    assert {run.state for run in sweep_runs(tmp_path)} == {"done"}
    page = (tmp_path / "report.html").read_text()
    assert f"<td>variant</td><td>{GAMMA}=0.7</td>" in page and "<th>stopped at</th>" in page
    config = parse_train(None, ["--config", str(tmp_path / "best.toml"), "--out", str(tmp_path / "new")]).config
    assert (config.learner.gamma, config.episodes) == (0.7, 1000)
    assert search(NINE) == []


def test_a_search_that_grows_ends_as_one_that_began_so(search, tmp_path):
    search(HALVED | {"grid": {GAMMA: [0.1, 0.2, 0.3]}})
    assert not [label for label, *_ in search(NINE) if label <= "0.3"]
    lengths = [run.settings["episodes"] for run in sweep_runs(tmp_path) if run.seed]
    assert lengths == [100] * 5 + [300, 1000, 300, 100]


def test_a_diverged_run_loses_and_any_other_failure_holds_the_round(search, tmp_path):
    def failing(error):
        def success(run, episodes):
            if (run.settings[GAMMA], run.seed) == (0.7, 1):
                raise error
            return search.peaked(run, episodes)

        return success

    assert max(episodes for *_, episodes in search(NINE, failing(OSError("No space left")))) == 100
    assert "2 rounds to go" in (tmp_path / "report.html").read_text() and not (tmp_path / "best.toml").exists()
    trained = search(NINE, failing(FloatingPointError("loss/critic stopped being finite")))
    assert [one for one in trained if one[0] == "0.7"] == [("0.7", 1, 100)] and trained[-1] == ("0.8", 1, 1000)
    assert search(NINE) == []


@pytest.mark.parametrize(("rank_by", "best"), [("mean", 0.1), ("final", 0.2)])
def test_the_ranking_is_over_training_or_at_the_end(search, tmp_path, rank_by, best):
    content = {"base": HALVED["base"], "grid": {GAMMA: [0.1, 0.2]}, "rank_by": rank_by}
    search(content, lambda run, episodes: 0.8 if run.settings[GAMMA] == 0.1 else episodes / 1000)
    assert f'"{GAMMA}" = {best}\n' in (tmp_path / "best.toml").read_text()


def test_the_best_is_confirmed_against_the_base_on_seeds_that_did_not_choose_it(search, tmp_path):
    search(NINE)
    assert "--confirm" in (tmp_path / "report.html").read_text()
    assert search(NINE, confirm=3) == [(label, seed, 1000) for label in ("base", "best") for seed in (2, 3, 4)]
    # The base has a discount of 0.8, and the mean of the ten evaluations is 0.55 of the last: 0.55 (0.99 - 0.91).
    assert "+0.044 [+0.044, +0.044]</td><td>3 of 3" in (tmp_path / "report.html").read_text()
    search(NINE | {"seeds": 3})
    assert "On 3 fresh seeds" not in (tmp_path / "report.html").read_text()


def test_only_variants_of_one_task_are_confirmed(tmp_path):
    with pytest.raises(ValueError, match="all must have its goals"):
        run_sweep(make_sweep({"grid": {"goals": ["grasp", "25k"]}}), tmp_path / "out", confirm=2)


def test_rounds_end_at_the_sweeps_length():
    sweep = make_sweep(
        HALVED | {"halving": {"first": 200, "factor": 2}, "random": {"count": 20, GAMMA: {"uniform": [0, 1]}}}
    )
    assert sweep.halving.rounds(plan_sweep(sweep)) == [(200, 20), (400, 10), (800, 5), (1000, 3)]


def gamma_in(path):
    return tomllib.loads(path.read_text())[GAMMA]


@pytest.mark.parametrize("shift", [0, -5])
def test_a_graded_reward_ranks_and_pairs_although_nothing_succeeds(search, tmp_path, shift):
    rewards = {1e-5: 0.41 + shift, 2e-5: 0.90 + shift, 3e-5: 0.2 + shift}
    content = {"preset": "problems", "seeds": 2, "base": HALVED["base"], "grid": {RATE: list(rewards)}}
    search(content, lambda run, _: rewards[run.settings[RATE]])
    page = (tmp_path / "report.html").read_text()
    assert tomllib.loads((tmp_path / "best.toml").read_text())[RATE] == 2e-5
    assert f"highest reward over training: {0.9 + shift:.3f}" in page and "+0.490 [+0.490, +0.490]" in page
    assert f"<td>{0.41 + shift:.3f} [" in page and "<figcaption>Reward<" in page

    shutil.rmtree(tmp_path / "runs")
    trained = search(content | {"halving": {"first": 100}}, lambda run, _: rewards[run.settings[RATE]])
    assert {label for label, _, episodes in trained if episodes > 100} == {f"{RATE}=2e-05"}


def test_a_tie_has_no_best_and_says_so(search, tmp_path, capsys):
    content = {"base": HALVED["base"], "grid": {GAMMA: [0.1, 0.2]}}
    search(content, lambda run, _: min(run.settings[GAMMA], 0.2))
    assert gamma_in(tmp_path / "best.toml") == 0.2
    content["grid"][GAMMA].append(0.3)
    assert search(content, lambda *_: 0.2, confirm=2, quiet=False) == [("0.3", 0, 1000)]
    tie = f"2 variants tie for the highest success over training, at 0.200: {GAMMA}=0.2; {GAMMA}=0.3."
    assert f"no best: {tie}" in capsys.readouterr().out and tie in (tmp_path / "report.html").read_text()
    assert not (tmp_path / "best.toml").exists()


def test_halving_takes_on_all_that_tie_at_the_cut(search, tmp_path, capsys):
    def late(run, episodes):
        return search.peaked(run, episodes) if episodes > 100 else 0.1 * (run.settings[GAMMA] > 0.2)

    trained = search(NINE, late, quiet=False)
    assert [label for label, seed, episodes in trained if seed and episodes == 300] == [f"0.{n}" for n in range(3, 10)]
    assert "a tie takes 7 variants to 300 episodes, in place of 3" in capsys.readouterr().out
    assert gamma_in(tmp_path / "best.toml") == 0.7


@pytest.mark.parametrize(
    ("name", "easy", "hard"),
    [("env", "little-zoo", "babyai-text"), ("goals", "grasp", "25k"), ("reward", "mine:kind", "mine:strict")],
)
def test_variants_compete_only_within_their_environment(search, tmp_path, name, easy, hard):
    def result(run, _):
        """Every variant does better in the easy one, and the two favour opposite ends."""
        rate = run.settings[RATE]
        return 0.6 + 100 * rate if run.settings[name] == easy else 0.4 - 100 * rate

    content = {"seeds": 2, "base": HALVED["base"], "grid": {name: [easy, hard], RATE: [1e-4, 2e-4, 3e-4]}}
    content["preset"] = "problems" if name == "reward" else "default"
    trained = search(content | {"halving": {"first": 100}}, result)
    winners = [f"{name}={easy}, {RATE}=0.0003", f"{name}={hard}, {RATE}=0.0001"]
    assert [label for label, seed, episodes in trained if seed and episodes > 100] == winners

    search(content, result)
    best = [tomllib.loads(path.read_text()) for path in sorted(tmp_path.glob("best/*"))]
    assert [(one[name], one[RATE]) for one in best] == [(easy, 3e-4), (hard, 1e-4)]
    assert not (tmp_path / "best.toml").exists()
    for baseline, gaps in ((None, "+0.010 +0.020 -0.010 -0.020"), (winners[0], "-0.020 -0.010 +0.020 +0.010")):
        page = write_report(tmp_path, baseline).read_text()
        assert re.findall(r"<td>([-+][\d.]+) \[", page)[::2] == gaps.split()

    search(content | {"grid": {RATE: [1e-4, 2e-4]}, "base": HALVED["base"] | {name: easy}}, result)
    assert (tmp_path / "best.toml").exists() and not list(tmp_path.glob("best/*"))


def test_a_dry_run_expects_a_winner_in_each_environment():
    sweep = make_sweep(HALVED | {"grid": {"goals": ["grasp", "25k"], GAMMA: [0.1, 0.2, 0.3, 0.4]}})
    assert sweep.halving.rounds(plan := plan_sweep(sweep)) == [(100, 8), (300, 4), (1000, 2)]
    assert [one.value("episodes") for one in likely_end(plan, sweep.halving).variants] == [1000, 300, 100, 100] * 2
