"""Statistics over seeds, against SciPy, hand-worked values and simulated coverage."""

import math

import numpy as np
import pytest
from scipy import stats

from magellax.experiments.pages.parts import cell_text
from magellax.experiments.statistics import (
    band,
    curve,
    differences,
    estimate,
    gap,
    interval,
    iqm,
    mean_success,
    median_episodes,
    rate,
    sign_flip_p,
    t_interval,
)


def two_modes(rng, shape, share):
    return np.where(rng.random(shape) < share, rng.beta(18, 2, shape), rng.beta(2, 18, shape))


# A seed's success rate. Those that divide by 64 or 256 are measured on that many episodes, and can be exactly 0 or 1.
SEEDS = {
    "mid-range": lambda rng, shape: rng.beta(30, 20, shape),
    "near 1": lambda rng, shape: rng.binomial(256, rng.beta(20, 1, shape)) / 256,
    "near 0": lambda rng, shape: rng.binomial(64, rng.beta(0.5, 12, shape)) / 64,
    "uniform": lambda rng, shape: rng.random(shape),
    "bimodal": lambda rng, shape: rng.binomial(64, rng.beta(0.3, 0.3, shape)) / 64,
    "0 or 1": lambda rng, shape: rng.binomial(1, 0.6, shape).astype(float),
}


def coverage(draw, seeds, statistic, repeats):
    rng = np.random.default_rng(0)
    truth, (value, low, high) = statistic(draw(rng, 100_000)), interval(draw(rng, (seeds, repeats)), statistic)
    assert np.all((low >= 0) & (low <= value) & (value <= high) & (high <= 1))
    return np.mean((low <= truth) & (truth <= high))


@pytest.mark.parametrize("name", SEEDS)
def test_the_interval_of_a_rate_has_close_to_nominal_coverage(name, monkeypatch):
    monkeypatch.setattr("magellax.experiments.statistics._RESAMPLES", 100)
    for seeds in (3, 5, 10):
        assert 0.92 <= coverage(SEEDS[name], seeds, np.mean, 2000) <= (1 if name == "0 or 1" else 0.99)
        assert coverage(SEEDS[name], seeds, iqm, 400) >= 0.89


@pytest.mark.parametrize(("share", "seeds"), [(0.5, 3), (0.5, 5), (0.5, 10), (0.8, 3), (0.8, 5), (0.8, 10)])
def test_separate_modes_lose_coverage_only_as_often_as_the_seeds_miss_one(share, seeds):
    one_mode = share**seeds + (1 - share) ** seeds
    assert coverage(lambda rng, shape: two_modes(rng, shape, share), seeds, np.mean, 2000) >= 0.95 - one_mode


def test_the_interval_of_a_rate_is_clopper_and_pearsons_for_the_effective_trials():
    # Two seeds at 0.8 ± d have a standard error of d. This d makes them as precise as 16 successes in 20 trials.
    d = math.sqrt(0.8 * 0.2 / 20) * 1.959964 / 12.706205
    assert interval([0.8 - d, 0.8 + d]) == pytest.approx((0.8, *stats.binomtest(16, 20).proportion_ci()))


def test_seeds_that_all_score_0_or_1_count_as_one_trial_each():
    assert interval([1, 1, 1]) == pytest.approx((1, 0.025 ** (1 / 3), 1))
    assert interval([0] * 5) == pytest.approx((0, *stats.binomtest(0, 5).proportion_ci()))
    assert interval([0.3] * 5) == pytest.approx((0.3, 0.3, 0.3), abs=1e-5)
    assert interval([0.1, 1, 1, 1, 1]).low < 0.9 < interval([0.99, 1, 1, 1, 1]).low < 1  # both have an IQM of 1


def test_a_band_is_the_interval_wherever_the_seeds_differ():
    found = np.array(band([[0, 0.2, 1], [0, 0.3, 1], [0, 0.5, 1]]))
    np.testing.assert_allclose(found.T, [[0, 0, 0], interval([0.2, 0.3, 0.5]), [1, 1, 1]])


def test_other_quantities_have_students_interval():
    values = [3, 5, 4.5, 9]
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    assert interval(values, np.mean) == t_interval(values) == pytest.approx((5.375, low, high))
    assert t_interval(values, limits=(0, 9)) == pytest.approx((5.375, low, 9))
    assert interval(values, lambda x, axis: x.mean(axis)) == pytest.approx((5.375, low, high), abs=0.2)  # bootstrapped


def test_an_interval_ignores_the_seeds_order_and_needs_two_of_them():
    assert interval([0.1, 0.5, 0.2, 0.9, 0.4]) == pytest.approx(interval([0.9, 0.4, 0.5, 0.1, 0.2]))
    assert interval([0.5]) == pytest.approx((0.5, math.nan, math.nan), nan_ok=True)


def test_the_interquartile_mean_drops_a_quarter_at_each_end():
    assert iqm([100, 1, 2, 3, 4, -50, 0, 9]) == 2.5
    assert iqm([[1, 0], [2, 0], [6, 3]]).tolist() == [3, 1]


def test_pairing_finds_a_small_gap_under_a_wide_spread():
    theirs = {seed: 10.0 * seed for seed in range(7)}
    ours = {seed: 10 * seed + 0.1 + 0.01 * seed for seed in (0, 1, 2, 3, 4, 5, 99)}
    oracle = stats.ttest_rel(list(ours.values())[:6], list(theirs.values())[:6])
    assert gap(ours, theirs)[:4] == pytest.approx((0.125, *oracle.confidence_interval(), 6))
    assert sign_flip_p(list(differences(ours, theirs).values())) == 2 / 2**6
    assert cell_text(gap({8: 1.0}, theirs)) == "-"


def test_an_estimate_is_students_and_leaves_out_seeds_with_no_value():
    values = [0.3, 0.5, 0.45]
    assert estimate(dict(enumerate(values)))[1:3] == pytest.approx(
        tuple(stats.ttest_1samp(values, 0).confidence_interval())
    )
    assert (cell_text(estimate({1: 0.5, 2: math.nan})), cell_text(estimate({}))) == ("0.500", "-")


def test_a_rate_stays_inside_its_range():
    by_seed = {1: 0.77, 2: 0.98, 3: 1.0}
    assert 0 < rate(by_seed).low < rate(by_seed).mean < rate(by_seed).high <= 1 < estimate(by_seed).high


@pytest.mark.parametrize(("episodes", "median"), [([10, 30, None], 30), ([10, None], math.inf), ([10, 20], 15)])
def test_a_run_without_mastery_counts_as_the_slowest(episodes, median):
    assert median_episodes(episodes).median == median


@pytest.mark.parametrize("seeds", [3, 5, 6, 8, 9, 10, 25])
def test_the_medians_interval_is_the_sign_tests(seeds):
    oracle = stats.quantile_test(np.arange(seeds)).confidence_interval()
    assert median_episodes(range(seeds))[1:3] == pytest.approx(tuple(oracle), nan_ok=True)


def test_a_censored_run_leaves_the_medians_interval_open():
    assert cell_text(median_episodes([1000, 2000, 3000, 4000, 5000, None])) == "3,500 [1,000, inf] (5 of 6)"
    assert cell_text(median_episodes([1000, 2000, None])) == "2,000 (2 of 3)"
    assert cell_text(median_episodes([1000, None])) == "- (1 of 2)"


def test_curves_line_up_on_the_schedule():
    lines = [{"episodes": 103, "success/train/a": 0.5, "success/train/impossible": 0}, {"episodes": 200}]
    np.testing.assert_array_equal(curve(lines, mean_success, [100, 200, 300]), [0.5, math.nan, math.nan])


def test_a_difference_of_rates_stays_within_one_and_any_other_is_free():
    assert gap({0: 0.9, 1: 0.1}, {0: 0.1, 1: 0.5})[:3] == pytest.approx((0.2, -1, 1))
    margin = 12.7062 * 6  # Student's t for one degree of freedom, times the standard error
    assert gap({0: 9, 1: 1}, {0: 1, 1: 5})[:3] == pytest.approx((2, 2 - margin, 2 + margin), abs=1e-3)
