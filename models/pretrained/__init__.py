"""Hugging Face language models as backbones: T5, Llama, Qwen and Gemma, with LoRA adapters and no PyTorch."""

from magellax.models.pretrained.export import export_peft
from magellax.models.pretrained.generation import generate
from magellax.models.pretrained.loading import describe_pretrained, load_pretrained, random_weights
from magellax.models.pretrained.model import Pretrained
from magellax.models.pretrained.settings import PretrainedSettings

__all__ = [
    "Pretrained",
    "PretrainedSettings",
    "describe_pretrained",
    "export_peft",
    "generate",
    "load_pretrained",
    "random_weights",
]
