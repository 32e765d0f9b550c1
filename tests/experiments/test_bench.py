"""The benchmarks' form. Their figures are never tested."""

import json
import math
import sys
import types

import numpy as np
import pytest

from magellax.envs import LittleZoo, Text
from magellax.experiments import make_config
from magellax.experiments.bench import accelerator, grpo, measure, runner, training
from magellax.experiments.bench.measure import Result
from magellax.experiments.bench.states import sample_states, strings
from magellax.experiments.cli import main
from magellax.models.pretrained import describe_pretrained
from tests.experiments.doors import doors_config
from tests.models.pretrained import fixtures
from tests.models.pretrained.test_peers import PEER_PYTHON


@pytest.fixture
def faked(monkeypatch):
    """Benchmarks that run in this process, and of which those on environments fail."""

    def measured(name):
        if name.startswith("env."):
            raise MemoryError("no room")
        return [Result(name, 6, "steps/s", 2, 1.5)]

    monkeypatch.setattr(runner, "_in_own_process", lambda function, *arguments: function(*arguments))
    monkeypatch.setattr(runner, "_measure", measured)
    monkeypatch.setattr(runner, "on_accelerator", lambda: False)


def test_a_ratio_is_ours_over_the_peers_and_a_compile_time_has_its_own_row(faked, capsys):
    assert main(["bench", "step.town", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == [
        {"name": "step.town", "value": 6, "unit": "steps/s", "peer": 2, "ratio": 3},
        {"name": "step.town.compile", "value": 1.5, "unit": "s", "peer": None, "ratio": None},
    ]


@pytest.mark.parametrize("has_accelerator", [False, True])
def test_all_that_can_run_here_do_and_one_failure_costs_no_other(faked, has_accelerator, monkeypatch, capsys):
    monkeypatch.setattr(runner, "on_accelerator", lambda: has_accelerator)
    assert main(["bench"]) == 0
    shown = capsys.readouterr()
    assert "sweep.throughput" in shown.out and ("step.paper" in shown.out) == has_accelerator
    assert "env.zombies FAILED: MemoryError: no room" in shown.err


@pytest.mark.parametrize("name", ["accelerator", "step.paper"])
def test_an_accelerators_benchmark_refuses_a_cpu(faked, name, capsys):
    assert main(["bench", name]) == 2
    assert "needs a GPU or a TPU" in capsys.readouterr().err


def test_the_first_call_only_warms_up(monkeypatch):
    timings = iter([100, 3, 1, 2])
    monkeypatch.setattr(measure, "seconds", lambda function: next(timings))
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


def test_the_towns_rate_counts_the_lives_of_whole_updates(monkeypatch):
    run = types.SimpleNamespace(state=types.SimpleNamespace(episodes=6), advance=None, compile_seconds=1)
    monkeypatch.setattr(training, "Stepper", lambda config: run)
    monkeypatch.setattr(training, "seconds", lambda function, updates: updates / 10)
    (rate,) = training.town_step_speed("x", lives=10)
    assert rate.value == pytest.approx(12 / 0.2)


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
def test_an_update_is_timed_alone_beside_a_peer_and_in_a_batch(monkeypatch):
    monkeypatch.setattr(accelerator, "sample_states", lambda count: None)
    monkeypatch.setattr(accelerator, "peer_speed", lambda *_: 2.0)
    config = doors_config()
    update, cycle = accelerator.update_time("one", config, peer=True)
    assert (cycle.name, cycle.peer) == ("one.cycle", 2)
    assert cycle.value == pytest.approx(1e3 * config.rollout.envs * config.rollout.steps / update.value)
    (batched,) = accelerator.batched_update_time("three", config, 3)
    assert batched.unit == update.unit == "ms" and batched.value > 0


@pytest.mark.slow
def test_an_accelerators_error_from_float32_is_small():
    config = make_config("paper", {"model": str(fixtures.TINY_T5), "agent.critic": "candidate", "goals": "500"})
    scores, hidden = accelerator.model_error("error", config, states=64, target=fixtures.ACCELERATOR)
    assert (scores.name, hidden.name) == ("error.scores", "error.hidden")
    assert 0.01 < hidden.value < 5


@pytest.mark.slow
def test_the_grpo_benchmark_needs_no_download():
    config = grpo.QWEN3_06B | {"vocab_size": 400, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    (result,) = grpo.grpo_speed("x", config, grpo.Sizes(2, 2, 4))
    assert result.value > 0 and (result.peer is not None) == bool(PEER_PYTHON)


@pytest.mark.slow
def test_the_short_completions_of_the_grpo_benchmark_are_a_quarter_of_the_limit(tmp_path, capsys):
    model = fixtures.edited_copy("llama", tmp_path, eos_token_id=1)
    (result,) = grpo.short_speed("x", str(model), grpo.Sizes(4, 8, 16))
    short, full = (int(line.split()[-1]) for line in capsys.readouterr().err.splitlines() if "completions of" in line)
    assert (3 <= short <= 5, full) == (True, 16) and result.peer > 0


@pytest.mark.parametrize(("script", "value"), [("print('{\"value\": 2}')", 2), ("1 / 0", None)])
def test_a_peer_that_fails_is_left_out(script, value, tmp_path, monkeypatch, capsys):
    (tmp_path / "peer.py").write_text(script)
    monkeypatch.setattr(measure, "_PEERS", tmp_path)
    monkeypatch.setenv("MAGELLAX_PEER_PYTHON", sys.executable)
    assert measure.run_peer("peer.py") == value
    assert ("ZeroDivisionError" in capsys.readouterr().err) == (value is None)
