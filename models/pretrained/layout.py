"""Which tensors of a Hugging Face checkpoint fill each array of `Frozen`. Loading, shapes and export all read this."""

from dataclasses import dataclass
from typing import Any

from magellax.models.pretrained.architecture import Architecture
from magellax.models.pretrained.layers import Attention, Dense, FeedForward, Frozen, Layer, Norm, Stack

HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Source:
    """One tensor, or one for each layer, whose number replaces the {} in `name`."""

    name: str
    shape: tuple[int, ...]
    layers: int | None = None
    float32: bool = False  # whatever the model's dtype
    transposed: bool = False  # whether we keep it the other way round

    @property
    def names(self) -> list[str]:
        return [self.name.format(layer) for layer in range(self.layers or 1)]

    @property
    def stacked_shape(self) -> tuple[int, ...]:
        shape = self.shape[::-1] if self.transposed else self.shape
        return shape if self.layers is None else (self.layers, *shape)


def layout(arch: Architecture, *, own_head: bool) -> Any:
    """A `Frozen` with a `Source` in place of every array."""
    table = (arch.vocabulary, arch.width)
    head = _source(HEAD, table) if own_head else None
    if arch.encoder_layers:
        return Frozen(_source("shared.weight", table), head, _t5_stack(arch, "encoder"), _t5_stack(arch, "decoder"))
    return Frozen(_source("model.embed_tokens.weight", table), head, None, _llama_stack(arch))


def adapted(frozen: Frozen) -> dict[str, dict[str, Any]]:
    """The kernels that take a LoRA, nested as the adapters are: by stack, attention block and projection."""
    stacks = {"encoder": frozen.encoder, "decoder": frozen.decoder}
    return {
        name: {
            kind: {"query": block.query.kernel, "value": block.value.kernel}
            for kind, block in (("attention", stack.layers.attention), ("cross", stack.layers.cross_attention))
            if block is not None
        }
        for name, stack in stacks.items()
        if stack is not None
    }


def _source(name: str, shape: tuple[int, ...], layers: int | None = None, **options: bool) -> Any:
    """Typed as anything, to stand where an array does."""
    return Source(name, shape, layers, **options)


@dataclass(frozen=True)
class _Parts:
    """Builds the parts of a stack's layers from their modules' names."""

    arch: Architecture
    prefix: str
    layers: int

    def norm(self, module: str) -> Norm:
        scale = _source(f"{self.prefix}.{module}.weight", (self.arch.width,), self.layers, float32=True)
        return Norm(scale, self.arch.epsilon)

    def dense(self, role: str, module: str, outputs: int, inputs: int) -> Dense:
        name = f"{self.prefix}.{module}"
        bias = _source(f"{name}.bias", (outputs,), self.layers) if role in self.arch.biased else None
        return Dense(_source(f"{name}.weight", (outputs, inputs), self.layers, transposed=True), bias)

    def attention(self, norm: str, module: str, suffix: str = "") -> Attention:
        arch = self.arch
        queries, keys = arch.heads * arch.head_width, arch.key_heads * arch.head_width
        return Attention(
            norm=self.norm(norm),
            query=self.dense("query", f"{module}.q{suffix}", queries, arch.width),
            key=self.dense("key", f"{module}.k{suffix}", keys, arch.width),
            value=self.dense("value", f"{module}.v{suffix}", keys, arch.width),
            output=self.dense("output", f"{module}.o{suffix}", arch.width, queries),
        )

    def feed_forward(self, norm: str, module: str, *, gate: str, up: str, down: str) -> FeedForward:
        arch = self.arch
        return FeedForward(
            norm=self.norm(norm),
            gate=self.dense("gate", f"{module}.{gate}", arch.inner_width, arch.width) if arch.gated else None,
            up=self.dense("up", f"{module}.{up}", arch.inner_width, arch.width),
            down=self.dense("down", f"{module}.{down}", arch.width, arch.inner_width),
            activation=arch.activation,
        )


def _t5_stack(arch: Architecture, name: str) -> Stack:
    assert arch.buckets is not None
    decoder = name == "decoder"
    parts = _Parts(arch, f"{name}.block.{{}}.layer", arch.decoder_layers if decoder else arch.encoder_layers)
    last = 2 if decoder else 1
    layers = Layer(
        attention=parts.attention("0.layer_norm", "0.SelfAttention"),
        cross_attention=parts.attention("1.layer_norm", "1.EncDecAttention") if decoder else None,
        feed_forward=parts.feed_forward(
            f"{last}.layer_norm", f"{last}.DenseReluDense", gate="wi_0", up="wi_1" if arch.gated else "wi", down="wo"
        ),
    )
    norm = Norm(_source(f"{name}.final_layer_norm.weight", (arch.width,), float32=True), arch.epsilon)
    bias = f"{name}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
    return Stack(layers, norm, _source(bias, (arch.buckets.number, arch.heads), float32=True))


def _llama_stack(arch: Architecture) -> Stack:
    parts = _Parts(arch, "model.layers.{}", arch.decoder_layers)
    layers = Layer(
        attention=parts.attention("input_layernorm", "self_attn", "_proj"),
        cross_attention=None,
        feed_forward=parts.feed_forward(
            "post_attention_layernorm", "mlp", gate="gate_proj", up="up_proj", down="down_proj"
        ),
    )
    return Stack(layers, Norm(_source("model.norm.weight", (arch.width,), float32=True), arch.epsilon), None)
