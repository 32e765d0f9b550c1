import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from magellax.experiments import load_run
from magellax.experiments.cli import main
from magellax.models.pretrained.export import peft_tensors
from tests.experiments.tiny import flags
from tests.models.pretrained.fixtures import TINY_LLAMA

SETTINGS = {
    "curriculum": "uniform",
    "goals": "grasp",
    "episodes": 60,
    "rollout.envs": 4,
    "learner.batch_size": 4,
    "estimator.batch_size": 4,
    "evaluation.train": 4,
    "evaluation.held_out": 0,
}


@pytest.mark.slow
def test_a_model_folder_trains_and_exports_from_any_directory(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(TINY_LLAMA.parent)
    assert main(["train", "--model", TINY_LLAMA.name, "--out", str(tmp_path / "run"), *flags(SETTINGS)]) == 0
    shown = capsys.readouterr().out
    assert "estimated memory" in shown
    assert ("would take roughly" in shown) == ("cpu device" in shown)

    monkeypatch.chdir(tmp_path)
    assert main(["export", "run", "--out", "adapter"]) == 0
    run, exported = load_run("run"), load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    np.testing.assert_equal(exported, peft_tensors(run.engine.agent.backbone, run.state.policy.adapters))
    assert all(matrix.any() for name, matrix in exported.items() if "lora_B" in name)
    config = json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(TINY_LLAMA.resolve())

    shutil.copytree(TINY_LLAMA, "moved")
    assert main(["export", "run", "--out", "again", "--model", "moved"]) == 0
    assert main(["train", "--model", "moved", "--out", "run", *flags(SETTINGS)]) == 0
    assert "has finished" in capsys.readouterr().out
    weights = load_file("moved/model.safetensors")
    save_file({name: 2 * array for name, array in weights.items()}, "moved/model.safetensors")
    assert main(["export", "run", "--out", "other", "--model", "moved"]) == 2
    assert "was trained with frozen weights" in capsys.readouterr().err
