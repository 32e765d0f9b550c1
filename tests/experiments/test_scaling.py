"""The frontier and the fit, on curves whose answer is known; and reports against other axes."""

import math

import numpy as np
import pytest

from magellax.experiments import make_sweep, run_sweep
from magellax.experiments.cli import main
from magellax.experiments.pages.parts import Row, Table, contents
from magellax.experiments.pages.run import run_page
from magellax.experiments.pages.scaling import Curve, Size, scaling_sections
from magellax.experiments.storage.folder import RunFolder
from magellax.experiments.sweep import launch
from magellax.experiments.sweep.folder import SweepFolder
from magellax.experiments.sweep.page import View, sweep_page
from tests.experiments.invented import inventing


def tables(parts):
    found = (part for _, part in contents(parts) if isinstance(part, Table))
    return [{row[0]: dict(zip(table.header, row, strict=True)) for row in table.rows} for table in found]


def charts(parts):
    return {chart.title: chart for _, part in contents(parts) if isinstance(part, Row) for chart in part.charts}


def test_a_level_is_reached_between_two_evaluations_and_only_the_first_time():
    curve = Curve([0, 10, 30, 40], [0.1, 0.2, 0.6, 0.3])
    assert [curve.reaching(level) for level in (0.05, 0.3, 0.6, 0.7)] == [0, pytest.approx(15), 30, math.inf]


def test_the_fit_recovers_an_exponent_and_leaves_out_a_size_that_a_seed_did_not_reach():
    def size(parameters, ceilings):
        cost = 1e6 * parameters**0.5
        curves = {seed: Curve([0, cost * 2**seed, 9 * cost], [0, top, top]) for seed, top in enumerate(ceilings)}
        return Size(str(parameters), parameters, curves)

    parts = scaling_sections("", [size(10_000, [1, 1]), size(100, [1, 1]), size(1, [0.4, 1])], [0.5])
    each, fits = tables(parts)
    assert each["1"]["FLOPs to 0.5"] == (1, 2)
    assert each["100"]["FLOPs to 0.5"].mean == pytest.approx(math.sqrt(5e6 * 1e7))
    assert (fits["0.5"]["cheapest"], fits["0.5"]["exponent"].mean) == ("100", pytest.approx(0.5))
    frontier = charts(parts)["The compute-optimal frontier"].series[-1].points
    assert np.interp([5e6, 5e7], *np.array(frontier)[:, :2].astype(float).T) == pytest.approx([0.7, 1])


@pytest.fixture
def swept(tmp_path, monkeypatch):
    def success(run, episodes):
        return min(episodes * run.settings["backbone.width"] / 3200, 1)

    monkeypatch.setattr(launch, "run_plan", inventing(success, []))
    axes = {"backbone.width": [8, 16], "learner.learning_rate": [0.1, 0.2]}
    sweep = make_sweep({"base": {"episodes": 400, "evaluation.every": 100}, "grid": axes, "seeds": 2})
    return run_sweep(sweep, tmp_path / "s", quiet=True), tmp_path / "s"


def test_a_sweep_over_sizes_has_a_fit_for_each_family(swept):
    page = sweep_page(SweepFolder(swept[1]), None, swept[1], View("tokens", [0.75]))
    first, fit, second, _ = (part for part in page.parts if part.title.startswith("Scaling"))
    assert (first.title, second.title) == tuple(f"Scaling (learner.learning_rate={rate})" for rate in (0.1, 0.2))
    each, fits = tables([first, fit])
    # Twice as wide has 4 times the parameters, and needs half the episodes.
    assert [row["FLOPs to 0.75"].mean for row in each.values()] == pytest.approx([300 * 64, 150 * 256])
    assert fits["0.75"]["exponent"].mean == pytest.approx(0.5)
    mean = charts(page.parts)["Mean of the categories"]
    assert (mean.x_title, mean.series[0].points[-1].x) == ("tokens", 400 * 30)


def test_a_run_is_plotted_against_any_count(swept, capsys):
    folder = swept[0][0].folder
    chart = charts(run_page(RunFolder(folder), "flops").parts[:1])["Train"]
    assert chart.x_title == "FLOPs" and [point[:2] for point in chart.series[0].points[:2]] == [(0, 0), (6400, 0.25)]
    assert main(["report", str(folder), "--against", "steps"]) == 0
    assert main(["report", str(folder), "--success", "0.5"]) == 2 and "one run" in capsys.readouterr().err
