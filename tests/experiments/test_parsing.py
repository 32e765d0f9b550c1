"""URLs and exponents, through the Python API."""

import pytest

from magellax.experiments import GoalSampler, load_run, make_config, make_sweep, read_sweep, run_sweep, train
from magellax.experiments.goals import read_goals


@pytest.mark.parametrize(
    "call",
    [
        lambda url: train(make_config("smoke"), url),
        lambda url: run_sweep(make_sweep({}), url),
        lambda url: run_sweep(make_sweep({}), "out", store=url),
        load_run,
        read_sweep,
        read_goals,
        GoalSampler.load,
    ],
)
def test_a_url_is_refused_with_nothing_written(call, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="is a URL"):
        call("s3://bucket/run")
    assert not any(tmp_path.iterdir())


def test_a_goal_change_may_have_an_exponent():
    assert make_config("default", {"goal_changes": ["2.5e4:extend:25k"]}).changes[0].at == 25_000
