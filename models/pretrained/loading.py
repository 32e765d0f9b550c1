"""Loads a backbone and its frozen weights from a Hugging Face id or a folder."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from magellax.models.backbone import Weights
from magellax.models.device import Device
from magellax.models.pretrained import files
from magellax.models.pretrained.architecture import parse_architecture
from magellax.models.pretrained.checkpoint import Checkpoint
from magellax.models.pretrained.kernel_check import checked_kernel
from magellax.models.pretrained.layout import HEAD, Source, layout
from magellax.models.pretrained.model import Pretrained
from magellax.models.pretrained.peft import starting_adapter, warn_of_adapters_below
from magellax.models.pretrained.settings import PretrainedSettings
from magellax.models.pretrained.tokenizer import PretrainedTokenizer

_DEFAULTS = PretrainedSettings()

_BLOCK_OVERHEAD = 64  # what it costs a CPU, in tokens, to rearrange each kernel for a block


def describe_pretrained(
    name_or_folder: str | os.PathLike[str], settings: PretrainedSettings = _DEFAULTS, device: Device | None = None
) -> tuple[Pretrained, Weights]:
    """Returns the backbone and the shapes of its frozen weights. Reads none of the base's weights.

    The backbone is tuned for `device`, which is by default this machine's first.
    """
    model = os.fspath(name_or_folder)
    base = files.base_of(model)
    arch = parse_architecture(base, files.read_json(base, "config.json"))
    if (adapter := starting_adapter(model, settings)) and adapter.changed & {HEAD, layout(arch).embedding.name}:
        arch = replace(arch, split_head=True)
    if base != model and not settings.merge_adapter:
        raise ValueError(f"{model} holds only an adapter, and merge_adapter is False; give its base, {base}, instead")
    tokenizer = PretrainedTokenizer(files.fetch(files.home_of(model, "tokenizer.json"), "tokenizer.json"))
    if tokenizer.size > arch.vocabulary:
        raise ValueError(
            f"tokenizer.json of {model} has {tokenizer.size} tokens, but the model has only {arch.vocabulary}; "
            "use the tokenizer that the model was trained with"
        )
    device = device or Device.of()
    dtype = device.dtype(settings.dtype)
    backbone = Pretrained(
        name=str(Path(model).resolve()) if Path(model).is_dir() else model,
        architecture=arch,
        settings=settings,
        dtype=dtype,
        block_overhead=_BLOCK_OVERHEAD,
        tokenizer=tokenizer,
        device=device,
        kernel=checked_kernel(arch, device, dtype),
    )
    shapes = jax.tree.map(
        lambda source: jax.ShapeDtypeStruct(source.stacked_shape, _dtype(source, backbone)), layout(arch)
    )
    return backbone, shapes


def load_pretrained(
    name_or_folder: str | os.PathLike[str], settings: PretrainedSettings = _DEFAULTS, device: Device | None = None
) -> tuple[Pretrained, Weights]:
    """Loads the backbone and its frozen weights. The host holds one array at a time."""
    backbone, _ = describe_pretrained(name_or_folder, settings, device)
    checkpoint, sources = Checkpoint(files.base_of(backbone.name)), layout(backbone.architecture)
    checkpoint.match(backbone.architecture, sources)
    adapter = starting_adapter(backbone.name, settings)
    if adapter is not None:
        adapter.check(jax.tree.leaves(sources))
    elif settings.merge_adapter:
        warn_of_adapters_below(backbone.name)

    def read(name: str, source: Source) -> np.ndarray:
        tensor = checkpoint.read(name) if adapter is None else adapter.merged(name, checkpoint.read(name))
        tensor = tensor.astype(np.float32) + source.offset if source.offset else tensor
        return tensor.T if source.transposed else tensor

    def load(source: Source) -> jax.Array:
        stacked = np.empty(source.stacked_shape, _dtype(source, backbone))
        for layer, name in zip(stacked if source.layers else [stacked], source.names, strict=True):
            layer[...] = read(name, source)
        return jax.device_put(stacked).block_until_ready()

    return backbone, jax.tree.map(load, sources)


def random_weights(shapes: Weights, seed: int = 0) -> Weights:
    """Draws random frozen weights in the shapes from `describe_pretrained`, for timing with no download."""
    generator = np.random.default_rng(seed)

    def draw(path: Any, shape: jax.ShapeDtypeStruct) -> jax.Array:
        if path[-1].name == "scale":
            return jnp.ones(shape.shape, shape.dtype)
        inputs = shape.shape[-2 if path[-1].name == "kernel" else -1]
        values = generator.standard_normal(shape.shape, np.float32) * inputs**-0.5
        return jax.device_put(values.astype(shape.dtype, copy=False))

    return jax.tree.map_with_path(draw, shapes)


def _dtype(source: Source, backbone: Pretrained) -> np.dtype:
    return jnp.dtype("float32" if source.float32 else backbone.dtype)
