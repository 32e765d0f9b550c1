"""What loads, and how the rest is refused."""

import os
import subprocess
import sys

import chex
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from magellax.models.device import Device
from magellax.models.pretrained import PretrainedSettings, describe_pretrained, load_pretrained, random_weights
from tests.models.pretrained.fixtures import TINY, TINY_LLAMA, TINY_T5, edited_copy, locate


@pytest.mark.parametrize("name", TINY)
def test_describing_needs_no_weights_and_agrees_with_loading(name, tmp_path):
    folder, settings = edited_copy(name, tmp_path), PretrainedSettings(dtype="bfloat16")
    backbone, frozen = load_pretrained(folder, settings)
    for path in folder.glob("model*"):
        path.unlink()
    described, shapes = describe_pretrained(folder, settings)
    assert {described} == {backbone}
    chex.assert_trees_all_equal_shapes_and_dtypes(shapes, frozen)


SLIDING = {"use_sliding_window": True, "sliding_window": 4, "layer_types": None}


@pytest.mark.parametrize(
    ("name", "changes", "window"),
    [
        ("mistral", {}, (9, (True, True))),
        ("mistral", {"sliding_window": None}, None),
        ("qwen2-yarn-sharded", SLIDING | {"max_window_layers": 1}, (4, (False, True))),
        ("qwen2-yarn-sharded", SLIDING | {"max_window_layers": 2}, None),
        ("qwen3", SLIDING | {"layer_types": ["sliding_attention", "full_attention"]}, (4, (True, False))),
        ("smollm3", SLIDING, (4, (False, True))),
    ],
)
def test_sliding_windows_are_on_the_layers_where_transformers_has_them(name, changes, window, tmp_path):
    found = describe_pretrained(edited_copy(name, tmp_path, **changes))[0].architecture.window
    assert (found and found[:2]) == window


@pytest.mark.parametrize(
    ("name", "changes", "positions"),
    [
        ("t5", {}, None),
        ("llama3-rope-biases-bf16", {"max_position_embeddings": 100}, 100),
        ("qwen2-yarn-sharded", {"max_position_embeddings": 64}, 4 * 64),
    ],
)
def test_a_models_positions_allow_for_yarn(name, changes, positions, tmp_path):
    assert describe_pretrained(edited_copy(name, tmp_path, **changes))[0].architecture.positions == positions


def test_random_weights_fit_the_shapes_and_follow_the_seed():
    _, shapes = describe_pretrained(TINY_T5, PretrainedSettings(dtype="bfloat16"))
    first, again, other = (random_weights(shapes, seed) for seed in (1, 1, 2))
    chex.assert_trees_all_equal_shapes_and_dtypes(first, shapes)
    assert np.array_equal(first.head, again.head)
    assert not np.array_equal(first.head, other.head)


def test_the_automatic_dtype_follows_the_device():
    devices = {Device(): "float32", Device("tpu", bfloat16=True): "bfloat16", Device("gpu"): "float32"}
    for device, dtype in devices.items():
        assert describe_pretrained(TINY_LLAMA, device=device)[1].embedding.dtype == dtype


def test_a_flan_t5_saved_by_transformers_5_keeps_its_own_head(tmp_path):
    resaved = edited_copy("t5", tmp_path, tie_word_embeddings=True, scale_decoder_outputs=False)
    backbone, frozen = load_pretrained(resaved, PretrainedSettings(dtype="float32"))
    assert backbone.architecture.logit_scale == 1
    np.testing.assert_array_equal(frozen.head, load_file(TINY_T5 / "model.safetensors")["lm_head.weight"])


@pytest.mark.parametrize(
    "setting",
    [{"lora_rank": 0}, {"lora_rank": 2.5}, {"lora_alpha": float("nan")}, {"scoring": "sum"}, {"dtype": "float16"}],
)
def test_bad_settings_are_named(setting):
    with pytest.raises(ValueError, match=f"{next(iter(setting))} must be"):
        PretrainedSettings(**setting)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"model_type": "gpt2"}, "model_type is 'gpt2', not t5 or llama or qwen2"),
        ("llama", {"model_type": None}, "lacks 'model_type'"),
        ("t5", {"architectures": ["T5EncoderModel"]}, "architectures is 'T5EncoderModel'"),
        ("t5", {"feed_forward_proj": "gated-mish"}, "feed_forward_proj is 'mish'"),
        ("t5", {"d_model": "32"}, "d_model is '32', not a positive whole number"),
        ("llama", {"quantization_config": {"bits": 4}}, "sets quantization_config"),
        ("llama", {"num_key_value_heads": 3}, "does not divide"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type is 'dynamic'"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "lacks 'factor'"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "sets partial_rotary_factor"),
        ("smollm3", {"layer_types": ["sliding_attention"] * 2}, "not on the layers that lack a rotary"),
        ("smollm3", {"no_rope_layers": [1]}, "kinds of 1 layers, and has 2"),
        ("qwen2-yarn-sharded", {"layer_types": ["sliding_attention"] * 2}, "layer_types is 'sliding_attention'"),
        ("llama", {"vocab_size": 100}, "but the model has only 100"),
        ("llama", {"intermediate_size": 40}, r"is F32\[48, 32\], not floats \[40, 32\]"),
        ("llama", {"num_hidden_layers": 3}, r"model\.layers\.2\..* is missing"),
        ("llama", {"num_hidden_layers": 1}, r"model\.layers\.1\..* has no place"),
        ("llama", {"tie_word_embeddings": False}, "lm_head.weight is missing"),
        ("llama-linear-rope-f16", {"tie_word_embeddings": True}, "the weights differ"),
    ],
)
def test_a_config_that_would_give_another_model_is_refused(name, changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load_pretrained(edited_copy(name, tmp_path, **changes))


@pytest.mark.parametrize("name", ["llama", "qwen2-yarn-sharded"])
@pytest.mark.parametrize("damage", ["missing", "cut short"])
def test_a_missing_or_damaged_file_is_named(name, damage, tmp_path):
    for original in locate(name).iterdir():
        path = edited_copy(name, tmp_path / original.stem) / original.name
        path.unlink()
        if damage == "cut short":
            path.write_bytes(original.read_bytes()[:-20])
        with pytest.raises(ValueError, match=original.name):
            load_pretrained(path.parent)


def test_quantised_weights_are_refused(tmp_path):
    path = edited_copy("llama", tmp_path) / "model.safetensors"
    save_file({name: tensor.astype(np.int8) for name, tensor in load_file(path).items()}, path)
    with pytest.raises(ValueError, match="is I8"):
        load_pretrained(path.parent)


def test_a_path_that_is_no_folder_is_refused(tmp_path):
    with pytest.raises(ValueError, match="neither a folder nor a Hugging Face id"):
        load_pretrained(tmp_path / "absent")


def test_offline_a_cached_model_loads_and_another_is_a_clear_error(tmp_path):
    cached, revision = tmp_path / "models--tiny--sharded", "0" * 40
    edited_copy("qwen2-yarn-sharded", cached / "snapshots").rename(cached / "snapshots" / revision)
    (absent := cached / ".no_exist" / revision).mkdir(parents=True)
    (absent / "adapter_config.json").touch()
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(revision)
    script = (
        "from magellax.models.pretrained import load_pretrained as load\n"
        "print(load('tiny/sharded')[0].width)\n"
        "load('google/flan-t5-small')"
    )
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert result.stdout == "32\n"
    assert result.stderr.splitlines()[-1].startswith("ValueError: google/flan-t5-small is not a folder")
    assert "unset HF_HUB_OFFLINE" in result.stderr
