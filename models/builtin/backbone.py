"""The built-in transformer as a backbone: a random frozen base, trained with LoRA or in full."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from magellax.models.backbone import Cost, Scored, Weights, check_tokens
from magellax.models.builtin.meanings import COMPONENTS, OWN_SHARE, load_meanings
from magellax.models.builtin.tokenizer import PhraseTokenizer, TextTokenizer, Vocabulary
from magellax.models.builtin.transformer import MATCH_BIAS, Shape, Transformer, initial_weight
from magellax.models.device import Device, Dtype, dot
from magellax.models.lexicon import PAD

SIZES = {
    "tiny": Shape(width=32, feed_forward=128, heads=2, layers=2),
    "small": Shape(width=64, feed_forward=256, heads=2, layers=2),
    "base": Shape(width=128, feed_forward=512, heads=4, layers=3),
    "large": Shape(width=256, feed_forward=1024, heads=4, layers=4),
}


@dataclass(frozen=True)
class BuiltinSettings:
    """How the built-in model trains."""

    lora_rank: int | None = 16
    """The rank of the adapter on each matrix of the frozen base. None trains the full weights."""
    base_seed: int = 0
    """The seed of the random base. Runs that share it share one copy of the weights."""
    dtype: Dtype = "auto"
    """The type of activations and matrix products. auto is float32 on a CPU, bfloat16 on an accelerator. The weights
    are always float32."""
    match_bias: float | None = MATCH_BIAS
    """The initial attention bias, in half of the heads, toward repeated words. It trains. None removes it for good."""
    word_vectors: str | None = None
    """A Hugging Face id or folder, whose frozen word vectors tell the model what its words mean."""

    def __post_init__(self) -> None:
        if self.lora_rank is not None and self.lora_rank < 1:
            raise ValueError(f"lora_rank must be at least 1, or None to train the full weights; got {self.lora_rank}")
        if not 0 <= self.base_seed < 2**32:
            raise ValueError(f"base_seed must be between 0 and 2**32 - 1, but got {self.base_seed}")
        if self.match_bias is not None and not math.isfinite(self.match_bias):
            raise ValueError(f"match_bias must be finite, or None to have no such bias; got {self.match_bias}")
        if self.word_vectors == "":
            raise ValueError("word_vectors must be a Hugging Face id or a folder, or None to have none")
        if self.dtype not in get_args(Dtype):
            raise ValueError(f"dtype must be one of {', '.join(get_args(Dtype))}, not {self.dtype!r}")


@dataclass(frozen=True)
class BuiltinBackbone:
    shape: Shape
    tokenizer: Vocabulary
    lora_rank: int | None
    prompt_tokens: int  # the maximum length of a prompt
    prompt_positions: int  # the same, without its labels
    dtype: str  # the setting, with "auto" resolved
    device: Device

    @property
    def width(self) -> int:
        return self.shape.width

    def init_adapters(self, frozen: Weights, key: jax.Array) -> Weights:
        adapters = dict(frozen["weights"])
        if self.lora_rank is not None:
            matrices = sorted(name for name in adapters if name.endswith("kernel"))
            # One draw serves all the matrices, as each separate draw adds to the compile time.
            noise = jax.random.normal(key, (len(matrices), self.shape.feed_forward, self.lora_rank))
            for name, down in zip(matrices, noise, strict=True):
                inputs, outputs = adapters[name].shape
                adapters[name] = {"down": down[:inputs] * inputs**-0.5, "up": jnp.zeros((self.lora_rank, outputs))}
        return adapters

    def score(self, frozen: Weights, adapters: Weights, prompt: jax.Array, candidates: jax.Array | None) -> Scored:
        """With no candidates, it returns the result of one learned query, which pools the prompt."""
        check_tokens(prompt, candidates)
        weights, positions = _merge_lora(frozen["weights"], adapters, self.dtype), self._max_positions(prompt.shape[1])
        if "meanings" in frozen:
            weights["embedding"] = dot(frozen["meanings"], weights.pop("projection")) + OWN_SHARE * weights["embedding"]
        content, labels = fold_labels(prompt, frozen["is_label"], positions)
        model = Transformer(self.shape, len(weights["embedding"]), self.dtype, self.device.builtin_attention(positions))
        bound = model.bind({"params": unflatten_dict(weights, sep=".")})
        return Scored(*bound(frozen["token_words"], frozen["relations"], content, labels, candidates))

    def embed(self, frozen: Weights, adapters: Weights, prompt: jax.Array) -> jax.Array:
        return self.score(frozen, adapters, prompt, None).hidden[:, 0]

    def cost(self, prompt_tokens: int, candidates: int, candidate_tokens: int) -> Cost:
        width, inner, layers = self.shape.width, self.shape.feed_forward, self.shape.layers
        keys, queries = self._max_positions(prompt_tokens), max(candidates, 1)
        encoder = layers * keys * (4 * width + 2 * inner + 2 * keys) * width
        reader = (2 * keys * width + queries * (2 * width + 2 * inner + 2 * keys)) * width
        floats = (layers * keys + queries) * (10 * width + 2 * inner + 3 * self.shape.heads * keys)
        return Cost(2 * (encoder + reader), 4 * (encoder + reader), jnp.dtype(self.dtype).itemsize * floats)

    def _max_positions(self, tokens: int) -> int:
        """Bounds the number of non-label tokens. Tokens beyond `prompt_tokens` are an appended candidate."""
        return min(tokens, self.prompt_positions + max(tokens - self.prompt_tokens, 0))


def _merge_lora(base: Weights, adapters: Weights, dtype: str) -> Weights:
    """Merges each LoRA into its kernel. That beats `LoRADense`, as a batch has far more rows than a kernel."""
    weights, by_shape = dict(adapters), defaultdict(list)
    for name in (name for name, adapter in adapters.items() if isinstance(adapter, dict)):
        by_shape[base[name].shape].append(name)
    for names in by_shape.values():  # one matmul serves all the matrices of a shape
        down, up = (jnp.stack([adapters[name][half] for name in names]) for half in ("down", "up"))
        merged = jnp.stack([base[name] for name in names]) + dot(down, up)
        weights.update(zip(names, jnp.unstack(merged.astype(dtype)), strict=True))
    return weights


def fold_labels(prompt: jax.Array, is_label: jax.Array, positions: int) -> tuple[jax.Array, jax.Array]:
    """Splits prompt[batch, tokens] into its non-label tokens and the label before each. Both are [batch, positions].

    A label such as "You see:" then costs no position, and is added to the embedding of each token that follows it.
    """
    column = jnp.arange(prompt.shape[1])
    labelling = (prompt != PAD) & is_label[prompt]
    earlier = (~labelling[:, None] & (column < column[:, None])).sum(axis=-1)  # [batch, tokens]: positions used so far
    place = jnp.arange(positions)[:, None]

    def last_token(where: jax.Array) -> jax.Array:
        found = jnp.where(where, column, -1).max(axis=-1)
        return jnp.where(found < 0, PAD, jnp.take_along_axis(prompt, found, axis=1, mode="clip"))

    content = last_token(~labelling[:, None] & (earlier[:, None] == place))
    return content, last_token(labelling[:, None] & (earlier[:, None] <= place))


def load_builtin(
    size: str,
    settings: BuiltinSettings,
    phrases: Sequence[str],
    longest_text: Callable[[np.ndarray], tuple[int, int]],
    device: Device | None = None,
) -> tuple[BuiltinBackbone, Weights]:
    """Builds a model and its frozen weights for an environment's phrases. `device` is by default this machine's."""
    tokenizer = PhraseTokenizer.fit(phrases)
    is_label, encoded = tokenizer.labels(), [tokenizer.encode(phrase) for phrase in phrases]
    tokens, _ = longest_text(np.array([len(row) for row in encoded]))
    positions, _ = longest_text(np.array([np.sum(~is_label[row]) for row in encoded]))
    return _load(size, settings, tokenizer, (int(tokens), int(positions)), device or Device.of())


def load_builtin_for_text(
    size: str, settings: BuiltinSettings, texts: Iterable[str], device: Device | None = None
) -> tuple[BuiltinBackbone, Weights]:
    """Builds a model for any text, of any length. The commonest words of `texts` get tokens of their own."""
    # There are no labels, so every token takes a position. Equal `prompt_tokens` and `prompt_positions` mean that.
    return _load(size, settings, TextTokenizer.fit(texts), (0, 0), device or Device.of())


def _load(
    size: str, settings: BuiltinSettings, tokenizer: Vocabulary, prompt: tuple[int, int], device: Device
) -> tuple[BuiltinBackbone, Weights]:
    """Draws the random base. `prompt` has the backbone's `prompt_tokens` and `prompt_positions`."""
    if size not in SIZES:
        raise ValueError(f"there is no built-in model {size!r}; the sizes are {', '.join(SIZES)}")
    dtype = device.dtype(settings.dtype)
    backbone = BuiltinBackbone(SIZES[size], tokenizer, settings.lora_rank, *prompt, dtype, device)
    is_label, token_words, relations = tokenizer.labels(), tokenizer.words(), tokenizer.relations()
    model = Transformer(backbone.shape, words=int(token_words.max()) + 1)
    token = np.zeros((1, 1), np.int32)
    shapes = jax.eval_shape(model.init, jax.random.key(0), token_words, relations, token, token, None)["params"]
    # The base is not stored with a run, so it comes from the one NumPy stream that is promised never to change.
    stream = np.random.RandomState(settings.base_seed)
    weights = {
        name: initial_weight(name, leaf.shape, stream, settings.match_bias or 0.0)
        for name, leaf in sorted(flatten_dict(shapes, sep=".").items())
    }
    if settings.match_bias is None:
        relations = np.zeros_like(relations)
    frozen = {"weights": weights, "token_words": token_words, "relations": relations, "is_label": is_label}
    if settings.word_vectors is not None:
        weights["embedding"] = np.zeros_like(weights["embedding"])
        weights["projection"] = initial_weight("projection", (COMPONENTS, backbone.width), stream)
        frozen["meanings"] = load_meanings(settings.word_vectors, tokenizer.spellings(), tokenizer.spare, stream)
    return backbone, jax.device_put(frozen)
