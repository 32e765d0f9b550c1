"""Parses a model's config.json into the transformer's hyperparameters, and refuses unsupported options."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from magellax.models.pretrained.layers import ACTIVATIONS
from magellax.models.pretrained.positions import ROTARY_TYPES, Buckets, Rotary, build_rotary

Config = Mapping[str, Any]

# Unsupported fields, each with the value at which it has no effect.
_NEUTRAL = {
    "auto_map": None,
    "quantization_config": None,
    "per_layer_config": None,
    "use_mrope": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
    "is_causal": True,
    "mscale": None,
    "mscale_all_dim": None,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "use_bidirectional_attention": False,
}

_GLOBAL, _LOCAL = "full_attention", "sliding_attention"

# What transformers assumes of a field that config.json leaves out, where that is not as for Llama.
_DEFAULTS: dict[str, Config] = {
    "mt5": {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "scale_decoder_outputs": False},
    "qwen3": {"head_dim": 128},
    "gemma3_text": {"head_dim": 256, "num_key_value_heads": 4, "tie_word_embeddings": True, "rope_theta": 1e6},
    "mistral": {"num_key_value_heads": 8},
    "smollm3": {"num_key_value_heads": 4, "tie_word_embeddings": True, "rope_theta": 2e6},
}
_WINDOW = 4096  # where sliding_window is left out. null means no window
_UNLIMITED = 2**30  # positions


class Window(NamedTuple):
    """The layers that attend in their own way: in a sliding window, with another rotary embedding, or both."""

    size: int  # positions, the query's own among them
    layers: tuple[bool, ...]  # which layers have it
    rotary: Rotary  # theirs


@dataclass(frozen=True)
class Architecture:
    """A model's hyperparameters. An encoder-decoder has `encoder_layers` and `buckets`, any other `rotary`."""

    vocabulary: int
    width: int
    heads: int
    key_heads: int
    head_width: int
    inner_width: int
    decoder_layers: int
    activation: str
    gated: bool
    epsilon: float
    tied: bool  # whether the embedding may serve as the output head
    attention_scale: float = 1.0
    logit_scale: float = 1.0
    biased: frozenset[str] = frozenset()  # the projections that add a bias
    encoder_layers: int = 0
    start_token: int = 0
    buckets: Buckets | None = None
    rotary: Rotary | None = None
    window: Window | None = None
    positions: int | None = None  # the most tokens that the model is made to read
    head_norms: bool = False  # whether each head of the queries and keys is normalised
    post_norms: bool = False  # whether a block's output is normalised, as well as its input
    norm_offset: float = 0.0  # a checkpoint stores each norm's scale less this
    embedding_scale: float = 1.0
    split_head: bool = False  # whether an adapter makes a tied head differ from the embedding

    @property
    def own_head(self) -> bool:
        """A T5 that leaves its output unscaled has its own head, even where transformers 5 saved it as tied."""
        return not self.tied or self.split_head or (self.encoder_layers > 0 and self.logit_scale == 1)


def parse_architecture(model: str, config: Config) -> Architecture:
    window = None if config.get("model_type") == "smollm3" else _WINDOW
    config = _drop_none({"sliding_window": window, **config})
    try:
        family = _one_of("model_type", config["model_type"], tuple(_FAMILIES))
        parse, classes = _FAMILIES[family]
        for name in config.get("architectures", ()):
            _one_of("architectures", name, classes)
        _require_neutral(config)
        return parse({**_DEFAULTS.get(family, {}), **config})
    except KeyError as error:
        raise ValueError(f"config.json of {model} lacks {error}; add it, or download the file again") from error
    except (TypeError, ValueError, ArithmeticError, AttributeError) as error:
        raise ValueError(
            f"config.json of {model} is not supported: {error}; "
            "use a standard T5, mT5, Llama, Mistral, SmolLM2, SmolLM3, Qwen2, Qwen3 or text-only Gemma 3 model"
        ) from error


def _t5(config: Config) -> Architecture:
    projection = str(config.get("feed_forward_proj", "relu"))
    activation = "gelu_new" if projection == "gated-gelu" else projection.removeprefix("gated-")
    width, heads, layers = (_positive_int(config, name) for name in ("d_model", "num_heads", "num_layers"))
    tied = config.get("tie_word_embeddings", True)
    return Architecture(
        vocabulary=_positive_int(config, "vocab_size"),
        width=width,
        heads=heads,
        key_heads=heads,
        head_width=_positive_int(config, "d_kv"),
        inner_width=_positive_int(config, "d_ff"),
        encoder_layers=layers,
        decoder_layers=_positive_int(config, "num_decoder_layers", layers),
        activation=_one_of("feed_forward_proj", config.get("dense_act_fn", activation), tuple(ACTIVATIONS)),
        gated=config.get("is_gated_act", projection.startswith("gated-")),
        epsilon=float(config.get("layer_norm_epsilon", 1e-6)),
        tied=tied,
        # transformers 5 saves every T5 as tied, and keeps the older meaning of that field in this one.
        logit_scale=width**-0.5 if config.get("scale_decoder_outputs", tied) else 1.0,
        start_token=int(config.get("decoder_start_token_id", config.get("pad_token_id", 0))),
        buckets=Buckets(
            _positive_int(config, "relative_attention_num_buckets", 32),
            _positive_int(config, "relative_attention_max_distance", 128),
        ),
    )


def _llama(config: Config) -> Architecture:
    width, heads = _positive_int(config, "hidden_size"), _positive_int(config, "num_attention_heads")
    key_heads = _positive_int(config, "num_key_value_heads", heads)
    head_width = _positive_int(config, "head_dim", width // heads)
    if heads % key_heads:
        raise ValueError(f"num_key_value_heads ({key_heads}) does not divide num_attention_heads ({heads})")
    for kind in config.get("layer_types", ()):
        _one_of("layer_types", kind, (_GLOBAL,))

    biased = {"query", "key", "value"}
    if config["model_type"] != "qwen2":
        biased = {*biased, "output"} if config.get("attention_bias") else set()
        biased |= {"gate", "up", "down"} if config.get("mlp_bias") else set()

    return Architecture(
        vocabulary=_positive_int(config, "vocab_size"),
        width=width,
        heads=heads,
        key_heads=key_heads,
        head_width=head_width,
        inner_width=_positive_int(config, "intermediate_size"),
        decoder_layers=_positive_int(config, "num_hidden_layers"),
        activation=_one_of("hidden_act", config.get("hidden_act", "silu"), tuple(ACTIVATIONS)),
        gated=True,
        epsilon=float(config.get("rms_norm_eps", 1e-6)),
        tied=config.get("tie_word_embeddings", False),
        attention_scale=head_width**-0.5,
        biased=frozenset(biased),
        rotary=_rotary(config, head_width),
        positions=_positions(config),
        head_norms=config["model_type"] == "qwen3",
    )


def _mistral(config: Config) -> Architecture:
    arch = _llama(config)
    return _with_window(arch, config, [True] * arch.decoder_layers)


def _qwen(config: Config) -> Architecture:
    if not config.get("use_sliding_window"):
        return _llama(config)
    arch, first = _llama({**config, "layer_types": ()}), config.get("max_window_layers", 28)
    return _with_window(arch, config, _local(config, [layer >= first for layer in range(arch.decoder_layers)]))


def _smollm3(config: Config) -> Architecture:
    """Some layers have no rotary embedding, and those may have a sliding window. In no_rope_layers they are 0."""
    arch = _llama({**config, "layer_types": ()})
    period, depth = _positive_int(config, "no_rope_layer_interval", 4), arch.decoder_layers
    rotated = config.get("no_rope_layers") or [(layer + 1) % period for layer in range(depth)]
    plain = tuple(not layer for layer in rotated[:depth])
    slides = bool(config.get("use_sliding_window") and "sliding_window" in config)
    expected = tuple(slides and layer for layer in plain)
    if _local(config, expected) != expected:
        raise ValueError("its sliding windows are not on the layers that lack a rotary embedding")
    size = _positive_int(config, "sliding_window") if slides else _UNLIMITED
    return replace(arch, window=Window(size, plain, Rotary((0.0,) * (arch.head_width // 2), 1.0)))


def _gemma3(config: Config) -> Architecture:
    rope, activation = config.get("rope_parameters", {}), config.get("hidden_activation", "gelu_pytorch_tanh")
    arch = _llama({**config, "layer_types": (), "hidden_act": activation, "rope_parameters": rope.get(_GLOBAL) or {}})
    period = _positive_int(config, "sliding_window_pattern", 6)
    layers = _local(config, [(layer + 1) % period > 0 for layer in range(arch.decoder_layers)])
    local = {"rope_theta": config.get("rope_local_base_freq", 10_000), "rope_parameters": rope.get(_LOCAL) or {}}
    return replace(
        arch,
        window=Window(_positive_int(config, "sliding_window", _WINDOW), layers, _rotary(local, arch.head_width)),
        attention_scale=config.get("query_pre_attn_scalar", 256) ** -0.5,
        head_norms=True,
        post_norms=True,
        norm_offset=1.0,
        embedding_scale=arch.width**0.5,
    )


# For each model_type, its parser and the classes that its "architectures" may name.
_FAMILIES = {
    "t5": (_t5, ("T5ForConditionalGeneration", "T5WithLMHeadModel")),
    "llama": (_llama, ("LlamaForCausalLM", "LLaMAForCausalLM")),
    "qwen2": (_qwen, ("Qwen2ForCausalLM",)),
    "qwen3": (_qwen, ("Qwen3ForCausalLM",)),
    "gemma3_text": (_gemma3, ("Gemma3ForCausalLM",)),
    "mistral": (_mistral, ("MistralForCausalLM",)),
    "smollm3": (_smollm3, ("SmolLM3ForCausalLM",)),
    "mt5": (_t5, ("MT5ForConditionalGeneration",)),
}


def _local(config: Config, usual: Sequence[bool]) -> tuple[bool, ...]:
    """Says which layers have a sliding window: those that layer_types names, or else the `usual` ones."""
    kinds = config.get("layer_types") or [_LOCAL if local else _GLOBAL for local in usual]
    if len(kinds) != config["num_hidden_layers"]:
        raise ValueError(f"it gives the kinds of {len(kinds)} layers, and has {config['num_hidden_layers']}")
    return tuple(_one_of("layer_types", kind, (_GLOBAL, _LOCAL)) == _LOCAL for kind in kinds)


def _with_window(arch: Architecture, config: Config, layers: Sequence[bool]) -> Architecture:
    if "sliding_window" not in config or not any(layers):
        return arch
    assert arch.rotary is not None
    return replace(arch, window=Window(_positive_int(config, "sliding_window"), tuple(layers), arch.rotary))


def _rope(config: Config) -> Config:
    return {
        "rope_theta": config.get("rope_theta", 10_000),
        "original_max_position_embeddings": config.get("max_position_embeddings"),
        **_drop_none(dict(config.get("rope_scaling") or config.get("rope_parameters", {}))),
    }


def _rotary(config: Config, head_width: int) -> Rotary:
    _require_neutral(rope := _rope(config))
    kind = _one_of("rope_type", rope.get("rope_type", rope.get("type", "default")), ROTARY_TYPES)
    return build_rotary(kind, head_width, rope)


def _positions(config: Config) -> int | None:
    """YaRN is often switched on without raising max_position_embeddings. Other scalings count in it already."""
    if "max_position_embeddings" not in config:
        return None
    rope = _rope(config)
    is_yarn = "yarn" in (rope.get("rope_type"), rope.get("type"))
    stretched = int(rope["factor"] * rope["original_max_position_embeddings"]) if is_yarn else 0
    return max(_positive_int(config, "max_position_embeddings"), stretched)


def _drop_none(config: Config) -> Config:
    return {name: value for name, value in config.items() if value is not None}


def _require_neutral(config: Config) -> None:
    for name, neutral in _NEUTRAL.items():
        if config.get(name, neutral) != neutral:
            raise ValueError(f"it sets {name} to {config[name]!r}")


def _one_of(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}, not {' or '.join(choices)}")
    return value


def _positive_int(config: Config, name: str, default: int | None = None) -> int:
    value = config[name] if default is None else config.get(name, default)
    if type(value) is not int or value < 1:
        raise ValueError(f"{name} is {value!r}, not a positive whole number")
    return value
