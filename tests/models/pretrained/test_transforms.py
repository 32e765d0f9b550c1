"""The backbone as the compiled step uses it: batched over runs, lowered for accelerators, and costed in advance."""

import dataclasses
import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from magellax.models import PAD
from magellax.models.pretrained import PretrainedSettings, describe_pretrained
from magellax.models.pretrained.packing import pack
from magellax.models.pretrained.transformer import Inputs
from tests.models.pretrained import fixtures
from tests.models.pretrained.fixtures import assert_close, expected, load, padded, quick_jit


def described(name, device=None, **settings):
    backbone, frozen = describe_pretrained(fixtures.locate(name), PretrainedSettings(**settings), device)
    backbone = dataclasses.replace(backbone, block_overhead=16)
    return backbone, frozen, jax.eval_shape(backbone.init_adapters, frozen, jax.random.key(0))


def total(backbone, frozen, adapters, prompt, candidates):
    if not candidates.size:
        return backbone.embed(frozen, adapters, prompt).sum()
    return sum(x.sum() for x in backbone.score(frozen, adapters, prompt, candidates))


def test_fresh_adapters_are_pefts():
    backbone, _, _ = described("llama", lora_rank=8)
    first, second = quick_jit(backbone.init_adapters)(None, jax.random.key(0))["decoder"]["attention"].values()
    assert (first["a"].shape, second["b"].shape) == ((2, 8, 32), (2, 16, 8))
    assert not first["b"].any()
    assert 0.9 < -first["a"].min() * 32**0.5 <= 1
    assert len(np.unique([first["a"], second["a"]])) > 1000


@pytest.mark.parametrize("name", ["t5", "qwen2-yarn-sharded"])
def test_flax_initialises_the_variables_that_are_loaded_and_trained(name):
    backbone, frozen, adapters = described(name, dtype="bfloat16")

    def both(frozen, adapters, tokens):
        model, variables = backbone.bind(frozen, adapters).unbind()
        inputs = Inputs(tokens, pack(tokens != PAD, 16), np.arange(4) if name == "t5" else tokens)
        return model.init(jax.random.key(0), inputs, inputs if name == "t5" else None), variables

    def by_path(tree):
        return {
            jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in jax.tree.leaves_with_path(tree)
        }

    fresh, loaded = jax.eval_shape(both, frozen, adapters, np.zeros((2, 4), np.int32))
    chex.assert_trees_all_equal_shapes_and_dtypes(by_path(fresh), by_path(loaded))


@pytest.mark.slow
def test_runs_batched_over_one_frozen_model_equal_runs_alone():
    backbone, frozen, adapters = load("llama")
    prompt = padded(fixtures.tokens("llama")[0], 3, 64)
    prompts = np.stack([np.where(np.arange(64) < 5, prompt, PAD), prompt])  # one block, and two
    runs = jax.tree.map(lambda x: np.stack([-x, x]), adapters)

    def loss(adapters, frozen, prompt):
        embedding = backbone.embed(frozen, adapters, prompt)
        return embedding[:, 0].sum(), embedding

    gradient = jax.grad(loss, has_aux=True)
    together = quick_jit(jax.vmap(gradient, (0, None, 0)))(runs, frozen, prompts)
    assert_close(together[1][1], expected("llama")["embedding"])
    alone = quick_jit(gradient)(jax.tree.map(lambda x: x[0], runs), frozen, prompts[0])
    jax.tree.map(lambda batched, single: assert_close(batched[0], np.asarray(single)), together, alone)


@pytest.mark.parametrize("name", ["t5", "qwen2-yarn-sharded"])
def test_the_gradient_lowers_for_accelerators_with_no_callback(name):
    backbone, frozen, adapters = described(name, fixtures.ACCELERATOR)
    tokens = np.zeros((8, 40), np.int32), np.zeros((8, 5, 6), np.int32)
    traced = jax.jit(jax.grad(total, 2), static_argnums=0).trace(backbone, frozen, adapters, *tokens)
    text = traced.lower(lowering_platforms=("cuda", "tpu")).as_text()
    assert "custom_call" not in text
    assert all("bf16" not in line for line in text.splitlines() if "rsqrt" in line or "exponential" in line)
    assert {leaf.dtype for leaf in jax.tree.leaves(traced.out_info)} == {np.dtype("float32")}


def count_flops(function, *args):
    def count(jaxpr):
        flops = 0
        for equation in jaxpr.eqns:
            if equation.primitive.name == "dot_general":
                (contracted, _), _ = equation.params["dimension_numbers"]
                depth = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
                flops += 2 * depth * equation.outvars[0].aval.size
            flops += equation.params.get("length", 1) * sum(map(count, jaxprs_in_params(equation.params)))
        return flops

    jaxpr = jax.make_jaxpr(function)(*args).jaxpr
    return count(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0])


@pytest.mark.parametrize(
    ("name", "candidates", "settings"),
    [("t5", 3, {}), ("t5-relu-tied-sharded", 0, {}), ("llama", 3, {"remat": True, "scoring": "log-prob"})],
)
def test_cost_counts_the_products_that_are_traced(name, candidates, settings):
    backbone, frozen, adapters = described(name, **settings)
    arguments = frozen, adapters, np.zeros((1, 20), np.int32), np.zeros((1, candidates, 4), np.int32)
    forward = count_flops(lambda *x: total(backbone, *x), *arguments)
    both = count_flops(jax.value_and_grad(lambda *x: total(backbone, *x), 1), *arguments)
    cost = backbone.cost(20, candidates, 4)
    # In a single block the vocabulary meets the prompt's rows too, and its product is kept for the gradient.
    vocabulary = 2 * 32 * backbone.architecture.vocabulary * ("scoring" in settings)
    assert cost.forward_flops == pytest.approx(forward - 20 * vocabulary, rel=0.01)
    assert cost.backward_flops == pytest.approx(both - forward - (20 - 12) * vocabulary, rel=0.01)


@pytest.mark.parametrize("block_overhead", [16, 64, 2048])  # from many blocks to one
@pytest.mark.parametrize(("name", "remat"), [("t5", False), ("llama", False), ("llama", True)])
def test_the_gradient_keeps_what_cost_says_and_no_copy_of_the_weights(name, remat, block_overhead, tmp_path):
    sizes = {"d_model": 512, "d_kv": 64, "d_ff": 1024, "num_layers": 8, "num_decoder_layers": 8}
    sizes |= {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 16}
    backbone, frozen = describe_pretrained(
        fixtures.edited_copy(name, tmp_path, **sizes), PretrainedSettings(remat=remat)
    )
    backbone = dataclasses.replace(backbone, block_overhead=block_overhead)
    adapters = jax.eval_shape(backbone.init_adapters, frozen, jax.random.key(0))
    tokens = jnp.zeros((8, 64), jnp.int32), jnp.zeros((8, 5, 6), jnp.int32)

    def pullback(frozen, adapters):
        return jax.vjp(lambda adapters: total(backbone, frozen, adapters, *tokens), adapters)[1]

    def size(tree):
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))

    kept = size(jax.eval_shape(pullback, frozen, adapters)) - size(frozen)
    slack = 3 if remat else 1.7 if block_overhead == 2048 else 1.5  # a single block has no spare rows
    assert kept < 8 * backbone.cost(64, 5, 6).backward_bytes < slack * kept
