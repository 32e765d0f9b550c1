"""Parses a model's config.json into the transformer's hyperparameters, and refuses unsupported options."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from magellax.models.pretrained.layers import ACTIVATIONS
from magellax.models.pretrained.positions import ROTARY_TYPES, Buckets, Rotary, build_rotary

Config = Mapping[str, Any]

_CLASSES = {
    "t5": ("T5ForConditionalGeneration", "T5WithLMHeadModel"),
    "llama": ("LlamaForCausalLM", "LLaMAForCausalLM"),
    "qwen2": ("Qwen2ForCausalLM",),
}

# Unsupported fields, each with the value at which it has no effect.
_NEUTRAL = {
    "auto_map": None,
    "quantization_config": None,
    "per_layer_config": None,
    "use_sliding_window": False,
    "use_mrope": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
    "is_causal": True,
    "mscale": None,
    "mscale_all_dim": None,
}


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

    @property
    def own_head(self) -> bool:
        """A T5 that leaves its output unscaled has its own head, even where transformers 5 saved it as tied."""
        return not self.tied or (self.encoder_layers > 0 and self.logit_scale == 1)


def parse_architecture(model: str, config: Config) -> Architecture:
    config = _drop_none(config)
    try:
        family = _one_of("model_type", config["model_type"], tuple(_CLASSES))
        for name in config.get("architectures", ()):
            _one_of("architectures", name, _CLASSES[family])
        _require_neutral(config)
        return _t5(config) if family == "t5" else _llama(config)
    except KeyError as error:
        raise ValueError(f"config.json of {model} lacks {error}; add it, or download the file again") from error
    except (TypeError, ValueError, ArithmeticError) as error:
        raise ValueError(
            f"config.json of {model} is not supported: {error}; use a standard T5, Llama, SmolLM2 or Qwen2 model"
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
    key_heads, head_width = (
        _positive_int(config, "num_key_value_heads", heads),
        _positive_int(config, "head_dim", width // heads),
    )
    if heads % key_heads:
        raise ValueError(f"num_key_value_heads ({key_heads}) does not divide num_attention_heads ({heads})")
    for kind in config.get("layer_types", ()):
        _one_of("layer_types", kind, ("full_attention",))

    biased = {"query", "key", "value"}
    if config["model_type"] == "llama":
        biased = {*biased, "output"} if config.get("attention_bias") else set()
        biased |= {"gate", "up", "down"} if config.get("mlp_bias") else set()

    rope = {
        "rope_theta": config.get("rope_theta", 10_000),
        "original_max_position_embeddings": config.get("max_position_embeddings"),
        **_drop_none(dict(config.get("rope_scaling") or config.get("rope_parameters", {}))),
    }
    _require_neutral(rope)
    kind = _one_of("rope_type", rope.get("rope_type", rope.get("type", "default")), ROTARY_TYPES)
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
        rotary=build_rotary(kind, head_width, rope),
    )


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
