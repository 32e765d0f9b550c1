"""The benchmarks' form. Their figures are never tested."""

import json
import math

import numpy as np
import pytest

from magellax.envs import Text
from magellax.experiments import load_run
from magellax.experiments.bench import measure, sweep_host
from magellax.experiments.bench.states import sample_states, strings
from magellax.experiments.cli import main
from tests.experiments.doors import doors_config


def test_a_ratio_is_ours_over_the_peers_and_absent_without_one():
    assert measure.Result("x", 6, "steps/s", 2).ratio == 3
    assert measure.Result("x", 6, "steps/s").ratio is None


def test_the_first_call_only_warms_up(monkeypatch):
    timings = iter([100, 3, 1, 2])
    monkeypatch.setattr(measure, "seconds", lambda call: next(timings))
    assert measure.median_seconds(lambda: None, repeats=3) == 2


def test_the_sample_of_states_is_seeded_and_varied():
    states = sample_states(64)
    assert np.array_equal(states.prompt, sample_states(64).prompt)
    shown = [json.dumps(strings(Text(*state))) for state in zip(*states, strict=True)]
    assert len(set(shown)) > 40
    assert {"Goal: Grasp" in state for state in shown} == {True, False}


def test_an_unknown_benchmark_gets_a_suggestion(capsys):
    assert main(["bench", "step.biltin"]) == 2
    assert "did you mean step.builtin" in capsys.readouterr().err


@pytest.mark.slow
def test_json_is_all_that_standard_output_holds(capfd):
    assert main(["bench", "env.little-zoo", "--json"]) == 0
    rate, compiling = json.loads(capfd.readouterr().out)
    assert list(rate) == ["name", "value", "unit", "peer", "ratio"]
    assert (rate["name"], rate["unit"], compiling["unit"]) == ("env.little-zoo", "steps/s", "s")
    assert 0 < rate["value"] < math.inf
    assert (rate["peer"] is None) == (rate["ratio"] is None)


@pytest.mark.slow
def test_the_hosts_share_is_of_the_modelled_time_of_runs_that_were_all_written(tmp_path):
    results = sweep_host.time_batch([doors_config(seed=seed, episodes=300) for seed in range(2)], tmp_path)
    share, device, on_path, *_ = results
    assert [result for result in results if "modelled" in result.unit] == [share, device]
    summaries = [load_run(tmp_path / seed).summary() for seed in "01"]
    assert device.value == pytest.approx(max(one["updates"] for one in summaries) * sweep_host.UPDATE_SECONDS)
    assert share.value == pytest.approx(100 * on_path.value / device.value)
    assert [len(load_run(tmp_path / seed).metrics()) for seed in "01"] == [3, 3]
