"""Checkpoints as trainers write them: adapters, tied weights under other names, and extra heads."""

import json
import shutil

import chex
import jax
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from magellax.models import Sampling
from magellax.models.pretrained import PretrainedSettings, describe_pretrained, export_peft, load_pretrained, loading
from magellax.models.pretrained.layers import LoRADense
from magellax.models.pretrained.layout import layout
from tests.models.pretrained import fixtures
from tests.models.pretrained.fixtures import (
    ACCELERATOR,
    OFFERED,
    TINY_LLAMA,
    assert_close,
    edited_copy,
    expected,
    load,
    noise,
)
from tests.models.pretrained.test_peers import needs_peer, peer_scores

EMBEDDING, DOWN = "model.embed_tokens.weight", "model.layers.1.mlp.down_proj"


def rewritten(name, folder, change):
    path = edited_copy(name, folder) / "model.safetensors"
    save_file(change(load_file(path)), path)
    return path.parent


def write_adapter(folder, shapes, **config):
    """A LoRA of rank 2 on each module of `shapes`, {module: (outputs, inputs)}."""
    folder.mkdir(exist_ok=True)
    tensors = {
        f"base_model.model.{module}.lora_{half}.weight": 0.1 * noise(module + half, shape)
        for module, (outputs, inputs) in shapes.items()
        for half, shape in (("A", (2, inputs)), ("B", (outputs, 2)))
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    usual = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, "base_model_name_or_path": str(TINY_LLAMA)}
    (folder / "adapter_config.json").write_text(json.dumps(usual | {"target_modules": list(shapes)} | config))
    return folder


def scores(folder, adapters=None, **settings):
    backbone, frozen = load_pretrained(folder, PretrainedSettings(lora_rank=4, lora_alpha=12, **settings))
    adapters = adapters or backbone.init_adapters(frozen, jax.random.key(0))
    return fixtures.quick_jit(backbone.score_only)(frozen, adapters, *fixtures.tokens("llama"))[OFFERED]


def test_an_export_loads_again_alone_or_beside_its_base(tmp_path):
    backbone, _, adapters = load("llama")
    export_peft(backbone, adapters, tmp_path / "alone")
    assert_close(scores(tmp_path / "alone"), expected("llama")["logits"])
    beside = shutil.copytree(tmp_path / "alone", edited_copy("llama", tmp_path), dirs_exist_ok=True)
    chex.assert_trees_all_equal(load_pretrained(beside)[1], load_pretrained(tmp_path / "alone")[1])
    unmerged = load_pretrained(beside, PretrainedSettings(merge_adapter=False))[1]
    chex.assert_trees_all_equal(unmerged, load_pretrained(TINY_LLAMA)[1])


@pytest.mark.parametrize(
    ("config", "scale"),
    [
        ({}, 3),
        ({"use_rslora": True}, 6 / 2**0.5),
        ({"alpha_pattern": {"down_proj": 1, "layers.0.mlp.down_proj": 9}}, 0.5),
    ],
)
def test_an_adapter_is_merged_at_its_scale(config, scale, tmp_path):
    merged = load_pretrained(write_adapter(tmp_path, {DOWN: (32, 48)}, **config))[1].decoder.layers.feed_forward.down
    base = load_pretrained(TINY_LLAMA)[1].decoder.layers.feed_forward.down
    change = scale * 0.01 * noise(f"{DOWN}B", (32, 2)) @ noise(f"{DOWN}A", (2, 48))
    np.testing.assert_allclose(merged.kernel - base.kernel, [0 * change.T, change.T], atol=1e-6)


def lightly_trained(name, folder, lora_alpha=0.01):
    """An adapter on the head and on every kernel but the last layer's, whose changes are under bfloat16's steps."""
    backbone = describe_pretrained(fixtures.locate(name))[0]
    kernels = [source for source in jax.tree.leaves(layout(backbone.architecture)) if source.transposed]
    shapes = {module.removesuffix(".weight"): source.shape for source in kernels for module in source.names[:-1]}
    shapes["lm_head"] = (backbone.architecture.vocabulary, backbone.width)
    return write_adapter(folder, shapes, lora_alpha=lora_alpha, base_model_name_or_path=str(fixtures.locate(name)))


def test_in_bfloat16_a_light_adapter_keeps_its_effect(tmp_path):
    """The effect on one layer's outputs, along the true one. Rounding the outputs adds noise, and no bias."""
    start, inputs = lightly_trained("qwen3", tmp_path), noise("inputs", (4096, 48))

    def outputs(model, dtype):
        down = load_pretrained(model, PretrainedSettings(dtype=dtype))[1].decoder.layers.feed_forward.down
        return np.float32(LoRADense(48, 32).apply({"params": jax.tree.map(lambda x: x[0], down)}, inputs))

    true, found = (outputs(start, one) - outputs(fixtures.locate("qwen3"), one) for one in ("float32", "bfloat16"))
    assert (true * found).sum() / (true * true).sum() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize(("name", "device"), [("qwen3", ACCELERATOR), ("t5", ACCELERATOR), ("qwen3", None)])
def test_an_adapter_that_is_kept_apart_equals_one_that_is_merged(name, device, tmp_path, monkeypatch):
    start = lightly_trained(name, tmp_path, lora_alpha=6)
    settings, (prompt, candidates) = PretrainedSettings(4, 12, dtype="float32"), fixtures.tokens(name)
    (_, base, adapters), merged = load(name), load_pretrained(start, settings)[1]
    monkeypatch.setattr(loading, "_sources", lambda backbone, start: start.kept_apart(layout(backbone.architecture)))
    backbone, apart = load_pretrained(start, settings, device)
    assert "start" in apart.decoder.layers.feed_forward.down and "start" not in merged.decoder.layers.feed_forward.down

    @fixtures.quick_jit
    def results(frozen):
        def loss(adapters):
            scores = backbone.score(frozen, adapters, prompt, candidates).scores[OFFERED]
            return scores.mean(), scores

        written = backbone.sample(frozen, adapters, prompt, jax.random.split(jax.random.key(0), 3), 2, Sampling(4))
        return *jax.grad(loss, has_aux=True)(adapters), backbone.embed(frozen, adapters, prompt), written

    def with_empty_start(frozen):
        """These weights in the shape of `apart`, so that one program serves all three."""
        own = {(jax.tree_util.GetAttrKey("head"),): frozen.embedding} | dict(jax.tree.leaves_with_path(frozen))
        return jax.tree.map_with_path(lambda path, x: own.get(path, np.zeros_like(x)), apart)

    _, scores, embedding, _ = results(with_empty_start(base))
    assert_close(scores, expected(name)["logits"])
    assert_close(embedding, expected(name)["embedding"])
    chex.assert_trees_all_close(results(apart), results(with_empty_start(merged)), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_a_model_with_an_adapter_is_the_same_model_in_either_type(name, tmp_path):
    start = lightly_trained(name, tmp_path)
    (backbone, frozen), (_, full) = (
        load_pretrained(start, PretrainedSettings(dtype=x)) for x in ("bfloat16", "float32")
    )
    chex.assert_trees_all_equal_shapes_and_dtypes(describe_pretrained(start, backbone.settings)[1], frozen)
    assert (frozen.head.dtype, frozen.embedding.dtype) == ("float32", "bfloat16")
    rounded = jax.tree.map(lambda x: np.asarray(x).astype("bfloat16"), (loading.merged_weights(backbone, frozen), full))
    chex.assert_trees_all_equal(*rounded)


@needs_peer
@pytest.mark.parametrize("saved", [None, "v_proj"])
def test_peft_agrees_on_the_export_after_an_adapter_with_trained_biases(saved, tmp_path):
    name = "llama3-rope-biases-bf16"
    config = {
        "bias": "all",
        "base_model_name_or_path": str(fixtures.locate(name)),
        "modules_to_save": saved and [saved],
    }
    start = write_adapter(tmp_path / "start", {DOWN: (32, 48)}, **config)
    with safe_open(fixtures.locate(name) / "model.safetensors", "numpy") as base:
        shapes = {key: tuple(base.get_slice(key).get_shape()) for key in base.keys()}  # noqa: SIM118
    trained = {
        f"base_model.model.{key.replace(DOWN, f'{DOWN}.base_layer')}": 0.3 * noise(key, shape)
        for key, shape in shapes.items()
        if key.endswith(".bias") or (saved and saved in key)
    }
    save_file(load_file(start / "adapter_model.safetensors") | trained, start / "adapter_model.safetensors")
    backbone, frozen = load_pretrained(start, PretrainedSettings(lora_rank=4, lora_alpha=12))
    export_peft(backbone, adapters := load(name)[2], tmp_path / "both")
    ours = fixtures.quick_jit(backbone.score_only)(frozen, adapters, *fixtures.tokens(name))[OFFERED]
    assert_close(ours, peer_scores(name, tmp_path / "both", tmp_path))


def test_an_export_after_an_adapter_holds_both(tmp_path):
    vocabulary = load("llama")[0].architecture.vocabulary
    shapes = {DOWN: (32, 48), "model.layers.0.self_attn.q_proj": (32, 32), "lm_head": (vocabulary, 32)}
    start, adapters = write_adapter(tmp_path / "start", shapes), load("llama")[2]
    backbone, frozen = load_pretrained(start, PretrainedSettings(lora_rank=4, lora_alpha=12))
    np.testing.assert_array_equal(frozen.embedding, load_file(TINY_LLAMA / "model.safetensors")[EMBEDDING])
    (start / "chat_template.jinja").write_text("its own")
    export_peft(backbone, adapters, tmp_path / "both")
    assert (tmp_path / "both" / "chat_template.jinja").read_text() == "its own"
    assert_close(scores(tmp_path / "both"), scores(start, adapters))


@needs_peer
def test_peft_agrees_on_an_adapter_over_other_layers_and_on_the_export_after_it(tmp_path):
    shapes = {DOWN: (32, 48), "model.layers.0.self_attn.q_proj": (32, 32), "model.layers.1.self_attn.k_proj": (16, 32)}
    start, adapters = write_adapter(tmp_path / "start", shapes, use_rslora=True), load("llama")[2]
    assert_close(scores(start), peer_scores("llama", start, tmp_path))
    export_peft(load_pretrained(start, PretrainedSettings(lora_rank=4, lora_alpha=12))[0], adapters, tmp_path / "both")
    assert_close(scores(start, adapters), peer_scores("llama", tmp_path / "both", tmp_path))


@pytest.mark.parametrize(
    ("shapes", "config", "message"),
    [
        ({DOWN: (32, 48)}, {"use_dora": True}, "use_dora is True"),
        ({DOWN: (32, 48)}, {"init_lora_weights": "pissa"}, "init_lora_weights is pissa"),
        ({DOWN: (32, 48)}, {"peft_type": "IA3"}, "peft_type is IA3"),
        ({DOWN: (32, 48)}, {"base_model_name_or_path": None}, "name its base"),
        ({DOWN: (32, 48)}, {"base_model_name_or_path": "/no/such/folder"}, "needs its base"),
        ({DOWN: (32, 40)}, {}, "does not fit its base, at model.layers.1.mlp.down_proj"),
        ({"model.layers.7.mlp.down_proj": (32, 48)}, {}, "does not fit"),
        ({"transformer.h.0.attn": (32, 48)}, {}, "names no layer"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(shapes, config, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load_pretrained(write_adapter(tmp_path, shapes, **config))


def test_an_adapter_below_the_base_is_named(tmp_path):
    folder = edited_copy("llama", tmp_path)
    write_adapter(folder / "checkpoint-500", {DOWN: (32, 48)})
    with pytest.warns(UserWarning, match="without the adapter in checkpoint-500"):
        chex.assert_trees_all_equal(load_pretrained(folder)[1], load_pretrained(TINY_LLAMA)[1])


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("llama", EMBEDDING, "lm_head.weight"),
        ("t5", "shared.weight", "encoder.embed_tokens.weight"),
        ("llama", "model.", "_orig_mod.model."),
    ],
)
def test_weights_are_found_under_their_other_names(name, old, new, tmp_path):
    folder = rewritten(name, tmp_path, lambda tensors: {key.replace(old, new): x for key, x in tensors.items()})
    chex.assert_trees_all_equal(load_pretrained(folder)[1], load_pretrained(fixtures.locate(name))[1])


def test_a_trainers_head_is_left_out_and_named(tmp_path):
    folder = rewritten("llama", tmp_path, lambda tensors: tensors | {"v_head.summary.weight": noise("v", (1, 32))})
    with pytest.warns(UserWarning, match="also holds v_head"):
        chex.assert_trees_all_equal(load_pretrained(folder)[1], load_pretrained(TINY_LLAMA)[1])
