"""The oracle, uniform draws over categories and Syllabus's sampler, against hand-worked values."""

import jax
import numpy as np
import pytest

from magellax.engine.curricula import EKUniform, Oracle, SyllabusLP, syllabus
from magellax.envs import GoalProduct
from tests.engine.driving import Driver, numbered

NAMES, GROUPS = ("impossible", "a", "b", "c", "d", "noise"), (0, 0, 0, 1, 2, 2, 3, 4, 5)
LADDERS = (("a", "b", "c"), ("d",))


def test_every_category_gets_an_equal_share():
    chances = Driver(EKUniform(), numbered(6, capacity=8), GROUPS, NAMES).chances()
    assert chances == pytest.approx([1 / 9] * 3 + [1 / 3, 1 / 6, 1 / 6, 0, 0])


def test_the_oracle_opens_a_category_once_all_before_it_are_half_learned():
    driver = Driver(Oracle(), numbered(9), GROUPS, NAMES, ladders=LADDERS)
    assert driver.chances() == pytest.approx([0, 0, 0, 0.5, 0, 0, 0, 0.5, 0])
    driver.observe([4] * 100, success=1)  # b, while a still blocks it and c
    driver.observe([3] * 100, success=1, ended=0)
    driver.observe([3] * 34, success=1)  # 1 - 0.98**34 is 0.497
    assert not driver.chances()[4:7].any()
    driver.observe([3], success=1)
    a, b = 0.98**35 + 0.1, 0.98**100 + 0.1
    assert driver.chances() == pytest.approx(
        np.array([0, 0, 0, a, b / 2, b / 2, 1.1, 1.1, 0]) / (a + b + 2.2), rel=1e-4
    )


def test_the_oracle_skips_absent_categories_and_is_uniform_with_none_worth_practising():
    assert Driver(Oracle(), numbered(3, first=4), GROUPS, NAMES, ladders=LADDERS).chances().tolist() == [0.5, 0.5, 0]
    assert Driver(Oracle(), numbered(2), GROUPS, NAMES, ladders=LADDERS).chances().tolist() == [0.5, 0.5]


def test_syllabus_by_hand():
    driver = Driver(SyllabusLP(), numbered(4))
    driver.observe([0, 0, 1, 1, 2, 3], success=[1, 1, 1, 0, 0, 1], ended=[1, 1, 1, 1, 1, 0])
    assert driver.chances().tolist() == [0.25] * 4
    driver.refresh()
    assert driver.state.fast == pytest.approx([0.1, 0.05, 0, 0]) and driver.state.slow == pytest.approx(
        [0.01, 0.005, 0, 0]
    )
    # Stretched, the gaps are 0.5 - 0.083 and 0.321 - 0.043. Two values have the z-scores 1 and -1.
    assert driver.chances() == pytest.approx(0.0625 + 0.75 * np.array([0.7311, 0.2689, 0, 0]), abs=1e-4)

    driver.observe([1, 2], success=1)
    driver.refresh()
    # The averages are now 0.09, 0.145 and 0.1, and 0.018, 0.019 and 0.01. The gaps are 0.329, 0.456 and 0.417.
    weights = 1 / (1 + np.exp(-np.array([-1.3487, 1.0428, 0.3059])))
    assert driver.chances()[:3] == pytest.approx(0.0625 + 0.75 * weights / weights.sum(), abs=1e-3)


def test_in_a_large_space_syllabus_keeps_records_of_evenly_spaced_goals(monkeypatch):
    monkeypatch.setattr(syllabus, "MAX_RECORDS", 4)
    driver = Driver(SyllabusLP(), GoalProduct((11,)))
    driver.observe([3, 4, 10], success=1)
    driver.refresh()
    index, probability = jax.device_get(driver.ask("distribution"))[:2]
    assert (index.tolist(), probability.tolist()) == ([0, 3, 6, 9], [0, 0.75, 0, 0])


def test_syllabus_keeps_its_records_when_goals_are_added_but_not_when_they_are_replaced():
    driver = Driver(SyllabusLP(), numbered(2, capacity=4))
    driver.observe([1], success=1)
    driver.refresh()
    driver.change(numbered(5, capacity=8), kept=2)
    assert driver.chances()[:5] == pytest.approx([0.05, 0.8, 0.05, 0.05, 0.05])
    driver.change(numbered(2, capacity=8, first=9), kept=0)
    assert driver.chances()[:2].tolist() == [0.5, 0.5]
