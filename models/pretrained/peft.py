"""A PEFT adapter that a model starts from. It joins the frozen weights, so it may be on any layers."""

import re
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from magellax.models.pretrained import files
from magellax.models.pretrained.checkpoint import FLOATS, OWN_MODULES, Checkpoint, Stored, list_tensors, warn_of_heads
from magellax.models.pretrained.layout import Params, Source
from magellax.models.pretrained.settings import PretrainedSettings

ADAPTER_WEIGHTS, PREFIX = "adapter_model.safetensors", "base_model.model."

_HALF = re.compile(r"(.+)\.lora_(?:embedding_([AB])|([AB])\.weight)")
_NOT_PLAIN = ("use_dora", "lora_bias", "alora_invocation_tokens", "layer_replication", "target_parameters")
_KEEPS_BASE = (True, False, "gaussian", "eva", "orthogonal")  # PiSSA and the like change the base as they start
_MERGE = "merge it with PEFT's merge_and_unload, and give the result"


class Adapter:
    """`pairs` has A and B of each module with a LoRA, and `whole` the tensors that replace the base's."""

    def __init__(self, model: str) -> None:
        config = files.read_json(model, files.ADAPTER_CONFIG)
        self.model, self.config = model, config
        wrong = [name for name in _NOT_PLAIN if config.get(name)]
        wrong += ["peft_type"] * (config.get("peft_type", "LORA") != "LORA")
        wrong += ["init_lora_weights"] * (config.get("init_lora_weights", True) not in _KEEPS_BASE)
        if wrong:
            raise ValueError(f"the adapter of {model} is no plain LoRA: {wrong[0]} is {config[wrong[0]]}; {_MERGE}")
        if not files.has(model, ADAPTER_WEIGHTS):
            raise ValueError(f"{model} has no {ADAPTER_WEIGHTS}; save the adapter with PEFT's save_pretrained")
        self.pairs: dict[str, dict[str, Stored]] = defaultdict(dict)
        self.whole: dict[str, Stored] = {}
        for tensor in list_tensors(files.fetch(model, ADAPTER_WEIGHTS)):
            name = tensor.key.removeprefix(PREFIX)
            if half := _HALF.fullmatch(name):
                self.pairs[half[1]][half[2] or half[3]] = tensor
            else:
                self.whole[name.replace(".base_layer.", ".")] = tensor

    @property
    def changed(self) -> set[str]:
        """The names of the base's tensors that it changes."""
        return {*self.whole, *(f"{module}.weight" for module in self.pairs)}

    def check(self, sources: Sequence[Source]) -> None:
        """Refuses an adapter of another model, before any weights are read."""
        shapes = {name: source.shape for source in sources for name in source.names}
        found = {name: tensor.shape if tensor.dtype in FLOATS else None for name, tensor in self.whole.items()}
        for module, pair in self.pairs.items():
            a, b = (pair[half].shape if half in pair else () for half in "AB")
            product = (b[0], a[1]) if len(a) == len(b) == 2 and a[0] == b[1] else ()
            found[f"{module}.weight"] = product[::-1] if _is_embedding(pair) else product
        for name, shape in found.items():
            if name.startswith(OWN_MODULES) and shapes.get(name, "none") != shape:
                raise ValueError(f"the adapter of {self.model} does not fit its base, at {name}; give it its own base")
        if not found.keys() & shapes.keys():
            raise ValueError(f"the adapter of {self.model} names no layer of its base; {_MERGE}")
        warn_of_heads(self.model, list(found))

    def kept_apart(self, sources: Any) -> Any:
        """Changes a layout for a dtype that would round the adapter away.

        Its LoRAs then stay beside their kernels, as "start", and the tables and biases that it changes stay float32.
        """
        if not isinstance(sources, Params):
            changed = sources and not sources.transposed and not self.changed.isdisjoint(sources.names)
            return replace(sources, float32=True) if changed else sources
        parts = Params({name: self.kept_apart(part) for name, part in sources.items()})
        kernel = sources.get("kernel")
        pairs = [self.pairs.get(name.removesuffix(".weight"), {}) for name in kernel.names] if kernel else []
        if kernel and (rank := max(pair["A"].shape[0] if "A" in pair else 0 for pair in pairs)):
            half, (outputs, inputs) = partial(Source, kernel.name, layers=kernel.layers, float32=True), kernel.shape
            parts["kernel"] = replace(kernel, part="base")
            parts["start"] = Params(a=half((rank, inputs), part="A"), b=half((outputs, rank), part="B"))
        return parts

    def read(self, base: Checkpoint, name: str, source: Source) -> np.ndarray:
        """Returns one of a source's tensors. Zeros fill the halves of a layer whose LoRA has a lower rank, or none."""
        module = name.removesuffix(".weight")
        if source.part in ("A", "B"):
            half = self._scaled(module)[source.part == "B"] if module in self.pairs else np.zeros((0, 0))
            return np.pad(half, [(0, size - own) for size, own in zip(source.shape, half.shape, strict=True)])
        tensor = self.whole[name].read() if name in self.whole else base.read(name)
        if module not in self.pairs or source.part == "base":
            return tensor
        a, b = self._scaled(module)
        return tensor.astype(np.float32) + ((b @ a).T if _is_embedding(self.pairs[module]) else b @ a)

    def plus(self, tensors: Mapping[str, np.ndarray], scale: float) -> tuple[dict[str, np.ndarray], list[str], int]:
        """Adds a LoRA of this `scale`, by joining the ranks. Returns tensors of scale 1, their modules and rank."""
        keys = {module: [pair[half].key for half in "AB"] for module, pair in self.pairs.items()}
        terms = {module: [self._scaled(module)] for module in self.pairs}
        whole = {name: tensor.read() for name, tensor in self.whole.items()}
        for key in (key for key in tensors if key.endswith(".lora_A.weight")):
            module, up = key.removeprefix(PREFIX).removesuffix(".lora_A.weight"), key.replace(".lora_A.", ".lora_B.")
            if f"{module}.weight" in whole and module not in self.pairs:  # PEFT gives a saved module no LoRA
                whole[f"{module}.weight"] = whole[f"{module}.weight"] + scale * tensors[up] @ tensors[key]
                continue
            keys[module] = [key, up]
            terms.setdefault(module, []).append((tensors[key], scale * tensors[up]))
        rank = max(sum(len(a) for a, _ in pairs) for pairs in terms.values())
        joined = {}
        for name, tensor in whole.items():  # PEFT moves the tensors of a module with a LoRA into its base_layer
            module, _, own = name.rpartition(".")
            joined[f"{PREFIX}{module}{'.base_layer' * (module in terms)}.{own}"] = tensor
        for module, pairs in terms.items():
            a, b = np.concatenate([a for a, _ in pairs]), np.concatenate([b for _, b in pairs], axis=1)
            joined[keys[module][0]] = np.pad(a, ((0, rank - len(a)), (0, 0)))
            joined[keys[module][1]] = np.pad(b, ((0, 0), (0, rank - len(a))))
        return joined, sorted(terms), rank

    def _scaled(self, module: str) -> tuple[np.ndarray, np.ndarray]:
        a, b = (self.pairs[module][half].read().astype(np.float32) for half in "AB")
        patterns = (self.config.get("alpha_pattern") or {}).items()
        own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
        alpha = next(own, self.config.get("lora_alpha", 8))
        return a, b * (alpha / (len(a) ** 0.5 if self.config.get("use_rslora") else len(a)))


def starting_adapter(model: str, settings: PretrainedSettings) -> Adapter | None:
    return Adapter(model) if settings.merge_adapter and files.has(model, files.ADAPTER_CONFIG) else None


def warn_of_adapters_below(model: str) -> None:
    """A trainer leaves its adapters in folders such as checkpoint-500, and only the user knows which is meant."""
    below = sorted(path.parent.name for path in Path(model).glob(f"*/{files.ADAPTER_CONFIG}"))
    if below:
        warnings.warn(
            f"{model} is loaded without the adapter in {', '.join(below)}; to start from one, give its folder",
            stacklevel=3,
        )


def _is_embedding(pair: Mapping[str, Stored]) -> bool:
    return any("lora_embedding" in tensor.key for tensor in pair.values())
