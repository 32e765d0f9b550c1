import json
import re

import numpy as np
import pytest

from magellax.experiments import make_config
from magellax.experiments.pages import charts
from magellax.experiments.pages.parts import Chart, Row, Series, points
from magellax.experiments.report import write_report
from magellax.experiments.run.diagnostics import calibration, projection
from magellax.experiments.storage.folder import FIRST_EMBEDDINGS, LAST_EVALUATION, METRICS, RunFolder

MARKUP = "<blink>&"


def test_calibration_matches_values_worked_by_hand():
    scores = calibration(np.array([0.0, 0.04, 0.9, 1.0]), np.array([False, False, False, True]))
    assert scores.brier == pytest.approx((0.04**2 + 0.9**2) / 4)
    assert scores.error == pytest.approx((0.02 + 0.45) / 2)
    np.testing.assert_allclose(scores.bins, [(0.02, 0, 2), (0.95, 0.5, 2)])


def test_the_projection_finds_the_direction_that_parts_two_clusters():
    vectors = np.random.default_rng(0).normal(size=(20, 6)) * 0.01 + 50
    vectors[10:, 4] += 1
    found = projection(vectors, np.repeat(["a", "b"], 10))
    assert np.abs(np.array(found["points"]["a"]) - found["points"]["b"])[:, 0].min() > 1.7
    assert found["variance"] > 0.99
    assert projection(np.ones((1, 6)), np.array(["a"])) == {"points": {"a": [[0, 0]]}, "variance": 0}


@pytest.mark.parametrize("shape", [(20, 6), (6, 20)])
def test_the_projection_is_that_of_an_svd(shape):
    vectors = np.random.default_rng(0).normal(size=shape)
    left, scales, _ = np.linalg.svd(vectors - vectors.mean(axis=0), full_matrices=False)
    expected, found = np.abs(left * scales)[:, :2], projection(vectors, np.repeat("a", len(vectors)))
    np.testing.assert_allclose(np.abs(found["points"]["a"]), expected / expected.max(), atol=1e-4)
    assert found["variance"] == pytest.approx((scales[:2] ** 2).sum() / (scales**2).sum())


def test_a_stack_spans_each_value_from_the_point_before():
    series = [Series("a", points([2, 5], [0.25, 0.5])), Series("b", points([2, 5], [0.75, 0.5]))]
    _, upper = charts.stacked(Chart("", series, "", kind="stack", x=(1, 5)))
    assert [(x, low, high) for x, _, low, high, *_ in upper.points] == [
        (1, 0.25, 1),
        (2, 0.25, 1),
        (2, 0.5, 1),
        (5, 0.5, 1),
    ]


def test_a_name_has_one_colour_in_a_row_even_where_another_has_no_points():
    first, second = [Series("a", []), Series("grey", [], "grey")], [Series("b", points([1], [1])), Series("a", [])]
    assert Row([Chart("", first, ""), Chart("", second, "")]).colors == {
        "a": "series-0",
        "b": "series-1",
        "grey": "grey",
    }


def test_ticks_are_round_and_inside_the_range():
    assert [charts.short(tick) for tick in charts.ticks(50_012, 300_020)] == ["100k", "150k", "200k", "250k", "300k"]


def test_a_report_needs_only_stored_files_and_escapes_all_their_text(tmp_path):
    folder = RunFolder(tmp_path / MARKUP)
    folder.path.mkdir()
    settings = make_config().settings() | {"model": MARKUP, MARKUP: MARKUP}
    folder.write_record({"settings": settings, "versions": {MARKUP: MARKUP}, "devices": [MARKUP]})
    assert "No evaluation yet" in write_report(folder.path).read_text()

    group = f"train/{MARKUP}"
    names = [f"{name}/{group}" for name in ("success", "competence", "alp", f"watch/{MARKUP}/competence")]
    line = {"episodes": 5, "env_steps": 9, "seconds": 1, f"share/{MARKUP}": 1} | dict.fromkeys(names, 0.5)
    folder.write(METRICS, json.dumps(line) + "\n")
    embeddings = {"points": {MARKUP: [[0, 0]]}, "variance": 1}
    step = {"prompt": MARKUP, "candidates": [MARKUP], "action": MARKUP}
    folder.write_json(FIRST_EMBEDDINGS, embeddings)
    folder.write_json(
        LAST_EVALUATION,
        {
            "episodes": 5,
            "calibration": {MARKUP: {"brier": 0.125, "error": 0.25, "bins": [[0.5, 0.75, 4]]}},
            "embeddings": embeddings,
            "charts": {MARKUP: [f"share/{MARKUP}"], "Never logged": ["other"]},
            "world": {"haven": "</script>" + MARKUP},
            "transcripts": [{"category": MARKUP, "goal": MARKUP, "success": True, "steps": [step]}],
        },
    )
    page = write_report(folder.path).read_text()
    assert "<blink" not in page
    assert "&lt;blink&gt;&amp; (watching)" in page
    assert "Brier score 0.125, calibration error 0.250" in page
    assert "More metrics" in page and "Never logged" not in page and page.count("</script>") == 2
    assert not re.search(r"src=|href=|url\(|@import", page)
