"""LoRA on any linear layers, against the same model with the adapters merged into its kernels."""

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from magellax.experiments import make_config
from magellax.models import Sampling
from magellax.models.pretrained.layout import ADAPTED_MODULES
from tests.models.pretrained.fixtures import ACCELERATOR, load, quick_jit, tokens


def merged(frozen, adapters):
    frozen = jax.tree.map(lambda x: x, frozen)
    for stack, blocks in adapters.items():
        for kind, roles in blocks.items():
            for role, lora in roles.items():
                frozen[stack].layers[ADAPTED_MODULES[kind]][role]["kernel"] += 3 * (lora["b"] @ lora["a"]).mT
    return frozen


@pytest.mark.parametrize(
    ("name", "device", "layers"),
    [("t5", None, ("all",)), ("t5", ACCELERATOR, ("key", "output", "down")), ("llama", ACCELERATOR, ("all",))],
)
def test_outputs_and_gradients_are_those_of_merged_kernels(name, device, layers):
    backbone, frozen, adapters = load(name, device, lora_layers=layers)
    (prompt, candidates), off = tokens(name), jax.tree.map(np.zeros_like, adapters)

    @quick_jit
    def loss_and_gradient(frozen, adapters):
        def loss(adapters):
            scores = backbone.score(frozen, adapters, prompt, candidates).scores
            return scores[:, 0].mean() + backbone.embed(frozen, adapters, prompt)[:, 0].mean()

        return jax.value_and_grad(loss)(adapters)

    (value, gradient), (flat, unravel) = loss_and_gradient(frozen, adapters), ravel_pytree(adapters)
    assert value == pytest.approx(float(loss_and_gradient(merged(frozen, adapters), off)[0]), abs=1e-3)
    step = 2e-3 * np.random.default_rng(0).standard_normal(flat.shape, np.float32)
    ahead, behind = (loss_and_gradient(merged(frozen, unravel(flat + x)), off)[0] for x in (step, -step))
    assert ravel_pytree(gradient)[0] @ step == pytest.approx(float(ahead - behind) / 2, rel=0.03)


def test_sampling_reads_every_adapter_that_training_does():
    backbone, frozen, adapters = load("llama", lora_layers=("all",))
    prompt = tokens("llama")[0]

    @quick_jit
    def both(frozen, adapters):
        keys = jax.random.split(jax.random.key(0), len(prompt))
        written = backbone.sample(frozen, adapters, prompt, keys, 2, Sampling(4))
        return written.log_probability, backbone.log_probabilities(frozen, adapters, prompt, written.tokens)

    np.testing.assert_allclose(*both(frozen, adapters), atol=1e-4)


@pytest.mark.parametrize(
    ("layers", "message"), [((), "one or more"), (("q_proj",), "query key"), (("gate",), "no gate")]
)
def test_a_layer_that_the_model_lacks_is_refused(layers, message):
    with pytest.raises(ValueError, match=message):
        load("t5-relu-tied-sharded", lora_layers=layers)


@pytest.mark.parametrize(
    ("preset", "given", "wanted"),
    [
        ("problems", {}, ("all",)),
        ("reasoning", {"model": "owner/model"}, ("all",)),
        ("games", {"backbone.lora_layers": ["up"]}, ("up",)),
        ("paper", {}, ("query", "value")),
    ],
)
def test_a_model_that_writes_adapts_every_layer_by_default(preset, given, wanted):
    assert make_config(preset, given).backbone.lora_layers == wanted
