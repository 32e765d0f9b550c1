"""The benchmarks' form. Their figures are never tested."""

import json
import math
import time
from functools import partial

import jax
import numpy as np
import pytest

from magellax.envs import LittleZoo, Text
from magellax.experiments import load_run, make_config
from magellax.experiments.bench import accelerator, grpo, measure, sweep_host, training
from magellax.experiments.bench.side_by_side import side_by_side
from magellax.experiments.bench.states import sample_states, strings
from magellax.experiments.cli import main
from magellax.models.pretrained import describe_pretrained
from tests.experiments.doors import doors_config
from tests.models.pretrained import fixtures
from tests.models.pretrained.test_peers import PEER_PYTHON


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


@pytest.mark.exhaustive
def test_the_towns_rate_counts_the_lives_of_whole_updates(monkeypatch, quick_compile):
    monkeypatch.setattr(training, "seconds", lambda function: function() or 2.0)
    hamlet = {"env": "zombies,map=hamlet,people=3,zombies=1,steps=8,recalled=2", "rollout.envs": 2}
    rate, _ = training.town_step_speed(10, hamlet)
    assert (rate.value, rate.peer) == (12 / 2, 12 / 2)  # two updates of six lives


def test_all_benchmarks_compile_before_any_is_timed_and_one_failure_costs_no_other(capsys):
    log = []

    def benchmark(name, await_turn):
        if name == "broken":
            raise MemoryError("no room")
        log.append("compiled")
        await_turn()
        log.append(name)
        time.sleep(0.01)  # long enough for another thread to cut in
        log.append(name)
        return [measure.Result(name, 1, "s")]

    results = side_by_side({name: partial(benchmark, name) for name in ("a", "broken", "b", "c")})
    assert [result.name for result in results] == ["a", "b", "c"]
    assert log[:3] == ["compiled"] * 3
    assert log[3::2] == log[4::2]
    assert "broken FAILED: MemoryError: no room" in capsys.readouterr().err


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a machine with no accelerator")
def test_the_accelerator_benchmark_refuses_a_cpu():
    with pytest.raises(ValueError, match="needs a GPU or a TPU"):
        accelerator.accelerator_speed()


@pytest.mark.download
def test_the_offline_model_has_the_shapes_and_token_counts_of_flan_t5_base():
    (ours, _), (real, _) = map(describe_pretrained, (accelerator.OFFLINE_MODEL, "google/flan-t5-base"))
    assert ours.architecture == real.architecture
    assert (ours.tokenizer.prefix, ours.tokenizer.suffix) == (real.tokenizer.prefix, real.tokenizer.suffix)
    # Numbered anew, the tokens must still be equal and unequal in the same places.
    pairs = {
        pair
        for phrase in LittleZoo().phrases
        for pair in zip(ours.tokenizer.encode(phrase), real.tokenizer.encode(phrase), strict=True)
    }
    assert len(pairs) == len({first for first, _ in pairs}) == len({second for _, second in pairs})


@pytest.mark.slow
def test_the_accelerator_benchmarks_parts_run_side_by_side(quick_compile):
    pretrained = make_config("paper", {"model": str(fixtures.TINY_T5), "agent.critic": "candidate", "goals": "500"})
    results = side_by_side(
        {
            "one": partial(accelerator.paper_speed, "one", doors_config(), lambda: 2.0),
            "three": partial(accelerator.batched_update_time, "three", doors_config(), 3),
            "error": partial(accelerator.model_error, pretrained, states=64, target=fixtures.ACCELERATOR),
        }
    )
    found = {result.name: result for result in results}
    assert list(found) == ["one", "one.cycle", "one.compile", "three", "three.compile", "error.scores", "error.hidden"]
    rollout = doors_config().rollout
    assert found["one.cycle"].ratio == pytest.approx(1e3 * rollout.envs * rollout.steps / found["one"].value / 2)
    assert 0.01 < found["error.hidden"].value < 5


@pytest.mark.slow
def test_the_grpo_benchmark_needs_no_download(quick_compile):
    config = grpo.QWEN3_06B | {"vocab_size": 400, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    (result,) = grpo.offline_speed("x", config, grpo.Sizes(2, 2, 4), accelerator.with_random_weights, measure.at_once)
    assert result.value > 0 and (result.peer is not None) == bool(PEER_PYTHON)


@pytest.mark.slow
def test_the_short_completions_of_the_grpo_benchmark_are_a_quarter_of_the_limit(quick_compile, tmp_path, capsys):
    model = fixtures.edited_copy("llama", tmp_path, eos_token_id=1)
    (result,) = grpo.short_speed("x", str(model), grpo.Sizes(4, 8, 16))
    short, full = (int(line.split()[-1]) for line in capsys.readouterr().err.splitlines() if "completions of" in line)
    assert (3 <= short <= 5, full) == (True, 16) and result.ratio > 0


def test_a_peer_that_fails_is_left_out(capsys):
    assert measure.peer_or_none(lambda: 2.0) == 2
    assert measure.peer_or_none(lambda: 1 / 0) is None
    assert "the peer FAILED: ZeroDivisionError" in capsys.readouterr().err
