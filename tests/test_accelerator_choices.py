"""What an accelerator would be given, checked on a CPU: its precision, its memory plans, and that it learns."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

from magellax.engine.checkpoint import state_template
from magellax.engine.step import step
from magellax.experiments import load_run, make_config, train
from magellax.experiments.run.assembly import plan_run
from magellax.experiments.run.costs import plan_to_fit
from magellax.models.device import Device
from magellax.models.pretrained import describe_pretrained
from magellax.models.pretrained import model as pretrained_model
from tests.models.pretrained.fixtures import (
    ACCELERATOR,
    TINY_LLAMA,
    TINY_T5,
    assert_close,
    edited_copy,
    expected,
    load,
    quick_jit,
    tokens,
)

SMOLLM2 = {"vocab_size": 49_152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
SMOLLM2 |= {"num_attention_heads": 9, "num_key_value_heads": 3, "eos_token_id": 1}


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def traced_step(preset, settings):
    engine, (goals, *_) = plan_run(make_config(preset, {"devices": 1, **settings}), target=ACCELERATOR)
    return list(equations(jax.make_jaxpr(step)(engine, state_template(engine, goals)).jaxpr))


@pytest.mark.parametrize(
    ("preset", "settings"),
    [
        ("default", {"goals": "500", "backbone.dtype": "float32"}),
        pytest.param("self-regulated", {}, marks=pytest.mark.slow),
        pytest.param("zombies", {}, marks=pytest.mark.slow),
        ("reasoning", {}),
    ],
)
def test_every_product_of_float32_is_at_full_precision(preset, settings):
    products = [one for one in traced_step(preset, settings) if one.primitive.name == "dot_general"]
    wide = [one for one in products if all(x.aval.dtype == jnp.float32 for x in one.invars)]
    assert {one.params["precision"] for one in wide} == {(jax.lax.Precision.HIGHEST,) * 2}


@pytest.mark.parametrize("model", [TINY_T5, TINY_LLAMA])
def test_the_masks_of_bins_gather_no_single_values_for_each_pair(model):
    backbone, frozen = describe_pretrained(model, device=ACCELERATOR)
    draw = np.random.default_rng(0)
    prompt = np.where(np.arange(48) < draw.integers(8, 49, (64, 1)), draw.integers(4, 99, (64, 48)), -1)
    text = prompt, draw.integers(4, 7, (64, 3, 2))
    backbone = backbone.packed_for([("score", *text)])
    adapters = jax.eval_shape(backbone.init_adapters, None, jax.random.key(0))
    gathers = [
        one
        for one in equations(jax.make_jaxpr(backbone.score)(frozen, adapters, *text).jaxpr)
        if one.primitive.name == "gather" and np.prod(one.params["slice_sizes"]) == 1
    ]
    assert 0 < max(one.outvars[0].aval.size for one in gathers) <= 64 * (48 + 3 * 2)  # one for each slot


def test_a_long_prompt_gets_a_micro_batch_that_fits_a_laptop(tmp_path):
    model = edited_copy("llama", tmp_path, **SMOLLM2)
    config = make_config("default", {"model": str(model), "env": "babyai-text", "learner": "ppo", "devices": 1})
    assert plan_to_fit(config)[1].memory.total < 16e9


@pytest.mark.parametrize("device", [None, Device("gpu", 18 * 10**9, bfloat16=True, cudnn=True, attached=False)])
def test_one_long_problem_does_not_get_a_run_refused(device, tmp_path):
    rows = ({"prompt": f"{number} " + " Grow" * words} for number, words in enumerate([5] * 20 + [5000]))
    (tmp_path / "p.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {"model": str(edited_copy("llama", tmp_path, **SMOLLM2)), "goals": tmp_path / "p.jsonl"}
    settings |= {"reward": "tests.compat.rewards:is_odd", "learner.max_tokens": 32, "text.longest": 30_000}
    plan, estimate = plan_to_fit(make_config("problems", settings), target=device)
    assert plan.engine.agent.lexicon.prompt_length > 5000 and estimate.memory.total < 16e9


def test_a_long_prompt_is_embedded_as_a_short_one_is(monkeypatch):
    backbone, frozen, adapters = load("llama")
    monkeypatch.setattr(pretrained_model, "LONG_STEM", 8)
    assert_close(quick_jit(backbone.embed)(frozen, adapters, tokens("llama")[0]), expected("llama")["embedding"])


@pytest.mark.parametrize(("prompt", "group", "length"), [(80, 8, 128), (80, 1, 1024), (600, 4, 16)])
def test_the_plan_for_a_gradient_is_a_little_above_its_compiled_size(prompt, group, length, tmp_path):
    backbone, frozen = describe_pretrained(edited_copy("llama", tmp_path, **SMOLLM2))
    adapters = jax.eval_shape(backbone.init_adapters, None, jax.random.key(0))
    gradient = jax.jit(
        jax.grad(lambda adapters, frozen, *text: backbone.log_probabilities(frozen, adapters, *text).sum())
    )
    lowered = gradient.lower(adapters, frozen, np.zeros((1, prompt), np.int32), np.zeros((1, group, length), np.int32))
    compiled = lowered.compile({"xla_backend_optimization_level": 0}).memory_analysis().temp_size_in_bytes
    planned = group * backbone.completion_cost(prompt, group, length).backward_bytes
    assert 0.9 < (planned + backbone.overhead_bytes(group * length)) / compiled < 1.5


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(("preset", "split", "least"), [("balanced", "train", 0.9), ("reasoning", "test", 0.21)])
@pytest.mark.usefixtures("optimized")
def test_a_preset_reaches_its_usual_success(preset, split, least, tmp_path, monkeypatch):
    monkeypatch.setattr(Device, "of", classmethod(lambda *_: ACCELERATOR))
    curriculum = "spread" if preset == "reasoning" else preset
    summary = train(make_config(preset, {"devices": 1, "curriculum": curriculum}), tmp_path / "run", quiet=True)
    agent = load_run(tmp_path / "run").engine.agent
    assert (agent.backbone.dtype, agent.batching.device) == ("bfloat16", ACCELERATOR)
    success = {name: value for name, value in summary.items() if name.startswith(f"success/{split}/")}
    success.pop("success/train/impossible", None)
    print(json.dumps(success))
    assert np.mean(list(success.values())) > least
