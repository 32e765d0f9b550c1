"""Loads a backbone and its frozen weights from a Hugging Face id or a folder."""

import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from magellax.models.backbone import Weights
from magellax.models.device import Device
from magellax.models.pretrained import files
from magellax.models.pretrained.architecture import parse_architecture
from magellax.models.pretrained.kernel_check import checked_kernel
from magellax.models.pretrained.layout import HEAD, Source, layout
from magellax.models.pretrained.model import Pretrained
from magellax.models.pretrained.settings import PretrainedSettings
from magellax.models.pretrained.tokenizer import PretrainedTokenizer

_DEFAULTS = PretrainedSettings()

_BLOCK_OVERHEAD = 64  # what it costs a CPU, in tokens, to rearrange each kernel for a block

# Copies and buffers that some checkpoints carry and no model reads.
_UNUSED_TENSORS = (
    "encoder.embed_tokens.weight",
    "decoder.embed_tokens.weight",
    "EncDecAttention.relative_attention_bias.weight",
    "rotary_emb.inv_freq",
)


def describe_pretrained(
    name_or_folder: str | os.PathLike[str], settings: PretrainedSettings = _DEFAULTS, device: Device | None = None
) -> tuple[Pretrained, Weights]:
    """Returns the backbone and the shapes of its frozen weights. Reads only config.json and tokenizer.json.

    The backbone is tuned for `device`, which is by default this machine's first.
    """
    model = os.fspath(name_or_folder)
    arch = parse_architecture(model, files.read_json(model, "config.json"))
    tokenizer = PretrainedTokenizer(files.fetch(model, "tokenizer.json"))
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
    checkpoint = Checkpoint(backbone.name)
    sources = layout(backbone.architecture)
    if HEAD not in checkpoint.paths and backbone.architecture.tied and sources.head is not None:
        sources["head"] = sources.embedding
    checkpoint.check(jax.tree.leaves(sources))
    if (
        sources.head is None
        and HEAD in checkpoint.paths
        and not np.array_equal(checkpoint.read(HEAD), checkpoint.read(sources.embedding.name))
    ):
        raise ValueError(
            f"config.json of {backbone.name} ties {HEAD} to the embedding, but the weights differ; "
            'set "tie_word_embeddings" to false there'
        )

    def load(source: Source) -> jax.Array:
        stacked = np.empty(source.stacked_shape, _dtype(source, backbone))
        for layer, name in zip(stacked if source.layers else [stacked], source.names, strict=True):
            layer[...] = checkpoint.read(name).T if source.transposed else checkpoint.read(name)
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


class Checkpoint:
    """The tensors in a model's safetensors files."""

    def __init__(self, model: str) -> None:
        self.model = model
        self.paths: dict[str, Path] = {}
        self._headers: dict[str, tuple[tuple[int, ...], str]] = {}
        for path in files.weight_files(model):
            try:
                with safe_open(path, "numpy") as file:
                    for name in file.offset_keys():
                        tensor = file.get_slice(name)
                        self.paths[name], self._headers[name] = path, (tuple(tensor.get_shape()), tensor.get_dtype())
            except (SafetensorError, OSError) as error:
                raise ValueError(f"{path} cannot be read ({error}); restore it or download it again") from error

    def check(self, sources: list[Source]) -> None:
        """Refuses weights that are not exactly those of the configured model, before any are read."""
        mismatch = f"the weights of {self.model} do not match its config.json"
        advice = "use the files of one model, unquantised and with any adapter merged"
        expected = {name: source.shape for source in sources for name in source.names}
        for name, shape in expected.items():
            if name not in self._headers:
                raise ValueError(f"{mismatch}: {name} is missing; {advice}")
            found, dtype = self._headers[name]
            if found != shape or dtype not in ("F32", "BF16", "F16"):
                raise ValueError(f"{mismatch}: {name} is {dtype}{list(found)}, not floats {list(shape)}; {advice}")
        for name in self._headers:
            if name not in expected and name != HEAD and not name.endswith(_UNUSED_TENSORS):
                raise ValueError(f"{mismatch}: {name} has no place in it; {advice}")

    def read(self, name: str) -> np.ndarray:
        # Opened for each tensor, so that the pages mapped for it leave memory again.
        with safe_open(self.paths[name], "numpy") as file:
            return file.get_tensor(name)
