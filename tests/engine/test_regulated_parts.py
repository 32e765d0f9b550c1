"""The self-regulated agent's arithmetic, on hand-worked values and planted signals."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from magellax.engine.curricula.base import Episodes
from magellax.engine.curricula.regulated import knowledge, strategies
from magellax.engine.curricula.regulated.alarms import Change, Measured, Monitor, detect
from magellax.engine.curricula.regulated.knowledge import Outcomes
from magellax.engine.curricula.regulated.proposals import keep_learnable, with_proposals
from magellax.engine.curricula.regulated.settings import FAILURES, RegulationSettings
from magellax.engine.curricula.regulated.state import Plan
from magellax.engine.learners import SAC, SIL
from magellax.envs import GoalList


def test_calibration_error_does_not_let_a_crowded_bin_hide_a_wrong_one():
    predicted = np.float32([0.0] * 1000 + [0.9] * 20 + [0.5])
    reached, counted = np.arange(1021) >= 1014, np.arange(1021) < 1020  # 6 of the 20 at 0.9; the last is not counted
    bins = Outcomes.none(knowledge.BINS).add(knowledge.bin_of(predicted), counted, predicted, reached)
    assert knowledge.calibration_error(bins) == pytest.approx((200 * 0 + 20 * 0.6) / 220)
    assert knowledge.calibration_error(Outcomes.none(knowledge.BINS)) == 1


def test_beating_its_predictions_is_no_calibration_error():
    bins = Outcomes(*np.float32([[100, 0, 0, 0, 100], [10, 0, 0, 0, 90], [70, 0, 0, 0, 70]]))
    assert knowledge.calibration_error(bins) == pytest.approx(0.2 / 2)


def plan(explore=0.0, review=0.0, updates=2400):
    return Plan(0.0, False, explore, review, updates)


def test_the_strategies_weights_keep_to_the_bounds_and_exploring_comes_first():
    def weights(made, **bounds):
        return list(strategies.weights(RegulationSettings(**bounds), made).values())

    assert weights(plan()) == [1, 0, 0]
    assert weights(plan(0.75, 1.0)) == [0, 0.75, 0.25]
    assert weights(plan(1.0, 1.0), max_explore=0.25, max_review=0.5) == [0.25, 0.25, 0.5]
    assert weights(plan(1.0, 0.5), autonomy_cap=0.5) == [0.25, 0.5, 0.25]


def test_exploring_brings_a_decayed_rate_back_to_its_peak_and_no_further():
    def factors(made, learner=None, **bounds):
        found = strategies.factors(RegulationSettings(**bounds), made, learner or SIL())
        return pytest.approx([float(x) for x in found.values()], rel=1e-5)

    # After 2,400 updates the rate is 1 / sqrt(1 + 2400 / 300) of its peak, and target_rate is 0.08.
    assert factors(plan()) == [1, 1, 1, 1]
    assert factors(plan(explore=1.0)) == [3, 10, 2, 0.7]
    assert factors(plan(explore=1.0, updates=0), rate_high=20.0) == [1, 12.5, 2, 0.7]
    assert factors(plan(explore=0.5), rate_high=2.25, entropy_high=4.0, rehearsal_low=0.25) == [1.5, 1.5, 2, 0.5]
    assert factors(plan(explore=1.0, updates=32), SIL(warmup_updates=200)) == [1, 10, 2, 0.7]
    assert factors(plan(review=1.0)) == [0.7, 1, 1, 1.4]
    assert factors(plan(explore=1.0), SAC()) == [1, 10]  # its rate is constant, and it has neither of the others


def test_uncertainty_joins_drift_bias_and_scarce_evidence():
    by_skill = Outcomes(jnp.array([24.0]), jnp.array([12.0]), jnp.array([16.8]))  # a bias of 0.2
    found = knowledge.uncertainty(jnp.array([0.5]), jnp.array([0.1]), jnp.array([0]), by_skill)
    assert_allclose(found, [(0.2**2 + 0.2**2 + 0.25 / 25) ** 0.5], rtol=1e-5)


def test_clusters_find_a_rare_skill_and_keep_their_numbers():
    kind = np.repeat([0, 1, 2], [200, 50, 4])
    vectors = np.float32(np.eye(3)[kind] + 0.02 * np.random.default_rng(0).standard_normal((254, 3)))
    now, index, cluster = np.float32([0, 0.9, 0.4])[kind], jnp.arange(254), jax.jit(knowledge.cluster)
    centres = cluster(vectors, np.ones(254, np.float32), np.zeros((3, 3), np.float32), np.zeros(3, bool))
    inventory, skill = jax.jit(knowledge.take_inventory)(centres, index, index >= 0, vectors, now, now / 2)
    numbers = np.asarray(skill)[[0, 200, 250]]
    assert np.array_equal(skill, numbers[kind]) and sorted(numbers) == [0, 1, 2]
    assert_allclose(np.stack(inventory[2:])[:, numbers], [[200, 50, 4], [0, 0.9, 0.4], [0, 0.45, 0.2]], atol=1e-5)
    assert (kind[inventory.examples[numbers]] == [[0], [1], [2]]).all()
    assert_allclose(
        cluster(vectors + 0.1, np.ones(254, np.float32), centres, np.ones(3, bool)), centres + 0.1, atol=1e-5
    )
    assert_allclose(np.bincount(kind, knowledge.even_over_skills(index >= 0, skill, 4)), [1 / 3] * 3, rtol=1e-5)


HEALTHY = Measured(0.08, 0.02, 0.5, 60, 0.95, 60, 0.4, 0.4, 0.4)
NOISE = Measured(0.03, 0.01, 0.05, 0, 0.03, 0, 0.06, 0.05, 0.05)


@jax.jit
def alarms(periods):
    def period(monitor, row):
        monitor = detect(monitor, Measured(*row), 0.15, 0.3, 10)
        return monitor, monitor.failing

    return jax.lax.scan(period, Monitor.new(), periods)[1]


def stream(**planted):
    """200 noisy periods, of which the last 20 have the planted values."""
    noise = np.random.default_rng(0).standard_normal((200, len(HEALTHY)))
    noise[:, -2] = noise[:, -1]  # with no shaping, the return is the success
    means = np.array([HEALTHY] * 180 + [HEALTHY._replace(**planted)] * 20)
    return np.asarray(alarms(np.float32(means + noise * np.array(NOISE))))


@pytest.mark.parametrize(
    ("failure", "planted"),
    [
        ("miscalibration", {"calibration_error": 0.4}),
        ("stagnation", {"progress": -0.002}),
        ("forgetting", {"retest_success": 0.4}),
        ("proxy", {"training_return": 0.7}),
        (None, {"progress": 0.0, "unmastered": 0.05}),  # nothing is left to learn
        (None, {"training_return": 0.8, "training_success": 0.8}),  # easier goals
        (None, {"training_return": 0.6, "probe_success": 0.95}),  # the probes rise too
        (None, {"retests": 5, "retest_success": 0.0}),  # too few to tell
    ],
)
def test_each_detector_fires_on_its_own_failure_alone(failure, planted):
    failing = stream(**planted)
    assert not failing[:180].any()
    assert failing[180:].any(axis=0).tolist() == [name == failure for name in FAILURES[:4]]


def test_an_estimator_that_has_yet_to_learn_raises_no_alarm():
    errors = [HEALTHY._replace(calibration_error=error) for error in (0.5, 0.4, 0.1, 0.4)]
    assert alarms(np.float32(errors))[:, 0].tolist() == [False, False, False, True]


@pytest.mark.parametrize("probes", [60, 0])
def test_an_estimator_that_never_learns_raises_the_alarm_once_patience_is_spent(probes):
    periods = [HEALTHY._replace(calibration_error=0.5, probes=probes)] * 12
    assert alarms(np.float32(periods))[:, 0].tolist() == [False] * 10 + [probes > 0] * 2


def change_evidence(before, episodes):
    return Change.new()._replace(evidence=before).observed(episodes).evidence


def test_new_words_show_a_change_only_when_familiarity_falls():
    change, found = Change.new(), []
    for familiar in (0.0, 0.9, 1.0, 0.8, 1.0, 0.3, 0.3, 0.9):
        change = change.tested(familiar, change.words, 1.0, 10.0)
        found.append(bool(change.found))
    assert found == [False] * 5 + [True, False, False]


@pytest.mark.parametrize(("evidence", "retest_success", "size"), [(11, 0.9, 1 / 16), (11, 0.3, 1), (9, 0.3, 0)])
def test_a_change_is_as_large_as_the_loss_of_mastered_goals(evidence, retest_success, size):
    change = Change.new()._replace(evidence=jnp.float32(evidence))
    assert change.tested(jnp.ones(()), change.words, retest_success, 10.0).size == pytest.approx(size)


def test_evidence_for_a_change_is_a_log_likelihood_ratio_that_stays_above_0():
    def evidence(before, *episodes):
        ended, expected, success = map(jnp.array, zip(*episodes, strict=True))
        return float(change_evidence(before, Episodes(ended, None, expected, success, None)))

    failed, reached = np.log((1 - 0.7 * 0.9) / (1 - 0.97 * 0.9)), np.log(0.7 / 0.97)
    assert evidence(1, (True, 0.9, False), (True, 0.9, True)) == pytest.approx(1 + failed + reached)
    assert evidence(1, (False, 0.9, False), (True, 0.5, False)) == 1  # unfinished, and not confident
    assert evidence(0.1, (True, 1.0, True)) == 0


@pytest.mark.parametrize(("kept", "found"), [(1.0, False), (0.7, True)])
def test_a_change_is_found_when_three_successes_in_ten_go_missing(kept, found):
    random, evidence, most, add = np.random.default_rng(0), 0.0, 0.0, jax.jit(change_evidence)
    for expected in random.uniform(0.6, 1, (100, 4)):
        evidence = add(evidence, Episodes(np.ones(4, bool), None, expected, random.random(4) < kept * expected, None))
        most = max(most, evidence)
    assert (most > 10) == found


def test_only_new_learnable_variations_are_kept_best_first_while_there_is_room():
    goals = GoalList.of(np.array([[1, 0], [2, 0]]), capacity=5)
    rows = np.int32([[1, 0], [3, 0], [3, 0], [4, 0], [5, 0], [6, 0], [7, 0], [0, 1], [8, 0]])
    competence, eligible = np.float32([0.5, 0.3, 0.5, 0.001, 0.999, 0.5, 0.45, 0.1, 0.05]), rows[:, 0] != 6

    @jax.jit
    def grown(most):
        return with_proposals(goals, keep_learnable(goals, rows, competence, eligible, most))

    assert grown(9).rows.tolist() == [[1, 0], [2, 0], [7, 0], [3, 0], [0, 1]]
    assert [int(grown(most).size) for most in (0, 1, 9)] == [2, 3, 5]
