"""A small built-in decoder, which writes text. It is the pretrained models' transformer, random and trained in full."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np

from magellax.models.backbone import Cost, Scored, Weights, check_tokens
from magellax.models.builtin.sizes import Gains, Shape, check_size, with_known_rows
from magellax.models.builtin.tokenizer import END, DecoderTokenizer
from magellax.models.device import Device, Dtype
from magellax.models.lexicon import PAD
from magellax.models.pretrained.architecture import Architecture, parse_architecture
from magellax.models.pretrained.branches import attention_weights
from magellax.models.pretrained.cost import AttentionWeights, estimate_cost
from magellax.models.pretrained.generation import Generator
from magellax.models.pretrained.layout import Source, layout
from magellax.models.pretrained.settings import PretrainedSettings
from magellax.models.pretrained.transformer import Transformer, TransformerConfig

DECODERS = {
    "decoder-tiny": Shape(width=64, feed_forward=64, heads=4, layers=2),
    "decoder-small": Shape(width=128, feed_forward=256, heads=4, layers=4),
    "decoder-base": Shape(width=256, feed_forward=768, heads=8, layers=6),
}

_ROPE_THETA = 100.0  # its texts are short


@dataclass(frozen=True)
class DecoderSettings:
    """The built-in decoder's size, and how it starts and runs."""

    base_seed: int = 0
    """The seed of its first weights."""
    dtype: Dtype = "auto"
    """The type of matrix products. auto is float32 on a CPU, bfloat16 on an accelerator. The weights are float32."""
    embedding_gain: float = 1.0
    """The embeddings learn this many times as fast as the other weights, which are smaller."""
    width: int | None = None
    """The width of its layers. None is that of --model."""
    layers: int | None = None
    """Their number. None is that of --model."""
    mup: bool = True
    """Scale each weight's steps to the size, so that the learning rates of decoder-tiny suit any model."""

    def __post_init__(self) -> None:
        check_size(self.width, self.layers)
        if not 0 <= self.base_seed < 2**32:
            raise ValueError(f"base_seed must be between 0 and 2**32 - 1, but got {self.base_seed}")
        if not 0 < self.embedding_gain <= 1000:
            raise ValueError(f"embedding_gain must be above 0 and at most 1,000, but got {self.embedding_gain}")
        if self.dtype not in get_args(Dtype):
            raise ValueError(f"dtype must be one of {', '.join(get_args(Dtype))}, not {self.dtype!r}")


@dataclass(frozen=True)
class Decoder(Generator):
    """Its adapters are a difference from every weight of the random base, so zeros turn them off, as for a LoRA."""

    architecture: Architecture
    tokenizer: DecoderTokenizer
    dtype: str
    device: Device
    embedding_gain: float = 1.0
    gains: Gains = field(default_factory=Gains)

    def init_adapters(self, frozen: Weights, key: jax.Array) -> Weights:
        return {_name(path): jnp.zeros_like(leaf) for path, leaf in jax.tree.leaves_with_path(frozen)}

    def fixed(self, frozen: Weights) -> Weights:
        """See `Backbone`."""
        return None

    def adopted(self, frozen: Weights, other: "Decoder", their_frozen: Weights, adapters: Weights) -> Weights:
        """See `Backbone`. The two bases differ, and the adapters make up for it."""
        words, theirs = self.tokenizer.row_names(), other.tokenizer.row_names()

        def moved(path: Any, base: Any, their_base: Any, source: Source) -> tuple[str, jax.Array]:
            weight = their_base + other._gain(source) * adapters[_name(path)]
            if source.layers is None and not source.float32:  # the embedding, or the head
                weight = with_known_rows(base, words, weight, theirs)
            return _name(path), (weight - base) / self._gain(source)

        found = jax.tree.map_with_path(moved, frozen, their_frozen, layout(self.architecture))
        return dict(jax.tree.leaves(found, is_leaf=lambda part: isinstance(part, tuple)))

    def bind(self, frozen: Weights, adapters: Weights) -> Transformer:
        def weight(path: Any, base: jax.Array, source: Source) -> jax.Array:
            depth = self.gains.depth if source.name.endswith(("o_proj.weight", "down_proj.weight")) else 1
            return (depth * (base + self._gain(source) * adapters[_name(path)])).astype(source.dtype(self.dtype))

        params = jax.tree.map_with_path(weight, frozen, layout(self.architecture))
        return Transformer(TransformerConfig(self.architecture, self.dtype, lora_rank=0)).bind({"params": params})

    def end_tokens(self) -> tuple[int, ...]:
        return (END,)

    def score(self, frozen: Weights, adapters: Weights, prompt: jax.Array, candidates: jax.Array) -> Scored:
        """A candidate's score is the sum of its tokens' logits."""
        check_tokens(prompt, candidates)
        (states, head), filled = self.states(frozen, adapters, prompt, candidates), candidates != PAD
        scores = (filled * (states[:, :, :-1] * head[jnp.maximum(candidates, 0)]).sum(axis=-1)).sum(axis=-1)
        hidden = jnp.take_along_axis(states, filled.sum(axis=-1)[..., None, None], axis=2)[:, :, 0]
        return Scored(scores, self.gains.width * hidden)

    def embed(self, frozen: Weights, adapters: Weights, prompt: jax.Array) -> jax.Array:
        return self.gains.width * super().embed(frozen, adapters, prompt)

    def cost(self, prompt_tokens: int, candidates: int, candidate_tokens: int) -> Cost:
        weights = attention_weights(self.architecture, self.kernel, prompt_tokens, candidate_tokens)
        return self.text_cost(prompt_tokens, candidates * candidate_tokens, weights)

    def text_cost(self, prompt_tokens: int, tokens: int, weights: AttentionWeights) -> Cost:
        # No setting describes full training, so this starts from the cost of the smallest LoRA.
        lora = PretrainedSettings(lora_rank=1, scoring="log-prob")
        cost = estimate_cost(self.architecture, lora, self.dtype, prompt_tokens, tokens, weights, holds_logits=True)
        # The kernels have gradients too, for which their inputs are kept.
        return Cost(cost.forward_flops, 2 * cost.forward_flops, 2 * cost.backward_bytes)

    def _gain(self, source: Source) -> float:
        if source.float32 or "embed" in source.name:
            return 1 if source.float32 else self.embedding_gain
        return self.gains.feed_forward if "down_proj" in source.name else self.gains.width


def load_decoder(
    size: str, settings: DecoderSettings, texts: Iterable[str], device: Device | None = None
) -> tuple[Decoder, Weights]:
    """Builds a decoder whose vocabulary is that of `texts`, and its random base."""
    tokenizer, device = DecoderTokenizer.fit(texts), device or Device.of()
    shape = DECODERS[size].resized(settings.width, settings.layers)
    config = {
        "model_type": "qwen3",
        "vocab_size": tokenizer.size,
        "rope_theta": _ROPE_THETA,
        "hidden_size": shape.width,
        "intermediate_size": shape.feed_forward,
        "num_attention_heads": shape.heads,
        "num_hidden_layers": shape.layers,
        "head_dim": 2 * -(-shape.width // (2 * shape.heads)),  # rotation needs pairs
    }
    arch = parse_architecture(size, config)
    # The base is not stored with a run, so it comes from the one NumPy stream that is promised never to change.
    stream = np.random.RandomState(settings.base_seed)

    def draw(source: Source) -> np.ndarray:
        if source.float32:  # a norm's scale
            return np.ones(source.stacked_shape, np.float32)
        scale = 1.0 if "embed" in source.name else source.shape[-1] ** -0.5
        return (scale * stream.standard_normal(source.stacked_shape)).astype(np.float32)

    frozen = jax.device_put(jax.tree.map(draw, layout(arch)))
    gains = Gains.of(shape, DECODERS["decoder-tiny"]) if settings.mup else Gains()
    return Decoder(arch, tokenizer, device.dtype(settings.dtype), device, settings.embedding_gain, gains), frozen


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")
