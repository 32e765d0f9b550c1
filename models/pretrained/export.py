"""Exports trained adapters as a folder that PEFT loads."""

import json
import os
import tempfile
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy

from magellax.models.backbone import Backbone, Weights
from magellax.models.pretrained import files
from magellax.models.pretrained.layout import Source, adapted
from magellax.models.pretrained.model import Pretrained
from magellax.models.pretrained.peft import ADAPTER_WEIGHTS, PREFIX, starting_adapter

# What a starting adapter may bring in place of its base's, and the export then needs too.
_READING = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
)


def export_peft(backbone: Backbone, adapters: Weights, folder: str | os.PathLike[str]) -> None:
    """Writes adapter_config.json and adapter_model.safetensors into a new folder, atomically.

    If the model started from an adapter, the export holds the sum of both, so that it goes on the same base.
    """
    if not isinstance(backbone, Pretrained):
        raise ValueError("only a pretrained model has LoRA adapters to export; train with a Hugging Face id or folder")
    folder = Path(folder)
    if os.path.lexists(folder):
        raise ValueError(f"{folder} already exists; remove it or export to another folder")
    tensors, rank, alpha = peft_tensors(backbone, adapters), backbone.settings.lora_rank, backbone.settings.lora_alpha
    base, targets = files.base_of(backbone.name), sorted({name.split(".")[-3] for name in tensors})
    whole, bias = None, "none"
    if (start := starting_adapter(backbone.name, backbone.settings)) is not None:
        tensors, targets, rank = start.plus(tensors, alpha / rank)
        alpha, whole, bias = rank, start.config.get("modules_to_save"), start.config.get("bias", "none")
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_2_SEQ_LM" if backbone.architecture.encoder_layers else "CAUSAL_LM",
        "base_model_name_or_path": base if Path(base).is_dir() else base.partition("@")[0],
        "revision": files.hub_revision(base),
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": 0.0,
        "bias": bias,
        "target_modules": targets,
        "modules_to_save": whole or None,
        "inference_mode": True,
    }
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=folder.parent) as scratch:
            draft = Path(scratch, "adapter")  # a level down, as the scratch folder is private to its owner
            draft.mkdir()
            (draft / files.ADAPTER_CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
            (draft / ADAPTER_WEIGHTS).write_bytes(safetensors.numpy.save(tensors, {"format": "pt"}))
            for name in _READING if base != backbone.name else ():
                if files.has(backbone.name, name):
                    (draft / name).write_bytes(files.fetch(backbone.name, name).read_bytes())
            draft.rename(folder)
    except OSError as error:
        raise ValueError(f"{folder} cannot be written ({error}); export to a writable folder with room") from error


def peft_tensors(backbone: Pretrained, adapters: Weights) -> dict[str, np.ndarray]:
    """Returns each layer's adapters under PEFT's names."""
    shapes = jax.eval_shape(backbone.init_adapters, None, jax.random.key(0))
    if jax.tree.map(np.shape, adapters) != jax.tree.map(np.shape, shapes):
        raise ValueError(
            f"these are not adapters of {backbone.name} at rank {backbone.settings.lora_rank}; "
            "export one run's adapters, with the model and settings that trained them"
        )
    tensors = {}

    def add(kernel: Source, lora: dict[str, jax.Array]) -> None:
        for half, stacked in lora.items():
            for name, matrix in zip(kernel.names, np.ascontiguousarray(stacked, np.float32), strict=True):
                tensors[f"{PREFIX}{name.removesuffix('.weight')}.lora_{half.upper()}.weight"] = matrix

    jax.tree.map(add, adapted(backbone.architecture, backbone.settings.adapted), adapters)
    return tensors
