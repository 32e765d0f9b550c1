"""The tensors in a model's safetensors files, under whichever of their names a trainer saved them."""

import re
import warnings
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from safetensors import SafetensorError, safe_open

from magellax.models.pretrained import files
from magellax.models.pretrained.architecture import Architecture
from magellax.models.pretrained.layout import HEAD, Params

FLOATS = ("F32", "BF16", "F16")
OWN_MODULES = ("model.", "encoder.", "decoder.", "shared.", "lm_head.")  # any other is a trainer's, such as v_head

_WRAPPERS = re.compile(r"^(?:(?:_orig_mod|module|pretrained_model)\.)+")  # of torch.compile, DDP and TRL
_T5_EMBEDDINGS = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
# Copies and buffers that some checkpoints carry and no model reads.
_UNUSED = (*_T5_EMBEDDINGS, HEAD, "EncDecAttention.relative_attention_bias.weight", "rotary_emb.inv_freq")


class Stored(NamedTuple):
    """One tensor in a file."""

    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: str

    def read(self) -> np.ndarray:
        # Opened for each tensor, so that the pages mapped for it leave memory again.
        with safe_open(self.path, "numpy") as file:
            return file.get_tensor(self.key)


def list_tensors(path: Path) -> list[Stored]:
    try:
        with safe_open(path, "numpy") as file:
            headers = ((key, file.get_slice(key)) for key in file.offset_keys())
            return [Stored(path, key, tuple(one.get_shape()), one.get_dtype()) for key, one in headers]
    except (SafetensorError, OSError) as error:
        raise ValueError(f"{path} cannot be read ({error}); restore it or download it again") from error


def warn_of_heads(model: str, names: list[str]) -> None:
    if extra := sorted({name.partition(".")[0] for name in names if not name.startswith(OWN_MODULES)}):
        warnings.warn(f"{model} also holds {', '.join(extra)}, which is not part of the language model", stacklevel=4)


class Checkpoint:
    def __init__(self, model: str) -> None:
        self.model = model
        found = (tensor for path in files.weight_files(model) for tensor in list_tensors(path))
        self.tensors = {_WRAPPERS.sub("", tensor.key): tensor for tensor in found}

    def match(self, arch: Architecture, sources: Params) -> None:
        """Finds tied weights under their other names, and refuses any that are not those of the configured model."""
        embedding, tensors = sources.embedding.name, self.tensors
        for name, others in ((embedding, _T5_EMBEDDINGS + (HEAD,) * arch.tied), (HEAD, (embedding,) * arch.tied)):
            if found := [tensors[one] for one in (name, *others) if one in tensors]:
                tensors[name] = found[0]

        mismatch = f"the weights of {self.model} do not match its config.json"
        advice = "use the files of one model, unquantised"
        expected = {name: source.shape for source in jax.tree.leaves(sources) for name in source.names}
        for name, shape in expected.items():
            if name not in tensors:
                raise ValueError(f"{mismatch}: {name} is missing; {advice}")
            *_, stored, dtype = tensors[name]
            if stored != shape or dtype not in FLOATS:
                raise ValueError(f"{mismatch}: {name} is {dtype}{list(stored)}, not floats {list(shape)}; {advice}")
        for name in tensors:
            if name not in expected and name.startswith(OWN_MODULES) and not name.endswith(_UNUSED):
                raise ValueError(f"{mismatch}: {name} has no place in it; {advice}")
        twice = sources.head is None and tensors[HEAD] != tensors[embedding]
        if twice and not np.array_equal(self.read(HEAD), self.read(embedding)):
            raise ValueError(
                f"config.json of {self.model} ties {HEAD} to the embedding, but the weights differ; "
                'set "tie_word_embeddings" to false there'
            )
        warn_of_heads(self.model, list(tensors))

    def read(self, name: str) -> np.ndarray:
        return self.tensors[name].read()
