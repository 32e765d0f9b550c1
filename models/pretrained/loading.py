"""Loads a backbone and its frozen weights from a Hugging Face id or a folder."""

import os
from collections.abc import Callable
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
from magellax.models.pretrained.layout import HEAD, Params, Source, layout
from magellax.models.pretrained.model import Pretrained
from magellax.models.pretrained.peft import Adapter, starting_adapter, warn_of_adapters_below
from magellax.models.pretrained.settings import PretrainedSettings
from magellax.models.pretrained.tokenizer import PretrainedTokenizer

_DEFAULTS = PretrainedSettings()


def describe_pretrained(
    name_or_folder: str | os.PathLike[str], settings: PretrainedSettings = _DEFAULTS, device: Device | None = None
) -> tuple[Pretrained, Weights]:
    """Returns the backbone and the shapes of its frozen weights. Reads none of the base's weights.

    The backbone is tuned for `device`, which is by default this machine's first.
    """
    backbone, adapter = _describe(os.fspath(name_or_folder), settings, device or Device.of())
    return backbone, jax.tree.map(
        lambda source: jax.ShapeDtypeStruct(source.stacked_shape, source.dtype(backbone.dtype)),
        _sources(backbone, adapter),
    )


def load_pretrained(
    name_or_folder: str | os.PathLike[str], settings: PretrainedSettings = _DEFAULTS, device: Device | None = None
) -> tuple[Pretrained, Weights]:
    """Loads the backbone and its frozen weights. The host holds one array at a time."""
    backbone, adapter = _describe(os.fspath(name_or_folder), settings, device or Device.of())
    read, sources = _reader(backbone, adapter), _sources(backbone, adapter)
    if adapter is None and settings.merge_adapter:
        warn_of_adapters_below(backbone.name)
    return backbone, jax.tree.map(lambda source: jax.device_put(read(source)).block_until_ready(), sources)


def merged_weights(backbone: Pretrained, frozen: Weights) -> Weights:
    """Returns the weights with their starting adapter merged, as they are in float32, to tell one model from another.

    If it is kept apart, that takes reading them again, to the host.
    """
    if len(jax.tree.leaves(frozen)) == len(jax.tree.leaves(sources := layout(backbone.architecture))):
        return frozen
    return jax.tree.map(_reader(backbone, starting_adapter(backbone.name, backbone.settings)), sources)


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


def _describe(model: str, settings: PretrainedSettings, device: Device) -> tuple[Pretrained, Adapter | None]:
    base = files.base_of(model)
    arch = parse_architecture(base, files.read_json(base, "config.json"))
    if "gate" in settings.lora_layers and not arch.gated:
        raise ValueError(f"{model} has no gate in its feed-forward blocks; leave that out of lora_layers")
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
    name, dtype = str(Path(model).resolve()) if Path(model).is_dir() else model, device.dtype(settings.dtype)
    return Pretrained(name, arch, settings, dtype, tokenizer, device, checked_kernel(arch, device, dtype)), adapter


def _sources(backbone: Pretrained, adapter: Adapter | None) -> Params:
    sources = layout(backbone.architecture)
    return sources if adapter is None or backbone.dtype == "float32" else adapter.kept_apart(sources)


def _reader(backbone: Pretrained, adapter: Adapter | None) -> Callable[[Source], np.ndarray]:
    """Checks that the files hold this model, and returns a function that reads one of its arrays."""
    checkpoint, sources = Checkpoint(files.base_of(backbone.name)), layout(backbone.architecture)
    checkpoint.match(backbone.architecture, sources)
    if adapter is not None:
        adapter.check(jax.tree.leaves(sources))

    def read(source: Source) -> np.ndarray:
        stacked = np.empty(source.stacked_shape, jnp.dtype(source.dtype(backbone.dtype)))
        for layer, name in zip(stacked if source.layers else [stacked], source.names, strict=True):
            tensor = adapter.read(checkpoint, name, source) if adapter else checkpoint.read(name)
            tensor = tensor.astype(np.float32) + source.offset if source.offset else tensor
            layer[...] = tensor.T if source.transposed else tensor
        return stacked

    return read
