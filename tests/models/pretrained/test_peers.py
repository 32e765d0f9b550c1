"""Exported adapters, and the PyTorch scripts that read them or race us."""

import json
import os
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from magellax.models import PAD
from magellax.models.pretrained import export_peft
from tests.models.pretrained import fixtures
from tests.models.pretrained.fixtures import OFFERED, assert_close, load, noise, quick_jit

PEER_PYTHON = os.environ.get("MAGELLAX_PEER_PYTHON")
needs_peer = pytest.mark.skipif(
    not PEER_PYTHON, reason="set MAGELLAX_PEER_PYTHON to a Python that has peers/requirements.txt installed"
)


def run_peer(script, *arguments):
    command = [PEER_PYTHON, fixtures.HERE.parents[2] / "peers" / script, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def peer_scores(name, adapter, scratch):
    states = [
        {"prompt": prompt[prompt != PAD].tolist(), "candidates": [row[row != PAD].tolist() for row in rows[offered]]}
        for prompt, rows, offered in zip(*fixtures.tokens(name), OFFERED, strict=True)
    ]
    (scratch / "states.json").write_text(json.dumps(states))
    return np.concatenate(run_peer("reference.py", fixtures.locate(name), adapter, scratch / "states.json"))


def test_an_export_has_pefts_names_and_settings(tmp_path):
    backbone, _, adapters = load("t5")
    export_peft(backbone, adapters, tmp_path / "new" / "adapter")
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["adapter"]
    config = json.loads((tmp_path / "new" / "adapter" / "adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], config["target_modules"]) == (4, 12, ["q", "v"])
    tensors = load_file(tmp_path / "new" / "adapter" / "adapter_model.safetensors")
    assert len(tensors) == (2 + 2 * 3) * 4
    name = "base_model.model.decoder.block.2.layer.1.EncDecAttention.v.lora_B.weight"
    np.testing.assert_array_equal(tensors[name], noise(name, (24, 4)) * 0.2 * 24**-0.5)


def test_an_export_never_overwrites(tmp_path):
    backbone, _, adapters = load("llama")
    with pytest.raises(ValueError, match="already exists"):
        export_peft(backbone, adapters, tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_failed_export_leaves_nothing(tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    backbone, _, adapters = load("llama")
    monkeypatch.setattr(Path, "write_bytes", full_disk)
    with pytest.raises(ValueError, match="No space left"):
        export_peft(backbone, adapters, tmp_path / "adapter")
    assert not list(tmp_path.iterdir())


def test_only_a_models_own_adapters_are_exported(tmp_path):
    backbone, _, adapters = load("llama", lora_rank=8)
    with pytest.raises(ValueError, match=r"not adapters of .* at rank 8"):
        export_peft(backbone, adapters, tmp_path / "adapter")
    with pytest.raises(ValueError, match="only a pretrained model"):
        export_peft(object(), adapters, tmp_path / "adapter")


@needs_peer
@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("t5", ("all",)),
        ("llama", ("all",)),
        pytest.param("google/flan-t5-small", ("query", "value"), marks=pytest.mark.download),
    ],
)
def test_peft_loads_an_export_and_gives_our_scores(name, layers, tmp_path):
    backbone, frozen, adapters = load(name, lora_alpha=20.5, lora_layers=layers)
    export_peft(backbone, adapters, tmp_path / "adapter")
    ours = quick_jit(backbone.score_only)(frozen, adapters, *fixtures.tokens(name))
    assert_close(ours[OFFERED], peer_scores(name, tmp_path / "adapter", tmp_path))
    revision = json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())["revision"]
    assert len(revision) == 40 if name in fixtures.REAL else revision is None


@needs_peer
@pytest.mark.download
@pytest.mark.parametrize("name", ["google/flan-t5-small", pytest.param(fixtures.REAL[2], marks=pytest.mark.exhaustive)])
def test_the_timed_peer_computes_our_scores(name):
    backbone, frozen, _ = load(name)
    result = run_peer("torch_peer.py", "cycle", name, fixtures.HERE / "expected" / "states.json")
    adapters = backbone.init_adapters(frozen, jax.random.key(0))
    ours = jax.jit(backbone.score_only)(frozen, adapters, *fixtures.tokens(name))
    assert_close(ours[0], np.array(result["first_scores"]))
    assert result["value"] == pytest.approx(64 / result["cycle_seconds"])
