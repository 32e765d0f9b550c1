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
    exact = _kept_exact(adapter, dtype)

    def shape(source: Source) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(source.stacked_shape, _dtype(source, dtype, exact))

    def halves(kernel: Source, adapter: Adapter) -> list[jax.ShapeDtypeStruct]:
        (layers, inputs, outputs), rank = kernel.stacked_shape, adapter.rank(kernel)
        return [jax.ShapeDtypeStruct((layers, *shape), jnp.float32) for shape in ((rank, inputs), (outputs, rank))]

    return backbone, _build(layout(arch), shape, exact, halves)


def load_pretrained(
    name_or_folder: str | os.PathLike[str], settings: PretrainedSettings = _DEFAULTS, device: Device | None = None
) -> tuple[Pretrained, Weights]:
    """Loads the backbone and its frozen weights. The host holds one array at a time."""
    backbone, _ = describe_pretrained(name_or_folder, settings, device)
    adapter = starting_adapter(backbone.name, settings)
    exact = _kept_exact(adapter, backbone.dtype)
    read = _reader(backbone, adapter, exact)
    if adapter is None and settings.merge_adapter:
        warn_of_adapters_below(backbone.name)

    def load(source: Source) -> jax.Array:
        return jax.device_put(read(source)).block_until_ready()

    sources = layout(backbone.architecture)
    return backbone, _build(sources, load, exact, lambda kernel, adapter: jax.device_put(adapter.halves(kernel)))


def merged_weights(backbone: Pretrained, frozen: Weights) -> Weights:
    """Returns the weights with their starting adapter merged, as they are in float32, to tell one model from another.

    If it is kept apart, that takes reading them again, to the host.
    """
    if len(jax.tree.leaves(frozen)) == len(jax.tree.leaves(sources := layout(backbone.architecture))):
        return frozen
    return jax.tree.map(_reader(backbone, starting_adapter(backbone.name, backbone.settings), None), sources)


def _reader(backbone: Pretrained, adapter: Adapter | None, exact: Adapter | None) -> Callable[[Source], np.ndarray]:
    checkpoint, sources = Checkpoint(files.base_of(backbone.name)), layout(backbone.architecture)
    checkpoint.match(backbone.architecture, sources)
    if adapter is not None:
        adapter.check(jax.tree.leaves(sources))

    def read(source: Source) -> np.ndarray:
        stacked = np.empty(source.stacked_shape, _dtype(source, backbone.dtype, exact))
        for layer, name in zip(stacked if source.layers else [stacked], source.names, strict=True):
            tensor = checkpoint.read(name)
            tensor = adapter.merged(name, tensor, lora=not (exact and source.transposed)) if adapter else tensor
            tensor = tensor.astype(np.float32) + source.offset if source.offset else tensor
            layer[...] = tensor.T if source.transposed else tensor
        return stacked

    return read


def _kept_exact(adapter: Adapter | None, dtype: str) -> Adapter | None:
    """The adapter, if `dtype` would round it away.

    Its LoRAs then stay beside their kernels, and the tables and biases that it changes stay float32.
    """
    return None if dtype == "float32" else adapter


def _build(sources: Any, leaf: Callable[[Source], Any], exact: Adapter | None, halves: Callable[..., Any]) -> Any:
    """Maps `leaf` over the sources. A kernel whose LoRA is kept `exact` gains its `halves`, as "start"."""
    if not isinstance(sources, Params):
        return sources and leaf(sources)
    built = Params({name: _build(part, leaf, exact, halves) for name, part in sources.items()})
    if exact and "kernel" in sources and exact.rank(sources.kernel):
        built["start"] = Params(zip("ab", halves(sources.kernel, exact), strict=True))
    return built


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


def _dtype(source: Source, dtype: str, exact: Adapter | None) -> np.dtype:
    changed = exact is not None and not source.transposed and not exact.changed.isdisjoint(source.names)
    return jnp.dtype("float32" if source.float32 or changed else dtype)
