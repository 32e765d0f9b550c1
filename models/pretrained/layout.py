"""The tree of frozen weights, and the tensors of a Hugging Face checkpoint that fill it."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

import jax

from magellax.models.pretrained.architecture import Architecture

HEAD = "lm_head.weight"
# By their keys in stored adapters.
ADAPTED_MODULES = {"attention": "attention", "cross": "cross_attention", "feed_forward": "feed_forward"}


@jax.tree_util.register_pytree_with_keys_class
class Params(dict[str, Any]):
    """A Flax parameter dict with attribute access. Its leaves keep their order, on which `random_weights` depends."""

    def __getattr__(self, name: str) -> Any:
        return self[name] if name in self else super().__getattribute__(name)

    def tree_flatten_with_keys(self) -> tuple[list[Any], tuple[str, ...]]:
        return [(jax.tree_util.GetAttrKey(name), child) for name, child in self.items()], tuple(self)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], children: Any) -> "Params":
        return cls(zip(names, children, strict=True))


@dataclass(frozen=True)
class Source:
    """Names one checkpoint tensor, or one for each layer, whose number replaces the {} in `name`."""

    name: str
    shape: tuple[int, ...]
    layers: int | None = None
    float32: bool = False  # whatever the model's dtype
    transposed: bool = False  # whether it is transposed when loaded, as every kernel is
    offset: float = 0.0  # added when it is loaded
    part: Literal["merged", "base", "A", "B"] = "merged"  # with a starting adapter: the sum, or one of its terms

    @property
    def names(self) -> list[str]:
        return [self.name.format(layer) for layer in range(self.layers or 1)]

    def dtype(self, model_dtype: str) -> str:
        return "float32" if self.float32 else model_dtype

    @property
    def stacked_shape(self) -> tuple[int, ...]:
        shape = self.shape[::-1] if self.transposed else self.shape
        return shape if self.layers is None else (self.layers, *shape)


def layout(arch: Architecture) -> Params:
    """Returns the "params" of a `Transformer`, with a `Source` in place of every array and None for absent parts."""
    table, t5 = (arch.vocabulary, arch.width), arch.encoder_layers > 0
    return Params(
        embedding=Source("shared.weight" if t5 else "model.embed_tokens.weight", table),
        head=Source(HEAD, table) if arch.own_head else None,
        encoder=_t5_stack(arch, "encoder") if t5 else None,
        decoder=_t5_stack(arch, "decoder") if t5 else _llama_stack(arch),
    )


def adapted(arch: Architecture, roles: Collection[str]) -> dict[str, dict[str, Any]]:
    """Returns the sources of the kernels that take a LoRA, nested as the adapters are: stack, block, role."""

    def kernels(block: Params | None) -> dict[str, Source]:
        return {role: block[role].kernel for role in roles if block and block.get(role)}

    sources = layout(arch)
    return {
        name: {kind: own for kind, module in ADAPTED_MODULES.items() if (own := kernels(sources[name].layers[module]))}
        for name in ("encoder", "decoder")
        if sources[name] is not None
    }


@dataclass(frozen=True)
class _Parts:
    """Builds the parts of a stack's layers from their modules' names."""

    arch: Architecture
    prefix: str
    layers: int

    def norm(self, module: str, width: int | None = None) -> Params:
        name, shape = f"{self.prefix}.{module}.weight", (width or self.arch.width,)
        return Params(scale=Source(name, shape, self.layers, float32=True, offset=self.arch.norm_offset))

    def dense(self, role: str, module: str, outputs: int, inputs: int) -> Params:
        name = f"{self.prefix}.{module}"
        bias = Source(f"{name}.bias", (outputs,), self.layers) if role in self.arch.biased else None
        return Params(kernel=Source(f"{name}.weight", (outputs, inputs), self.layers, transposed=True), bias=bias)

    def attention(self, norm: str, module: str, suffix: str = "") -> Params:
        arch = self.arch
        queries, keys = arch.heads * arch.head_width, arch.key_heads * arch.head_width
        return Params(
            norm=self.norm(norm),
            query=self.dense("query", f"{module}.q{suffix}", queries, arch.width),
            key=self.dense("key", f"{module}.k{suffix}", keys, arch.width),
            value=self.dense("value", f"{module}.v{suffix}", keys, arch.width),
            output=self.dense("output", f"{module}.o{suffix}", arch.width, queries),
        )

    def feed_forward(self, norm: str, module: str, *, gate: str, up: str, down: str) -> Params:
        arch = self.arch
        return Params(
            norm=self.norm(norm),
            gate=self.dense("gate", f"{module}.{gate}", arch.inner_width, arch.width) if arch.gated else None,
            up=self.dense("up", f"{module}.{up}", arch.inner_width, arch.width),
            down=self.dense("down", f"{module}.{down}", arch.width, arch.inner_width),
        )


def _t5_stack(arch: Architecture, name: str) -> Params:
    assert arch.buckets is not None
    decoder = name == "decoder"
    parts = _Parts(arch, f"{name}.block.{{}}.layer", arch.decoder_layers if decoder else arch.encoder_layers)
    last = 2 if decoder else 1
    layers = Params(
        attention=parts.attention("0.layer_norm", "0.SelfAttention"),
        cross_attention=parts.attention("1.layer_norm", "1.EncDecAttention") if decoder else None,
        feed_forward=parts.feed_forward(
            f"{last}.layer_norm", f"{last}.DenseReluDense", gate="wi_0", up="wi_1" if arch.gated else "wi", down="wo"
        ),
    )
    norm = Params(scale=Source(f"{name}.final_layer_norm.weight", (arch.width,), float32=True))
    bias = f"{name}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
    return Params(layers=layers, norm=norm, position_bias=Source(bias, (arch.buckets.number, arch.heads), float32=True))


def _llama_stack(arch: Architecture) -> Params:
    parts = _Parts(arch, "model.layers.{}", arch.decoder_layers)
    attention = parts.attention("input_layernorm", "self_attn", "_proj")
    before = "pre_feedforward_layernorm" if arch.post_norms else "post_attention_layernorm"
    feed_forward = parts.feed_forward(before, "mlp", gate="gate_proj", up="up_proj", down="down_proj")
    if arch.head_norms:
        attention["query_norm"] = parts.norm("self_attn.q_norm", arch.head_width)
        attention["key_norm"] = parts.norm("self_attn.k_norm", arch.head_width)
    if arch.post_norms:
        attention["post_norm"] = parts.norm("post_attention_layernorm")
        feed_forward["post_norm"] = parts.norm("post_feedforward_layernorm")
    norm = Params(scale=Source("model.norm.weight", (arch.width,), float32=True, offset=arch.norm_offset))
    return Params(layers=Params(attention=attention, cross_attention=None, feed_forward=feed_forward), norm=norm)
