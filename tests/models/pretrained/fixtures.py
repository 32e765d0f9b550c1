"""The tiny models, and what transformers and PEFT computed for them. peers/make_fixtures.py writes both."""

import dataclasses
import functools
import json
import shutil
import zlib
from pathlib import Path

import jax
import numpy as np
from safetensors.numpy import load_file

from magellax.models import PAD
from magellax.models.device import Device
from magellax.models.pretrained import PretrainedSettings, load_pretrained
from magellax.models.pretrained.export import peft_tensors
from magellax.models.pretrained.layout import adapted

HERE = Path(__file__).parent
TINY = sorted(folder.name for folder in (HERE / "tiny").iterdir())
TINY_T5, TINY_LLAMA = HERE / "tiny" / "t5", HERE / "tiny" / "llama"
REAL = ["google/flan-t5-small", "google/flan-t5-base", "HuggingFaceTB/SmolLM2-135M-Instruct"]
STATES = json.loads((HERE / "expected" / "states.json").read_text())
OFFERED = np.arange(5) < np.array([len(state["candidates"]) for state in STATES])[:, None]

ACCELERATOR = Device("tpu", 16 * 2**30, bfloat16=True)  # all that it is given also runs on a CPU

# Tiny models take far longer to compile than to run.
_QUICK = {"xla_backend_optimization_level": 0, "xla_cpu_parallel_codegen_split_count": 1}
quick_jit = functools.partial(jax.jit, compiler_options=_QUICK)


def locate(name):
    return name if name in REAL else HERE / "tiny" / name


def load(name, device=None, **settings):
    """The backbone, its frozen weights, and the adapters that the expected values were computed under."""
    backbone, frozen = load_pretrained(
        locate(name), PretrainedSettings(**{"lora_rank": 4, "lora_alpha": 12, "dtype": "float32"} | settings), device
    )

    def draw(kernel, half, shape):
        names = [f"base_model.model.{name.removesuffix('.weight')}.lora_{half}.weight" for name in kernel.names]
        return np.stack([noise(name, shape) * 0.2 * max(shape) ** -0.5 for name in names])

    adapters = jax.tree.map(
        lambda kernel: {"a": draw(kernel, "A", (4, kernel.shape[1])), "b": draw(kernel, "B", (kernel.shape[0], 4))},
        adapted(backbone.architecture, backbone.settings.adapted),
    )
    # Small blocks, so that these few tokens fill several.
    return dataclasses.replace(backbone, block_overhead=16), frozen, adapters


def noise(name, shape):
    return np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape).astype(np.float32)


@functools.cache
def expected(name):
    """Arrays with a row for each state or, like `x[OFFERED]`, for each real candidate."""
    return load_file(HERE / "expected" / f"{name.split('/')[-1]}.safetensors")


def tokens(name):
    """The prompts and candidates of `STATES`, as transformers was given them."""
    listed = expected(name)["candidates"]
    candidates = np.full((*OFFERED.shape, listed.shape[-1]), PAD, np.int32)
    candidates[OFFERED] = listed
    return expected(name)["prompts"], candidates


def padded(tokens, *shape):
    """With PAD added at the end of every axis."""
    return np.pad(tokens, [(0, new - old) for new, old in zip(shape, tokens.shape, strict=True)], constant_values=PAD)


def sample_gradients(backbone, gradients):
    """The entries that were kept of PEFT's gradients: [LoRA matrices, 32]."""
    matrices = [matrix for _, matrix in sorted(peft_tensors(backbone, gradients).items())]
    return np.stack([matrix.ravel()[np.linspace(0, matrix.size - 1, 32).astype(int)] for matrix in matrices])


def edited_copy(name, folder, **changes):
    """A copy of a tiny model with other values in its config."""
    copy = Path(shutil.copytree(locate(name), folder / name))
    (copy / "config.json").write_text(json.dumps(json.loads((copy / "config.json").read_text()) | changes))
    return copy


def assert_close(actual, wanted, tolerance=1e-4):
    """Relative to the largest value in the row, as an entry near zero has no relative error of its own."""
    assert np.shape(actual) == np.shape(wanted)
    scale = np.abs(wanted).max(-1, keepdims=True)
    np.testing.assert_array_less(
        np.abs(np.asarray(actual) - wanted), tolerance * scale + np.full(np.shape(wanted), 1e-7)
    )
