"""The built-in transformer as a backbone: a random frozen base, trained with LoRA or in full."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from magellax.models.backbone import Cost, Scored, Weights, check_tokens
from magellax.models.builtin.meanings import COMPONENTS, OWN_SHARE, load_meanings
from magellax.models.builtin.sizes import Gains, Shape, check_size, with_known_rows
from magellax.models.builtin.tokenizer import PhraseTokenizer, TextTokenizer, Vocabulary
from magellax.models.builtin.transformer import MATCH_BIAS, Transformer, initial_weight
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
    """The built-in model's size, and how it trains."""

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
    width: int | None = None
    """The width of its layers. None is that of --model."""
    layers: int | None = None
    """The layers of its encoder. None is that of --model."""
    mup: bool = True
    """Scale each weight's steps to the size, so that the learning rates of tiny suit any model."""

    def __post_init__(self) -> None:
        check_size(self.width, self.layers)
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
    gains: Gains = field(default_factory=Gains)
    base_words: int = 0  # the embedding's rows are drawn first, so their number decides the rest of the random base

    @property
    def width(self) -> int:
        return self.shape.width

    def init_adapters(self, frozen: Weights, key: jax.Array) -> Weights:
        """A matrix is stored over its gain, so that the gain scales its steps and not its first values."""
        adapters, gain = dict(frozen["weights"]), self.gains.width
        matrices = sorted(name for name in adapters if name.endswith("kernel"))
        if self.lora_rank is None:
            return adapters | {name: adapters[name] / gain for name in matrices}
        # One draw serves all the matrices, as each separate draw adds to the compile time.
        noise = jax.random.normal(key, (len(matrices), self.shape.feed_forward, self.lora_rank))
        for name, down in zip(matrices, noise, strict=True):
            inputs, outputs = adapters[name].shape
            adapters[name] = {"down": down[:inputs] * (inputs**-0.5 / gain), "up": jnp.zeros((self.lora_rank, outputs))}
        return adapters

    def fixed(self, frozen: Weights) -> Weights:
        """See `Backbone`. The rest of `frozen` is tables, and the first values of what trains."""
        kernels = [leaf for name, leaf in frozen["weights"].items() if name.endswith("kernel")]
        return kernels if self.lora_rank else None, frozen.get("meanings")

    def adopted(self, frozen: Weights, other: "BuiltinBackbone", their_frozen: Weights, adapters: Weights) -> Weights:
        """See `Backbone`. Both must have the same `base_words`."""
        words, theirs = self.tokenizer.row_names(), other.tokenizer.row_names()
        table = with_known_rows(frozen["weights"]["embedding"], words, adapters["embedding"], theirs)
        if "meanings" not in frozen:
            return adapters | {"embedding": table}
        # Each vocabulary's meanings have axes of their own, so the projection is fitted anew to the shared words.
        meanings, meant = np.asarray(frozen["meanings"]), their_frozen["meanings"] @ adapters["projection"]
        shared = np.isin(words, other.tokenizer.spellings())
        projection = np.linalg.lstsq(meanings[shared], with_known_rows(table, words, meant, theirs)[shared], 0.05)[0]
        lost = with_known_rows(meanings @ projection, words, meant, theirs) - meanings @ projection
        return adapters | {"embedding": table + lost / OWN_SHARE, "projection": projection}

    def score(self, frozen: Weights, adapters: Weights, prompt: jax.Array, candidates: jax.Array | None) -> Scored:
        """With no candidates, it returns the result of one learned query, which pools the prompt."""
        check_tokens(prompt, candidates)
        weights, positions = self._weights(frozen["weights"], adapters), self._max_positions(prompt.shape[1])
        if "meanings" in frozen:
            weights["embedding"] = dot(frozen["meanings"], weights.pop("projection")) + OWN_SHARE * weights["embedding"]
        content, labels = fold_labels(prompt, frozen["is_label"], positions)
        model = Transformer(self.shape, len(weights["embedding"]), self.dtype, self.device.builtin_attention(positions))
        bound = model.bind({"params": unflatten_dict(weights, sep=".")})
        outputs = bound(frozen["token_words"], frozen["relations"], content, labels, candidates)
        return Scored(*(_times(self.gains.width, x) for x in outputs))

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

    def _weights(self, base: Weights, adapters: Weights) -> Weights:
        """Merges each LoRA into its kernel. That beats `LoRADense`, as a batch has far more rows than a kernel."""
        weights, by_shape = dict(adapters), defaultdict(list)
        for name in (name for name in adapters if name.endswith("kernel")):
            if self.lora_rank is None:
                weights[name] = _times(self.gains.width, adapters[name])
            else:
                by_shape[base[name].shape].append(name)
        for names in by_shape.values():  # one matmul serves all the matrices of a shape
            down, up = (jnp.stack([adapters[name][half] for name in names]) for half in ("down", "up"))
            merged = jnp.stack([base[name] for name in names]) + dot(_times(self.gains.width, down), up)
            weights.update(zip(names, jnp.unstack(merged.astype(self.dtype)), strict=True))
        last = (f"encoder_{layer}.{name}.kernel" for layer in range(self.shape.layers) for name in ("out", "down"))
        return weights | {name: _times(self.gains.depth, weights[name]) for name in last}


def _times(gain: float, x: jax.Array) -> jax.Array:
    return x if gain == 1 else gain * x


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
    base_words: int | None = None,
) -> tuple[BuiltinBackbone, Weights]:
    """Builds a model and its frozen weights for an environment's phrases. `device` is by default this machine's.

    With another model's `base_words`, it has that model's random base.
    """
    tokenizer = PhraseTokenizer.fit(phrases)
    is_label, encoded = tokenizer.labels(), [tokenizer.encode(phrase) for phrase in phrases]
    tokens, _ = longest_text(np.array([len(row) for row in encoded]))
    positions, _ = longest_text(np.array([np.sum(~is_label[row]) for row in encoded]))
    return _load(size, settings, tokenizer, (int(tokens), int(positions)), device or Device.of(), base_words)


def load_builtin_for_text(
    size: str,
    settings: BuiltinSettings,
    texts: Iterable[str],
    device: Device | None = None,
    base_words: int | None = None,
) -> tuple[BuiltinBackbone, Weights]:
    """Builds a model for any text, of any length. The commonest words of `texts` get tokens of their own."""
    # There are no labels, so every token takes a position. Equal `prompt_tokens` and `prompt_positions` mean that.
    return _load(size, settings, TextTokenizer.fit(texts), (0, 0), device or Device.of(), base_words)


def _load(
    size: str,
    settings: BuiltinSettings,
    tokenizer: Vocabulary,
    prompt: tuple[int, int],
    device: Device,
    base_words: int | None,
) -> tuple[BuiltinBackbone, Weights]:
    """Draws the random base. `prompt` has the backbone's `prompt_tokens` and `prompt_positions`."""
    if size not in SIZES:
        raise ValueError(f"there is no built-in model {size!r}; the sizes are {', '.join(SIZES)}")
    shape, dtype = SIZES[size].resized(settings.width, settings.layers), device.dtype(settings.dtype)
    gains = Gains.of(shape, SIZES["tiny"]) if settings.mup else Gains()
    words = len(tokenizer.row_names())
    backbone = BuiltinBackbone(shape, tokenizer, settings.lora_rank, *prompt, dtype, device, gains, base_words or words)
    is_label, token_words, relations = tokenizer.labels(), tokenizer.words(), tokenizer.relations()
    model = Transformer(shape, words=backbone.base_words)
    token = np.zeros((1, 1), np.int32)
    shapes = jax.eval_shape(model.init, jax.random.key(0), token_words, relations, token, token, None)["params"]
    # The base is not stored with a run, so it comes from the one NumPy stream that is promised never to change.
    stream = np.random.RandomState(settings.base_seed)
    weights = {
        name: initial_weight(name, leaf.shape, stream, settings.match_bias or 0.0)
        for name, leaf in sorted(flatten_dict(shapes, sep=".").items())
    }
    if backbone.base_words != words:  # that table only moved the stream on
        own = np.random.RandomState([settings.base_seed, words])
        weights["embedding"] = initial_weight("embedding", (words, shape.width), own)
    if settings.match_bias is None:
        relations = np.zeros_like(relations)
    frozen = {"weights": weights, "token_words": token_words, "relations": relations, "is_label": is_label}
    if settings.word_vectors is not None:
        weights["embedding"] = np.zeros_like(weights["embedding"])
        weights["projection"] = initial_weight("projection", (COMPONENTS, backbone.width), stream)
        frozen["meanings"] = load_meanings(settings.word_vectors, tokenizer.spellings(), tokenizer.spare, stream)
    return backbone, jax.device_put(frozen)
