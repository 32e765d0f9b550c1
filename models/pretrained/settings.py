"""The choices a user makes about a pretrained backbone."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from magellax.models.device import Dtype

Scoring = Literal["logits", "log-prob", "mean-log-prob"]

ATTENTION_LAYERS, FEED_FORWARD_LAYERS = ("query", "key", "value", "output"), ("gate", "up", "down")


@dataclass(frozen=True)
class PretrainedSettings:
    """How a pretrained model is adapted and run. Changing any field recompiles."""

    lora_rank: int = 16
    """The rank of the LoRA adapters."""

    lora_alpha: float = 32.0
    """An adapter's output is multiplied by lora_alpha / lora_rank."""

    scoring: Scoring = "logits"
    """A candidate's score: the sum of its tokens' raw logits (the paper's, and the fastest), or the sum or the mean of
    their log-probabilities."""

    dtype: Dtype = "auto"
    """The type of the frozen weights and of matrix products. auto is float32 on a CPU, bfloat16 on an accelerator."""

    remat: bool = False
    """Recompute each layer in the backward pass: far less memory, for one more forward pass."""

    merge_adapter: bool = True
    """Start from the PEFT adapter that the model's folder holds, if any. False starts from the base beside it."""

    lora_layers: tuple[str, ...] = ("query", "value")
    """The linear layers of every block that get an adapter: all, or some of query key value output gate up down."""

    @property
    def adapted(self) -> tuple[str, ...]:
        return (*ATTENTION_LAYERS, *FEED_FORWARD_LAYERS) if "all" in self.lora_layers else self.lora_layers

    def __post_init__(self) -> None:
        known = ("all", *ATTENTION_LAYERS, *FEED_FORWARD_LAYERS)
        if not self.lora_layers or not set(self.lora_layers) <= set(known):
            raise ValueError(f"lora_layers must be one or more of {' '.join(known)}, not {list(self.lora_layers)}")
        if type(self.lora_rank) is not int or self.lora_rank < 1:
            raise ValueError(f"lora_rank must be a whole number of at least 1, not {self.lora_rank!r}")
        if not (isinstance(self.lora_alpha, int | float) and 0 < self.lora_alpha < math.inf):
            raise ValueError(f"lora_alpha must be a positive, finite number, not {self.lora_alpha!r}")
        for name, choices in (("scoring", get_args(Scoring)), ("dtype", get_args(Dtype))):
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}")
